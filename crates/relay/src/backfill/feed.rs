//! Feeds the engine from a backfill's copy of its rows.

use std::{num::NonZeroU32, time::Duration, vec};

use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use postrider_engine::Engine;
use postrider_event::{Position, Record, Result};
use postrider_postgres::Connection;
use postrider_store::backfill::Backfill;
use tokio::time::{Instant, sleep_until};

use super::recipients::Recipients;
use crate::{dispatcher::Dispatcher, feed::Feed, status::Drain};

/// Under a rate, this much lost time is made up for. It allows for coarse timers, and not for an outage.
const CATCH_UP: Duration = Duration::from_millis(50);

pub(super) struct CopyFeed<'a> {
    chunks: LocalBoxStream<'a, Result<Vec<Record>>>,
    /// What `chunks` gave last, until it is handed over. An empty chunk is the end.
    received: Option<Result<Vec<Record>>>,
    rows: vec::IntoIter<Record>,
    total: u64,
    recipients: Recipients<'a>,
    /// The time that each message takes under the rate.
    spacing: Option<Duration>,
    next_turn: Instant,
    awaits_turn: bool,
}

impl<'a> CopyFeed<'a> {
    pub(super) fn new(
        connection: &'a Connection,
        backfill: &'a Backfill,
        recipients: Recipients<'a>,
        rate: Option<NonZeroU32>,
    ) -> Self {
        let first = backfill.progress.watermark.ordinal;
        let chunks = stream::try_unfold(first, move |from| async move {
            let rows = backfill.read(connection, from).await?;
            let next = from + rows.len() as u64;
            Ok(Some((rows, next)))
        });
        Self {
            chunks: chunks.fuse().boxed_local(),
            received: None,
            rows: vec::IntoIter::default(),
            total: backfill.total,
            recipients,
            spacing: rate.map(|rate| Duration::from_secs(1) / rate.get()),
            next_turn: Instant::now(),
            awaits_turn: false,
        }
    }

    fn pace(&mut self, messages: usize) {
        if let Some(spacing) = self.spacing {
            let now = Instant::now();
            self.next_turn = self.next_turn.max(now - CATCH_UP) + spacing * messages as u32;
            self.awaits_turn = self.next_turn > now;
        }
    }
}

impl Feed for CopyFeed<'_> {
    fn hand_over(&mut self, engine: &mut Engine, dispatcher: &mut Dispatcher<'_>) {
        match self.received.take() {
            None => {}
            Some(Ok(rows)) if rows.is_empty() => engine.handle_end_of_source(),
            Some(Ok(rows)) => self.rows = rows.into_iter(),
            Some(Err(fault)) => engine.handle_read_failure(fault.into()),
        }
        let mut dispatches = Vec::new();
        while engine.wants_events()
            && !self.awaits_turn
            && let Some(row) = self.rows.next()
        {
            let record = match self.recipients.dispatch(dispatcher, row, &mut dispatches) {
                Ok(record) => record,
                Err(fault) => return engine.handle_read_failure(fault.into()),
            };
            if dispatches.is_empty() {
                engine.handle_foreign(record.position, record.committed_at);
            } else if engine.handle_if_settled(&record)
                || engine.handle_if_scheduled(&record, self.recipients.deliver_at(&record))
            {
                dispatches.clear();
            } else {
                self.pace(dispatches.len());
                engine.handle_event(&record, &mut dispatches);
            }
        }
    }

    fn is_empty(&self) -> bool {
        self.awaits_turn || self.rows.len() == 0
    }

    async fn receive(&mut self) {
        if self.rows.len() == 0 {
            self.received = self.chunks.next().await;
        } else {
            sleep_until(self.next_turn).await;
            self.awaits_turn = false;
        }
    }

    fn drain(&self, frontier: Position) -> Option<Drain> {
        Some(Drain {
            done: frontier.ordinal,
            total: self.total,
        })
    }
}
