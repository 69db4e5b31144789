//! The short cut of `MPI_Waitall`: one wait for all its plain receives.

use rankwire::RawReceive;

use super::request::{Activity, Entry, Requests, SENT};
use super::status::{Outcome, Role};
use crate::abi::*;
use crate::error::Result;
use crate::table::Handle;

/// Waits for all the plain receives among `handles` at once. Then it completes requests from the first
/// on, for as long as they are such receives that went well or sends that ended at once, and gives
/// their number. If a handle is bad, it does nothing.
#[inline(always)]
pub fn receive_all(
    requests: &mut Requests,
    handles: &mut [RequestHandle],
    statuses: &mut [Status],
) -> Result<usize> {
    let results = RawReceive::wait_all(take_receives(requests, handles)?);
    let (mut completed, mut received) = (0, 0);
    for handle in handles.iter_mut() {
        let status = statuses.get_mut(completed);
        let awaited = |entry: &mut Entry| {
            entry.plan.is_none() && entry.receive().is_some_and(|receive| receive.is_none())
        };
        if *handle == SENT {
            Outcome::Empty.report(status)?;
        } else if let Some(Ok(message)) = results.get(received)
            && let Some(Entry { activity, comm: _comm, plan }) =
                requests.remove_if(*handle, awaited)
        {
            // These own nothing, and finding that out again is a call.
            std::mem::forget((activity, plan));
            status.into_iter().for_each(|status| status.describe(message));
            received += 1;
        } else {
            break;
        }
        *handle = MPI_REQUEST_NULL;
        completed += 1;
    }
    let mut results = results.into_iter().skip(received);
    for &handle in &handles[completed..] {
        if let Some(Entry { activity, .. }) = requests.find(handle)
            && let Some(Activity::Receive { receive: None, room }) = *activity
        {
            *activity =
                results.next().map(|it| Activity::Over(Outcome::of(it, Role::Receive(room))));
        }
    }
    Ok(completed)
}

/// Takes the plain receives out of their entries, to be waited for together. If a handle is bad, it
/// takes none.
#[inline(always)]
fn take_receives(
    requests: &mut Requests,
    handles: &[RequestHandle],
) -> Result<Vec<RawReceive<'static>>> {
    let mut receives = Vec::with_capacity(handles.len());
    for &handle in handles {
        match requests.find(handle) {
            Some(entry) => {
                if let Some(receive) = entry.receive().and_then(Option::take) {
                    receives.push(receive);
                }
            }
            None if matches!(handle, MPI_REQUEST_NULL | SENT) => {}
            None => {
                let mut receives = receives.into_iter();
                for &handle in handles {
                    if let Some(place @ None) = requests.find(handle).and_then(Entry::receive) {
                        *place = receives.next();
                    }
                }
                return Err(handle.refuse());
            }
        }
    }
    Ok(receives)
}
