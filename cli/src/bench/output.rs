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
    ("method", Some(("method", 17))),
    ("window", None),
    ("latency_us", Some(("median µs", 9))),
    ("p99_us", Some(("p99 µs", 8))),
    ("messages_per_s", Some(("messages/s", 10))),
    ("gbps", Some(("median GB/s", 11))),
    ("p99_gbps", Some(("p99 GB/s", 9))),
    ("cpu_s_per_gb", Some(("CPU s/GB", 9))),
    ("samples", None),
    ("path", Some(("path", 12))),
    ("verified", Some(("verified", 8))),
    ("fallbacks", None),
];

pub struct Output {
    format: Format,
    records: Vec<Record>,
}

impl Output {
    pub fn new(format: Format) -> Self {
        Self { format, records: Vec::new() }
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
        let fields = FIELDS.iter().map(|&(name, column)| (name, column, &value[name]));
        let (headings, cells): (Vec<_>, Vec<_>) = fields
            .filter(|(.., value)| !value.is_null())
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
        for record in self.records.iter().filter(|_| self.format == Format::Table) {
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
        (_, Some(figure)) => show_figure(figure),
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
