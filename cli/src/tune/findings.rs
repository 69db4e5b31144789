//! What the sweep of one path found, and its text.

use serde::Serialize;

use super::setting::{Knob, Values};
use super::trial::Favour;
use crate::bench::ceiling::Ceiling;
use crate::bench::memory::Kind;
use crate::bench::units::{show_figure, show_size};

/// Every `gbps` counts 10⁹ bytes per second of the favoured traffic, unless it names another.
#[derive(Serialize)]
pub struct Findings {
    pub path: &'static str,
    pub memory: [Kind; 2],
    pub favour: Favour,
    pub ceiling: Option<Ceiling>,
    /// The tuned value; `None` is the default.
    pub eager_limit: Option<usize>,
    pub notes: Vec<String>,
    pub sizes: Vec<Row>,
    pub sweep: Vec<Point>,
}

/// One message size, measured afresh after the sweep. The ratios are to the best.
#[derive(Serialize)]
pub struct Row {
    pub bytes: usize,
    pub default_gbps: f64,
    pub default_ratio: f64,
    pub best: Values,
    pub best_gbps: f64,
    pub tuned: Values,
    pub tuned_gbps: f64,
    pub tuned_ratio: f64,
    /// The largest of the three.
    pub spread: f64,
}

/// One setting at one message size.
#[derive(Serialize)]
pub struct Point {
    /// The one that was being varied.
    pub knob: Knob,
    pub bytes: usize,
    #[serde(flatten)]
    pub values: Values,
    pub gbps: f64,
    pub stream_gbps: f64,
    pub lone_gbps: f64,
    pub spread: f64,
    pub runs: usize,
}

pub const HEADINGS: [&str; 9] = [
    "size",
    "default GB/s",
    "best GB/s",
    "tuned GB/s",
    "default/best",
    "tuned/best",
    "spread",
    "best setting",
    "tuned setting",
];

/// The first columns hold figures, and the rest words.
pub const FIGURES: usize = 7;

impl Row {
    pub fn cells(&self) -> [String; 9] {
        [
            show_size(self.bytes),
            show_figure(self.default_gbps),
            show_figure(self.best_gbps),
            show_figure(self.tuned_gbps),
            format!("{:.2}", self.default_ratio),
            format!("{:.2}", self.tuned_ratio),
            format!("{:.0}%", 100.0 * self.spread),
            self.best.to_string(),
            self.tuned.to_string(),
        ]
    }
}

impl Findings {
    /// The ceiling, the eager limit and the notes, as sentences without their full stops.
    pub fn remarks(&self) -> Vec<String> {
        let ceiling = self.ceiling.iter();
        let ceiling =
            ceiling.map(|it| format!("ceiling: {} GB/s, {}", show_figure(it.gbps), it.name));
        let swept = self.sweep.iter().any(|point| point.knob == Knob::EagerLimit);
        let eager =
            swept.then(|| format!("eager limit: {}", Knob::EagerLimit.show(self.eager_limit)));
        ceiling.chain(eager).chain(self.notes.iter().cloned()).collect()
    }

    pub fn table(&self) -> String {
        let rows: Vec<_> = [HEADINGS.map(String::from)]
            .into_iter()
            .chain(self.sizes.iter().map(Row::cells))
            .collect();
        let line = |row: &[String; 9]| {
            let cells = row.iter().enumerate().map(|(column, cell)| {
                let width = rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
                if column < FIGURES { format!("{cell:>width$}") } else { format!("{cell:<width$}") }
            });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        let mut lines = vec![format!("# {}; 1 GB = 10⁹ bytes", self.path)];
        lines.extend(rows.iter().map(line));
        lines.extend(self.remarks().iter().map(|remark| format!("# {remark}")));
        lines.join("\n")
    }
}
