//! The `RANKWIRE_*` variables.

use std::collections::BTreeMap;
use std::ffi::OsString;

use super::invalid;
use super::keys::{self, Key, PREFIX, VARIABLES};
use crate::Result;

/// What a launcher tells a rank. These are not settings, and their values are never shown.
const FROM_LAUNCHER: &[&str] =
    &["RANKWIRE_RANK", "RANKWIRE_SIZE", "RANKWIRE_LOCAL_RANK", "RANKWIRE_SECRET", "RANKWIRE_PORT"];
const RESERVED_PREFIXES: &[&str] = &["RANKWIRE_INTERNAL_", "RANKWIRE_TEST_"];

/// A copy of the `RANKWIRE_*` variables that have a value.
pub(super) struct Environment(BTreeMap<String, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self::new(std::env::vars_os())
    }

    pub fn new(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let blank = |value: &OsString| value.to_str().is_some_and(|text| text.trim().is_empty());
        Self(
            variables
                .into_iter()
                .map(|(name, value)| (name.into().to_string_lossy().into_owned(), value.into()))
                .filter(|(name, value)| name.starts_with(PREFIX) && !blank(value))
                .collect(),
        )
    }

    /// Refuses a name that means nothing to rankwire, since it is most likely a misspelt one.
    pub fn check_names(&self) -> Result<()> {
        let known = [VARIABLES, FROM_LAUNCHER].concat();
        let passes = |name: &str| {
            known.contains(&name) || RESERVED_PREFIXES.iter().any(|start| name.starts_with(start))
        };
        let Some((name, value)) = self.0.iter().find(|(name, _)| !passes(name)) else {
            return Ok(());
        };
        let advice = keys::suggest(name, &known);
        let secret = name.contains("SECRET") || advice == "did you mean RANKWIRE_SECRET?";
        let value = if secret { String::new() } else { format!("={value:?}") };
        Err(invalid(format!("{name}{value} is not a setting; {advice}")))
    }

    pub fn get<T>(&self, key: &Key<T>) -> Result<Option<T>> {
        let Some(value) = self.0.get(key.variable) else { return Ok(None) };
        let refuse = |fault| {
            invalid(format!("{}={value:?} is not {fault}; expected {}", key.variable, key.allowed))
        };
        let text = value.to_str().ok_or_else(|| refuse("UTF-8"))?;
        key.read(text).map(Some).ok_or_else(|| refuse("valid"))
    }

    /// Whether another rank on this host will give the warnings that hold for the whole host.
    pub fn is_later_local_rank(&self) -> bool {
        self.0.get("RANKWIRE_LOCAL_RANK").is_some_and(|rank| rank != "0")
    }
}
