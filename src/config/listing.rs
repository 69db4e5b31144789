//! The settings as shown to a user.

use std::fmt;
use std::path::PathBuf;

/// A value in force and where it came from, as listed by
/// [`Config::settings`](super::Config::settings).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// The setting's environment variable, such as `RANKWIRE_CHUNK_SIZE`.
    pub name: &'static str,
    /// The transfers that the value is limited to, such as `shm-pipeline.device, from 4 MiB`.
    pub scope: Option<String>,
    /// The value, for people to read.
    pub value: String,
    /// Where the value came from.
    pub origin: Origin,
}

/// Where a [`Setting`] came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// A method of [`Config`](super::Config).
    Code,
    /// An environment variable.
    Environment,
    /// A [`Profile`](super::Profile).
    #[non_exhaustive]
    Profile {
        /// The profile's path, as it was given.
        file: PathBuf,
        /// The line, counted from 1.
        line: usize,
    },
    /// Nothing set it.
    Default,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code => f.pad("code"),
            Self::Environment => f.pad("environment"),
            Self::Profile { file, line } => f.pad(&format!("profile {}:{line}", file.display())),
            Self::Default => f.pad("default"),
        }
    }
}
