//! Pairs of ranks bounce a device buffer: `rankwire run -n 2 target/release/examples/ping_pong`
use rankwire::device::Device;

fn main() -> rankwire::Result<()> {
    let world = rankwire::init()?;
    let device = Device::cuda(0).or_else(|_| Device::emulated(0))?;
    let stream = device.stream()?;
    let values: Vec<u32> = (0..1 << 20).collect();
    let mut buffer = stream.alloc::<u32>(values.len())?;

    let peer = world.rank() ^ 1;
    if world.rank() < peer {
        world.send(&stream.upload(&values)?, peer, 0)?;
        let status = world.recv(&mut buffer, peer, 0)?;
        println!("{} bytes came back to {device:?} by {}", status.bytes, status.path.unwrap());
    } else {
        world.recv(&mut buffer, peer, 0)?;
        world.send(&buffer, peer, 0)?;
    }
    assert!(buffer.to_vec()? == values);
    world.shutdown()
}
