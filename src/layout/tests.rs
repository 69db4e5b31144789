//! Layouts against a model that lists every byte.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;

use super::{Dimension, Layout, MAX_DIMENSIONS, Piece};
use crate::{ErrorKind, Result};

/// Pieces, and the repeats that are applied to them, innermost first.
#[derive(Clone, Debug)]
struct Model {
    pieces: Vec<(isize, usize)>,
    repeats: Vec<(usize, isize)>,
}

impl Model {
    fn build(&self) -> Result<Layout> {
        let repeat = |layout: Layout, &(count, stride)| layout.repeat(count, stride);
        self.repeats.iter().try_fold(self.unit()?, repeat)
    }

    /// Pieces that are pages are built as such, since those are kept in another form.
    fn unit(&self) -> Result<Layout> {
        let size = self.pieces.first().map_or(0, |piece| piece.1);
        let page = |&(at, len): &(isize, usize)| {
            let at = usize::try_from(at).ok().filter(|at| len == size && at.is_multiple_of(size));
            at?.checked_div(size)
        };
        match self.pieces.iter().map(page).collect::<Option<Vec<_>>>() {
            Some(pages) => Layout::pages(size, pages),
            None => Layout::pieces(self.pieces.clone()),
        }
    }

    fn offsets(&self) -> Vec<isize> {
        let unit = self.pieces.iter().flat_map(|&(at, len)| at..at + len as isize).collect();
        self.repeats.iter().fold(unit, |inner: Vec<_>, &(count, stride)| {
            (0..count as isize)
                .flat_map(|step| inner.iter().map(move |at| at + step * stride))
                .collect()
        })
    }
}

fn models() -> impl Strategy<Value = Model> {
    let model = |(pieces, repeats)| Model { pieces, repeats };
    let pages = |(size, numbers): (usize, Vec<isize>)| {
        Vec::from_iter(numbers.into_iter().map(|page| (page * size as isize, size)))
    };
    let round = (0..5usize, -3..6i32)
        .prop_map(|(count, power)| (count, (power.signum() << power.abs()) as isize));
    prop_oneof![
        (vec((-20..200isize, 0..12usize), 0..6), vec((0..5usize, -80..300isize), 0..4)),
        // Round numbers, so that dimensions merge and pieces align.
        (
            vec(((0..8isize).prop_map(|at| at * 4), prop_oneof![Just(4), Just(8)]), 1..3),
            vec(round, 0..5)
        ),
        ((1..9usize, vec(0..40isize, 1..9)).prop_map(pages), vec((0..4usize, -80..400isize), 0..2)),
        // More dimensions than a layout keeps.
        (vec((0..50isize, 0..3usize), 1..3), vec((Just(2), -9000..9000isize), 8..11)),
    ]
    .prop_map(model)
}

fn walk(layout: &Layout, skip: usize, len: usize) -> Vec<isize> {
    let runs = layout.runs(skip as u64, len as u64).inspect(|run| assert_ne!(run.1, 0));
    runs.flat_map(|(at, len)| at as isize..at as isize + len as isize).collect()
}

fn refusal<T: std::fmt::Debug>(outcome: Result<T>) -> String {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidLayout);
    error.to_string()
}

fn numbers(message: &str) -> Vec<isize> {
    message
        .split(|c: char| !c.is_ascii_digit() && c != '-')
        .filter_map(|word| word.parse().ok())
        .collect()
}

/// Numbers at which arithmetic goes wrong.
fn extreme() -> impl Strategy<Value = usize> {
    (0..=64u32, -2..3isize)
        .prop_map(|(power, off)| 1usize.unbounded_shl(power).wrapping_add_signed(off))
}

fn signed_extreme() -> impl Strategy<Value = isize> {
    (extreme(), any::<bool>())
        .prop_map(|(size, back)| if back { size.wrapping_neg() } else { size } as isize)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_range_of_the_message_walks_the_models_bytes(
        model in models(),
        skip in 0..400usize,
        len in 0..400usize,
    ) {
        let (layout, offsets) = (model.build().unwrap(), model.offsets());
        prop_assert_eq!(layout.bytes(), offsets.len());
        prop_assert_eq!(&walk(&layout, 0, usize::MAX), &offsets);
        let wanted: Vec<_> = offsets.into_iter().skip(skip).take(len).collect();
        prop_assert_eq!(walk(&layout, skip, len), wanted);
    }

    #[test]
    fn what_a_shape_claims_is_true(model in models()) {
        let (layout, offsets) = (model.build().unwrap(), model.offsets());
        let (shape, low, high) = (layout.shape(), offsets.iter().min(), offsets.iter().max());
        prop_assert_eq!(
            layout.extent(),
            low.map_or(0, |low| *low)..high.map_or(0, |high| high + 1)
        );
        prop_assert!(shape.dimensions.len() <= MAX_DIMENSIONS);
        prop_assert!(shape.dimensions.iter().all(|dimension| dimension.count >= 2));
        prop_assert!(shape.alignment.is_power_of_two() && shape.alignment <= 16);
        for (at, len) in layout.runs(0, shape.bytes) {
            prop_assert_eq!((at as u64 | len) % shape.alignment, 0);
            prop_assert!(shape.uniform.is_none_or(|uniform| uniform == len));
        }
        if let Some(start) = layout.as_contiguous() {
            prop_assert!(
                offsets.iter().copied().eq(start as isize..start as isize + offsets.len() as isize)
            );
        }
        let rebuilt = Layout::from_parts(&shape.pieces.spelt_out(), &shape.dimensions).unwrap();
        prop_assert_eq!(walk(&rebuilt, 0, usize::MAX), offsets);
    }

    #[test]
    fn a_layout_is_refused_exactly_when_it_leaves_the_buffer(
        model in models(),
        len in 0..600isize,
    ) {
        let outcome = model.build().unwrap().check_within(len as u64);
        prop_assert_eq!(outcome.is_ok(), model.offsets().iter().all(|at| (0..len).contains(at)));
        if outcome.is_err() {
            let message = refusal(outcome);
            // An entry that is named is the caller's, and is at fault.
            if message.contains("entry") {
                let (at, size) = model.pieces[numbers(&message)[0] as usize];
                prop_assert!(size > 0 && (at < 0 || at + size as isize > len), "{}", message);
            }
        }
    }

    #[test]
    fn a_layout_is_refused_exactly_when_it_overlaps(model in models()) {
        let (outcome, offsets) = (model.build().unwrap().check_disjoint(), model.offsets());
        prop_assert_eq!(
            outcome.is_ok(),
            offsets.iter().collect::<BTreeSet<_>>().len() == offsets.len()
        );
        if outcome.is_err() {
            let message = refusal(outcome);
            if message.contains("entries") {
                let [one, other, byte] = numbers(&message)[..] else { panic!("{message}") };
                let covers = |entry: isize| {
                    model
                        .pieces
                        .get(entry as usize)
                        .is_some_and(|&(at, len)| (at..at + len as isize).contains(&byte))
                };
                prop_assert!(one < other && covers(one) && covers(other), "{}", message);
            }
        }
    }

    #[test]
    fn a_subarray_is_its_elements_in_row_major_order(
        sides in vec((0..4usize, 0..4usize, 0..3usize), 0..5),
    ) {
        let shape: Vec<_> = sides.iter().map(|(before, len, after)| before + len + after).collect();
        let ranges: Vec<_> = sides.iter().map(|&(before, len, _)| before..before + len).collect();
        let elements = shape.iter().zip(&ranges).fold(vec![0], |outer, (side, range)| {
            outer.iter().flat_map(|at| range.clone().map(move |index| at * side + index)).collect()
        });
        let wanted: Vec<_> =
            elements.iter().flat_map(|&at| at as isize * 3..at as isize * 3 + 3).collect();
        prop_assert_eq!(
            walk(&Layout::subarray::<[u8; 3]>(&shape, &ranges).unwrap(), 0, usize::MAX),
            wanted
        );
    }

    #[test]
    fn extreme_numbers_are_refused_or_right(
        pieces in vec((signed_extreme(), extreme()), 0..3),
        repeats in vec((extreme(), signed_extreme()), 0..3),
        sizes in vec(extreme(), 3),
    ) {
        let parts: Vec<_> =
            pieces.iter().map(|&(at, end)| Piece { offset: at as i64, end: end as u64 }).collect();
        let by: Vec<_> = repeats
            .iter()
            .map(|&(count, stride)| Dimension { count: count as u64, stride: stride as i64 })
            .collect();
        let bytes = pieces.iter().map(|piece| piece.1 as u128).sum::<u128>();
        let bytes =
            repeats.iter().fold(bytes, |bytes, repeat| bytes.saturating_mul(repeat.0 as u128));
        let modelled = Model { pieces, repeats: repeats.clone() }.build();
        prop_assert!(modelled.as_ref().map_or(true, |layout| layout.bytes() as u128 == bytes));
        let built = [
            modelled,
            Layout::from_parts(&parts, &by),
            Layout::strided(sizes[0], sizes[1], &repeats),
            Layout::pages(sizes[0], [sizes[1], sizes[2]]),
            Layout::ranges([sizes[0]..sizes[1], sizes[1]..sizes[2]]),
            Layout::subarray::<u64>(&sizes[..2], &[sizes[2]..sizes[0], 0..sizes[1] / 2]),
        ];
        for layout in built.into_iter().flatten() {
            let (extent, last) = (layout.extent(), layout.bytes().saturating_sub(2));
            prop_assert!(
                [0, last / 2, last]
                    .iter()
                    .flat_map(|&skip| walk(&layout, skip, 9))
                    .all(|at| extent.contains(&at))
            );
            prop_assert_eq!(
                layout.check_within(sizes[2] as u64).is_ok(),
                extent.start >= 0 && extent.end as usize <= sizes[2]
            );
            // Only that it answers, without spelling out a vast layout.
            if let Err(error) = layout.check_disjoint() {
                prop_assert_eq!(error.kind(), ErrorKind::InvalidLayout);
            }
        }
    }
}

#[test]
fn the_constructors_agree_with_pieces() {
    let bytes = |layout: Result<Layout>| walk(&layout.unwrap(), 0, usize::MAX);
    assert_eq!(bytes(Layout::pages(2, [3, 0])), [6, 7, 0, 1]);
    assert_eq!(bytes(Layout::ranges([6..8, 3..3, 0..1])), [6, 7, 0]);
    assert_eq!(bytes(Layout::strided(20, 1, &[(2, -10), (3, 2)])), [20, 22, 24, 10, 12, 14]);
    assert_eq!(
        Layout::subarray::<u32>(&[9, 4, 5], &[2..7, 0..4, 0..5]).unwrap().as_contiguous(),
        Some(160)
    );
}

#[test]
fn a_refusal_names_what_is_at_fault() {
    let pages = Layout::pages(10, [4, 9, 1, 9]).unwrap();
    let gapped = Layout::ranges([0..0, 0..4, 7..7, 2..30]).unwrap();
    let rows = Layout::strided(0, 8, &[(3, 100), (4, 16)]).unwrap();
    let backwards = std::ops::Range { start: 5, end: 4 };
    for (message, wanted) in [
        (refusal(pages.check_within(99)), "entry 1 covers bytes 90..100, but the buffer has 99"),
        (refusal(pages.check_disjoint()), "entries 1 and 3 both cover byte 90"),
        (refusal(gapped.check_within(29)), "entry 3 covers bytes 2..30"),
        (refusal(gapped.check_disjoint()), "entries 1 and 3 both cover byte 2"),
        (refusal(rows.check_within(255)), "the dimension of count 3 and stride 100 covers"),
        (refusal(rows.check_within(55)), "the dimension of count 4 and stride 16 covers"),
        (refusal(rows.repeat(5, 7).unwrap().check_disjoint()), "count 5 and stride 7 overlaps"),
        (refusal(rows.repeat(2, 220).unwrap().check_disjoint()), "count 2 and stride 220 overlaps"),
        (refusal(Layout::ranges([0..1, backwards])), "entry 1 ends before it starts"),
        (refusal(Layout::pages(4096, [0, 1, usize::MAX])), "entry 2 "),
        (refusal(Layout::pages(1 << 60, [0, 2])), "entry 1 "),
        (refusal(Layout::pages(1 << 55, 0..usize::MAX)), "entry 64 "),
        (refusal(Layout::strided(0, 1, &[(2, 9), (usize::MAX, 2)])), "dimension 1 "),
        (refusal(Layout::subarray::<u8>(&[4, 4], &[0..4, 2..5])), "range 1 is 2..5, outside 0..4"),
        (refusal(Layout::subarray::<u8>(&[4], &[0..4, 0..1])), "1 dimensions but 2 ranges"),
    ] {
        assert!(message.contains(wanted), "{message:?} lacks {wanted:?}");
    }
}

#[test]
fn an_entry_is_not_blamed_for_the_repeats_merged_into_it() {
    let merged = Layout::pieces([(0, 8)]).and_then(|it| it.repeat(4, 8)).unwrap();
    let message = refusal(merged.check_within(8));
    assert!(message.contains("dimension covers bytes 0..32"), "{message}");
}

#[test]
fn vast_layouts_are_checked_without_listing_their_runs() {
    let arrays = Layout::pieces([(0, 8), (1 << 50, 4)]).unwrap().repeat(1 << 40, 8).unwrap();
    arrays.check_disjoint().unwrap();
    let woven = Layout::strided(0, 1, &[(1 << 30, 100), (2, 3), (3, 2)]).unwrap();
    woven.check_disjoint().unwrap();
    let knotted = Layout::strided(0, 1, &[(2, 5), (1 << 40, 4)]).unwrap();
    assert!(refusal(knotted.check_disjoint()).contains("too many to check"));
}

#[test]
fn page_numbers_beyond_32_bits_keep_their_place() {
    for far in [(1 << 32) - 2, (1 << 32) - 1, 1 << 32, (1 << 32) + 7] {
        let layout = Layout::pages(2, [7, far, 3]).unwrap();
        let far = 2 * far as isize;
        assert_eq!(walk(&layout, 0, usize::MAX), [14, 15, far, far + 1, 6, 7]);
        assert_eq!(layout.extent(), 6..far + 2);
        layout.check_disjoint().unwrap();
    }
}
