//! Programs that must not compile, because a transfer would touch freed or aliased memory.
//!
//! Each differs in one point from this one, which does compile:
//! ```
//! # let world = rankwire::init()?;
//! let (source, mut sink) = (vec![1u8; 8], vec![0u8; 8]);
//! world.scope(|s| {
//!     s.isend(&source, 0, 0);
//!     s.irecv(&mut sink, 0, 0).wait()
//! })?;
//! let (request, mut shared) = (world.isend(source, 0, 0), std::sync::Arc::new(sink));
//! world.recv(std::sync::Arc::get_mut(&mut shared).unwrap(), 0, 0)?;
//! # Ok::<(), rankwire::Error>(())
//! ```
//!
//! A buffer that is freed before its scope has waited:
//! ```compile_fail,E0597
//! # let world = rankwire::init().unwrap();
//! world.scope(|s| {
//!     let source = vec![1u8; 8];
//!     s.isend(&source, 0, 0);
//!     Ok(())
//! });
//! ```
//!
//! A request that escapes its scope, as the result or through a variable:
//! ```compile_fail
//! # let (world, mut sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! world.scope(|s| Ok(s.irecv(&mut sink, 0, 0)));
//! ```
//! ```compile_fail,E0521
//! # let (world, mut sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! let mut escaped = None;
//! world.scope(|s| Ok(escaped = Some(s.irecv(&mut sink, 0, 0))));
//! ```
//!
//! Reading a receive's buffer, or writing a send's, while the request may be running:
//! ```compile_fail,E0502
//! # let (world, mut sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! world.scope(|s| {
//!     drop(s.irecv(&mut sink, 0, 0));
//!     Ok(sink[0])
//! });
//! ```
//! ```compile_fail,E0502
//! # let (world, mut source) = (rankwire::init().unwrap(), vec![1u8; 8]);
//! world.scope(|s| {
//!     std::mem::forget(s.isend(&source, 0, 0));
//!     Ok(source.clear())
//! });
//! ```
//! ```compile_fail,E0382
//! # let (world, sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! let request = world.irecv(sink, 0, 0);
//! let first = sink[0];
//! ```
//!
//! Forgetting the scope, so that it never waits:
//! ```compile_fail,E0507
//! # let world = rankwire::init().unwrap();
//! world.scope(|s| Ok(std::mem::forget(*s)));
//! ```
//!
//! Lending a buffer to a request that can be forgotten:
//! ```compile_fail,E0597
//! # let (world, mut sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! std::mem::forget(world.irecv(&mut sink, 0, 0));
//! ```
//!
//! Giving a request an array by value, which would move after its address was taken:
//! ```compile_fail,E0277
//! # let world = rankwire::init().unwrap();
//! world.irecv([0u8; 8], 0, 0);
//! ```
//!
//! Receiving into something shared:
//! ```compile_fail,E0277
//! # let (world, sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! world.recv(&sink, 0, 0);
//! ```
//! ```compile_fail,E0277
//! # let (world, sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! world.recv(std::sync::Arc::new(sink), 0, 0);
//! ```
//! ```compile_fail,E0277
//! # let world = rankwire::init().unwrap();
//! # let stream = rankwire::device::Device::emulated(0).unwrap().stream().unwrap();
//! world.recv(stream.alloc::<u8>(8).unwrap().view(..).unwrap(), 0, 0);
//! ```
//!
//! Receiving into a type for which some bytes are no value:
//! ```compile_fail,E0277
//! # let world = rankwire::init().unwrap();
//! world.recv(&mut [false; 8], 0, 0);
//! ```
//!
//! One buffer at both ends of a batch:
//! ```compile_fail,E0502
//! # let world = rankwire::init().unwrap();
//! # let stream = rankwire::device::Device::emulated(0).unwrap().stream().unwrap();
//! let mut buffer = stream.alloc::<u8>(8).unwrap();
//! world.enqueue(|batch| {
//!     batch.send(&buffer, 0, 0);
//!     batch.recv(&mut buffer, 0, 0);
//! });
//! ```
//!
//! A view that outlives its buffer:
//! ```compile_fail,E0505
//! # let (world, sink) = (rankwire::init().unwrap(), vec![0u8; 8]);
//! let (mut sink, partition) = (sink, rankwire::Partition::new([], []).unwrap());
//! let (_, mut views) = partition.split(&mut sink).unwrap();
//! drop(sink);
//! world.recv(&mut views[0], 0, 0);
//! ```
