//! Copies, with every byte around them checked too.

use super::rig::{ON_DEVICE, Rig, assert_same, laid, pages, part, random, view};
use crate::accelerator::{End, MAX_BURST, Placement, ShortCopy};
use crate::types::Span;
use crate::{ErrorKind, Layout};

/// The size of the buffers that [`samples`] lie in.
const ROOM: usize = 256 << 10;

fn shuffled(count: usize) -> Vec<usize> {
    let mut indices: Vec<_> = (0..count).collect();
    fastrand::shuffle(&mut indices);
    indices
}

/// One layout of every kind that a back end may treat in its own way.
fn samples() -> Vec<Layout> {
    let ragged =
        shuffled(500).into_iter().map(|at| at * 400 + at % 7..at * 400 + 7 + at * 31 % 390);
    let pairs = Layout::ranges([9..12, 0..5]).unwrap();
    let deep: Vec<_> = (0..10).rev().map(|level| (2, 200 << level | 2)).collect();
    [
        Layout::strided(48, 100_000, &[]),
        Layout::subarray::<f64>(&[32, 32, 32], &[0..32, 0..32, 5..6]),
        Layout::subarray::<f64>(&[32, 32, 32], &[1..31, 2..30, 3..6]),
        Layout::strided(1, 1, &[(5000, 3)]),
        Layout::strided(2, 6, &[(5000, 10)]),
        Layout::strided(0, 1024, &[(100, 2048)]),
        Layout::strided(5, 777, &[(2, 100_001), (60, 1001)]),
        Layout::strided(ROOM - 512, 512, &[(200, -1024)]),
        Layout::strided(200_000, 4, &[(20, -10_000), (50, 100), (3, -8)]),
        Layout::strided(0, 20, &deep),
        Layout::pages(4096, shuffled(64)),
        Layout::pages(333, shuffled(700)),
        Layout::pages(24, shuffled(50)).and_then(|row| row.repeat(90, 1204)),
        Layout::pages(1000, [7]).and_then(|page| page.repeat(50, 1500)),
        Layout::ranges([100_001..180_000, 3..50_000]),
        Layout::ranges(ragged),
        pairs.repeat(100, 16).and_then(|row| row.repeat(30, 4000)),
    ]
    .map(Result::unwrap)
    .into()
}

/// Where the bytes of an end lie in its buffer.
fn ranges(end: End<'_>, len: u64) -> Vec<std::ops::Range<usize>> {
    let whole = || vec![(end.skip as i64, len)];
    let runs = end.layout.map_or_else(whole, |layout| layout.runs(end.skip, len).collect());
    runs.into_iter().map(|(at, len)| at as usize..at as usize + len as usize).collect()
}

/// A buffer, and what it should hold.
struct Tracked {
    span: Span,
    host: bool,
    bytes: Vec<u8>,
}

impl Tracked {
    fn new(rig: &Rig, placement: Placement) -> Self {
        let (span, bytes) = (rig.alloc(placement, ROOM), random(ROOM));
        let host = placement == Placement::Pinned;
        if host {
            view(span).copy_from_slice(&bytes)
        } else {
            rig.write(span.address, &bytes)
        }
        Self { span, host, bytes }
    }

    /// Copies random parts of the message from `source`, and then all that both layouts allow.
    fn take(&mut self, rig: &Rig, layout: Option<&Layout>, source: &Self, theirs: Option<&Layout>) {
        let room = |layout: Option<&Layout>| layout.map_or(ROOM, Layout::bytes) as u64;
        let most = room(layout).min(room(theirs));
        for (len, grain) in
            [(fastrand::u64(1..=most), 1), (fastrand::u64(1..40), 1), (most / 2, 16), (most, 16)]
        {
            let skip = |layout| fastrand::u64(..=room(layout) - len) / grain * grain;
            let to = End { base: self.span.address, layout, skip: skip(layout), host: self.host };
            let from = End {
                base: source.span.address,
                layout: theirs,
                skip: skip(theirs),
                host: source.host,
            };
            rig.copy(to, from, len);
            let parts: Vec<_> =
                ranges(from, len).into_iter().map(|run| &source.bytes[run]).collect();
            let mut message = &parts.concat()[..];
            for run in ranges(to, len) {
                self.bytes[run.clone()].copy_from_slice(message.split_off(..run.len()).unwrap());
            }
            let got = if self.host { view(self.span).to_vec() } else { rig.read(self.span) };
            assert_same(&got, &self.bytes, (to, from, len));
        }
    }
}

pub fn every_length_goes_between_all_placements(rig: &Rig) {
    const LEN: usize = (5 << 20) + 64;
    let lengths = [1, 2, 3, 8, 11, 49, 121, 4099, 24_577, 65_521, 65_536, 65_537, 5 << 20];
    let hosts = [rig.alloc(Placement::Pinned, LEN), pages(LEN)];
    let (guard, bytes) = (random(LEN), random(LEN));
    for (index, placement) in ON_DEVICE.into_iter().enumerate() {
        let (one, other) = (rig.alloc(placement, LEN), rig.alloc(ON_DEVICE[(index + 1) % 4], LEN));
        for (host, len) in hosts.into_iter().flat_map(|host| lengths.map(|len| (host, len))) {
            let around = |span| part(span, 0, len as u64 + 64);
            let wanted =
                |at: usize| [&guard[..at], &bytes[1..=len], &guard[at + len..len + 64]].concat();
            view(around(host)).copy_from_slice(&bytes[..len + 64]);
            [one, other].iter().for_each(|span| rig.write(span.address, &guard[..len + 64]));

            let first = End::device(one.address + 13);
            let second = End { skip: 32, ..End::device(other.address) };
            rig.copy(first, End { skip: 1, ..End::host(host.address) }, len as u64);
            rig.copy(second, first, len as u64);
            view(around(host)).copy_from_slice(&guard[..len + 64]);
            rig.copy(End::host(host.address + 7), second, len as u64);
            assert_same(&rig.read(around(one)), &wanted(13), (placement, len, "in"));
            assert_same(&rig.read(around(other)), &wanted(32), (placement, len, "across"));
            assert_same(view(around(host)), &wanted(7), (placement, len, "out"));
        }
    }
}

pub fn bursts_move_every_length_and_alignment(rig: &Rig) {
    use Placement::{Device, Pinned};
    for (prepared, contended) in [(false, true), (true, false)] {
        if prepared {
            rig.device().prepare().unwrap();
        }
        let with_host = ON_DEVICE.into_iter().flat_map(|it| [(it, Pinned), (Pinned, it)]);
        for (to, from) in with_host.chain([(Device, Device)]) {
            let (mut to, from) = (Tracked::new(rig, to), Tracked::new(rig, from));
            for (count, grain) in
                [(1, 1), (4, 1), (4, 16), (MAX_BURST, 1), (MAX_BURST, 4), (MAX_BURST, 16)]
            {
                let room = ROOM / count;
                let copies = Vec::from_iter((0..count).map(|nth| {
                    let len = if nth == 1 { room } else { fastrand::usize(1..=room >> (nth % 8)) };
                    let [at, there] = [(); 2]
                        .map(|()| nth * room + fastrand::usize(..=room - len) / grain * grain);
                    to.bytes[at..][..len].copy_from_slice(&from.bytes[there..][..len]);
                    let (to, from) =
                        (to.span.address + at as u64, from.span.address + there as u64);
                    ShortCopy { to, from, len: len as u64 }
                }));
                let hosts = [to.host, from.host];
                // SAFETY: the bytes lie in the two buffers, and the copies are waited for.
                unsafe { rig.device().copy_many(rig.stream(), hosts, &copies, contended) }.unwrap();
                rig.device().synchronize(rig.stream()).unwrap();
                let got = if to.host { view(to.span).to_vec() } else { rig.read(to.span) };
                assert_same(&got, &to.bytes, &copies);
            }
        }
    }
}

pub fn layouts_go_to_and_from_the_host(rig: &Rig) {
    for placement in ON_DEVICE {
        for layout in samples() {
            let [mut device, mut host, source] =
                [placement, Placement::Pinned, Placement::Pinned].map(|at| Tracked::new(rig, at));
            host.take(rig, None, &device, Some(&layout));
            device.take(rig, Some(&layout), &source, None);
        }
    }
}

pub fn layouts_go_to_other_layouts(rig: &Rig) {
    let samples = samples();
    let layouts = || samples.iter().map(Some).chain([None]);
    let source = Tracked::new(rig, Placement::Pool);
    for to in layouts() {
        let mut target = Tracked::new(rig, Placement::Device);
        layouts().for_each(|from| target.take(rig, to, &source, from));
    }
}

pub fn a_layout_may_hold_addresses_of_several_allocations(rig: &Rig) {
    const ROW: usize = 4096;
    let bytes = random(2 * ROW);
    let mut halves = [(); 2].map(|()| rig.alloc(Placement::Device, 4 << 20));
    halves.sort_by_key(|half| half.address);
    let [low, high] = halves.map(|half| half.address as isize);
    let listed = Layout::pieces([(low, ROW), (high, ROW)]).unwrap();
    let strided = Layout::strided(low as usize, ROW, &[(2, high - low)]).unwrap();
    let (host, packed) =
        (rig.alloc(Placement::Pinned, 2 * ROW), rig.holding(Placement::Device, &bytes));
    rig.copy(laid(Span::default(), &listed), End::device(packed.address), packed.len);
    assert_same(&rig.read(part(halves[1], 0, ROW as u64)), &bytes[ROW..], "scattered");
    rig.copy(End::host(host.address), laid(Span::default(), &strided), host.len);
    assert_same(view(host), &bytes, "gathered");
}

pub fn many_pages_go_to_other_pages(rig: &Rig) {
    const COUNT: usize = 1024;
    for size in [16 << 10, 4999, 4112] {
        let (bytes, mut wanted) = (random(COUNT * size), random(COUNT * size));
        let source = rig.holding(Placement::Device, &bytes);
        let target = rig.holding(Placement::Virtual, &wanted);
        let [from, to] = [(); 2].map(|()| shuffled(COUNT).split_off(3));
        for (&from, &to) in from.iter().zip(&to) {
            wanted[to * size..][..size].copy_from_slice(&bytes[from * size..][..size]);
        }
        let packed: Vec<_> = from.iter().map(|page| &bytes[page * size..][..size]).collect();
        let [from, to] = [from, to].map(|pages| Layout::pages(size, pages).unwrap());
        let (to, from, len, skip) =
            (laid(target, &to), laid(source, &from), to.bytes() as u64, 1003);
        rig.copy(End { skip, ..to }, End { skip, ..from }, len - skip);
        rig.copy(to, from, skip);
        assert_same(&rig.read(target), &wanted, size);

        let host = rig.alloc(Placement::Pinned, len as usize);
        rig.copy(End::host(host.address), to, len);
        assert_same(view(host), &packed.concat(), size);
    }
}

pub fn short_lived_layouts_are_safe_on_several_streams(rig: &Rig) {
    const PAGE: usize = 16;
    let (device, bytes) = (rig.device(), random(64 * PAGE));
    let source = rig.holding(Placement::Device, &bytes);
    let target = rig.alloc(Placement::Device, 200 * bytes.len());
    let streams = [rig.ordinary_stream(), rig.stream()];
    let (gate, mut wanted) = (device.park(streams[0]).unwrap(), Vec::new());
    for _ in 0..100 {
        let order = shuffled(64);
        let layout = Layout::pages(PAGE, order.clone()).unwrap();
        for stream in streams {
            let to = End::device(target.address + wanted.len() as u64);
            rig.try_queue(stream, to, laid(source, &layout), source.len).unwrap();
            wanted.extend(order.iter().flat_map(|page| &bytes[page * PAGE..][..PAGE]));
        }
    }
    device.release(gate);
    rig.finish(streams[0]);
    assert_same(&rig.read(target), &wanted, "each in its own order");
}

pub fn offsets_pass_four_gibibytes(rig: &Rig) {
    const FAR: u64 = (1 << 32) + 1;
    let (large, bytes) = (rig.alloc(Placement::Device, 5 << 30), random(4000));
    let source = End::device(rig.holding(Placement::Device, &bytes).address);
    let sparse = Layout::strided(0, 2000, &[(2, FAR as isize)]).unwrap();
    rig.copy(laid(large, &sparse), source, 4000);
    assert_same(&rig.read(part(large, FAR, 2000)), &bytes[2000..], "a long stride");

    let dense = Layout::strided(0, 100, &[(50_000_000, 101)]).unwrap();
    rig.copy(End { skip: 4_400_000_000, ..laid(large, &dense) }, source, 4000);
    assert_same(&rig.read(part(large, 44_000_039 * 101, 100)), &bytes[3900..], "a long skip");
}

pub fn senseless_copies_are_refused(rig: &Rig) {
    let layout = Layout::strided(0, 1, &[(100, 2)]).unwrap();
    let device = End::device(rig.alloc(Placement::Device, 4096).address);
    let [pinned, pageable] =
        [rig.alloc(Placement::Pinned, 4096), pages(4096)].map(|span| End::host(span.address));
    let strided = |end| End { layout: Some(&layout), ..end };
    for (to, from, len) in [
        (device, pinned, 0),
        (pinned, pageable, 8),
        (device, strided(pinned), 8),
        (pinned, strided(device), 101),
        (pageable, strided(device), 100),
    ] {
        assert_eq!(
            rig.try_queue(rig.stream(), to, from, len).unwrap_err().kind(),
            ErrorKind::Device
        );
    }
    rig.copy(pinned, strided(device), 100);
}
