//! How many CPUs a rank really has, and the helper threads that suit them.

use std::fs;

use rustix::process::{Pid, getppid};

use super::place::allowed_cpus;
use super::sysfs::Sysfs;

const MAX_DEFAULT_RAILS: usize = 8;
const MAX_DEFAULT_COPY_THREADS: usize = 4;
const SHELLS: [&str; 7] = ["sh", "ash", "bash", "dash", "ksh", "tcsh", "zsh"];

/// The rails for a rank that shares its host with `ranks_on_host - 1` others.
pub(crate) fn default_rails(ranks_on_host: usize) -> u32 {
    rails(cpus_of_rank(allowed_cpus(None).map_or(1, |cpus| cpus.len()), ranks_on_host))
}

/// The threads that copy for such a rank, its caller included, if it may run on `own` CPUs.
pub(crate) fn default_copy_threads(own: usize, ranks_on_host: usize) -> u32 {
    copy_threads(cpus_of_rank(own, ranks_on_host))
}

/// One CPU is left for the caller.
fn rails(cpus: usize) -> u32 {
    cpus.saturating_sub(1).clamp(1, MAX_DEFAULT_RAILS) as u32
}

/// Half of the CPUs are left for the program's other threads, and may be the same cores anyway.
fn copy_threads(cpus: usize) -> u32 {
    (cpus / 2).clamp(1, MAX_DEFAULT_COPY_THREADS) as u32
}

fn cpus_of_rank(own: usize, ranks_on_host: usize) -> usize {
    let job = launcher().and_then(|pid| allowed_cpus(Some(pid))).map_or(own, |cpus| cpus.len());
    share(own, job, Sysfs::host().cpu_quota(), ranks_on_host)
}

/// `own` counts the CPUs that this rank may run on, and `job` those of its launcher. They are equal
/// for a rank that is unbound, and so shares its CPUs with the others. The quota is always shared.
fn share(own: usize, job: usize, quota: Option<f64>, ranks: usize) -> usize {
    let for_all = job.max(own).min(quota.map_or(usize::MAX, |cpus| cpus as usize));
    own.min(for_all / ranks.max(1))
}

/// The nearest ancestor that is not a shell, which would only have passed its binding on.
fn launcher() -> Option<Pid> {
    let mut pid = getppid()?;
    loop {
        let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero())).ok()?;
        // The line starts "pid (name) state parent".
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        if !SHELLS.contains(&name) && !name.ends_with(".sh") {
            return Some(pid);
        }
        pid = Pid::from_raw(rest.split_whitespace().nth(1)?.parse().ok()?)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_cpu_is_left_for_the_caller() {
        assert_eq!([1, 2, 3, 4, 5, 64].map(rails), [1, 1, 2, 3, 4, 8]);
    }

    #[test]
    fn copying_takes_half_of_the_cpus_at_most() {
        assert_eq!([0, 1, 3, 4, 7, 64].map(copy_threads), [1, 1, 1, 2, 3, 4]);
    }

    #[test]
    fn unbound_ranks_share_their_cpus_and_bound_ranks_do_not() {
        assert_eq!(share(8, 8, None, 2), 4);
        assert_eq!(share(8, 8, None, 128), 0);
        assert_eq!(share(8, 16, None, 2), 8);
        assert_eq!(share(1, 64, None, 2), 1);
        // Four ranks on each of two NUMA nodes.
        assert_eq!(share(16, 32, None, 8), 4);
    }

    #[test]
    fn all_ranks_share_the_quota() {
        assert_eq!(share(32, 64, Some(6.5), 2), 3);
        assert_eq!(share(64, 64, Some(0.5), 0), 0);
    }

    #[test]
    fn the_default_fits_this_machine() {
        let cpus = allowed_cpus(None).unwrap().len() as u32;
        assert!((1..cpus.max(2)).contains(&default_rails(1)));
        assert_eq!(default_rails(100_000), 1);
    }
}
