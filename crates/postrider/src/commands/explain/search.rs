//! Looks for events in the tables, the dead letters, the spool, the schedule and the slot.
//!
//! A running relay moves events between these places. So the relay's slot is copied first, and the rest is
//! read in one snapshot. Whatever that snapshot's checkpoint has not settled is then still in the copy.

use std::{collections::VecDeque, sync::Arc};

use futures_util::TryStreamExt;
use postrider_admin::{
    Purpose, can_run, find_table,
    operator::{self, Filter},
};
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{EventLabels, Fault, Position, Record, Result, Scheduled, SpooledMessage};
use postrider_outbox::{Outbox, Plan, Scan};
use postrider_postgres::{Connection, quote_identifier, quote_literal, schema};
use postrider_relay::{Dispatcher, RelayConfig};
use postrider_replication::Beginning;
use postrider_routing::{Binding, Field};
use postrider_store::{existing, schedule, spool};

use super::{
    cases::{Cases, Trace},
    marks::marks_of,
};
use crate::{
    cli::Explain,
    commands::temporary_slot::{Events, Sources, TemporarySlot},
};

const LETTER_PAGE: u64 = 500;
/// The class of Postgres' errors for a value that does not fit its type.
const DATA_EXCEPTION: &str = "22";

pub(super) struct Found {
    pub cases: Cases,
    pub checkpoint: Checkpoint,
    /// Why an event that was found nowhere may still be undelivered.
    pub doubt: Option<Fault>,
}

pub(super) struct Search<'a> {
    connection: &'a Connection,
    wanted: &'a Explain,
    /// By the name that its records carry.
    only_table: Option<String>,
    plan: Plan,
    checkpoint: Checkpoint,
    dispatcher: Dispatcher<'a>,
    cases: Cases,
}

impl<'a> Search<'a> {
    pub(super) async fn new(
        connection: &'a Connection,
        relay: &'a RelayConfig,
        wanted: &'a Explain,
        only_table: Option<&str>,
    ) -> Result<Self> {
        schema::require(connection).await?;
        let checkpoint = Checkpoint::require(connection, &relay.source.slot).await?;
        let only_table = match only_table {
            Some(name) => Some(find_table(connection, name, Some(&checkpoint)).await?),
            None => None,
        };
        Ok(Self {
            connection,
            wanted,
            only_table: only_table.map(|table| table.name().into()),
            plan: relay.source.plan(connection).await?,
            dispatcher: Dispatcher::new(relay, &checkpoint),
            checkpoint,
            cases: Cases::new(wanted.limit as usize),
        })
    }

    pub(super) async fn run(mut self) -> Result<Found> {
        let connection = self.connection;
        let copy = self.copy_slot().await;
        let in_snapshot = async {
            connection
                .run("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
                .await?;
            self.checkpoint = Checkpoint::require(connection, &self.plan.slot).await?;
            self.search_tables().await?;
            self.search_letters().await?;
            self.search_spool().await?;
            self.search_schedule().await?;
            self.search_existing_rows().await
        };
        connection.atomically(Box::pin(in_snapshot)).await?;
        let doubt = match copy {
            Ok(slot) => self.search_slot(slot).await.err(),
            Err(fault) => Some(fault),
        };
        Ok(Found {
            cases: self.cases,
            checkpoint: self.checkpoint,
            doubt,
        })
    }

    /// Fails after a hole, since the slot may then lack events that were never sent.
    async fn copy_slot(&self) -> Result<TemporarySlot> {
        can_run(self.connection, &self.plan, Purpose::Report).await?;
        let beginning = Beginning::AtSlot(self.plan.slot.clone());
        TemporarySlot::create(self.connection, &self.plan, beginning).await
    }

    fn shows_table(&self, name: &str) -> bool {
        self.only_table.as_ref().is_none_or(|only| only == name)
    }

    fn wants(&self, labels: &EventLabels) -> bool {
        let Explain { key, id, .. } = self.wanted;
        (key.is_none() || labels.key == *key) && id.as_ref().is_none_or(|id| labels.id == *id)
    }

    /// A record whose columns don't fit the config has no key or id to be found by.
    fn note_if_wanted(&mut self, record: &Arc<Record>, trace: impl FnOnce() -> Trace) {
        if self.shows_table(&record.relation.table)
            && let Ok(binding) = self.dispatcher.binding(record)
            && self.wants(&binding.labels(record))
        {
            self.cases.add_trace(record.clone(), &binding, trace());
        }
    }

    async fn search_tables(&mut self) -> Result<()> {
        let outboxes = self.plan.outboxes.clone();
        for outbox in &outboxes {
            let Some(condition) = self.condition(&outbox.binding) else {
                continue;
            };
            let scan = outbox.scan(Some(condition));
            if self.shows_table(outbox.table.name()) && self.can_match(&scan).await? {
                self.search_table(outbox, &scan, &outbox.binding).await?;
            }
        }
        Ok(())
    }

    /// None if the table has no column for what is asked.
    fn condition(&self, binding: &Binding) -> Option<String> {
        let mut parts = Vec::new();
        if let Some(key) = &self.wanted.key {
            let columns = binding.columns(Field::Key);
            let values = binding.values_of_key(key);
            if values.len() != columns.names().len() {
                return None;
            }
            for (column, value) in columns.names().iter().zip(values) {
                parts.push(has_value_sql(column, value.as_deref()));
            }
        }
        if let Some(id) = &self.wanted.id {
            parts.push(has_value_sql(binding.column_name(Field::Id)?, Some(id)));
        }
        Some(parts.join(" AND "))
    }

    /// No row can match a value that its column's type refuses, as an integer column does a UUID.
    async fn can_match(&self, scan: &Scan<'_>) -> Result<bool> {
        self.connection.run("SAVEPOINT trial").await?;
        let outcome = scan.validate(self.connection).await;
        self.connection.run("ROLLBACK TO trial").await?;
        match outcome {
            Ok(()) => Ok(true),
            Err(fault) => match &fault.sqlstate {
                Some(code) if code.starts_with(DATA_EXCEPTION) => Ok(false),
                _ => Err(fault),
            },
        }
    }

    async fn search_table(
        &mut self,
        outbox: &Outbox,
        scan: &Scan<'_>,
        binding: &Binding,
    ) -> Result<()> {
        let relations = outbox.relations();
        let mut newest = VecDeque::new();
        let mut rows = std::pin::pin!(scan.rows(self.connection).await?);
        while let Some(tuple) = rows.try_next().await? {
            let record = Record {
                relation: relations.of(&tuple).clone(),
                position: Position::default(),
                committed_at: 0,
                xid: None,
                tuple,
            };
            // To SQL, 007 is 7. The other places are searched by text, so this one must be too.
            if !self.wants(&binding.labels(&record)) {
                continue;
            }
            if newest.len() == self.wanted.limit as usize {
                newest.pop_front();
                self.cases.has_left_out_some = true;
            }
            newest.push_back(record);
        }
        let newest = Vec::from(newest);
        let condition = scan.condition.as_deref().unwrap_or("true");
        let marks = marks_of(
            self.connection,
            &self.checkpoint,
            outbox,
            condition,
            &newest,
        )
        .await?;
        for (record, mark) in newest.into_iter().zip(marks) {
            self.cases.add_row(record, binding, mark);
        }
        Ok(())
    }

    async fn search_letters(&mut self) -> Result<()> {
        let connection = self.connection;
        connection.prefer_indexes().await?;
        let filter = Filter {
            key: self.wanted.key.clone(),
            event_id: self.wanted.id.clone(),
            ..Filter::all(&self.plan.slot)
        };
        let mut after = 0;
        loop {
            let page = operator::records(connection, &filter, after, LETTER_PAGE).await?;
            let entries = operator::list(connection, &filter, after, page.len() as u64).await?;
            let Some(last) = page.last() else {
                return Ok(());
            };
            after = last.id;
            for (stored, entry) in page.into_iter().zip(entries) {
                let as_committed = Arc::new(Record {
                    tuple: stored.first_tuple().clone(),
                    ..stored.record.clone()
                });
                let entry = Box::new(entry);
                self.note_if_wanted(&as_committed, || Trace::Letter { entry, stored });
            }
        }
    }

    async fn search_spool(&mut self) -> Result<()> {
        let connection = self.connection;
        let slot = self.plan.slot.clone();
        let visit = |message: &SpooledMessage, cause| {
            self.note_if_wanted(&message.record, || Trace::Spooled {
                message: message.clone(),
                cause,
            });
        };
        spool::for_each_waiting_message(connection, &slot, visit).await
    }

    async fn search_schedule(&mut self) -> Result<()> {
        let connection = self.connection;
        let slot = self.plan.slot.clone();
        let selection = schedule::Selection {
            key: self.wanted.key.as_deref(),
            event_id: self.wanted.id.as_deref(),
        };
        let visit = |event: Scheduled| {
            self.note_if_wanted(&event.record, || Trace::Scheduled {
                due_at: event.record.committed_at,
                settled_routes: event.settled_routes,
            });
        };
        schedule::for_each(connection, &slot, selection, visit).await
    }

    async fn search_existing_rows(&mut self) -> Result<()> {
        if self.checkpoint.phase != Phase::Backfilling {
            return Ok(());
        }
        let start = self.checkpoint.start_lsn;
        let mut next = self.checkpoint.progress.watermark.ordinal;
        loop {
            let rows = existing::read(self.connection, &self.plan.slot, start, next).await?;
            let Some(last) = rows.last() else {
                return Ok(());
            };
            next = last.position.ordinal + 1;
            rows.into_iter()
                .for_each(|record| self.note_if_unsettled(record));
        }
    }

    async fn search_slot(&mut self, mut slot: TemporarySlot) -> Result<()> {
        let connection = self.connection;
        let end = connection.end_of_wal().await?;
        let plan = self.plan.clone();
        let sources = Sources::choose(connection, &plan, &self.checkpoint, None).await?;
        let mut events = Events::new(connection, &plan, sources);
        while !slot.has_read(end) {
            for record in slot.next(&mut events).await? {
                self.note_if_unsettled(record);
            }
        }
        slot.close().await;
        Ok(())
    }

    fn note_if_unsettled(&mut self, record: Record) {
        let progress = &self.checkpoint.progress;
        if progress.is_settled(record.position) {
            return;
        }
        let partly_settled = &progress.partly_settled;
        let settled_routes =
            match partly_settled.binary_search_by_key(&record.position, |(at, _)| *at) {
                Ok(place) => partly_settled[place].1.clone(),
                Err(_) => Vec::new(),
            };
        self.note_if_wanted(&Arc::new(record), || Trace::Unread { settled_routes });
    }
}

fn has_value_sql(column: &str, value: Option<&str>) -> String {
    let column = quote_identifier(column);
    match value {
        Some(value) => format!("{column} = {}", quote_literal(value)),
        None => format!("{column} IS NULL"),
    }
}
