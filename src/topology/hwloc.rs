//! The machine as hwloc describes it.

use std::collections::BTreeMap;
use std::error::Error;

use hwlocality::Topology;
use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::ObjectAttributes;
use hwlocality::object::types::ObjectType;
use hwlocality::topology::builder::{BuildFlags, TopologyBuilder, TypeFilter};

use super::Extent;
use super::machine::{Core, Device, Kind, Machine, PciAddress};

/// Components that start a GPU's driver or talk to a display, and the two that take long to add
/// what the Linux component knows already: `x86` runs on every CPU in turn.
const UNWANTED: [&str; 8] = ["cuda", "nvml", "opencl", "rsmi", "levelzero", "gl", "x86", "pci"];

pub(super) fn discover(extent: Extent) -> Result<Machine, Box<dyn Error>> {
    let mut builder = Topology::builder().with_flags(BuildFlags::INCLUDE_DISALLOWED)?;
    for name in UNWANTED {
        // Naming a component that is not installed fails and costs the builder, so try a spare.
        if Topology::builder().without_component(name).is_ok() {
            builder = builder.without_component(name)?;
        }
    }
    load(builder, extent)
}

pub(super) fn load(builder: TopologyBuilder, extent: Extent) -> Result<Machine, Box<dyn Error>> {
    let io = if extent == Extent::Cores { TypeFilter::KeepNone } else { TypeFilter::KeepImportant };
    let topology = builder.with_io_type_filter(io)?.build()?;
    let devices = topology.objects_with_type(ObjectType::PCIDevice).filter_map(device).collect();
    Ok(Machine::new("hwloc", cores(&topology), devices))
}

fn cores(topology: &Topology) -> Vec<Core> {
    let mut cores = BTreeMap::new();
    for thread in topology.objects_with_type(ObjectType::PU) {
        let core = thread.first_ancestor_with_type(ObjectType::Core).unwrap_or(thread);
        let package = thread.first_ancestor_with_type(ObjectType::Package);
        let core = cores.entry(core.global_persistent_index()).or_insert_with(|| Core {
            node: first_node(thread).unwrap_or(0),
            package: package.map_or(0, TopologyObject::logical_index),
            cpus: Vec::new(),
        });
        core.cpus.extend(thread.os_index());
    }
    cores.into_values().collect()
}

fn device(object: &TopologyObject) -> Option<Device> {
    let ObjectAttributes::PCIDevice(pci) = object.attributes()? else { return None };
    let kind = Kind::of(pci.class_id(), || Some(pci.vendor_id()))?;

    let bridges = object.ancestors().filter(|above| above.object_type() == ObjectType::Bridge);
    let mut bridges = Vec::from_iter(bridges.map(|b| b.global_persistent_index().to_string()));
    bridges.reverse();

    // hwloc hangs a device of unknown place on the root.
    let home = object.first_non_io_ancestor().filter(|home| home.parent().is_some());
    let names = object.io_children().filter_map(|child| Some(child.name()?.to_str().ok()?.into()));
    Some(Device {
        address: PciAddress {
            domain: pci.domain().into(),
            bus: pci.bus_id(),
            device: pci.bus_device(),
            function: pci.function(),
        },
        kind,
        id: (pci.vendor_id(), pci.device_id()),
        node: home.and_then(first_node),
        bridges,
        names: if kind == Kind::Nic { names.collect() } else { Vec::new() },
    })
}

/// Ordinary memory is numbered before any special memory that is as near.
fn first_node(object: &TopologyObject) -> Option<usize> {
    object.nodeset()?.first_set().map(usize::from)
}
