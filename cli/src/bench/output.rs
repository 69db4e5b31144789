//! Prints results as they come: a table, JSON lines or CSV.

use anyhow::Result;
use serde_json::Value;

use super::pair::{print, say};
use super::record::Record;
use super::units::{show_figure, show_size};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Format {
    Table,
    Json,
    Csv,
}

/// Each field of a [`Record`] in the order printed, with its heading and width if the table has it.
const FIELDS: &[(&str, Option<(&str, usize)>)] = &[
    ("benchmark", None),
    ("memory", None),
    ("layout", None),
    ("bytes", Some(("size", 9))),
    ("method", Some(("method", 11))),
    ("window", None),
    ("threads", Some(("threads", 7))),
    ("stream_ordered_us", Some(("stream-ordered µs", 17))),
    ("host_synchronised_us", Some(("host-synchronised µs", 20))),
    ("enqueue_us", Some(("enqueue µs/op", 13))),
    ("transfer_us", Some(("transfer µs", 11))),
    ("work_us", Some(("work µs", 9))),
    ("total_us", Some(("both µs", 9))),
    ("overlap_ratio", Some(("both/longer", 11))),
    ("latency_us", Some(("median µs", 9))),
    ("p99_us", Some(("p99 µs", 8))),
    ("messages_per_s", Some(("messages/s", 10))),
    ("gbps", Some(("GB/s", 9))),
    ("p99_gbps", Some(("p99 GB/s", 9))),
    ("ceiling", None),
    ("ceiling_gbps", None),
    ("ceiling_share", Some(("of ceiling", 10))),
    ("cpu_s_per_gb", Some(("CPU s/GB", 9))),
    ("samples", None),
    ("path", Some(("path", 12))),
    ("verified", Some(("verified", 8))),
    ("fallbacks", None),
];

pub struct Output {
    format: Format,
    /// Whether any line may have a ceiling, so that all need its columns.
    ceilings: bool,
    records: Vec<Record>,
}

impl Output {
    pub fn new(format: Format, ceilings: bool) -> Self {
        Self { format, ceilings, records: Vec::new() }
    }

    /// A remark for people. It keeps out of the way of formats that programs read.
    pub fn note(&self, text: &str) -> Result<()> {
        if self.format == Format::Table {
            return print(&format!("# {text}"));
        }
        say(text);
        Ok(())
    }

    pub fn add(&mut self, record: Record) -> Result<()> {
        let value = serde_json::to_value(&record)?;
        let blanks = self.ceilings && self.format != Format::Json;
        let fields = FIELDS.iter().map(|&(name, column)| (name, column, &value[name]));
        let (headings, cells): (Vec<_>, Vec<_>) = fields
            .filter(|(name, _, value)| !value.is_null() || blanks && name.starts_with("ceiling"))
            .filter_map(|(name, column, value)| match self.format {
                Format::Json => Some((String::new(), format!("\"{name}\":{value}"))),
                Format::Csv => Some((name.to_owned(), csv_cell(value))),
                Format::Table => column.map(|(heading, width)| {
                    (format!("{heading:>width$}"), format!("{:>width$}", table_cell(name, value)))
                }),
            })
            .unzip();
        let between = if self.format == Format::Table { "  " } else { "," };
        if self.format == Format::Json {
            print(&format!("{{{}}}", cells.join(between)))?;
        } else {
            if self.records.is_empty() {
                print(&headings.join(between))?;
            }
            print(&cells.join(between))?;
        }
        self.records.push(record);
        Ok(())
    }

    /// Prints what the table had no room for.
    pub fn finish(self) -> Result<Vec<Record>> {
        let mut named = Vec::new();
        for record in self.records.iter().filter(|_| self.format == Format::Table) {
            if let (Some(ceiling), Some(gbps)) = (&record.ceiling, record.ceiling_gbps)
                && !named.contains(&&record.path)
            {
                named.push(&record.path);
                let (path, gbps) = (&record.path, show_figure(gbps));
                self.note(&format!("ceiling of {path}: {gbps} GB/s, {ceiling}"))?;
            }
            for fallback in &record.fallbacks {
                self.note(&format!("fallback at {}: {fallback}", show_size(record.bytes)))?;
            }
        }
        Ok(self.records)
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(";"),
        Value::Null => String::new(),
        other => other.to_string(),
    }
}

fn csv_cell(value: &Value) -> String {
    let text = plain(value);
    if text.contains([',', '"', '\n']) {
        format!("\"{}\"", text.replace('"', "\"\""))
    } else {
        text
    }
}

fn table_cell(name: &str, value: &Value) -> String {
    match (name, value.as_f64()) {
        ("bytes", Some(bytes)) => show_size(bytes as usize),
        ("verified", _) => if value == true { "yes" } else { "NO" }.to_owned(),
        ("ceiling_share", Some(share)) => format!("{:.1}%", 100.0 * share),
        (_, Some(figure)) if value.is_f64() => show_figure(figure),
        _ => plain(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_of_a_record_is_printed() {
        let record = serde_json::to_value(Record::default()).unwrap();
        let mut listed: Vec<_> = FIELDS.iter().map(|field| field.0).collect();
        listed.sort_unstable();
        assert!(record.as_object().unwrap().keys().eq(listed));
    }

    #[test]
    fn csv_quotes_what_would_split_a_row() {
        assert_eq!(csv_cell(&serde_json::json!(["a, \"b\"", "c"])), "\"a, \"\"b\"\";c\"");
    }
}
