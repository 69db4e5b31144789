//! Generates the library's constants and exports from the headers that it ships.

mod constants;
mod exports;

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libmpi_abi.so.1");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let (header, list) =
        (fs::read_to_string("include/mpi.h")?, fs::read_to_string("include/mpi_functions.h")?);
    fs::write(out.join("constants.rs"), constants::generate(&header))?;
    fs::write(out.join("exports.rs"), exports::generate(&list))
}

/// The Rust type of a handle, if `c_type` is one.
fn handle_type(c_type: &str) -> Option<String> {
    let kinds = "Comm Datatype Errhandler File Group Info Message Op Request Session Win";
    let kind = c_type.strip_prefix("MPI_")?;
    kinds.split(' ').any(|known| known == kind).then(|| format!("{kind}Handle"))
}
