//! The channel over which `rankwire run` asks a rank what it is waiting for.
//!
//! It is a packet socket with one [`Line`] in each packet. The launcher sends `cmd=ask round=N`,
//! and the rank answers with its [`State`]. Unasked, a rank may say `cmd=blame peer=R`.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::line::Line;
use super::{socket, threads};

/// Holds `DESCRIPTOR:INODE` of the rank's end. The inode exposes a number that was reused.
pub(crate) const VARIABLE: &str = "RANKWIRE_INTERNAL_SUPERVISOR";
/// The most entries of each list that are sent or read.
pub(crate) const LISTED: usize = 16;

/// What the engine is doing at one moment.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    /// Changes whenever anything moves, or a call begins or ends.
    pub activity: u64,
    /// Some transfer, copy, frame or device work can still advance by itself.
    pub in_flight: bool,
    /// Threads now inside a waiting call with no deadline.
    pub blocked_threads: usize,
    /// The names of those calls, such as "recv" and "barrier".
    pub calls: Vec<&'static str>,
    /// Unmatched sends, receives and probes; at most 16.
    pub waiting: Vec<Envelope>,
    /// Messages that have arrived but were not received; at most 16.
    pub unmatched: Vec<Envelope>,
}

/// An operation or a message, as far as matching sees it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Envelope {
    /// "send", "recv", "probe" or "message".
    pub what: &'static str,
    /// A world rank; `None` is any.
    pub peer: Option<u32>,
    /// `None` is any.
    pub tag: Option<u32>,
    /// The communicator: 0 is the world, and an odd one carries a collective's own traffic.
    pub context: u64,
    pub bytes: u64,
    /// The name of that collective, if this rank has started it.
    pub part_of: String,
}

impl Envelope {
    fn encode(&self) -> String {
        let any = |number: Option<u32>| number.map_or("*".to_owned(), |number| number.to_string());
        let Self { what, peer, tag, context, bytes, ref part_of } = *self;
        format!("{what}:{}:{}:{context}:{bytes}:{part_of}", any(peer), any(tag))
    }

    fn decode(text: &str) -> Option<Self> {
        let any = |text: &str| if text == "*" { Some(None) } else { text.parse().ok().map(Some) };
        let [what, peer, tag, context, bytes, ref rest @ ..] =
            text.split(':').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            what: ["send", "recv", "probe", "message"].into_iter().find(|&known| known == what)?,
            peer: any(peer)?,
            tag: any(tag)?,
            context: context.parse().ok()?,
            bytes: bytes.parse().ok()?,
            part_of: rest.concat(),
        })
    }
}

/// A rank's answer to the launcher.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct State {
    /// The question that this answers.
    pub round: u64,
    pub activity: u64,
    pub in_flight: bool,
    /// The calls in which threads are blocked; empty if none is.
    pub calls: Vec<String>,
    /// The program's threads that are not blocked in rankwire.
    pub free_threads: usize,
    pub waiting: Vec<Envelope>,
    pub unmatched: Vec<Envelope>,
}

impl State {
    fn of(snapshot: Snapshot, round: u64) -> Self {
        let Snapshot { activity, in_flight, blocked_threads, calls, waiting, unmatched } = snapshot;
        let names = calls.into_iter().chain(std::iter::repeat("wait")).take(blocked_threads);
        // Where threads cannot be counted, assume that one of them could send.
        let free_threads =
            threads::count_own().map_or(1, |own| own.saturating_sub(blocked_threads));
        let calls = names.map(|name| name.replace([' ', ','], "_")).collect();
        Self { round, activity, in_flight, calls, free_threads, waiting, unmatched }
    }

    fn encode(&self) -> String {
        let list = |envelopes: &[Envelope]| {
            envelopes.iter().take(LISTED).map(Envelope::encode).collect::<Vec<_>>().join(",")
        };
        format!(
            "cmd=state round={} activity={} in_flight={} calls={} free={} waiting={} unmatched={}",
            self.round,
            self.activity,
            self.in_flight,
            self.calls[..self.calls.len().min(LISTED)].join(","),
            self.free_threads,
            list(&self.waiting),
            list(&self.unmatched),
        )
    }

    pub(crate) fn decode(line: &Line) -> Option<Self> {
        let list = |key| line.list(key).take(LISTED);
        Some(Self {
            round: line.number("round")?,
            activity: line.number("activity")?,
            in_flight: line.number("in_flight")?,
            calls: list("calls").map(str::to_owned).collect(),
            free_threads: line.number("free")?,
            waiting: list("waiting").map(Envelope::decode).collect::<Option<_>>()?,
            unmatched: list("unmatched").map(Envelope::decode).collect::<Option<_>>()?,
        })
    }
}

fn channel() -> Option<&'static OwnedFd> {
    static CHANNEL: OnceLock<Option<OwnedFd>> = OnceLock::new();
    let open = || {
        let value = std::env::var(VARIABLE).ok()?;
        let (number, inode) = value.split_once(':')?;
        socket::inherited(number.parse().ok()?, |stat| stat.st_ino.to_string() == inode)
    };
    CHANNEL.get_or_init(open).as_ref()
}

/// A rank's end of the channel.
pub(crate) struct Supervisor {
    channel: &'static OwnedFd,
}

impl Supervisor {
    /// The channel, if `rankwire run` started this process.
    pub(crate) fn connect() -> Option<Self> {
        channel().map(|channel| Self { channel })
    }

    /// Answers the launcher's latest question, if there is one. Never blocks.
    pub(crate) fn tick(&mut self, snapshot: impl FnOnce() -> Snapshot) {
        let mut buffer = [0; 64];
        let mut asked = None;
        while let Ok(Some(packet)) = socket::try_recv(self.channel, &mut buffer) {
            asked = Line::new(packet).number("round");
        }
        if let Some(round) = asked {
            // The launcher takes a lost answer to mean "not stalled", and asks again.
            let _ =
                socket::try_send(self.channel, State::of(snapshot(), round).encode().as_bytes());
        }
    }
}

/// Tells the launcher that a request failed because world rank `peer` died or left. Should this
/// rank now fail and exit before `peer` does, `peer` is still the one that is named. Never blocks.
pub(crate) fn blame(peer: u32) {
    static SAID: AtomicBool = AtomicBool::new(false);
    if let Some(channel) = channel().filter(|_| !SAID.swap(true, Ordering::Relaxed)) {
        // Without this hint the launcher goes by the order of the exits.
        let _ = socket::try_send(channel, format!("cmd=blame peer={peer}").as_bytes());
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn envelopes() -> impl Strategy<Value = Vec<Envelope>> {
        let what = prop::sample::select(vec!["send", "recv", "probe", "message"]);
        let one = (what, any::<(Option<u32>, Option<u32>, u64, u64)>(), "[a-z_]{0,14}").prop_map(
            |(what, (peer, tag, context, bytes), part_of)| Envelope {
                what,
                peer,
                tag,
                context,
                bytes,
                part_of,
            },
        );
        prop::collection::vec(one, 0..=LISTED)
    }

    #[test]
    fn no_list_is_read_past_its_limit() {
        let list = ["send:1:2:0:8:"; LISTED + 1].join(",");
        let lists = format!("calls={list} waiting={list} unmatched={list}");
        let packet = format!("cmd=state round=1 activity=2 in_flight=false free=0 {lists}");
        let state = State::decode(&Line::new(packet.as_bytes())).unwrap();
        assert_eq!([state.calls.len(), state.waiting.len(), state.unmatched.len()], [LISTED; 3]);
    }

    proptest! {
        #[test]
        fn a_state_reads_back_and_survives_damage(
            (round, activity, in_flight, free_threads) in any::<(u64, u64, bool, usize)>(),
            calls in prop::collection::vec("[a-z_]{1,12}", 0..4),
            waiting in envelopes(),
            unmatched in envelopes(),
            (at, byte) in any::<(prop::sample::Index, u8)>(),
        ) {
            let state = State { round, activity, in_flight, calls, free_threads, waiting, unmatched };
            let mut packet = state.encode().into_bytes();
            prop_assert_eq!(State::decode(&Line::new(&packet)), Some(state));
            *at.get_mut(&mut packet) = byte;
            if let Some(damaged) = State::decode(&Line::new(&packet)) {
                prop_assert!(damaged.waiting.len() <= LISTED);
            }
        }
    }
}
