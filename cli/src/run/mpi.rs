//! `rankwire run --mpi`: makes the ranks use rankwire's MPI library.
//!
//! The library is preloaded. The loader then takes it for `libmpi_abi.so.1` by its SONAME and never
//! searches, so even a program whose DT_RPATH names another MPI gets this one.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use tempfile::TempDir;

const SONAME: &str = "libmpi_abi.so.1";

/// The library, under a path that LD_PRELOAD can hold.
pub struct Preload {
    path: PathBuf,
    _link: Option<TempDir>,
}

impl Preload {
    pub fn find() -> io::Result<Self> {
        let path = locate()?;
        // LD_PRELOAD splits at these, and has no quoting.
        if !path.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte)) {
            return Ok(Self { path, _link: None });
        }
        let directory = tempfile::Builder::new().prefix("rankwire-mpi-").tempdir()?;
        let link = directory.path().join(SONAME);
        std::os::unix::fs::symlink(path, &link)?;
        Ok(Self { path: link, _link: Some(directory) })
    }

    /// The value for LD_PRELOAD. The user's entries stay first, as sanitizers and PMPI tools need.
    pub fn variable(&self) -> OsString {
        let mut list = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        if !list.is_empty() {
            list.push(":");
        }
        list.push(&self.path);
        list
    }
}

fn locate() -> io::Result<PathBuf> {
    let beside = std::env::current_exe()?.with_file_name("");
    let lib = beside.parent().unwrap_or(&beside).join("lib");
    let mut candidates = [&beside, &lib]
        .into_iter()
        .flat_map(|place| [SONAME, "libmpi_abi.so"].map(|name| place.join(name)));
    candidates.find(|path| path.is_file()).ok_or_else(|| {
        let message = format!(
            "{SONAME} is neither in {} nor in {}. Build it with `cargo build --release --workspace`, \
             or install it as docs/mpi.md describes",
            beside.display(),
            lib.display()
        );
        io::Error::new(io::ErrorKind::NotFound, message)
    })
}
