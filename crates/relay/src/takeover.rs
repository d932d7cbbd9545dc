//! Becomes the leader: sets up on a first run, waits as a standby, and takes the slot.

use std::time::Duration;

use postrider_admin::{
    Purpose, Ready, can_run, mapping, recovery, require_none_passed_over, setup,
};
use postrider_checkpoint::{Checkpoint, emit_key};
use postrider_engine::{Mode, Restarts};
use postrider_event::{Column, Fault, FaultKind, Lsn, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, within};
use postrider_replication::{Reader, creation::reporting_waits, slot::Slot};

use crate::{
    config::RelayConfig,
    recorder::Recorder,
    status::{State, StatusBoard},
};

/// How long one step outside a term may take before Postgres counts as lost.
pub(crate) const STEP_DEADLINE: Duration = Duration::from_secs(20);
const STANDBY_POLL: Duration = Duration::from_millis(500);
/// How often `--once` looks again, since a stopped relay's slot is freed a moment after the relay is gone.
const ONCE_POLLS: u32 = 6;

/// What an operator can change to get a relay past a row or a transaction that stops it.
#[derive(PartialEq, Eq)]
pub(crate) struct Circumstances {
    incarnation: String,
    columns: Vec<Vec<Column>>,
    is_two_phase: bool,
}

/// A slot that this relay has just begun to read.
pub(crate) struct Taken {
    pub plan: Plan,
    pub reader: Reader,
    /// As it was before the takeover.
    pub checkpoint: Checkpoint,
    pub circumstances: Circumstances,
    /// Where the reader begins.
    pub confirmed: Lsn,
}

/// A relay between its terms.
pub(crate) struct Candidate<'a> {
    config: &'a RelayConfig,
    mode: Mode,
    board: &'a StatusBoard,
    was_set_up: bool,
    /// A halt that only reading the slot shows. It lasts until its circumstances change.
    stuck: Option<(Circumstances, Fault)>,
    _recorder: Option<Recorder>,
}

impl<'a> Candidate<'a> {
    pub(crate) fn new(config: &'a RelayConfig, mode: Mode, board: &'a StatusBoard) -> Self {
        Self {
            config,
            mode,
            board,
            was_set_up: false,
            stuck: None,
            _recorder: Recorder::start(config, mode, board),
        }
    }

    /// Fails with `fault` from now on, without reading the slot, until the circumstances change.
    pub(crate) fn remember_halt(&mut self, circumstances: Circumstances, fault: Fault) {
        self.stuck = Some((circumstances, fault));
    }

    /// Waits until the slot is free, and takes it.
    pub(crate) async fn take_slot(
        &mut self,
        restarts: &mut Restarts,
    ) -> Result<(Connection, Taken)> {
        let source = &self.config.source;
        let connection = source.postgres.connect().await?;
        let plan = async {
            // Without its checkpoint, a plan would take the tables for new ones and might ask about them.
            if self.was_set_up {
                Checkpoint::require(&connection, &source.slot).await?;
            }
            source.plan(&connection).await
        };
        let plan = within(STEP_DEADLINE, "reading the tables", plan).await?;
        self.set_up(&connection, &plan).await?;
        let mut fresh_plan = Some(plan);
        for polls in 0.. {
            let attempt = self.take_if_free(&connection, fresh_plan.take(), restarts);
            let taken = match within(STEP_DEADLINE, "taking the slot", attempt).await {
                Ok(taken) => taken,
                Err(fault) => {
                    Box::pin(recovery::attend(&connection, source, fault)).await?;
                    continue;
                }
            };
            if let Some(taken) = taken {
                self.stuck = None;
                self.board.set_reader(taken.reader.backend_pid);
                return Ok((connection, taken));
            }
            match self.mode {
                Mode::Forever => restarts.handle_started(),
                Mode::Once if polls >= ONCE_POLLS && !restarts.has_started() => break,
                Mode::Once => {}
            }
            self.board.enter(State::Standby, None);
            self.board.write().forget_window();
            tokio::time::sleep(STANDBY_POLL).await;
        }
        let what = format!("another relay is reading slot {:?}", source.slot);
        Err(Fault::new(FaultKind::SlotInUse, what).with_fix("Stop it, or let it do the work."))
    }

    async fn set_up(&mut self, connection: &Connection, plan: &Plan) -> Result<()> {
        // A checkpoint that vanishes under a running relay is no first run.
        if self.was_set_up {
            return Ok(());
        }
        let is_complete = setup::is_complete(connection, &plan.slot);
        if !within(STEP_DEADLINE, "reading the checkpoint", is_complete).await? {
            // It has no deadline, because it waits for open transactions and may copy a large table.
            let ensure = setup::ensure(connection, plan, self.config.existing_rows);
            let show = |wait: Option<&Fault>| self.board.show(State::Starting, wait);
            reporting_waits(connection, &plan.slot, show, ensure).await?;
        }
        mapping::log(plan);
        self.was_set_up = true;
        Ok(())
    }

    /// None while another relay has the slot. Without a `fresh_plan`, it reads the tables again.
    async fn take_if_free(
        &self,
        connection: &Connection,
        fresh_plan: Option<Plan>,
        restarts: &Restarts,
    ) -> Result<Option<Taken>> {
        let source = &self.config.source;
        let slot = Slot::find(connection, &source.slot).await?;
        if slot.is_some_and(|slot| slot.is_usable && slot.active_pid.is_some()) {
            return Ok(None);
        }
        let plan = match fresh_plan {
            Some(plan) => plan,
            None => source.plan(connection).await?,
        };
        let Ready { checkpoint, slot } = can_run(connection, &plan, Purpose::Act).await?;
        require_none_passed_over(connection, &plan, &checkpoint).await?;
        let columns = plan.tables().map(|table| table.relation.columns.clone());
        let circumstances = Circumstances {
            incarnation: checkpoint.incarnation.clone(),
            columns: columns.collect(),
            is_two_phase: slot.is_two_phase,
        };
        if let Some((then, fault)) = &self.stuck
            && *then == circumstances
        {
            return Err(fault.clone());
        }
        let key = emit_key(connection, &source.slot).await?;
        let start = Reader::start(
            connection,
            &source.slot,
            &source.publication,
            key,
            restarts.fruitless_terms(),
        );
        match start.await {
            Ok(reader) => Ok(Some(Taken {
                plan,
                reader,
                checkpoint,
                circumstances,
                confirmed: slot.confirmed,
            })),
            Err(fault) if fault.kind == FaultKind::SlotInUse => Ok(None),
            Err(fault) => Err(fault),
        }
    }
}
