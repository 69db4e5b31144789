//! Makes sure that no process of a job outlives its launcher.
//!
//! Each rank leads a process group, and everything it starts inherits a mark in its environment,
//! by which processes that left the group are found. The launcher kills both kinds when the job
//! ends. Should it be killed first, a forked guardian sees its socket close and does the same.

use std::ffi::CStr;
use std::io::{self, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, kill_process_group, waitpid};

pub(super) struct Guardian {
    pid: Pid,
    socket: UnixStream,
    mark: String,
    groups: Vec<Pid>,
}

impl Guardian {
    /// Forks the guardian of a job of `ranks` ranks.
    pub(super) fn start(ranks: usize) -> io::Result<Self> {
        let mark = format!("RANKWIRE_INTERNAL_JOB_{}", hex::encode(crate::boot::random::<8>()?));
        let (socket, theirs) = UnixStream::pair()?;
        let mut groups = vec![None; ranks];
        // SAFETY: the child runs only `guard`, which makes system calls but neither allocates nor
        // takes a lock, and never returns.
        match unsafe { libc::fork() } {
            0 => guard(&theirs, &mut groups, mark.as_bytes()),
            raw => {
                let pid = Pid::from_raw(raw.max(0)).ok_or_else(io::Error::last_os_error)?;
                // Out of the launcher's group, it survives a SIGKILL sent to that whole group.
                let guardian = Self { pid, socket, mark, groups: Vec::new() };
                rustix::process::setpgid(Some(pid), Some(pid))?;
                Ok(guardian)
            }
        }
    }

    /// The name of the variable that marks the job's processes.
    pub(super) fn mark(&self) -> &str {
        &self.mark
    }

    /// Takes charge of a child that leads its own group. The child is reaped only on drop, so
    /// that the group's id cannot pass to a stranger.
    pub(super) fn adopt(&mut self, leader: Pid) {
        self.groups.push(leader);
        // If the guardian was killed, the launcher still cleans up by itself.
        let pid = leader.as_raw_nonzero().get().to_ne_bytes();
        let deadline = crate::boot::socket::deadline_after(std::time::Duration::from_secs(1));
        let _ = crate::boot::socket::send_all(&self.socket, &pid, deadline);
    }

    /// Sends `signal` to every rank's group.
    pub(super) fn signal(&self, signal: Signal) {
        for &leader in &self.groups {
            // A rank may have moved to another group, and an empty group is no fault.
            if rustix::process::getpgid(Some(leader)).is_ok_and(|group| group != leader) {
                let _ = kill_process(leader, signal);
            }
            let _ = kill_process_group(leader, signal);
        }
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        kill_marked(self.mark.as_bytes());
        let _ = kill_process(self.pid, Signal::KILL);
        for &child in self.groups.iter().chain([&self.pid]) {
            let _ = retry_on_intr(|| waitpid(Some(child), WaitOptions::empty()));
        }
    }
}

/// The guardian's whole life. It was forked from a process with threads, so it must not allocate.
fn guard(mut socket: &UnixStream, groups: &mut [Option<Pid>], mark: &[u8]) -> ! {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes the set before `sigprocmask` reads it.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), std::ptr::null_mut());
    }
    // A name without "rankwire" in it, so that killing the launcher by name spares the guardian.
    let _ = rustix::thread::set_name(c"rank-guardian");
    for_each_number(c"/proc/self/fd", |directory, fd| {
        if fd != socket.as_raw_fd() && fd != directory.as_raw_fd() {
            // SAFETY: the owners of these descriptors never run again in this process.
            unsafe { libc::close(fd) };
        }
    });
    let mut slots = groups.iter_mut();
    let mut pid = [0; 4];
    while socket.read_exact(&mut pid).is_ok() {
        if let Some(slot) = slots.next() {
            *slot = Pid::from_raw(i32::from_ne_bytes(pid));
        }
    }
    for &leader in groups.iter().flatten() {
        let _ = kill_process_group(leader, Signal::KILL);
    }
    kill_marked(mark);
    // SAFETY: `_exit` runs none of the launcher's exit handlers.
    unsafe { libc::_exit(0) }
}

/// Kills every process whose environment holds `mark`, and those that they start meanwhile.
fn kill_marked(mark: &[u8]) {
    const PASSES: usize = 16;
    for _ in 0..PASSES {
        let mut found = false;
        for_each_number(c"/proc", |proc, number| {
            if let Some(pid) = Pid::from_raw(number).filter(|_| is_marked(proc, number, mark)) {
                found |= kill_process(pid, Signal::KILL).is_ok();
            }
        });
        if !found {
            return;
        }
    }
}

fn is_marked(proc: BorrowedFd<'_>, pid: i32, mark: &[u8]) -> bool {
    let mut path = [0; 32];
    let file = write!(&mut path[..], "{pid}/environ").ok().and_then(|()| {
        let path = CStr::from_bytes_until_nul(&path).ok()?;
        rustix::fs::openat(proc, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()
    });
    let Some(file) = file else { return false };
    // How much of the current entry equals the start of `mark`; `None` once it differs.
    let mut matched = Some(0);
    let mut buffer = [0; 8192];
    while let Ok(count @ 1..) = rustix::io::read(&file, &mut buffer) {
        for &byte in &buffer[..count] {
            matched = match matched {
                _ if byte == 0 => Some(0),
                Some(length) if length == mark.len() => return true,
                Some(length) if mark[length] == byte => Some(length + 1),
                _ => None,
            };
        }
    }
    false
}

/// Visits the entries of a directory whose names are numbers, without allocating.
fn for_each_number(path: &CStr, mut visit: impl FnMut(BorrowedFd<'_>, i32)) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(directory) = rustix::fs::open(path, flags, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut entries = RawDir::new(&directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        if let Some(number) = entry.file_name().to_str().ok().and_then(|name| name.parse().ok()) {
            visit(directory.as_fd(), number);
        }
    }
}
