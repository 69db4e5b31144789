//! The findings as one HTML file that needs no other.

use std::collections::BTreeSet;

use anyhow::Result;
use rankwire::Profile;

use super::findings::{FIGURES, Findings, HEADINGS, Point, Row};
use super::setting::Knob;
use super::trial::Favour;
use crate::bench::plot::{BANDWIDTH, Chart, Series};
use crate::bench::units::{show_figure, show_size};

pub fn html(memory: &str, favour: Favour, paths: &[Findings], profile: &Profile) -> Result<String> {
    let traffic = match favour {
        Favour::Both => "half of the bytes in windows of messages and half one message at a time",
        Favour::Stream => "windows of messages",
        Favour::Lone => "one message at a time",
    };
    Ok(format!(
        "<!DOCTYPE html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>rankwire tuning report</title>\n<style>\n{style}</style>\n\
         <h1>rankwire tuning report</h1>\n<p>{hardware}<br>{memory}</p>\n\
         <p>Each figure is the median bandwidth from rank 0 to rank 1, in {BANDWIDTH}, of {traffic}. \
         <em>Best</em> is the setting that was fastest in the sweep, and <em>tuned</em> is the \
         profile, which takes only gains larger than the spread between runs. Both were measured \
         afresh beside the default, so either can come out behind it.</p>\n\
         {sections}<h2>Profile</h2>\n<pre>{profile}</pre>\n</html>\n",
        style = include_str!("report.css"),
        hardware = escape(profile.hardware().unwrap_or_default()),
        memory = escape(memory),
        sections = paths.iter().map(section).collect::<Result<String>>()?,
        profile = escape(&profile.to_string()),
    ))
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn table(rows: impl Iterator<Item = String>) -> String {
    let rows: String = rows.map(|cells| format!("<tr>{cells}</tr>\n")).collect();
    format!("<div class=\"wide\"><table>\n{rows}</table></div>\n")
}

fn section(findings: &Findings) -> Result<String> {
    let line = |name: &str, figure: fn(&Row) -> f64| Series {
        name: name.to_owned(),
        is_ceiling: false,
        points: findings.sizes.iter().map(|row| (row.bytes, figure(row))).collect(),
    };
    let lines = vec![line("default", |row| row.default_gbps), line("tuned", |row| row.tuned_gbps)];
    let mut html = format!("<h2>{}</h2>\n", findings.path);
    html += &chart(findings, "Default beside tuned", lines)?;
    let row = |tag: &str, cells: [String; 9]| -> String {
        let class = |column| if column < FIGURES { "" } else { " class=\"words\"" };
        let cell = |(column, text)| format!("<{tag}{}>{text}</{tag}>", class(column));
        cells.into_iter().enumerate().map(cell).collect()
    };
    let rows = findings.sizes.iter().map(|it| row("td", it.cells()));
    html += &table([row("th", HEADINGS.map(String::from))].into_iter().chain(rows));
    let remarks: String =
        findings.remarks().iter().map(|it| format!("<li>{}</li>\n", escape(it))).collect();
    html += &format!("<ul>\n{remarks}</ul>\n");
    for knob in Knob::ALL {
        html += &sweep(findings, knob)?;
    }
    Ok(html)
}

fn chart(findings: &Findings, title: &str, mut series: Vec<Series>) -> Result<String> {
    series.extend(findings.ceiling.iter().map(|ceiling| Series {
        name: ceiling.name.clone(),
        is_ceiling: true,
        points: findings.sizes.iter().map(|row| (row.bytes, ceiling.gbps)).collect(),
    }));
    Chart { title, unit: BANDWIDTH, logarithmic: false, series }.svg()
}

/// A knob's values against the message sizes, each cell shaded by how near it is to its row's best.
fn sweep(findings: &Findings, knob: Knob) -> Result<String> {
    let points: Vec<_> = findings.sweep.iter().filter(|point| point.knob == knob).collect();
    if points.is_empty() {
        return Ok(String::new());
    }
    let values = BTreeSet::from_iter(points.iter().map(|point| point.values.get(knob)));
    let with = |value| points.iter().copied().filter(move |point| point.values.get(knob) == value);
    let mut html = format!("<h3>GB/s by message size and {}</h3>\n", knob.name());
    if knob == Knob::ChunkSize {
        let line = |&value| Series {
            name: knob.show(value),
            is_ceiling: false,
            points: with(value).map(|point| (point.bytes, point.gbps)).collect(),
        };
        html += &chart(findings, "A line for each chunk size", values.iter().map(line).collect())?;
    }
    let headings: String =
        values.iter().map(|&value| format!("<th>{}</th>", knob.show(value))).collect();
    let row = |bytes: usize| {
        let best =
            points.iter().filter(|it| it.bytes == bytes).map(|it| it.gbps).fold(0.0, f64::max);
        let at = |&value| with(value).find(|point| point.bytes == bytes);
        let cells = values
            .iter()
            .map(at)
            .map(|point| point.map_or("<td></td>".into(), |it| shaded(it, best)));
        format!("<th>{}</th>{}", show_size(bytes), cells.collect::<String>())
    };
    let rows = BTreeSet::from_iter(points.iter().map(|point| point.bytes)).into_iter().map(row);
    Ok(html + &table([format!("<th>message</th>{headings}")].into_iter().chain(rows)))
}

fn shaded(point: &Point, best: f64) -> String {
    format!(
        "<td{} style=\"background: rgba(0, 114, 178, {:.2})\" \
         title=\"windows {} GB/s, one at a time {} GB/s; spread {:.0}% in {} runs\">{}</td>",
        if point.gbps == best { " class=\"best\"" } else { "" },
        0.4 * (point.gbps / best).powi(4),
        show_figure(point.stream_gbps),
        show_figure(point.lone_gbps),
        100.0 * point.spread,
        point.runs,
        show_figure(point.gbps),
    )
}
