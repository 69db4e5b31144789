//! Mistakes give a typed error that names the cause, and harm nothing.

use rankwire::device::Device;
use rankwire::{Config, ErrorKind, MAX_TAG, Source, Tag, TransportChoice};

use crate::support::*;

#[test]
fn ranks_and_tags_out_of_range() {
    job(2).run(|r| {
        let mut room = [0u8; 4];
        let mistakes = [
            (2, 0, ErrorKind::InvalidRank, "no rank 2"),
            (usize::MAX, 0, ErrorKind::InvalidRank, "0 to 1"),
            (1 << 32, 0, ErrorKind::InvalidRank, "0 to 1"),
            (0, MAX_TAG + 1, ErrorKind::InvalidTag, "2147483647"),
            (0, u32::MAX, ErrorKind::InvalidTag, "2147483647"),
        ];
        for (rank, tag, kind, words) in mistakes {
            let refused = |result: rankwire::Result<()>| drop(fails(result, kind, &[words]));
            refused(r.send("", rank, tag));
            refused(r.ssend("", rank, tag));
            refused(r.recv(&mut room, rank, tag).map(drop));
            refused(r.probe(rank, tag).map(drop));
            refused(r.try_mprobe(rank, tag).map(drop));
            refused(r.sendrecv("half", r.peer(), 0, &mut room, rank, tag).map(drop));
            refused(r.sendrecv("", rank, tag, &mut room, r.peer(), 0).map(drop));
            refused(r.scope(|s| Ok(_ = s.isend("", rank, tag))));
            for done in
                rankwire::wait_all([r.isend(vec![7u8], rank, tag), r.irecv(vec![7], rank, tag)])
            {
                assert_eq!(done.buf, [7]);
                refused(done.result.map(drop));
            }
        }
        fails(r.subset([0, 1, 2]), ErrorKind::InvalidRank, &["no rank 2"]);
        fails(r.subset([0, 1, 1]), ErrorKind::InvalidRank, &["twice"]);
        fails(r.subset([r.peer()]), ErrorKind::InvalidRank, &["not in the list"]);
        fails(r.subset([]), ErrorKind::InvalidRank, &[]);
        r.barrier().unwrap();
        assert_eq!(r.try_probe(Source::Any, Tag::Any).unwrap(), None);
        r.barrier().unwrap();
    });
}

#[test]
fn device_buffers_that_cannot_be() {
    fails(Device::emulated(8), ErrorKind::Unavailable, &["0..8"]);
    fails(Device::cuda(1000), ErrorKind::Unavailable, &[]);
    let stream = Device::emulated(0).unwrap().stream().unwrap();
    fails(stream.alloc::<u64>(usize::MAX / 4), ErrorKind::InvalidBuffer, &["overflow"]);
    fails(stream.alloc::<u8>(1 << 60), ErrorKind::Device, &[]);
    let mut buffer = stream.upload(&[1u32, 2, 3]).unwrap();
    fails(buffer.view(2..4), ErrorKind::InvalidBuffer, &["2..4"]);
    fails(buffer.view_mut(..=usize::MAX), ErrorKind::InvalidBuffer, &[]);
    fails(buffer.write(usize::MAX, &[0]), ErrorKind::InvalidBuffer, &[]);
    fails(buffer.read(1, &mut [0; 3]), ErrorKind::InvalidBuffer, &[]);
    assert_eq!(buffer.to_vec().unwrap(), [1, 2, 3]);
}

#[test]
fn a_bad_setting_on_one_rank_fails_start_up_on_all() {
    let mistakes = [
        ("RANKWIRE_CHUNKSIZE", "4M", "did you mean RANKWIRE_CHUNK_SIZE"),
        ("RANKWIRE_STAGING_SIZE", "1", "RANKWIRE_STAGING_SIZE"),
    ];
    for (name, value, words) in mistakes {
        job(2).with(|job| job.rank_env(1, name, value)).launch(|| {
            let mistaken = std::env::var_os(name).is_some();
            match mistaken {
                true => fails(rankwire::init(), ErrorKind::InvalidSetting, &[words]),
                false => fails(rankwire::init(), ErrorKind::Startup, &["rank 1"]),
            };
        });
    }
}

#[test]
fn a_missing_interface_or_provider_lists_the_choices() {
    let network = || Config::new().transport(TransportChoice::Ofi);
    for (config, choice) in
        [(network().iface("absent0"), "lo"), (network().provider("absent0"), "tcp")]
    {
        job(2).launch(|| drop(fails(config.init(), ErrorKind::Unavailable, &["absent0", choice])));
    }
}
