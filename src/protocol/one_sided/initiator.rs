//! The side that reads or writes.
//!
//! ```text
//! its buffer is ready → mapped copy, or a place in the window → the data moves → notification
//! ```

use std::sync::Arc;

use super::{Key, WINDOW, context_of};
use crate::memory::Memory;
use crate::memory::region::Region;
use crate::protocol::children::Parent;
use crate::protocol::request::{Request, State, involving, peer_failed, peer_refused};
use crate::protocol::wire::{Answer, Frame, MAX_PAYLOAD};
use crate::protocol::{Delivery, Envelope, Operand, Protocol, RequestId, Violation};
use crate::transport::Fabric;
use crate::types::{Peer, Token};
use crate::{Error, ErrorKind, Layout, MAX_TAG, Path, Result};

/// A read or a write of a peer's registration.
#[derive(Clone)]
pub(crate) struct Access {
    pub peer: Peer,
    pub key: Key,
    pub write: bool,
    /// The bytes of the registration. There are as many as in the initiator's buffer.
    pub layout: Layout,
    /// Whether the descriptor says that the owner lends the memory to its node.
    pub mappable: bool,
    pub notification: Option<Notification>,
}

/// The message that follows an access which has succeeded.
#[derive(Clone)]
pub(crate) struct Notification {
    pub envelope: Envelope,
    pub region: Region,
    /// Keeps `region` valid.
    pub _bytes: Arc<[u8]>,
}

pub(super) struct Initiated {
    pub access: Access,
    pub step: Step,
    /// The way that the data has taken, or the first thing that went wrong.
    pub outcome: Result<Path>,
}

#[derive(Clone, Copy)]
pub(super) enum Step {
    /// It waits for its buffer, a loan or the window, and nothing has touched either memory.
    Waiting,
    /// The owner serves it. `part` is `None` once the message has ended on this side.
    Asked {
        tag: u32,
        part: Option<RequestId>,
        answered: bool,
    },
    /// A mapped copy is under way.
    Copying,
    /// The NIC is at work on the operation with this token.
    Remote(Token),
    Notifying(RequestId),
}

impl Initiated {
    pub fn is_notifying(&self) -> bool {
        matches!(self.step, Step::Notifying(_))
    }

    fn note(&mut self, outcome: Result<Path>) {
        let refused = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Refused);
        if self.outcome.is_ok() || refused && self.has_failed_at_owner() {
            self.outcome = outcome;
        }
    }

    /// If so, the owner's answer tells whether that was a refusal.
    fn has_failed_at_owner(&self) -> bool {
        self.outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::PeerFailed)
    }
}

impl<N: Fabric, M: Memory> Protocol<N, M> {
    /// Starts a read into `operand`, or a write from it.
    pub fn access(
        &mut self,
        access: Access,
        Operand { region, ready }: Operand,
    ) -> Result<RequestId> {
        let id = self.requests.next_id()?;
        let envelope = Envelope { context: context_of(access.write), peer: access.peer, tag: 0 };
        self.requests
            .insert(id, Request::new(envelope, region, access.write, ready, State::Access));
        let outcome = Ok(self.endpoint(access.peer).eager_path);
        self.one_sided.accesses.insert(id, Initiated { access, step: Step::Waiting, outcome });
        if ready {
            self.begin_access(id);
        }
        Ok(id)
    }

    /// Takes an access whose buffer is ready as far as it can go.
    pub(in crate::protocol) fn begin_access(&mut self, id: RequestId) {
        if !self.try_mapped(id) && !self.try_rma(id) {
            self.queue_access(id);
        }
    }

    /// Has the owner serve an access.
    pub(super) fn queue_access(&mut self, id: RequestId) {
        let Some(peer) = self.one_sided.accesses.get(&id).map(|it| it.access.peer) else { return };
        if let Some(error) = self.endpoint(peer).gone.clone() {
            return self.finish_access(id, Err(error));
        }
        self.one_sided.with(peer).queue.push_back(id);
        self.fill_window(peer);
    }

    fn fill_window(&mut self, peer: Peer) {
        while let dealings = self.one_sided.with(peer)
            && dealings.asked.len() < WINDOW
            && let Some(id) = dealings.queue.pop_front()
        {
            if let Err(error) = self.ask(id) {
                self.finish_access(id, Err(error));
            }
        }
    }

    fn ask(&mut self, id: RequestId) -> Result<()> {
        let Some((initiated, request)) =
            self.one_sided.accesses.get(&id).zip(self.requests.get(id))
        else {
            return Ok(());
        };
        let Access { peer, key, write, layout, .. } = initiated.access.clone();
        let operand = Operand { region: request.region.clone(), ready: true };
        self.endpoint(peer).gone.clone().map_or(Ok(()), Err)?;
        // The part must not be refused after the owner has been asked.
        self.requests.next_id()?;
        let dealings = self.one_sided.with(peer);
        let free =
            (dealings.next_tag..=MAX_TAG).chain(0..).find(|it| !dealings.asked.contains_key(it));
        let tag = free.unwrap_or_default();
        dealings.next_tag = tag + 1;
        dealings.asked.insert(tag, id);

        let shape = layout.shape();
        let dimensions: &[u8] = bytemuck::cast_slice(&shape.dimensions);
        let spelt_out = shape.pieces.spelt_out();
        let mut pieces: &[u8] = bytemuck::cast_slice(&spelt_out);
        while dimensions.len() + pieces.len() > MAX_PAYLOAD {
            let first;
            (first, pieces) = pieces.split_at(MAX_PAYLOAD.min(pieces.len()));
            self.net.send(peer, Frame::Pieces.encode().as_bytes(), first);
        }
        let head = Frame::Access { key, tag, write, dimensions: shape.dimensions.len() as u8 };
        match dimensions {
            [] => self.net.send(peer, head.encode().as_bytes(), pieces),
            _ => self.net.send(peer, head.encode().as_bytes(), &[dimensions, pieces].concat()),
        }

        let envelope = Envelope { context: context_of(write), peer, tag };
        let part = if write {
            self.start_send(envelope, operand, false)
        } else {
            self.recv(envelope, operand)
        }?;
        self.set_step(id, Step::Asked { tag, part: Some(part), answered: false });
        self.adopt(part, Parent::Access(id));
        Ok(())
    }

    pub(super) fn set_step(&mut self, id: RequestId, step: Step) {
        self.one_sided.accesses.entry(id).and_modify(|initiated| initiated.step = step);
    }

    pub(in crate::protocol) fn on_part_ended(&mut self, id: RequestId, outcome: Result<Delivery>) {
        let Some(initiated) = self.one_sided.accesses.get_mut(&id) else { return };
        let (peer, len) = (initiated.access.peer, initiated.access.layout.bytes() as u64);
        match initiated.step {
            Step::Asked { tag, answered, .. } => {
                let outcome = outcome.and_then(|delivery| match delivery.len == len {
                    true => Ok(delivery.path),
                    false => Err(peer_failed(peer, b"it sent another length than was asked for")),
                });
                let stops = outcome.is_err() && !answered;
                initiated.note(outcome);
                initiated.step = Step::Asked { tag, part: None, answered };
                if stops {
                    self.tell(peer, Frame::Stop { tag });
                }
                self.review_access(id);
            }
            _ => {
                initiated.access.notification = None;
                self.finish_access(id, outcome.map(|_| None));
            }
        }
    }

    pub(in crate::protocol) fn on_served(
        &mut self,
        peer: Peer,
        tag: u32,
        answer: Answer,
        cause: &[u8],
    ) -> Result<(), Violation> {
        let id = self.one_sided.with(peer).asked.remove(&tag).ok_or("an answer to no access")?;
        self.answered(
            id,
            match answer {
                Answer::Done => None,
                Answer::Refused => Some(peer_refused(peer, cause)),
                Answer::Failed => Some(peer_failed(peer, cause)),
            },
        );
        self.fill_window(peer);
        Ok(())
    }

    /// Notes that the owner no longer touches its memory for the access `id`.
    fn answered(&mut self, id: RequestId, error: Option<Error>) {
        let Some(Initiated { step: Step::Asked { answered, .. }, .. }) =
            self.one_sided.accesses.get_mut(&id)
        else {
            return;
        };
        *answered = true;
        error.into_iter().for_each(|error| self.stop_access(id, error));
        self.review_access(id);
    }

    /// Goes on with a served access if both memories are out of use. Only a write needs the owner's
    /// word for that.
    fn review_access(&mut self, id: RequestId) {
        if let Some(initiated) = self.one_sided.accesses.get(&id)
            && let Step::Asked { part: None, answered, .. } = initiated.step
            && (answered || !initiated.access.write && !initiated.has_failed_at_owner())
        {
            self.finish_access(id, Ok(None));
        }
    }

    /// Ends the present step of an access. `Ok` may give the way that the data has taken.
    pub(super) fn finish_access(&mut self, id: RequestId, outcome: Result<Option<Path>>) {
        let Some(initiated) = self.one_sided.accesses.get_mut(&id) else { return };
        outcome.transpose().into_iter().for_each(|outcome| initiated.note(outcome));
        let Access { peer, write, ref notification, .. } = initiated.access;
        if let (Ok(_), Some(Notification { envelope, region, .. })) =
            (&initiated.outcome, notification)
        {
            let (envelope, operand) = (*envelope, Operand { region: region.clone(), ready: true });
            return match self.start_send(envelope, operand, false) {
                Ok(part) => {
                    self.set_step(id, Step::Notifying(part));
                    self.adopt(part, Parent::Access(id));
                }
                Err(error) => self.finish_access(id, Err(error)),
            };
        }
        let Some(Initiated { access, outcome, .. }) = self.one_sided.accesses.remove(&id) else {
            return;
        };
        let len = access.layout.bytes() as u64;
        self.end_uncounted(
            id,
            outcome.map(|path| (len, path)).map_err(|it| involving(peer, write, it)),
        );
    }

    /// Ends an access with `error`, as soon as nothing uses its buffer and a write can change
    /// nothing more at the owner. A notification that has left cannot be stopped.
    pub(in crate::protocol) fn stop_access(&mut self, id: RequestId, error: Error) {
        let Some(initiated) = self.one_sided.accesses.get_mut(&id) else { return };
        match initiated.step {
            Step::Waiting => self.finish_access(id, Err(error)),
            Step::Notifying(part) => self.withdraw(part),
            Step::Remote(token) => {
                initiated.note(Err(error));
                self.net.stop_remote(token);
            }
            Step::Copying | Step::Asked { part: None, .. } => initiated.note(Err(error)),
            Step::Asked { part: Some(part), .. } => {
                initiated.note(Err(error.clone()));
                self.abort(part, error);
            }
        }
    }

    pub(super) fn lose_accesses(&mut self, peer: Peer, error: &Error) {
        let Some(dealings) = self.one_sided.dealings.get_mut(&peer) else { return };
        dealings.pieces = Vec::new();
        let (queue, asked) =
            (std::mem::take(&mut dealings.queue), std::mem::take(&mut dealings.asked));
        queue.into_iter().for_each(|id| self.finish_access(id, Err(error.clone())));
        asked.into_values().for_each(|id| self.answered(id, Some(error.clone())));
    }
}
