//! Carries terminal input to rank 0, which may not read the terminal from its own process group.

use std::io::{self, Stdin};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

pub(super) struct Keyboard {
    terminal: Stdin,
    pipe: OwnedFd,
    typed: Vec<u8>,
}

impl Keyboard {
    pub(super) fn new(pipe: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&pipe, true)?;
        Ok(Self { terminal: io::stdin(), pipe, typed: Vec::new() })
    }

    /// Reading the terminal from the background would stop the launcher.
    fn in_background(&self) -> bool {
        // SAFETY: neither call takes a pointer.
        let (foreground, ours) =
            unsafe { (libc::tcgetpgrp(self.terminal.as_raw_fd()), libc::getpgrp()) };
        foreground > 0 && foreground != ours
    }

    /// What to wait for, or else when to look again: no signal tells of a shell's `fg`.
    pub(super) fn interest(&self) -> Result<PollFd<'_>, Instant> {
        if !self.typed.is_empty() {
            Ok(PollFd::new(&self.pipe, PollFlags::OUT))
        } else if self.in_background() {
            Err(Instant::now() + Duration::from_millis(500))
        } else {
            Ok(PollFd::new(&self.terminal, PollFlags::IN))
        }
    }

    /// Acts on the readiness of [`interest`](Self::interest). Returns whether input goes on.
    pub(super) fn advance(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let moved = if !self.typed.is_empty() {
            rustix::io::write(&self.pipe, &self.typed)
                .inspect(|&count| drop(self.typed.drain(..count)))
        } else if self.in_background() {
            return true;
        } else {
            let read = rustix::io::read(&self.terminal, &mut buffer);
            read.inspect(|&count| self.typed.extend_from_slice(&buffer[..count]))
        };
        matches!(moved, Ok(1..) | Err(Errno::AGAIN | Errno::INTR))
    }
}
