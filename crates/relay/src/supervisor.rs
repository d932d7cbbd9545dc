//! Outlasts outages: connects, sets up, waits as a standby, leads, and starts over.

use std::time::Duration;

use postrider_admin::{Purpose, Ready, adopt_new_tables, can_run, setup};
use postrider_checkpoint::{Checkpoint, Lease, emit_key};
use postrider_delivery::{Delivery, Pauses, Producer};
use postrider_event::{
    Column, EMITTED, Fault, FaultKind, Lsn, Progress, Relation, Result, Retry, RouteId, StreamAhead,
};
use postrider_outbox::{AfterPublish, Plan, source_name};
use postrider_postgres::{Connection, within};
use postrider_replication::{
    Reader,
    slot::{self, Slot},
};
use postrider_store::{existing, leader};
use tokio::sync::watch;

use crate::{
    Dispatcher, RelayConfig, State, StatusBoard,
    core::Core,
    instruments::{Instruments, reconnects},
    intake::Intake,
    jobs::Database,
    retention::expire_rows,
    survey,
    term::{End, Term},
};

const STEP_DEADLINE: Duration = Duration::from_secs(20);
const STANDBY_POLL: Duration = Duration::from_millis(500);
/// A stopped relay's slot is freed a moment after the relay is gone.
const ONCE_SLOT_POLLS: u32 = 6;
const HALT_POLL: Duration = Duration::from_secs(1);
const STOP_DEADLINE: Duration = Duration::from_secs(9);
const SLOT_IN_USE: &str = "55006";

/// How long to relay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Until told to stop.
    Forever,
    /// Until all that was committed before the start is settled.
    Once,
}

struct Supervisor<'a> {
    config: &'a RelayConfig,
    mode: Mode,
    board: &'a StatusBoard,
    stop: watch::Receiver<bool>,
    instruments: Instruments,
    /// Whether the config has ever been found to fit the database.
    has_started: bool,
    was_set_up: bool,
    /// How many terms in a row read for long, got nowhere, and lost their stream.
    fruitless_tries: u32,
    until: Option<Lsn>,
    /// A halt that only reading the slot shows. It lasts until its circumstances change.
    stuck: Option<(Circumstances, Fault)>,
    /// A publishing id that was just found to belong to an event in the slot.
    recognised_id: u64,
}

/// What an operator can change to get a relay past a row or a transaction that stops it.
#[derive(PartialEq, Eq)]
struct Circumstances {
    incarnation: String,
    columns: Vec<Vec<Column>>,
    is_two_phase: bool,
}

/// A slot that this relay has just begun to read.
struct Taken {
    connection: Connection,
    plan: Plan,
    reader: Reader,
    /// As it was before the takeover.
    checkpoint: Checkpoint,
    circumstances: Circumstances,
}

async fn take_over(connection: &Connection, plan: &Plan) -> Result<Lease> {
    let mut lease = Lease::take(connection, &plan.slot).await?;
    // The former leader could change the checkpoint until it was fenced off.
    can_run(connection, plan, Purpose::Act).await?;
    adopt_new_tables(connection, plan, &mut lease).await?;
    Ok(lease)
}

async fn stopped(mut stop: watch::Receiver<bool>) {
    let _ = stop.wait_for(|stop| *stop).await;
}

/// Relays until `stop` turns true. Once it has started, only [`Mode::Once`] ever fails.
pub async fn run(
    config: &RelayConfig,
    mode: Mode,
    board: &StatusBoard,
    stop: watch::Receiver<bool>,
) -> Result<()> {
    let instruments = Instruments::new(config, board);
    let mut supervisor = Supervisor {
        config,
        mode,
        board,
        stop: stop.clone(),
        instruments,
        has_started: false,
        was_set_up: false,
        fruitless_tries: 0,
        until: None,
        stuck: None,
        recognised_id: 0,
    };
    let overdue = async {
        stopped(stop).await;
        tokio::time::sleep(STOP_DEADLINE).await;
        tracing::warn!(
            "stopping without a last save, since Postgres does not answer; the latest events will be sent again"
        );
    };
    tokio::select! {
        outcome = supervisor.run() => outcome,
        () = overdue => Ok(()),
    }
}

impl Supervisor<'_> {
    async fn run(&mut self) -> Result<()> {
        // A wrong broker password should not leave a new slot behind, retaining WAL.
        if let Some(Err(fault)) = self.unless_stopped(self.config.delivery.try_login()).await
            && (fault.needs_a_person() || self.mode == Mode::Once)
        {
            return Err(fault);
        }
        let mut pauses = Pauses::default();
        while !*self.stop.borrow() {
            let outcome = self.attempt().await;
            self.instruments.abandon_messages();
            let fault = match outcome {
                Ok(true) => break,
                Ok(false) => continue,
                Err(fault) if fault.kind == FaultKind::TableChanged => {
                    tracing::warn!("{fault}");
                    continue;
                }
                Err(fault) => fault,
            };
            // The database may come back from a restored disk.
            self.recognised_id = 0;
            let before = self.board.read().state;
            let state = match (fault.retry(), self.has_started, self.mode) {
                (Retry::AfterChange, false, _)
                | (Retry::AfterChange | Retry::AfterDecision, _, Mode::Once)
                | (_, false, Mode::Once) => return Err(fault),
                (Retry::AfterChange | Retry::AfterDecision, _, Mode::Forever) => State::Halted,
                (_, false, _) => State::Starting,
                (_, true, _) => State::Reconnecting,
            };
            self.has_started |= state == State::Halted;
            if state == State::Reconnecting
                && matches!(before, State::Streaming | State::Blocked | State::Standby)
            {
                reconnects("postgres").increment(1);
                pauses = Pauses::default();
            }
            self.board.enter(state, Some(&fault));
            let pause = async {
                if state == State::Halted {
                    tokio::time::sleep(HALT_POLL).await
                } else {
                    pauses.wait().await
                }
            };
            self.unless_stopped(pause).await;
        }
        Ok(())
    }

    fn unless_stopped<T, F: Future<Output = T>>(
        &self,
        work: F,
    ) -> impl Future<Output = Option<T>> + use<T, F> {
        let stop = stopped(self.stop.clone());
        async {
            tokio::select! {
                biased;
                () = stop => None,
                outcome = work => Some(outcome),
            }
        }
    }

    /// Returns whether the relay is done.
    async fn attempt(&mut self) -> Result<bool> {
        let stop = self.stop.clone();
        let Taken {
            connection,
            plan,
            reader,
            checkpoint: before,
            circumstances,
        } = tokio::select! {
            biased;
            () = stopped(stop) => return Ok(true),
            taken = self.take_slot() => taken?,
        };
        let config = self.config;
        let mut dispatcher = Dispatcher::for_plan(config, &before, &plan, reader.end_of_wal)?;
        let Some(lease) = self
            .unless_stopped(within(
                STEP_DEADLINE,
                "taking over",
                take_over(&connection, &plan),
            ))
            .await
        else {
            return Ok(true);
        };
        let (lease, slot) = (lease?, &plan.slot);
        let checkpoint = &lease.checkpoint;
        let load = async {
            if self.mode == Mode::Once && self.until.is_none() {
                self.until = Some(connection.end_of_wal().await?);
            }
            let emitted = Relation::emitted(source_name(&connection, EMITTED, 0).await?);
            if let Some(history) = dispatcher.take_changed_history() {
                lease.save_column_history(&connection, &history).await?;
            }
            let intake = Intake::new(checkpoint, emitted, reader.end_of_wal, self.until);
            Ok((
                intake,
                leader::holds(&connection, slot).await?,
                existing::total(&connection, slot).await?,
            ))
        };
        let (intake, holds, existing_rows) = within(STEP_DEADLINE, "taking over", load).await?;
        let routes: Vec<RouteId> = config
            .source
            .router
            .routes()
            .map(|(route, _)| route.id.clone())
            .collect();
        while within(
            STEP_DEADLINE,
            "taking over",
            leader::replace_bare_names(&connection, slot, &routes),
        )
        .await?
            > 0
        {}
        self.has_started = true;

        let cleans_up = plan
            .outboxes
            .iter()
            .any(|outbox| outbox.after_publish != AfterPublish::Keep);
        let producer = Producer {
            // Any change to these makes streams take events again, rather than drop them as repeats.
            name: format!(
                "postrider/{slot}/{}/{}/{:016x}",
                checkpoint.incarnation, reader.timeline, config.routing_hash
            ),
            known_until: checkpoint
                .progress
                .sequence
                .max(std::mem::take(&mut self.recognised_id)),
            may_be_restored: checkpoint.was_restarted,
        };
        let database = within(
            STEP_DEADLINE,
            "taking over",
            Database::new(connection, &plan, &lease, self.mode),
        )
        .await?;
        let term = Term {
            database: &database,
            core: Core::new(
                config.limits,
                cleans_up,
                self.with_todays_routes(&checkpoint.progress),
                &holds,
            ),
            intake,
            dispatcher,
            reader,
            delivery: Delivery::resume(&config.delivery, producer),
            instruments: &mut self.instruments,
            board: self.board,
            until: self.until,
            existing_rows,
        };
        drop(holds);
        let began = tokio::time::Instant::now();
        let end = tokio::select! {
            end = term.run(stopped(self.stop.clone())) => end?,
            never = expire_rows(&config.source.postgres, &plan) => match never {},
        };
        let conclude = async |connection: &Connection| match end {
            End::Finished => Ok(true),
            End::Failed(fault) => {
                let saved = within(
                    STEP_DEADLINE,
                    "reading the checkpoint",
                    Checkpoint::require(connection, slot),
                )
                .await?;
                let is_fruitless =
                    began.elapsed() > STEP_DEADLINE && saved.progress == checkpoint.progress;
                self.fruitless_tries = if is_fruitless {
                    self.fruitless_tries + 1
                } else {
                    0
                };
                Err(fault)
            }
            End::Stuck(fault) => {
                self.stuck = Some((circumstances, fault.clone()));
                Err(fault)
            }
            End::Hole(cause) => Err(within(
                STEP_DEADLINE,
                "recording a hole",
                lease.record_hole(connection, &cause),
            )
            .await?),
            End::StreamAhead(StreamAhead::Unknown) => {
                tracing::warn!(
                    "Postgres was restarted, so streams get again what was not checkpointed; give the RabbitMQ user read permission on them to avoid that"
                );
                within(
                    STEP_DEADLINE,
                    "saving the checkpoint",
                    lease.renew(connection),
                )
                .await
                .map(|()| false)
            }
            End::StreamAhead(StreamAhead::At(id)) => self
                .look_for_id(connection, &plan, &lease, id)
                .await
                .map(|()| false),
            End::Skip(lsn) => {
                tracing::warn!(%lsn, "skipping WAL that Postgres can't decode, as `reset --accept-gap` allowed");
                slot::skip_to(connection, slot, lsn).await.map(|()| false)
            }
        };
        database.with(conclude).await
    }

    /// A route that has changed may now make other messages, so it does not count as settled any more.
    fn with_todays_routes(&self, saved: &Progress) -> Progress {
        let mut progress = saved.clone();
        for (_, routes) in &mut progress.partly_settled {
            *routes = routes
                .iter()
                .filter_map(|stored| self.config.source.router.unchanged_route(stored))
                .collect();
        }
        progress
    }

    /// A stream is ahead of the checkpoint after any crash. But if no event in the slot has the id that it saw
    /// last, the events that it has were erased from the database, and it would drop new ones in their place.
    async fn look_for_id(
        &mut self,
        connection: &Connection,
        plan: &Plan,
        lease: &Lease,
        id: u64,
    ) -> Result<()> {
        match self
            .unless_stopped(survey::has_event_numbered(connection, plan, id))
            .await
        {
            None => {}
            Some(Ok(true)) => self.recognised_id = id,
            Some(Ok(false)) => {
                tracing::warn!(
                    "a stream has events that the database lacks, as after a restore; it gets all from the checkpoint on"
                );
                within(
                    STEP_DEADLINE,
                    "saving the checkpoint",
                    lease.renew(connection),
                )
                .await?;
            }
            // A standby has taken the slot, and looks for itself.
            Some(Err(fault)) if fault.is(SLOT_IN_USE) => {}
            Some(Err(fault)) => return Err(fault),
        }
        Ok(())
    }

    async fn take_slot(&mut self) -> Result<Taken> {
        let config = self.config;
        let connection = config.source.postgres.connect().await?;
        let mut plan = within(
            STEP_DEADLINE,
            "reading the tables",
            config.source.plan(&connection),
        )
        .await?;
        // A checkpoint that vanishes under a running relay is no first run.
        if !self.was_set_up
            && !within(
                STEP_DEADLINE,
                "reading the checkpoint",
                setup::is_complete(&connection, &config.source.slot),
            )
            .await?
        {
            // No deadline: it waits for open transactions, and may copy a large table.
            setup::ensure(&connection, &plan, config.existing_rows).await?;
        }
        self.was_set_up = true;
        for polls in 0.. {
            let look = async {
                if Slot::find(&connection, &config.source.slot)
                    .await?
                    .is_some_and(|slot| slot.is_usable && slot.active_pid.is_some())
                {
                    return Ok(None);
                }
                if polls > 0 {
                    plan = config.source.plan(&connection).await?;
                }
                let Ready { checkpoint, slot } = can_run(&connection, &plan, Purpose::Act).await?;
                let circumstances = Circumstances {
                    incarnation: checkpoint.incarnation.clone(),
                    columns: plan
                        .tables()
                        .map(|table| table.relation.columns.clone())
                        .collect(),
                    is_two_phase: slot.is_two_phase,
                };
                if let Some((_, fault)) = self
                    .stuck
                    .as_ref()
                    .filter(|(then, _)| *then == circumstances)
                {
                    return Err(fault.clone());
                }
                let key = emit_key(&connection, &config.source.slot).await?;
                match Reader::start(
                    &connection,
                    &config.source.slot,
                    &config.source.publication,
                    key,
                    self.fruitless_tries,
                )
                .await
                {
                    Err(fault) if fault.is(SLOT_IN_USE) => Ok(None),
                    started => Ok(Some((started?, checkpoint, circumstances))),
                }
            };
            if let Some((reader, checkpoint, circumstances)) =
                within(STEP_DEADLINE, "taking the slot", look).await?
            {
                self.stuck = None;
                return Ok(Taken {
                    connection,
                    plan,
                    reader,
                    checkpoint,
                    circumstances,
                });
            } else if self.mode == Mode::Once && !self.has_started && polls >= ONCE_SLOT_POLLS {
                break;
            }
            self.has_started |= self.mode == Mode::Forever;
            self.board.enter(State::Standby, None);
            self.board.write().forget_window();
            tokio::time::sleep(STANDBY_POLL).await;
        }
        Err(Fault::transient(format!(
            "another relay is reading slot {:?}",
            config.source.slot
        ))
        .with_fix("Stop it, or let it do the work."))
    }
}
