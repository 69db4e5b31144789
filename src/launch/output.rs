//! Carries the ranks' output to the launcher's own, or into memory.
//!
//! It has a thread to itself, so that a slow reader delays neither signals nor the timeout.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::mailbox::Mailbox;
use super::merge::Merger;
use crate::boot::socket::poll_until;

const STDOUT: usize = 0;
const STDERR: usize = 1;

/// What a job printed, where it was captured.
#[derive(Clone, Debug, Default)]
pub(super) struct Captured {
    /// Standard output and standard error, each by rank.
    pub streams: [Vec<Vec<u8>>; 2],
    /// The launcher's own reports.
    pub notes: String,
    /// Why output was lost, other than that its reader left.
    pub fault: Option<Errno>,
}

enum Letter {
    Note(String),
    Finish,
}

pub(super) struct Output {
    mailbox: Arc<Mailbox<Letter>>,
    result: mpsc::Receiver<Captured>,
}

impl Output {
    /// Starts reading `pipes`: each rank's standard output and standard error.
    pub(super) fn start(pipes: Vec<[OwnedFd; 2]>, capture: bool, tagged: bool) -> io::Result<Self> {
        let ranks = pipes.len();
        let mut pump = Pump {
            pipes: Vec::new(),
            mergers: [Merger::new(ranks, tagged), Merger::new(ranks, tagged)],
            captured: Captured::default(),
            capture,
            buffer: vec![0; 64 << 10],
        };
        pump.captured.streams.fill(vec![Vec::new(); ranks]);
        for (rank, pair) in pipes.into_iter().enumerate() {
            for (stream, fd) in pair.into_iter().enumerate() {
                rustix::io::ioctl_fionbio(&fd, true)?;
                pump.pipes.push(Pipe { fd: Some(fd), rank, stream });
            }
        }
        let mailbox = Mailbox::new()?;
        let theirs = Arc::clone(&mailbox);
        let thread = std::thread::Builder::new().name("rankwire-output".to_owned());
        let (done, result) = mpsc::channel();
        thread.spawn(move || done.send(pump.run(&theirs)))?;
        Ok(Self { mailbox, result })
    }

    /// Prints a report of the launcher's on standard error, between the ranks' lines.
    pub(super) fn note(&self, text: &str) {
        self.mailbox.post(Letter::Note(format!("rankwire: {text}\n")));
    }

    /// Passes on what is still in the pipes, for use once the ranks are gone. If that takes longer
    /// than `patience`, because nobody reads it, the thread is left to itself.
    pub(super) fn finish(self, patience: Duration) -> Captured {
        self.mailbox.post(Letter::Finish);
        self.result.recv_timeout(patience).unwrap_or_default()
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        self.mailbox.post(Letter::Finish);
    }
}

struct Pipe {
    fd: Option<OwnedFd>,
    rank: usize,
    stream: usize,
}

struct Pump {
    pipes: Vec<Pipe>,
    mergers: [Merger; 2],
    captured: Captured,
    capture: bool,
    buffer: Vec<u8>,
}

impl Pump {
    fn run(mut self, mailbox: &Mailbox<Letter>) -> Captured {
        loop {
            let due = self.flush();
            let mut watched = Vec::new();
            let mut fds = vec![PollFd::new(mailbox, PollFlags::IN)];
            for (index, Pipe { fd, rank, stream }) in self.pipes.iter().enumerate() {
                if let Some(fd) = fd.as_ref().filter(|_| self.mergers[*stream].has_room(*rank)) {
                    watched.push(index);
                    fds.push(PollFd::new(fd, PollFlags::IN));
                }
            }
            // After a failed poll nothing counts as ready, and the next pass tries again.
            let _ = poll_until(&mut fds, due);
            let mut ready = fds[1..].iter().map(|fd| !fd.revents().is_empty());
            watched.retain(|_| ready.next() == Some(true));
            for index in watched {
                self.read(index);
            }
            for letter in mailbox.take() {
                match letter {
                    Letter::Note(text) => self.note(&text),
                    Letter::Finish => return self.finish(),
                }
            }
        }
    }

    /// Reads from one pipe once, and returns whether that gave anything.
    fn read(&mut self, index: usize) -> bool {
        let Pipe { fd: Some(ref fd), rank, stream } = self.pipes[index] else { return false };
        match rustix::io::read(fd, &mut self.buffer[..]) {
            Ok(count @ 1..) => {
                let bytes = &self.buffer[..count];
                if self.capture {
                    self.captured.streams[stream][rank].extend_from_slice(bytes);
                } else {
                    self.mergers[stream].push(rank, bytes, Instant::now());
                }
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(0) | Err(_) => self.close(index),
        }
        false
    }

    fn close(&mut self, index: usize) {
        let pipe = &mut self.pipes[index];
        pipe.fd = None;
        self.mergers[pipe.stream].close(pipe.rank);
    }

    /// Shows what can be shown, and returns when to come back for the rest.
    fn flush(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for stream in [STDOUT, STDERR] {
            let mut bytes = Vec::new();
            self.mergers[stream].drain(now, &mut bytes);
            self.write(stream, &bytes);
        }
        self.mergers.iter().filter_map(|merger| merger.next_due(now)).min()
    }

    fn write(&mut self, stream: usize, bytes: &[u8]) {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let Err(error) = write_all([stdout.as_fd(), stderr.as_fd()][stream], bytes) else { return };
        // Closing the pipes passes the fault on to the ranks, as in `rankwire run … | head`.
        for index in 0..self.pipes.len() {
            if self.pipes[index].stream == stream {
                self.close(index);
            }
        }
        if error != Errno::PIPE {
            self.captured.fault.get_or_insert(error);
        }
    }

    fn note(&mut self, text: &str) {
        if self.capture {
            self.captured.notes.push_str(text);
            return;
        }
        let mut bytes = Vec::new();
        self.mergers[STDERR].drain(Instant::now(), &mut bytes);
        self.mergers[STDERR].break_line(&mut bytes);
        bytes.extend_from_slice(text.as_bytes());
        self.write(STDERR, &bytes);
    }

    fn finish(mut self) -> Captured {
        // Enough for the largest pipe; a writer that could not be killed must not keep us here.
        const READS: usize = 16;
        for index in 0..self.pipes.len() {
            for _ in 0..READS {
                if !self.read(index) {
                    break;
                }
            }
            self.close(index);
        }
        self.flush();
        self.captured
    }
}

/// Writes to a descriptor that another program may have made non-blocking.
fn write_all(fd: BorrowedFd<'_>, mut bytes: &[u8]) -> rustix::io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::write(fd, bytes) {
            Ok(count) => bytes = &bytes[count..],
            Err(Errno::AGAIN | Errno::INTR) => {
                let _ = poll_until(&mut [PollFd::new(&fd, PollFlags::OUT)], None);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
