//! `rankwire run --trace`: merges the ranks' events into one file that Perfetto opens.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tempfile::TempDir;

/// A trace in the making.
pub struct Trace {
    file: File,
    /// Each rank leaves `rank-RANK.PID.jsonl` here, with one Chrome trace event on each line.
    parts: TempDir,
}

impl Trace {
    /// Opens `path` now, so that a bad one is known before the job has run.
    pub fn create(path: &Path) -> io::Result<Self> {
        let parts = tempfile::Builder::new().prefix("rankwire-trace-").tempdir()?;
        Ok(Self { file: File::create(path)?, parts })
    }

    /// The value for `RANKWIRE_TRACE`.
    pub fn directory(&self) -> &Path {
        self.parts.path()
    }

    /// Writes the file, and returns which of `ranks` ranks left no part, or one that is cut short.
    pub fn finish(self, ranks: usize) -> io::Result<BTreeSet<usize>> {
        let mut parts: Vec<(usize, PathBuf)> = Vec::new();
        for entry in std::fs::read_dir(self.parts.path())? {
            let path = entry?.path();
            parts.extend(rank_of(&path).map(|rank| (rank, path)));
        }
        parts.sort();
        let mut incomplete: BTreeSet<usize> = (0..ranks).collect();
        parts.iter().for_each(|(rank, _)| _ = incomplete.remove(rank));

        let mut out = BufWriter::new(self.file);
        out.write_all(br#"{"displayTimeUnit":"ns","traceEvents":["#)?;
        let mut separator = "\n";
        for (rank, path) in parts {
            for line in BufReader::new(File::open(path)?).split(b'\n') {
                let line = line?;
                if serde_json::from_slice::<Map<String, Value>>(&line).is_ok() {
                    out.write_all(std::mem::replace(&mut separator, ",\n").as_bytes())?;
                    out.write_all(&line)?;
                } else if !line.is_empty() {
                    incomplete.insert(rank);
                }
            }
        }
        out.write_all(b"\n]}\n")?;
        out.flush()?;
        Ok(incomplete)
    }
}

fn rank_of(path: &Path) -> Option<usize> {
    let name = path.file_name()?.to_str()?.strip_suffix(".jsonl")?;
    name.strip_prefix("rank-")?.split('.').next()?.parse().ok()
}
