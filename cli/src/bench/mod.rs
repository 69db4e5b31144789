//! `rankwire bench`: measures messages between two ranks, and checks what arrives.

pub mod memory;
mod output;
mod p2p;
pub mod pair;
mod pattern;
mod record;
mod session;
pub mod shape;
pub mod timing;
pub mod traffic;
pub mod units;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use rankwire::Config;

use output::{Format, Output};
use pair::Pair;
use session::Session;
use shape::Shape;
use traffic::Step;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// The options of `rankwire bench`.
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    benchmark: Benchmark,
}

#[derive(clap::Subcommand)]
enum Benchmark {
    /// Half the round trip of a ping-pong
    Latency(Plain),
    /// Bandwidth of windows of messages from rank 0 to rank 1
    Bw(Plain),
    /// Bandwidth in both directions at once, both counted
    Bibw(Plain),
    /// Small messages per second
    Rate(Plain),
}

#[derive(clap::Args)]
struct Plain {
    /// Message sizes, such as 8,1M,16M; every unit is binary
    #[arg(long, value_name = "SIZE,…", value_delimiter = ',', value_parser = units::parse_size)]
    sizes: Vec<usize>,

    /// contiguous; pages:SIZE, shuffled pages of a buffer twice as large; or face, the
    /// 8-byte-strided face of a cubic f64 grid
    #[arg(long, default_value = "contiguous")]
    layout: Shape,

    #[command(flatten)]
    common: Common,
}

#[derive(clap::Args)]
struct Common {
    #[command(flatten)]
    memory: memory::Choice,

    /// How long to measure each figure [default: 120ms]
    #[arg(long, value_name = "TIME", value_parser = rankwire::parse_duration)]
    duration: Option<Duration>,

    /// Print a JSON object for each figure; `gbps` is gigabytes (10⁹ bytes) per second
    #[arg(long)]
    json: bool,

    /// Print comma-separated values, with the same fields as --json
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

impl Benchmark {
    fn plain(&self) -> &Plain {
        let (Self::Latency(plain) | Self::Bw(plain) | Self::Bibw(plain) | Self::Rate(plain)) = self;
        plain
    }

    /// Its name, and what its figures mean.
    fn title(&self) -> (&'static str, &'static str) {
        match self {
            Self::Latency(_) => ("latency", "half a round trip"),
            Self::Bw(_) => ("bw", "bandwidth from rank 0 to rank 1"),
            Self::Bibw(_) => ("bibw", "bandwidth of both directions together"),
            Self::Rate(_) => ("rate", "messages from rank 0 to rank 1"),
        }
    }

    fn sizes(&self) -> Vec<usize> {
        let Plain { sizes, layout, .. } = self.plain();
        match (self, layout) {
            _ if !sizes.is_empty() => sizes.clone(),
            (_, Shape::Face) => vec![512 * KIB],
            (_, &Shape::Pages(page)) => vec![(64 * MIB).next_multiple_of(page)],
            (Self::Rate(_), _) => vec![8, 64, KIB],
            _ => vec![8, 4 * KIB, 64 * KIB, MIB, 4 * MIB, 16 * MIB, 256 * MIB],
        }
    }
}

/// Runs the benchmark and returns its exit code.
pub fn main(Arguments { benchmark }: &Arguments) -> ExitCode {
    let shape = benchmark.plain().layout;
    match benchmark.sizes().into_iter().find_map(|bytes| shape.extent(bytes).err()) {
        Some(error) => pair::fail(&error, 2),
        None => pair::run(&Config::new(), |pair| run(pair, benchmark)),
    }
}

fn run(pair: &Pair, benchmark: &Benchmark) -> Result<()> {
    let Plain { layout: shape, ref common, .. } = *benchmark.plain();
    let memory = &common.memory.open(pair)?;
    let (name, meaning) = benchmark.title();
    let output = pair.leads().then_some(match common {
        Common { json: true, .. } => Format::Json,
        Common { csv: true, .. } => Format::Csv,
        _ => Format::Table,
    });
    let output = output.map(Output::new);
    if let Some(output) = &output {
        output.note(&format!("{name}, {shape}: {meaning}; 1 GB = 10⁹ bytes, not bits"))?;
        output.note(&memory.description)?;
    }
    let duration = common.duration.unwrap_or(Duration::from_millis(120));
    let mut session =
        Session { benchmark: name, pair, memory, shape, duration, output, fallbacks: Vec::new() };
    let sizes = &benchmark.sizes();
    match benchmark {
        Benchmark::Latency(_) => p2p::run(&mut session, Step::PingPong, false, sizes),
        Benchmark::Bw(_) => p2p::run(&mut session, Step::OneWay, false, sizes),
        Benchmark::Bibw(_) => p2p::run(&mut session, Step::BothWays, false, sizes),
        Benchmark::Rate(_) => p2p::run(&mut session, Step::OneWay, true, sizes),
    }?;
    session.output.map(Output::finish).transpose().map(drop)
}
