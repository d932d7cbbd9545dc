//! Feeds the core: first any existing rows, then the WAL.

use std::{collections::VecDeque, sync::Arc};

use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Dispatch, Fault, Lsn, Record, Relation, Result, Tuple};
use postrider_replication::{Item, LargeRow, Stamp};
use rustc_hash::FxHashMap;

use crate::{Dispatcher, core::Core, dispatcher::Age, jobs::Job, term::End};

const MAYBE_A_PARTITION: &str = "its table had the outbox's columns, and was dropped or altered since: replay it if that was a partition of the outbox";

pub(crate) struct Intake {
    /// Present until the last existing row has been read.
    existing: Option<VecDeque<Record>>,
    items: VecDeque<Item>,
    /// None for a table that is not ours.
    relations: FxHashMap<u32, Option<(Arc<Relation>, bool)>>,
    emitted: Arc<Relation>,
    start_lsn: Lsn,
    gap_until: Lsn,
    /// The end of the WAL when the config was checked against the tables.
    checked_at: Lsn,
    /// With `--once`, where to stop.
    until: Option<Lsn>,
    dispatches: Vec<Dispatch>,
}

impl Intake {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        emitted: Relation,
        checked_at: Lsn,
        until: Option<Lsn>,
    ) -> Self {
        Self {
            existing: (checkpoint.phase == Phase::Backfilling).then(VecDeque::new),
            items: VecDeque::new(),
            relations: FxHashMap::default(),
            emitted: Arc::new(emitted),
            start_lsn: checkpoint.start_lsn,
            gap_until: checkpoint.gap_until,
            checked_at,
            until,
            dispatches: Vec::new(),
        }
    }

    pub(crate) fn is_backfilling(&self) -> bool {
        self.existing.is_some()
    }

    pub(crate) fn has_reached_end(&self, core: &Core) -> bool {
        !self.is_backfilling() && self.until.is_some_and(|until| core.frontier().lsn >= until)
    }

    pub(crate) fn wants_items(&self, core: &Core) -> bool {
        !self.is_backfilling() && self.items.is_empty() && !self.has_reached_end(core)
    }

    pub(crate) fn add_items(&mut self, items: Vec<Item>) {
        self.items = items.into();
    }

    /// When the next event in line committed.
    pub(crate) fn next_committed_at(&self) -> Option<i64> {
        match self.items.front()? {
            Item::Row(stamp, ..) | Item::Emitted(stamp, _) => Some(stamp.committed_at),
            _ => None,
        }
    }

    /// What must be asked of the database before more can be fed.
    pub(crate) fn job(&self, core: &Core) -> Option<Job> {
        match (&self.existing, self.items.front()) {
            (Some(rows), _) => rows
                .is_empty()
                .then(|| Job::ReadExisting(core.frontier().ordinal)),
            (None, Some(Item::Shape(shape))) => Some(Job::Identify(shape.clone())),
            (None, _) => None,
        }
    }

    pub(crate) fn identified(&mut self, oid: u32, relation: Option<(Arc<Relation>, bool)>) {
        self.relations.insert(oid, relation);
        self.items.pop_front();
    }

    pub(crate) fn add_existing(&mut self, rows: Vec<Record>, core: &mut Core) {
        self.existing = (!rows.is_empty()).then(|| rows.into());
        if self.existing.is_none() {
            core.handle_boundary(self.start_lsn);
            core.hurry();
        }
    }

    /// Hands the core all that it has room for.
    pub(crate) fn feed(
        &mut self,
        core: &mut Core,
        dispatcher: &mut Dispatcher<'_>,
    ) -> Result<(), End> {
        while core.has_room() && !self.has_reached_end(core) {
            if let Some(rows) = &mut self.existing {
                let Some(record) = rows.pop_front() else {
                    break;
                };
                self.admit(record, true, core, dispatcher)?;
                continue;
            }
            let (stamp, relation, tuple) = match self
                .items
                .pop_front_if(|item| !matches!(item, Item::Shape(..)))
            {
                None | Some(Item::Shape(..)) => break,
                Some(Item::Boundary(lsn)) => {
                    core.handle_boundary(lsn);
                    continue;
                }
                Some(Item::PublicationMissing) if core.frontier().lsn < self.gap_until => continue,
                Some(Item::PublicationMissing) => {
                    return Err(End::Hole(
                        "Postgres skipped changes from before the publication existed".into(),
                    ));
                }
                Some(Item::LargeRow(oid, answer)) => {
                    let is_foreign = matches!(self.relations.get(&oid), Some(None));
                    let _ = answer.send(if is_foreign {
                        LargeRow::Skip
                    } else {
                        LargeRow::Read
                    });
                    continue;
                }
                Some(Item::Foreign(stamp)) => {
                    core.handle_skipped(stamp.position, stamp.committed_at);
                    continue;
                }
                Some(Item::Emitted(stamp, tuple)) => {
                    (stamp, Some((self.emitted.clone(), true)), tuple)
                }
                Some(Item::Row(stamp, oid, tuple)) => {
                    let unknown = || {
                        End::Failed(Fault::transient(
                            "Postgres sent a row of a table that it had not described",
                        ))
                    };
                    (
                        stamp,
                        self.relations.get(&oid).ok_or_else(unknown)?.clone(),
                        tuple,
                    )
                }
            };
            match relation {
                Some((relation, is_certain)) => {
                    self.admit(record(stamp, relation, tuple), is_certain, core, dispatcher)?
                }
                None => core.handle_skipped(stamp.position, stamp.committed_at),
            }
        }
        Ok(())
    }

    fn admit(
        &mut self,
        record: Record,
        is_certain: bool,
        core: &mut Core,
        dispatcher: &mut Dispatcher<'_>,
    ) -> Result<(), End> {
        let position = record.position;
        if core.was_settled(position) {
            core.handle_skipped(position, record.committed_at);
            return Ok(());
        }
        let record = Arc::new(record);
        let age = if position.lsn < self.checked_at {
            Age::Backlog
        } else {
            Age::Current
        };
        match dispatcher.bind(&record.relation, position.lsn, age) {
            Ok(binding) if !is_certain => {
                dispatcher.withhold(&binding, &record, MAYBE_A_PARTITION, &mut self.dispatches)
            }
            Ok(binding) => dispatcher.dispatch(&binding, &record, &mut self.dispatches),
            Err(fault) if position.lsn < self.gap_until => {
                self.dispatches.push(dispatcher.reject(&fault.what))
            }
            Err(fault) => {
                let fix = format!(
                    "{} Then restart the relay. Or run `postrider reset --accept-gap` to turn such rows into dead letters.",
                    fault.fix.unwrap_or_default()
                );
                let what = format!("as of WAL location {}, {}", position.lsn, fault.what);
                let fault = Fault::halt(what, fix);
                // The table may have changed again since, so a new row gets a second look with a new plan.
                return Err(if age == Age::Current {
                    End::Failed(fault)
                } else {
                    End::Stuck(fault)
                });
            }
        }
        core.handle_event(record, &mut self.dispatches, true);
        Ok(())
    }
}

fn record(stamp: Stamp, relation: Arc<Relation>, tuple: Tuple) -> Record {
    Record {
        relation,
        position: stamp.position,
        committed_at: stamp.committed_at,
        xid: Some(stamp.xid),
        tuple,
    }
}
