//! What the engine does with Postgres' answers.

use std::{sync::Arc, time::Duration};

use postrider_event::{Chunk, Dispatch, DueEvents, Fault, FaultKind, Letter, LetterId, Record};

use super::Engine;
use crate::{
    database::{DatabaseFailure, DatabaseRequest, Probed},
    phase::{End, Phase},
    start::Goal,
};

/// The letters that are due may all be ones that are already loaded, so the next look must not follow at once.
const DUE_RECHECK: Duration = Duration::from_millis(100);

/// How long a request to Postgres may keep failing while someone waits for the result.
const FAILURE_LIMIT: Duration = Duration::from_secs(30);

impl Engine {
    fn finish_request(&mut self) -> DatabaseRequest {
        self.request
            .take()
            .expect("only a request is answered")
            .into_request()
    }

    /// The answer to a [`DatabaseRequest::Save`], with the ids of its new letters in their order.
    pub fn handle_saved(&mut self, ids: &[LetterId]) {
        let DatabaseRequest::Save(save) = self.finish_request() else {
            panic!("the request was no save")
        };
        self.window.saved(ids);
        self.acknowledger.saved(save.progress.watermark.lsn);
    }

    /// The answer to a [`DatabaseRequest::Fetch`]: the letters, oldest first, each with all that today's
    /// routes make of its event; those that are not in the table; and how long until the next one is due.
    pub fn handle_fetched(
        &mut self,
        letters: Vec<(Letter, Vec<Dispatch>)>,
        missing: &[LetterId],
        next_due: Option<Duration>,
    ) {
        self.finish_request();
        self.window.add_letters(letters, missing);
        if let Some(wait) = next_due {
            self.window
                .replays
                .expect_due(self.now() + wait.max(DUE_RECHECK));
        }
    }

    /// The answer to a [`DatabaseRequest::Unspool`], in the order asked for. `route` appends all that today's
    /// routes make of an event.
    pub fn handle_chunks(
        &mut self,
        chunks: Vec<Chunk>,
        route: impl FnMut(&Arc<Record>, &mut Vec<Dispatch>),
    ) {
        let DatabaseRequest::Unspool(wanted) = self.finish_request() else {
            panic!("the request was for no chunks")
        };
        self.window.add_chunks(&wanted, chunks, route);
    }

    /// The answer to a [`DatabaseRequest::LoadDue`]. `route` appends all that today's routes make of an event.
    pub fn handle_due(
        &mut self,
        found: DueEvents,
        route: impl FnMut(&Arc<Record>, &mut Vec<Dispatch>),
    ) {
        self.finish_request();
        self.window.add_due(found, route);
    }

    /// The answer to a [`DatabaseRequest::Probe`].
    pub fn handle_probed(&mut self, probed: Probed) {
        self.finish_request();
        self.acknowledger.probed(probed.standbys);
        self.window.spool.look_again();
        self.end_of_wal = probed.end_of_wal;
        if self.wants_events() {
            self.window.wal_pressure.handle_keeping_up();
        } else {
            let lag = probed.end_of_wal.0.saturating_sub(self.frontier().lsn.0);
            self.window
                .wal_pressure
                .handle_full_window(lag, probed.wal_headroom);
        }
        self.window.forget_deleted(probed.deleted);
        if let Some(wait) = probed.next_due {
            self.window.replays.expect_due(self.now() + wait);
        }
        // Any other drain follows a failure of the reader, which may have cost the slot.
        let needs_slot = matches!(self.phase, Phase::Reading | Phase::Draining(End::Finished));
        if needs_slot && !probed.holds_slot {
            // What has already arrived is read first, since it may end in Postgres' own reason.
            let has_stood_still = self.slot_lost_at == Some(self.frontier());
            self.slot_lost_at = Some(self.frontier());
            if has_stood_still {
                let what = "the replication connection no longer holds the slot";
                self.stop_publishing(End::Failed(Fault::new(FaultKind::ConnectionLost, what)));
            }
        }
    }

    /// The answer to a [`DatabaseRequest::SourceQuestion`].
    pub fn handle_source_answered(&mut self) {
        self.finish_request();
        self.source_has_question = false;
    }

    /// The answer to any request that did not succeed.
    pub fn handle_database_failure(&mut self, failure: DatabaseFailure) {
        let now = self.now();
        let request = self.request.as_mut().expect("only a request can fail");
        if failure.ends_term() {
            self.phase = Phase::Ended(End::Failed(failure.into_fault()));
        } else if self.goal != Goal::Forever && now > request.since + FAILURE_LIMIT {
            self.phase = Phase::Ended(End::Failed(Fault {
                kind: FaultKind::Setup,
                ..failure.into_fault()
            }));
        } else {
            request.failed(failure.into_fault(), now);
        }
    }
}
