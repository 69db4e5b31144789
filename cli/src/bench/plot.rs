//! Figures by message size, drawn as SVG.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use plotters::prelude::*;

use super::record::Record;
use super::units::{show_figure, show_size};

const COLOURS: [RGBColor; 9] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(51, 34, 136),
    RGBColor(153, 153, 51),
    RGBColor(0, 0, 0),
];
const GREY: RGBColor = RGBColor(120, 120, 120);
const FONT: &str = "sans-serif";

pub struct Series {
    pub name: String,
    /// Drawn dashed and without markers.
    pub is_ceiling: bool,
    /// A message size and a figure.
    pub points: Vec<(usize, f64)>,
}

pub struct Chart<'a> {
    pub title: &'a str,
    pub unit: &'a str,
    pub logarithmic: bool,
    pub series: Vec<Series>,
}

impl Chart<'_> {
    pub fn svg(&self) -> Result<String> {
        let height = |figure: f64| if self.logarithmic { figure.log10() } else { figure };
        let place = |&(bytes, figure): &(usize, f64)| ((bytes as f64).log2(), height(figure));
        let all = || self.series.iter().flat_map(|series| &series.points).map(place);
        let bounds = |axis: fn((f64, f64)) -> f64| {
            all()
                .map(axis)
                .fold((f64::MAX, f64::MIN), |(low, high), at| (low.min(at), high.max(at)))
        };
        let ((left, right), (low, high)) = (bounds(|at| at.0), bounds(|at| at.1));
        ensure!(left <= right && low.is_finite() && high.is_finite(), "there is nothing to plot");
        let up = if self.logarithmic { low.floor()..high.floor() + 1.0 } else { 0.0..high * 1.08 };
        let marks = if self.logarithmic { (up.end - up.start) as usize + 1 } else { 8 };

        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, (900, 420)).into_drawing_area();
        page.fill(&WHITE)?;
        let (area, legend) = page.split_horizontally(640);
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 20))
            .margin(14)
            .x_label_area_size(46)
            .y_label_area_size(62)
            .build_cartesian_2d(left.floor() - 0.5..right.ceil() + 0.5, up)?;
        // Only whole powers of two are named.
        let size = |at: &f64| match (at - at.round()).abs() < 0.01 && *at > -0.1 {
            true => show_size(1 << at.round() as u32),
            false => String::new(),
        };
        let figure = |at: &f64| show_figure(if self.logarithmic { 10f64.powf(*at) } else { *at });
        chart
            .configure_mesh()
            .max_light_lines(0)
            .bold_line_style(RGBColor(228, 228, 228))
            .label_style((FONT, 15))
            .x_labels(((right - left) as usize + 2).min(8))
            .y_labels(marks)
            .x_label_formatter(&size)
            .y_label_formatter(&figure)
            .x_desc("message size")
            .y_desc(self.unit)
            .draw()?;
        for (index, series) in self.series.iter().enumerate() {
            let mut points: Vec<_> = series.points.iter().map(place).collect();
            points.sort_by(|a, b| a.0.total_cmp(&b.0));
            let colour = if series.is_ceiling { GREY } else { COLOURS[index % COLOURS.len()] };
            let (line, row) = (colour.stroke_width(2), 56 + 22 * index as i32);
            let sample = [(0, row), (22, row)];
            if series.is_ceiling {
                let ends = points.first().zip(points.last());
                let level =
                    ends.into_iter().flat_map(|(a, b)| [(a.0 - 0.5, a.1), (b.0 + 0.5, a.1)]);
                chart.draw_series(DashedLineSeries::new(level, 6, 4, line))?;
                legend.draw(&plotters::element::DashedPathElement::new(sample, 6, 4, line))?;
            } else {
                chart.draw_series(LineSeries::new(points, line.filled()).point_size(3))?;
                legend.draw(&PathElement::new(sample, line))?;
            }
            legend.draw(&Text::new(series.name.as_str(), (28, row - 6), (FONT, 15)))?;
        }
        page.present()?;
        drop(chart);
        drop((page, area, legend));
        Ok(svg)
    }
}

/// Draws the main figures of `records`, which are of one benchmark.
pub fn save(file: &Path, title: &str, records: &[Record]) -> Result<()> {
    let mut series: Vec<Series> = Vec::new();
    let mut unit = "";
    for record in records {
        let method = record.method.unwrap_or("median");
        let figures = match record.benchmark {
            "latency" => ("µs, half a round trip", vec![(method, record.latency_us)]),
            "rate" => ("messages/s", vec![(method, record.messages_per_s)]),
            "kernel" => (
                "µs per round",
                vec![
                    ("stream-ordered", record.stream_ordered_us),
                    ("host-synchronised", record.host_synchronised_us),
                ],
            ),
            "overlap" => (
                "µs",
                vec![
                    ("transfer", record.transfer_us),
                    ("work", record.work_us),
                    ("both", record.total_us),
                ],
            ),
            _ => (BANDWIDTH, vec![(record.method.unwrap_or("rankwire"), record.gbps)]),
        };
        unit = figures.0;
        let ceiling = record.ceiling.as_deref().filter(|_| unit == BANDWIDTH);
        for (name, figure) in figures.1.into_iter().chain(ceiling.zip(Some(record.ceiling_gbps))) {
            let point = figure.map(|figure| (record.bytes, figure));
            match series.iter_mut().find(|series| series.name == name) {
                Some(series) => series.points.extend(point),
                None => series.push(Series {
                    name: name.to_owned(),
                    is_ceiling: ceiling == Some(name),
                    points: Vec::from_iter(point),
                }),
            }
        }
    }
    write(file, &Chart { title, unit, logarithmic: unit != BANDWIDTH, series }.svg()?)
}

/// The unit of every bandwidth.
pub const BANDWIDTH: &str = "GB/s (10⁹ bytes per second)";

pub fn write(file: &Path, text: &str) -> Result<()> {
    std::fs::write(file, text).with_context(|| format!("could not write {}", file.display()))
}

/// Finds out before a long run whether its result could be written, and leaves `file` as it is.
pub fn check_writable(file: &Path) -> Result<()> {
    let outcome = match file.exists() {
        true => std::fs::OpenOptions::new().append(true).open(file).map(drop),
        false => std::path::absolute(file)
            .and_then(|file| tempfile::tempfile_in(file.parent().unwrap_or(&file)).map(drop)),
    };
    outcome.with_context(|| format!("cannot write {}", file.display()))
}
