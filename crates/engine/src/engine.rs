//! The leader's phases, and what it does with each thing that it is told.

use std::{sync::Arc, time::Duration};

use postrider_event::{
    Dispatch, Fault, FaultKind, Letter, LetterId, Lsn, Outcome, Position, Publish, ReadFailure,
    Record, Sink, SinkState, StreamAhead, Ticket,
};

use crate::{
    Confirmed, DatabaseFailure, DatabaseRequest, End, Goal, Happening, Health, Load, Note, Phase,
    Probe, Probed, Source, Start, Time, acknowledger::Acknowledger, database::Pending,
    health::Symptoms, replays::Scope, sinks::Sinks, window::Window,
};

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How many held keys have their letter looked for in one probe.
const AWAITED_PER_PROBE: usize = 1000;
/// The letters that are due may all be ones that are already loaded, so the next look must not follow at once.
const DUE_RECHECK: Duration = Duration::from_millis(100);
/// How long a term that is ending waits for the broker's answers.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// How long a stop may take in all.
const STOP_LIMIT: Duration = Duration::from_secs(9);
/// How long a request to Postgres may keep failing while someone waits for the result.
const FAILURE_LIMIT: Duration = Duration::from_secs(30);

/// What the driver is to do, other than publish.
#[derive(Clone, Debug)]
pub enum Command {
    /// Try this once, and answer.
    Database(DatabaseRequest),
    /// Let Postgres forget every transaction that commits before this.
    Acknowledge(Lsn),
    /// Close the sinks, hand in their last outcomes, and then call [`Engine::handle_sinks_closed`].
    CloseSinks,
    /// The term is over. This is the last command.
    End(End),
}

/// A row whose columns the config can't make sense of.
#[derive(Clone, Debug)]
pub struct UnfitRow {
    /// The row.
    pub record: Arc<Record>,
    /// What is wrong with it.
    pub fault: Fault,
    /// The failure under which it would be stored as a dead letter.
    pub rejection: Dispatch,
    /// Whether it committed after the config was last checked against its table.
    pub is_newer_than_plan: bool,
}

/// One term as leader, or one backfill. The [crate's documentation](crate) says how to call it.
pub struct Engine {
    phase: Phase,
    source: Source,
    goal: Goal,
    window: Window,
    sinks: Sinks,
    request: Option<Pending>,
    /// Whether the source can't go on before it has asked Postgres something.
    source_needs_database: bool,
    acknowledger: Acknowledger,
    has_acknowledged_since_probe: bool,
    /// None before the first probe.
    last_probe: Option<Time>,
    /// The frontier when a probe last found that the slot is no longer ours.
    slot_lost_at: Option<Position>,
    /// When a stop ends the term, whatever is unsaved.
    stop_by: Option<Time>,
}

/// Starting, time, and the driver's own news.
impl Engine {
    /// Begins in [`Phase::Reading`], at time zero.
    pub fn new(start: Start) -> Self {
        let acknowledgeable = match start.source {
            Source::Slot { start_lsn, .. } => start.progress.watermark.lsn.max(start_lsn),
            Source::Scan => Lsn(0),
        };
        Self {
            phase: Phase::Reading,
            source: start.source,
            goal: start.goal,
            sinks: Sinks::new(&start.sinks),
            window: Window::new(start),
            request: None,
            source_needs_database: false,
            acknowledger: Acknowledger::new(acknowledgeable),
            has_acknowledged_since_probe: false,
            last_probe: None,
            slot_lost_at: None,
            stop_by: None,
        }
    }

    /// Takes the time since the engine began.
    pub fn set_time(&mut self, now: Time) {
        self.window.now = now;
    }

    fn now(&self) -> Time {
        self.window.now
    }

    /// Ends the term as soon as that repeats nothing. Whatever else was about to end it is found again by the next.
    pub fn handle_stop(&mut self) {
        self.stop_by.get_or_insert(self.now() + STOP_LIMIT);
        match &mut self.phase {
            Phase::Reading | Phase::Draining(_) => self.stop_publishing(End::Finished),
            Phase::AwaitingAnswers { end, .. }
            | Phase::ClosingSinks(end)
            | Phase::LastSave(end) => *end = End::Finished,
            Phase::Ended(_) => {}
        }
    }

    fn stop_reading(&mut self, end: End) {
        if self.phase == Phase::Reading {
            self.phase = Phase::Draining(end);
        }
    }

    fn stop_publishing(&mut self, end: End) {
        if self.phase.publishes() {
            self.phase = Phase::AwaitingAnswers {
                end,
                until: self.now() + ANSWER_LIMIT,
            };
        }
    }
}

/// What the source reports.
impl Engine {
    /// Whether anything more is to be read in this term, now or once there is room.
    pub fn is_reading(&self) -> bool {
        let has_reached_goal = matches!(self.goal, Goal::Until(lsn) if self.frontier().lsn >= lsn);
        self.phase == Phase::Reading && !has_reached_goal
    }

    /// Whether the next thing from the source may be handed in.
    pub fn wants_events(&self) -> bool {
        self.is_reading() && self.window.has_room()
    }

    /// Everything before this has been handed in.
    pub fn frontier(&self) -> Position {
        self.window.ledger.frontier()
    }

    /// Takes an event if an earlier leader settled it, so that it need not be routed. Returns whether it did.
    pub fn handle_if_settled(&mut self, record: &Arc<Record>) -> bool {
        let was_settled = self.window.ledger.was_settled(record.position);
        if was_settled {
            self.window
                .note_event(Happening::AlreadySettled, record, None);
            self.window
                .ledger
                .pass(record.position, record.committed_at);
        }
        was_settled
    }

    /// Takes any other event, with what the routes make of it. It empties `dispatches`.
    pub fn handle_event(&mut self, record: &Arc<Record>, dispatches: &mut Vec<Dispatch>) {
        self.window.add_event(record, dispatches);
    }

    /// Takes an insert or message that is not ours. It has a sequence number all the same, so that the
    /// numbers don't depend on the config.
    pub fn handle_foreign(&mut self, position: Position, committed_at: i64) {
        self.window.ledger.pass(position, committed_at);
    }

    /// Takes note that every transaction that commits before `lsn` has been handed in.
    pub fn handle_boundary(&mut self, lsn: Lsn) {
        let ends_existing_rows = matches!(self.source, Source::Slot { start_lsn, .. } if self.frontier().lsn < start_lsn && lsn >= start_lsn);
        if ends_existing_rows {
            self.window.unsaved.make_urgent();
        }
        self.window.ledger.reach(Position::at(lsn));
    }

    /// Takes note that the source has no more events.
    pub fn handle_end_of_source(&mut self) {
        self.stop_reading(End::Finished);
    }

    /// Takes note that the source can't go on before a [`DatabaseRequest::ServeSource`].
    pub fn handle_source_needs_database(&mut self) {
        self.source_needs_database = true;
    }

    fn gap_until(&self) -> Lsn {
        match self.source {
            Source::Slot { gap_until, .. } => gap_until,
            Source::Scan => Lsn(0),
        }
    }

    /// Takes a row in place of [`Self::handle_event`]. It halts the relay, unless an operator has accepted a gap.
    pub fn handle_unfit_row(&mut self, row: UnfitRow) {
        let lsn = row.record.position.lsn;
        if lsn < self.gap_until() {
            return self.window.add_event(&row.record, &mut vec![row.rejection]);
        }
        let fix = format!(
            "{} Then restart the relay. Or run `postrider reset --accept-gap` to turn such rows into dead letters.",
            row.fault.fix.unwrap_or_default()
        );
        let fault = Fault::halt(format!("as of WAL location {lsn}, {}", row.fault.what), fix);
        // The table may have changed again since, so a new row gets a second look with a new plan.
        self.stop_reading(if row.is_newer_than_plan {
            End::Failed(fault)
        } else {
            End::Stuck(fault)
        });
    }

    /// Takes note that Postgres has skipped changes from a time when the publication did not exist.
    pub fn handle_publication_missing(&mut self) {
        if self.frontier().lsn >= self.gap_until() {
            self.stop_reading(End::Hole(
                "Postgres skipped changes from before the publication existed".into(),
            ));
        }
    }

    /// Takes note that nothing more can be read. All that came before must have been handed in.
    pub fn handle_read_failure(&mut self, failure: ReadFailure) {
        if self.phase != Phase::Reading {
            return;
        }
        let (cause, transaction) = match failure {
            ReadFailure::Lost(fault) => return self.stop_publishing(End::Failed(fault)),
            ReadFailure::Unsupported(fault) => return self.stop_publishing(End::Stuck(fault)),
            ReadFailure::Undecodable { cause, transaction } => (cause, transaction),
        };
        let gap_until = self.gap_until();
        let resume_at = match transaction {
            // Only that transaction is lost. The next commit record starts at least eight bytes on.
            Some(commit) if commit < gap_until => Lsn(commit.0 + 8),
            None if self.frontier().lsn < gap_until => gap_until,
            _ => {
                let cause = format!(
                    "the slot can't be read any further ({cause}), and a reset skips what Postgres can't decode"
                );
                return self.stop_reading(End::Hole(cause));
            }
        };
        self.window.ledger.reach(Position::at(resume_at));
        self.stop_reading(End::Skip(resume_at));
    }
}

/// What the sinks are given, and what they report.
impl Engine {
    /// The next message to publish.
    pub fn poll_publish(&mut self) -> Option<Publish> {
        if !self.phase.publishes() {
            return None;
        }
        let (sink, publish) = self.window.poll_publish()?;
        self.sinks.sent(sink);
        Some(publish)
    }

    /// Takes the broker's answer to a publish.
    pub fn handle_outcome(&mut self, ticket: Ticket, outcome: Outcome) -> Option<Confirmed> {
        self.sinks.answered(self.window.sink_of(ticket));
        self.window.take_outcome(ticket, outcome)
    }

    /// Takes a change of a sink's connection.
    pub fn handle_sink_state(&mut self, sink: Sink, state: SinkState) {
        if let SinkState::Down(fault) = &state
            && fault.needs_a_person()
            && self.goal != Goal::Forever
        {
            self.stop_publishing(End::Failed(fault.clone()));
        }
        self.sinks.set_state(sink, state);
    }

    /// Takes note that a sink has stopped before its first message, because its destination remembers
    /// sequence numbers that the checkpoint does not.
    pub fn handle_stream_ahead(&mut self, sink: Sink, ahead: StreamAhead) {
        self.sinks.remove(sink);
        self.stop_publishing(End::StreamAhead(ahead));
    }

    /// The answer to [`Command::CloseSinks`].
    pub fn handle_sinks_closed(&mut self) {
        if let Phase::ClosingSinks(end) = &self.phase {
            self.phase = Phase::LastSave(end.clone());
        }
    }
}

/// Postgres' answers.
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

    /// The answer to a [`DatabaseRequest::Probe`].
    pub fn handle_probed(&mut self, probed: Probed) {
        self.finish_request();
        self.acknowledger.probed(probed.standbys);
        self.window.forget_deleted(probed.deleted);
        if let Some(wait) = probed.next_due {
            self.window.replays.expect_due(self.now() + wait);
        }
        if !probed.holds_slot && self.phase == Phase::Reading {
            // What has already arrived is read first, since it may end in Postgres' own reason.
            let has_stood_still = self.slot_lost_at == Some(self.frontier());
            self.slot_lost_at = Some(self.frontier());
            if has_stood_still {
                let what = "the replication connection no longer holds the slot";
                self.stop_publishing(End::Failed(Fault::new(FaultKind::ConnectionLost, what)));
            }
        }
    }

    /// The answer to a [`DatabaseRequest::ServeSource`].
    pub fn handle_source_served(&mut self) {
        self.finish_request();
        self.source_needs_database = false;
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

/// What to do next.
impl Engine {
    /// The next command.
    pub fn poll_command(&mut self) -> Option<Command> {
        if let Some(lsn) = self.acknowledger.poll() {
            self.has_acknowledged_since_probe = true;
            return Some(Command::Acknowledge(lsn));
        }
        self.next_phase()
            .or_else(|| self.poll_database().map(Command::Database))
    }

    /// Leaves the phase if its work is done, and gives the command that goes with that.
    fn next_phase(&mut self) -> Option<Command> {
        if !self.is_reading() {
            self.stop_reading(End::Finished);
        }
        let now = self.now();
        let is_quiet = self.request.is_none();
        let end = match &self.phase {
            Phase::Ended(end) => end.clone(),
            _ if self.stop_by.is_some_and(|limit| now >= limit) => End::StoppedUnsaved,
            // The first probe finds the requests that were waiting for a leader.
            Phase::Draining(end)
                if self.window.is_idle() && is_quiet && self.probe_due() != Some(Time::ZERO) =>
            {
                self.phase = Phase::ClosingSinks(end.clone());
                return Some(Command::CloseSinks);
            }
            Phase::AwaitingAnswers { end, until }
                if now >= *until || !self.sinks.may_still_answer() =>
            {
                self.phase = Phase::ClosingSinks(end.clone());
                return Some(Command::CloseSinks);
            }
            Phase::LastSave(end) if self.window.is_all_saved() && is_quiet => end.clone(),
            _ => return None,
        };
        self.phase = Phase::Ended(end.clone());
        Some(Command::End(end))
    }

    fn poll_database(&mut self) -> Option<DatabaseRequest> {
        let now = self.now();
        if self.request.is_none() {
            self.request = Some(Pending::new(self.next_request()?, now));
        }
        self.request.as_mut()?.poll(now)
    }

    fn next_request(&mut self) -> Option<DatabaseRequest> {
        if self.probe_due().is_some_and(|due| due <= self.now()) {
            self.last_probe = Some(self.now());
            return Some(DatabaseRequest::Probe(Probe {
                has_acknowledged: std::mem::take(&mut self.has_acknowledged_since_probe),
                awaited: self.window.keys.next_unreleased(AWAITED_PER_PROBE),
            }));
        }
        if !self.phase.publishes() {
            self.window.unsaved.make_urgent();
        }
        if let Some(save) = self.window.poll_save() {
            return Some(DatabaseRequest::Save(Arc::new(save)));
        }
        if self.source_needs_database && self.is_reading() {
            return Some(DatabaseRequest::ServeSource);
        }
        self.window
            .poll_fetch(self.fetch_scope()?)
            .map(DatabaseRequest::Fetch)
    }

    fn probe_due(&self) -> Option<Time> {
        let due = self
            .last_probe
            .map_or(Time::ZERO, |last| last + PROBE_INTERVAL);
        (self.source != Source::Scan && self.phase.publishes()).then_some(due)
    }

    fn fetch_scope(&self) -> Option<Scope> {
        let scope = if self.sinks.are_all_up() {
            Scope::All
        } else {
            Scope::OnlyDiscards
        };
        self.phase.publishes().then_some(scope)
    }

    /// When the `poll_*` methods or [`Self::health`] may have something new, even if nothing happens.
    pub fn next_deadline(&self) -> Time {
        let for_database = match &self.request {
            Some(request) => [request.next_try, None, None],
            None => [
                self.probe_due(),
                self.window.save_due(),
                self.fetch_scope()
                    .and_then(|scope| self.window.fetch_due(scope)),
            ],
        };
        let for_phase = match self.phase {
            Phase::Reading | Phase::Draining(_) => self.window.outgoing.refused.next_due(),
            Phase::AwaitingAnswers { until, .. } => Some(until),
            Phase::ClosingSinks(_) | Phase::LastSave(_) | Phase::Ended(_) => None,
        };
        let deadlines = for_database
            .into_iter()
            .chain([for_phase, self.stop_by])
            .flatten();
        deadlines.fold(self.now() + PROBE_INTERVAL, Time::min)
    }
}

/// What there is to know.
impl Engine {
    /// What the leader is doing.
    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    /// Whether events flow, and if not, why.
    pub fn health(&self) -> Health {
        let symptoms = Symptoms {
            sinks: &self.sinks,
            request: self.request.as_ref(),
            is_at_max_held: self.window.is_at_max_held(),
            refused_since: self.window.outgoing.refused.since(),
        };
        symptoms.health(self.now())
    }

    /// How full it is.
    pub fn load(&self) -> Load {
        Load {
            messages: self.window.ledger.messages(),
            bytes: self.window.bytes(),
            unconfirmed: self.sinks.unanswered(),
            waiting_on_keys: self.window.waiting(),
            oldest_committed_at: self
                .window
                .ledger
                .oldest()
                .map(|record| record.committed_at),
        }
    }

    /// The decisions since the last call, if [`Start::keeps_notes`].
    pub fn take_notes(&mut self) -> Vec<Note> {
        self.window.notes.take()
    }
}
