//! What the next save will hold, and when it is due.

use std::{sync::Arc, time::Duration};

use postrider_event::{Change, KeyId, LetterId, NewLetter, Progress, Record, Revision, Save, Sink};

use super::{Limits, Time};

/// Keys and streams can be waiting for letters to be saved.
const LETTER_DELAY: Duration = Duration::from_millis(10);
const CONFIRM_DELAY: Duration = Duration::from_millis(200);
/// A save makes WAL, which moves the frontier, which calls for another save.
const IDLE_DELAY: Duration = Duration::from_secs(10);
/// What a record costs in memory beyond its values, so that tiny rows are bounded too.
const RECORD_OVERHEAD: usize = 200;

/// What the core must remember of a save until it is durable.
#[derive(Default)]
pub(super) struct Batch {
    pub letter_lanes: Vec<Option<KeyId>>,
    pub changed: Vec<(LetterId, Option<KeyId>)>,
    /// AMQP messages, which a crash would repeat.
    confirmed: usize,
    bytes: usize,
    any_outcome: bool,
}

#[derive(Default)]
pub(super) struct Unsaved {
    save: Save,
    batch: Batch,
    dirty_since: Option<Time>,
    hurried: bool,
    saving: Option<Batch>,
    saves_done: u64,
    last_start: Time,
    ledger_version: u64,
}

impl Unsaved {
    pub(super) fn add_confirmed(&mut self, sink: Sink) {
        self.batch.confirmed += usize::from(sink == Sink::Amqp);
        self.batch.any_outcome = true;
    }

    fn retain(&mut self, record: &Record) {
        self.batch.bytes += record.tuple.bytes().len() + RECORD_OVERHEAD;
        self.batch.any_outcome = true;
    }

    pub(super) fn add_letter(&mut self, letter: NewLetter) {
        self.retain(&letter.record);
        self.batch.letter_lanes.push(letter.verdict.holds);
        self.save.letters.push(letter);
    }

    pub(super) fn add_finished(&mut self, record: Arc<Record>) {
        self.retain(&record);
        self.save.finished.push(record);
    }

    pub(super) fn add_change(&mut self, revision: Revision, lane: Option<KeyId>, change: Change) {
        self.batch.any_outcome = true;
        self.batch.changed.push((revision.id, lane));
        self.save.changes.push((revision, change));
    }

    pub(super) fn hurry(&mut self) {
        self.hurried = true;
    }

    pub(super) fn due(
        &mut self,
        now: Time,
        limits: &Limits,
        ledger_version: u64,
        stopping: bool,
    ) -> Option<Time> {
        let batch = &self.batch;
        let since = batch
            .any_outcome
            .then(|| *self.dirty_since.get_or_insert(now));
        if self.saving.is_some() || self.is_clean(ledger_version) {
            return None;
        }
        // Half a window of confirms is as much as a crash may repeat beside a full window.
        let weight = (batch.confirmed * 2)
            .max(batch.letter_lanes.len() * 4)
            .max(batch.changed.len() * 8);
        let is_full = weight >= limits.window_events || batch.bytes * 4 >= limits.window_bytes;
        Some(match since {
            _ if self.hurried || stopping || is_full => now,
            Some(since) if !batch.letter_lanes.is_empty() || !batch.changed.is_empty() => {
                since + LETTER_DELAY
            }
            Some(since) => since + CONFIRM_DELAY,
            None => self.last_start + IDLE_DELAY,
        })
    }

    pub(super) fn start(&mut self, progress: Progress, ledger_version: u64, now: Time) -> Save {
        self.saving = Some(std::mem::take(&mut self.batch));
        (
            self.dirty_since,
            self.hurried,
            self.last_start,
            self.ledger_version,
        ) = (None, false, now, ledger_version);
        Save {
            progress,
            ..std::mem::take(&mut self.save)
        }
    }

    pub(super) fn finish(&mut self) -> Batch {
        self.saves_done += 1;
        self.saving
            .take()
            .expect("only a save that was started can finish")
    }

    pub(super) fn is_clean(&self, ledger_version: u64) -> bool {
        self.saving.is_none() && !self.batch.any_outcome && ledger_version == self.ledger_version
    }

    fn total(&self, part: impl Fn(&Batch) -> usize) -> usize {
        part(&self.batch) + self.saving.as_ref().map_or(0, part)
    }

    pub(super) fn confirmed(&self) -> usize {
        self.total(|batch| batch.confirmed)
    }

    pub(super) fn letters(&self) -> usize {
        self.total(|batch| batch.letter_lanes.len())
    }

    pub(super) fn bytes(&self) -> usize {
        self.total(|batch| batch.bytes)
    }

    pub(super) fn saves_done(&self) -> u64 {
        self.saves_done
    }

    /// The number of the save that will hold what is added now.
    pub(super) fn next_save(&self) -> u64 {
        self.saves_done + 1 + u64::from(self.saving.is_some())
    }
}
