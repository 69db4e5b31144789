//! Counts the threads of this process that run the program's own code, and so could send.

use std::sync::OnceLock;

/// Threads that are known never to send, by id.
static DISCOUNTED: OnceLock<Vec<i32>> = OnceLock::new();

/// Every thread's id and name.
fn threads() -> Option<Vec<(i32, String)>> {
    let tasks = std::fs::read_dir("/proc/self/task").ok()?.flatten();
    let named = tasks.filter_map(|task| {
        let id = task.file_name().to_str()?.parse().ok()?;
        let name = std::fs::read(task.path().join("comm")).unwrap_or_default();
        Some((id, String::from_utf8_lossy(&name).trim_end().to_owned()))
    });
    Some(named.collect())
}

/// Declares that no thread that exists now, other than the caller, will ever send.
pub(crate) fn discount_other_threads() {
    let me = rustix::thread::gettid().as_raw_nonzero().get();
    let ids = threads().unwrap_or_default().into_iter().map(|(id, _)| id);
    DISCOUNTED.get_or_init(|| ids.filter(|&id| id != me).collect());
}

/// Whether rankwire or the CUDA driver gives its threads this name.
fn is_helper(name: &str) -> bool {
    let numbered =
        |rest: &str| rest.len() >= 8 && rest.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.starts_with("rankwire-")
        || name == "cuda-EvtHandlr"
        || name.strip_prefix("cuda").is_some_and(numbered)
}

/// The number of the program's own threads; `None` where /proc does not tell.
pub(super) fn count_own() -> Option<usize> {
    let threads = threads()?;
    let discounted = DISCOUNTED.get().map_or(&[][..], Vec::as_slice);
    // A thread without a name of its own bears the program's, whatever that looks like.
    let (_, program) = threads.iter().find(|(id, _)| id.cast_unsigned() == std::process::id())?;
    let own = threads.iter().filter(|(_, name)| name == program || !is_helper(name));
    Some(own.filter(|(id, _)| !discounted.contains(id)).count())
}

#[cfg(test)]
mod tests {
    use super::is_helper;

    #[test]
    fn helpers_are_told_from_threads_with_similar_names() {
        for name in ["rankwire-watch", "cuda00001400006", "cuda-EvtHandlr"] {
            assert!(is_helper(name), "{name}");
        }
        for name in ["rankwire", "cuda", "cuda-worker", "cudafeed", "tokio-runtime-w", ""] {
            assert!(!is_helper(name), "{name}");
        }
    }
}
