//! The engine's requests to Postgres. There is one at a time, and it is repeated until it succeeds.
//!
//! Giving up on a save would end the term, and the next term would publish again all that it held.

use std::{sync::Arc, time::Duration};

use postrider_event::{Fault, FaultKind, Fetch, LetterId, Lsn, Save, WantedChunks, WantedDue};

use crate::{lanes::Lane, limits::Time, pause::pause_after};

/// What the engine asks of Postgres.
#[derive(Clone, Debug)]
pub enum DatabaseRequest {
    /// Look for a hole, and then make all of this durable or none of it, unless a newer leader has taken
    /// over. Answer with [`Engine::handle_saved`](crate::Engine::handle_saved).
    Save(Arc<Save>),
    /// Load stored letters, and list them as being sent. Answer with
    /// [`Engine::handle_fetched`](crate::Engine::handle_fetched).
    Fetch(Fetch),
    /// Load chunks of the spool. Answer with [`Engine::handle_chunks`](crate::Engine::handle_chunks).
    Unspool(Vec<WantedChunks>),
    /// Load scheduled events that are due. Answer with [`Engine::handle_due`](crate::Engine::handle_due).
    LoadDue(WantedDue),
    /// Look for a hole, and for what else may have changed. Answer with
    /// [`Engine::handle_probed`](crate::Engine::handle_probed).
    Probe(Probe),
    /// Let the source ask what it needs to. Answer with
    /// [`Engine::handle_source_answered`](crate::Engine::handle_source_answered).
    SourceQuestion,
}

/// The look that a leader takes each second.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    /// Whether the slot was acknowledged since the last one.
    pub has_acknowledged: bool,
    /// Some of the letters that keys wait for. Nothing else would show that someone has deleted one.
    pub awaited: Vec<(LetterId, Lane)>,
}

/// The answer to a [`Probe`].
#[derive(Clone, Debug)]
pub struct Probed {
    /// Whether this leader's connection still holds the slot.
    pub holds_slot: bool,
    /// How long until the next request or retry is due, if there is one.
    pub next_due: Option<Duration>,
    /// The end of the WAL.
    pub end_of_wal: Lsn,
    /// How much more WAL can be written before the slot is lost. None if there is no limit.
    pub wal_headroom: Option<u64>,
    /// None unless standbys synchronise the slot.
    pub standbys: Option<Standbys>,
    /// The awaited letters that are not in the table.
    pub deleted: Vec<(LetterId, Lane)>,
}

/// How far the standbys that synchronise the slot have got.
#[derive(Clone, Copy, Debug)]
pub struct Standbys {
    /// The end of the primary's WAL.
    pub end_of_wal: Lsn,
    /// What all of them have.
    pub replicated: Lsn,
}

/// Why a [`DatabaseRequest`] did not succeed.
#[derive(Clone, Debug)]
pub enum DatabaseFailure {
    /// It was tried. If that broke the connection, the next try opens another.
    Request(Fault),
    /// No connection to the same, still running server could be opened in place of a broken one.
    Reconnect(Fault),
}

impl DatabaseFailure {
    pub(crate) fn into_fault(self) -> Fault {
        match self {
            Self::Request(fault) | Self::Reconnect(fault) => fault,
        }
    }

    /// Whether this term can never save again, or can't know what it has saved.
    pub(crate) fn ends_term(&self) -> bool {
        match self {
            Self::Request(fault) => matches!(
                fault.kind,
                FaultKind::Hole | FaultKind::Superseded | FaultKind::SaveInDoubt
            ),
            Self::Reconnect(fault) => fault.kind != FaultKind::TooManyConnections,
        }
    }
}

/// A request that has yet to succeed.
pub(crate) struct Pending {
    request: DatabaseRequest,
    /// When it was first tried.
    pub since: Time,
    failures: u32,
    pub last_fault: Option<Fault>,
    /// None while a try is under way.
    pub next_try: Option<Time>,
}

impl Pending {
    pub(crate) fn new(request: DatabaseRequest, now: Time) -> Self {
        Self {
            request,
            since: now,
            failures: 0,
            last_fault: None,
            next_try: Some(now),
        }
    }

    /// The request, if it is time to try it.
    pub(crate) fn poll(&mut self, now: Time) -> Option<DatabaseRequest> {
        self.next_try.take_if(|due| *due <= now)?;
        Some(self.request.clone())
    }

    pub(crate) fn failed(&mut self, fault: Fault, now: Time) {
        self.next_try = Some(now + pause_after(fault.retry(), self.failures));
        self.failures += 1;
        self.last_fault = Some(fault);
    }

    pub(crate) fn into_request(self) -> DatabaseRequest {
        self.request
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_error_is_tried_again_after_a_pause_that_grows() {
        let mut pending = Pending::new(DatabaseRequest::SourceQuestion, Time::ZERO);
        let mut pauses = Vec::new();
        for _ in 0..9 {
            pending.failed(Fault::new(FaultKind::Unknown, ""), Time::ZERO);
            pauses.push(pending.next_try.unwrap().as_millis());
        }
        assert_eq!(pauses, [50, 100, 200, 400, 800, 1600, 3200, 5000, 5000]);
    }
}
