//! Catches the launcher's signals for as long as a job runs.

use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, MutexGuard, OnceLock, TryLockError};

use rustix::process::Signal;

const CAUGHT: [Signal; 8] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::TSTP,
    Signal::CONT,
];

/// The handler writes each signal's number into the second socket. Never closed, since a handler
/// may still be running on another thread when the job ends.
static QUEUE: OnceLock<(UnixStream, UnixStream)> = OnceLock::new();

extern "C" fn enqueue(number: libc::c_int) {
    if let Some((_, writer)) = QUEUE.get() {
        // SAFETY: `write` is async-signal-safe and reads one live byte; errno is this thread's.
        unsafe {
            let errno = *libc::__errno_location();
            libc::write(writer.as_raw_fd(), [number as u8].as_ptr().cast(), 1);
            *libc::__errno_location() = errno;
        }
    }
}

/// Sets the action for `signal`, if one is given, and returns the action it had.
fn swap_action(signal: Signal, action: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: all-zero is a valid `sigaction`. A new action is either one that the kernel returned
    // earlier or `enqueue`, which is async-signal-safe.
    unsafe {
        let mut old = std::mem::zeroed();
        libc::sigaction(signal.as_raw(), action.map_or(std::ptr::null(), |new| new), &mut old);
        old
    }
}

/// The caught signals. Dropping it puts the former handlers back.
pub(super) struct Signals {
    reader: &'static UnixStream,
    former: Vec<(Signal, libc::sigaction)>,
    _only_one: MutexGuard<'static, ()>,
}

impl Signals {
    pub(super) fn catch() -> io::Result<Self> {
        static ONLY_ONE: Mutex<()> = Mutex::new(());
        let only_one = match ONLY_ONE.try_lock() {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(guard)) => guard.into_inner(),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("another job of this process is in the foreground"));
            }
        };
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let (reader, _) = QUEUE.get_or_init(|| (reader, writer));
        let mut signals = Self { reader, former: Vec::new(), _only_one: only_one };
        while signals.next().is_some() {}
        for signal in CAUGHT {
            let former = swap_action(signal, None);
            let under_nohup = signal == Signal::HUP && former.sa_sigaction == libc::SIG_IGN;
            if !under_nohup {
                let mut action = former;
                action.sa_sigaction = enqueue as extern "C" fn(libc::c_int) as libc::sighandler_t;
                action.sa_flags = libc::SA_RESTART;
                swap_action(signal, Some(&action));
                signals.former.push((signal, former));
            }
        }
        Ok(signals)
    }

    pub(super) fn next(&mut self) -> Option<Signal> {
        let mut number = [0];
        self.reader.read_exact(&mut number).ok()?;
        Signal::from_named_raw(number[0].into())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for (signal, action) in &self.former {
            swap_action(*signal, Some(action));
        }
    }
}

/// Makes sure that exits can be waited for: an ignored SIGCHLD is inherited, and discards them.
pub(super) fn keep_exit_statuses() {
    let mut action = swap_action(Signal::CHILD, None);
    if action.sa_sigaction == libc::SIG_IGN {
        action.sa_sigaction = libc::SIG_DFL;
        swap_action(Signal::CHILD, Some(&action));
    }
}

/// "SIGSEGV", or "signal 40" for one without a well-known name.
pub(super) fn name(number: i32) -> String {
    let name = match number {
        libc::SIGHUP => "SIGHUP",
        libc::SIGINT => "SIGINT",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGTRAP => "SIGTRAP",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        libc::SIGUSR1 => "SIGUSR1",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGUSR2 => "SIGUSR2",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGALRM => "SIGALRM",
        libc::SIGTERM => "SIGTERM",
        _ => return format!("signal {number}"),
    };
    name.to_owned()
}
