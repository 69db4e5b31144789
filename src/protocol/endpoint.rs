//! What a rank keeps for one peer. An endpoint is made when the two first have dealings.

use std::collections::VecDeque;

use super::credit::{Account, ENTRY_COST, Window};
use super::rendezvous::{DeviceSharing, PeerMemory};
use super::request::RequestId;
use super::wire::MAX_PAYLOAD;
use super::{Protocol, select};
use crate::memory::Memory;
use crate::transport::{Capabilities, Departure, Fabric, Locality};
use crate::types::Peer;
use crate::{Error, Path};

pub(super) struct Endpoint {
    pub locality: Locality,
    pub eager_path: Path,
    /// The highest cost of one eager message to this peer, from the host and from a device.
    pub host_cost_limit: u64,
    pub device_cost_limit: u64,
    /// The credit that the peer has given this rank.
    pub credit: Window,
    /// The credit that this rank has given the peer.
    pub account: Account,
    /// Sends whose envelopes wait behind one that cannot leave yet, to keep their order.
    pub outbox: VecDeque<RequestId>,
    /// Why the peer will match nothing any more.
    pub gone: Option<Error>,
    /// Whether nothing at all will come from it any more.
    pub lost: bool,
    pub told_closing: bool,
    /// Whether a frame other than an eager message has come since the last tick.
    pub heard: bool,
    /// The empty chunks for it that the transport holds.
    pub empty_chunks: u32,
    pub sharing: DeviceSharing,
    pub mapped: PeerMemory,
}

impl Endpoint {
    pub fn is_network(&self) -> bool {
        self.locality == Locality::Network
    }

    /// Whether a message of `len` bytes may go eagerly, given the credit.
    #[inline]
    pub fn is_small(&self, len: u64, on_device: bool) -> bool {
        len + ENTRY_COST <= if on_device { self.device_cost_limit } else { self.host_cost_limit }
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    #[inline(always)]
    pub(super) fn endpoint(&mut self, peer: Peer) -> &mut Endpoint {
        if self.endpoints.get(peer).is_none() {
            self.open_endpoint(peer);
        }
        self.endpoints.get_mut(peer).expect("it was just opened")
    }

    #[cold]
    fn open_endpoint(&mut self, peer: Peer) {
        if peer < self.size {
            return self.welcome(peer);
        }
        // It is not one of the job's ranks, and would have an endpoint if it were connected.
        self.add_endpoint(peer, Capabilities { locality: Locality::Network, unexpected_size: 0 });
        let error = self.membership.absence_of(peer);
        let endpoint = self.endpoint(peer);
        (endpoint.gone, endpoint.lost) = (Some(error), true);
        self.departed.push(peer);
        self.any_source.note_departure(peer, Departure::Lost);
    }

    /// Makes the endpoint of a peer that the transports know.
    pub fn welcome(&mut self, peer: Peer) {
        // The program may have named it before it came.
        if self.endpoints.remove(peer).is_some() {
            self.departed.retain(|&it| it != peer);
            self.any_source.forget(peer);
        }
        let capabilities = self.net.capabilities(peer);
        self.net.watch(peer);
        self.add_endpoint(peer, capabilities);
    }

    fn add_endpoint(
        &mut self,
        peer: Peer,
        Capabilities { locality, unexpected_size }: Capabilities,
    ) {
        let network = locality == Locality::Network;
        let [host_cost_limit, device_cost_limit] = [false, true].map(|device| {
            let limit = self.settings.eager_limit(network);
            let limit = limit.unwrap_or(select::eager_limit(network, device));
            (limit.min(MAX_PAYLOAD as u64) + ENTRY_COST).min(unexpected_size / 4)
        });
        self.endpoints.get_or_insert_with(peer, || Endpoint {
            locality,
            eager_path: match locality {
                Locality::Own => Path::Own,
                Locality::Node { .. } => Path::ShmEager,
                Locality::Network => Path::OfiEager,
            },
            host_cost_limit,
            device_cost_limit,
            credit: Window::new(unexpected_size, self.senders),
            account: self.budget.open_account(),
            outbox: VecDeque::new(),
            gone: None,
            lost: false,
            told_closing: false,
            heard: false,
            empty_chunks: 0,
            sharing: DeviceSharing::new(self.rank < peer),
            mapped: PeerMemory::default(),
        });
    }
}
