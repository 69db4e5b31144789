//! Which CPUs each rank of a host gets.

use super::machine::{Core, Machine, cpus_of};
use crate::{Error, ErrorKind, Result};

/// The fewest cores that hold a rank's caller and its helper threads side by side.
const ENOUGH_CORES: usize = 2;

/// How the launcher binds ranks to CPUs. It only hands out CPUs that it may use itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Binding {
    /// Equal shares that overlap neither each other nor two NUMA nodes, if each gets at least two
    /// cores. Otherwise, and for a single rank, no binding.
    #[default]
    Auto,
    /// One core each, with its hardware threads. More ranks than cores is an error.
    Core,
    /// One NUMA node each, shared between neighbouring ranks if there are more ranks than nodes.
    Numa,
    /// No binding.
    None,
}

/// The CPUs of each rank, out of `allowed`. An empty set leaves the rank unbound.
pub(super) fn assign(
    machine: &Machine,
    allowed: &[usize],
    ranks: usize,
    binding: Binding,
) -> Result<Vec<Vec<usize>>> {
    let usable = |core: &Core| {
        let cpus = Vec::from_iter(core.cpus.iter().copied().filter(|cpu| allowed.contains(cpu)));
        (!cpus.is_empty()).then_some(Core { cpus, ..*core })
    };
    let cores = Vec::from_iter(machine.cores.iter().filter_map(usable));
    let nodes = Vec::from_iter(cores.chunk_by(|a, b| a.node == b.node));

    let places: Vec<&[Core]> = match binding {
        Binding::Auto if ranks > 1 => equal_shares(&nodes, ranks),
        Binding::Auto | Binding::None => Vec::new(),
        Binding::Core if ranks > cores.len() => {
            let message = format!(
                "cannot bind {ranks} ranks to a core each, as the launcher may use only {}; \
                 start fewer ranks, or use --bind-to none",
                cores.len()
            );
            return Err(Error::new(ErrorKind::InvalidSetting, message));
        }
        Binding::Core => cores.chunks(1).take(ranks).collect(),
        // A node appears once for each of its cores, so that it gets ranks in proportion.
        Binding::Numa => nodes.iter().flat_map(|&node| node.iter().map(move |_| node)).collect(),
    };
    // Spread evenly, with neighbouring ranks next to each other.
    let place = |rank| places.get(rank * places.len() / ranks).copied().unwrap_or_default();
    Ok((0..ranks).map(|rank| cpus_of(place(rank))).collect())
}

/// At least `ranks` shares of the largest size that allows so many, or none.
fn equal_shares<'a>(nodes: &[&'a [Core]], ranks: usize) -> Vec<&'a [Core]> {
    let largest = nodes.iter().map(|node| node.len()).max().unwrap_or(0);
    (ENOUGH_CORES..=largest)
        .rev()
        .map(|size| Vec::from_iter(nodes.iter().flat_map(|node| node.chunks_exact(size))))
        .find(|shares| shares.len() >= ranks)
        .unwrap_or_default()
}
