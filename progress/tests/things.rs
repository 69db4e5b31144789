//! The table and its ready queue, driven by things that follow a script.

use rankwire_progress::{Id, Owner, Step, Thing, Things, run};

/// Does one act at each poll, and is done when none is left.
struct Actor {
    name: char,
    script: &'static [Act],
}

#[derive(Clone, Copy)]
enum Act {
    Wait,
    FollowUp,
    Fail,
    /// Each of these does what it says, and then waits.
    WakeSelf,
    Spawn(char),
    /// Wakes itself, and is done all the same.
    WakeSelfAndEnd,
}

impl Thing for Actor {
    type Signal = u32;
    type Error = char;
}

#[derive(Default)]
struct Stage {
    things: Things<Actor>,
    polls: Vec<(char, Option<u32>)>,
    ids: Vec<Id>,
    /// Who failed, and how many things were alive at the time.
    failures: Vec<(char, usize)>,
}

impl Stage {
    fn spawn(&mut self, name: char, script: &'static [Act]) -> Id {
        self.things.spawn(Actor { name, script })
    }

    /// Polls all that is ready, and says what was polled with which signal.
    fn play(&mut self) -> &[(char, Option<u32>)] {
        self.polls.clear();
        self.ids.clear();
        run(self, usize::MAX);
        &self.polls
    }
}

impl Owner<Actor> for Stage {
    fn things(&mut self) -> &mut Things<Actor> {
        &mut self.things
    }

    fn poll(&mut self, id: Id, Actor { name, script }: Actor, signal: Option<u32>) -> Step<Actor> {
        assert!(self.things.get(id).is_none(), "a thing is in the table during its own poll");
        self.polls.push((name, signal));
        self.ids.push(id);
        let Some((&act, script)) = script.split_first() else { return Step::Done };
        match act {
            Act::Wait => {}
            Act::FollowUp => return Step::Next(Actor { name, script }),
            Act::Fail => return Step::Failed(name),
            Act::WakeSelf => self.things.wake(id, 7).unwrap(),
            Act::Spawn(child) => _ = self.spawn(child, &[]),
            Act::WakeSelfAndEnd => {
                self.things.wake(id, 7).unwrap();
                return Step::Done;
            }
        }
        Step::Wait(Actor { name, script })
    }

    fn failed(&mut self, name: char) {
        self.failures.push((name, self.things.len()));
    }
}

#[test]
fn things_are_polled_once_when_spawned_and_then_in_the_order_woken() {
    let mut stage = Stage::default();
    let [a, _, c] = ['a', 'b', 'c'].map(|name| stage.spawn(name, &[Act::Wait]));
    assert_eq!(stage.play(), [('a', None), ('b', None), ('c', None)]);
    assert!(!stage.things.has_ready() && stage.play().is_empty());
    stage.things.wake(c, 1).unwrap();
    stage.things.wake(a, 2).unwrap();
    assert_eq!(stage.play(), [('c', Some(1)), ('a', Some(2))]);
    assert_eq!(stage.things.iter().map(|(_, actor)| actor.name).collect::<String>(), "b");
}

#[test]
fn the_budget_bounds_a_run_and_the_rest_keeps_its_order() {
    let mut stage = Stage::default();
    "abcde".chars().for_each(|name| _ = stage.spawn(name, &[]));
    assert_eq!([0, 2].map(|budget| run(&mut stage, budget)), [0, 2]);
    assert_eq!(stage.things.len(), 3);
    assert_eq!(run(&mut stage, 9), 3);
    assert_eq!(stage.polls.iter().map(|poll| poll.0).collect::<String>(), "abcde");
}

#[test]
fn a_stale_or_made_up_id_names_nothing() {
    let mut stage = Stage::default();
    let old = stage.spawn('a', &[]);
    stage.play();
    assert_eq!(stage.things.wake(old, 1), Err(1));
    // The next generation of a vacant entry is no thing yet.
    assert_eq!(stage.things.wake(Id::from_bits(old.to_bits() + (1 << 32)), 1), Err(1));
    let new = stage.spawn('b', &[Act::Wait]);
    stage.play();
    for id in [old, Id::from_bits(u64::MAX), Id::from_bits(1)] {
        assert!(stage.things.get(id).is_none());
        assert_eq!(stage.things.wake(id, 2), Err(2));
    }
    assert_eq!(stage.things.wake(Id::from_bits(new.to_bits()), 3), Ok(()));
    assert_eq!(stage.play(), [('b', Some(3))]);
}

#[test]
fn a_second_signal_is_given_back_until_the_first_is_taken() {
    let mut stage = Stage::default();
    let id = stage.spawn('a', &[Act::Wait]);
    assert_eq!([1, 2].map(|signal| stage.things.wake(id, signal)), [Ok(()), Err(2)]);
    assert_eq!(stage.play(), [('a', Some(1))]);
    assert_eq!(stage.things.wake(id, 2), Ok(()));
}

#[test]
fn what_a_poll_wakes_or_spawns_goes_behind_what_is_ready() {
    let mut stage = Stage::default();
    stage.spawn('a', &[Act::WakeSelf]);
    stage.spawn('b', &[Act::Spawn('c')]);
    assert_eq!(stage.play(), [('a', None), ('b', None), ('a', Some(7)), ('c', None)]);
}

#[test]
fn a_wake_that_its_thing_did_not_live_to_see_reaches_no_other() {
    let mut stage = Stage::default();
    stage.spawn('a', &[Act::WakeSelfAndEnd]);
    stage.spawn('b', &[Act::Spawn('c')]);
    assert_eq!(stage.play(), [('a', None), ('b', None), ('c', None)]);
}

#[test]
fn a_follow_up_is_polled_at_once_under_the_same_id_with_no_signal() {
    let mut stage = Stage::default();
    let id = stage.spawn('a', &[Act::Wait, Act::FollowUp, Act::FollowUp, Act::Wait]);
    stage.play();
    stage.things.wake(id, 1).unwrap();
    let other = stage.spawn('b', &[]);
    assert_eq!(stage.play(), [('a', Some(1)), ('a', None), ('a', None), ('b', None)]);
    assert_eq!(stage.ids, [id, id, id, other]);
    assert_eq!(stage.things.wake(id, 2), Ok(()));
}

#[test]
fn a_failure_is_reported_once_its_thing_is_gone_and_stops_no_other() {
    let mut stage = Stage::default();
    let id = stage.spawn('a', &[Act::FollowUp, Act::Fail]);
    stage.spawn('b', &[]);
    assert_eq!(stage.play().last(), Some(&('b', None)));
    assert_eq!(stage.failures, [('a', 1)]);
    assert!(stage.things.is_empty() && stage.things.wake(id, 1).is_err());
}

#[test]
fn nothing_allocates_once_the_table_has_grown() {
    let mut stage = Stage::default();
    let mut round = || {
        let script = &[Act::Wait, Act::FollowUp, Act::Spawn('b')];
        let ids = ['a'; 100].map(|name| stage.spawn(name, script));
        for signal in 0..2 {
            stage.play();
            ids.iter().for_each(|&id| stage.things.wake(id, signal).unwrap());
        }
        stage.play();
        assert!(stage.things.is_empty());
    };
    assert!(allocation_counter::measure(&mut round).count_total > 0);
    assert_eq!(allocation_counter::measure(|| (0..50).for_each(|_| round())).count_total, 0);
}
