//! What the next save will hold, and when it is due.

use std::time::Duration;

use postrider_event::{
    Change, Delivered, Discipline, LetterId, NewLetter, Progress, Record, Revision, Save,
};

use crate::{
    lanes::Lane,
    limits::{Limits, Time},
};

/// Keys and streams can be waiting for letters to be saved.
const LETTER_DELAY: Duration = Duration::from_millis(10);
const CONFIRM_DELAY: Duration = Duration::from_millis(200);
/// A save writes WAL, which the slot then passes, which is new progress to save. With no events, this is how
/// often that goes round.
const IDLE_DELAY: Duration = Duration::from_secs(10);
/// What a record costs in memory beyond its values, so that tiny rows are bounded too.
const RECORD_OVERHEAD: usize = 200;

/// Counts a term's saves from 1.
pub(crate) type SaveNumber = u64;

/// What the engine must remember of a save until it is durable.
#[derive(Default)]
pub(crate) struct Summary {
    /// For each new letter, the key that it holds.
    pub new_letters: Vec<Option<Lane>>,
    /// Each stored letter that changes, with the key that it held.
    pub changed: Vec<(LetterId, Option<Lane>)>,
    /// Confirmed messages that a crash would repeat.
    repeatable: usize,
    /// Messages that it puts into the spool, and events that it schedules.
    stored: usize,
    /// Those that it takes out again. A long save would keep the next ones from being loaded.
    unstored: usize,
    bytes: usize,
    /// When it got its first content, other than progress through WAL that has no events.
    since: Option<Time>,
}

impl Summary {
    fn messages(&self) -> usize {
        self.new_letters.len() + self.stored
    }
}

#[derive(Default)]
pub(crate) struct Unsaved {
    next: Save,
    next_summary: Summary,
    under_way: Option<Summary>,
    last_durable: SaveNumber,
    last_start: Time,
    /// The ledger's version in the last save.
    saved_version: u64,
    is_urgent: bool,
}

impl Unsaved {
    /// Calls for a save soon, even if nothing is added to it.
    pub(crate) fn touch(&mut self, now: Time) {
        self.next_summary.since.get_or_insert(now);
    }

    pub(crate) fn add_confirmed(&mut self, discipline: Discipline, now: Time) {
        if discipline != Discipline::Fifo {
            self.next_summary.repeatable += 1;
        }
        self.touch(now);
    }

    pub(crate) fn add_letter(&mut self, letter: NewLetter, holds: Option<Lane>, now: Time) {
        self.next_summary.bytes += letter.record.tuple.bytes().len() + RECORD_OVERHEAD;
        self.next_summary.new_letters.push(holds);
        self.next.letters.push(letter);
        self.touch(now);
    }

    /// The spool or the schedule itself keeps the message until the save starts.
    pub(crate) fn add_stored(&mut self, record: &Record, now: Time) {
        self.next_summary.bytes += record.tuple.bytes().len() + RECORD_OVERHEAD;
        self.next_summary.stored += 1;
        self.touch(now);
    }

    pub(crate) fn add_unstored(&mut self, now: Time) {
        self.next_summary.unstored += 1;
        self.touch(now);
    }

    pub(crate) fn add_delivered(&mut self, event: Delivered, now: Time) {
        self.next_summary.bytes += event.record.tuple.bytes().len() + RECORD_OVERHEAD;
        self.next.finished.push(event);
        self.touch(now);
    }

    pub(crate) fn add_change(
        &mut self,
        revision: Revision,
        key: Option<Lane>,
        change: Change,
        now: Time,
    ) {
        self.next_summary.changed.push((revision.id, key));
        self.next.changes.push((revision, change));
        self.touch(now);
    }

    /// Makes the next save due as soon as it has anything to save, however little.
    pub(crate) fn make_urgent(&mut self) {
        self.is_urgent = true;
    }

    /// When the next save is due. None while one is under way, or if it would change nothing.
    pub(crate) fn due(&self, limits: &Limits, ledger_version: u64) -> Option<Time> {
        if self.under_way.is_some() || self.is_all_saved(ledger_version) {
            return None;
        }
        let summary = &self.next_summary;
        // Half a window of confirms is as much as a crash may repeat beside a full window.
        let is_large = summary.repeatable * 2 >= limits.window_events
            || summary.messages() * 4 >= limits.window_events
            || summary.unstored >= limits.window_events
            || summary.changed.len() * 8 >= limits.window_events
            || summary.bytes * 4 >= limits.window_bytes;
        let has_letters = !summary.new_letters.is_empty() || !summary.changed.is_empty();
        Some(match summary.since {
            _ if self.is_urgent || is_large => Time::ZERO,
            Some(since) if has_letters => since + LETTER_DELAY,
            Some(since) => since + CONFIRM_DELAY,
            None => self.last_start + IDLE_DELAY,
        })
    }

    pub(crate) fn start(&mut self, progress: Progress, ledger_version: u64, now: Time) -> Save {
        self.under_way = Some(std::mem::take(&mut self.next_summary));
        self.is_urgent = false;
        self.last_start = now;
        self.saved_version = ledger_version;
        Save {
            progress,
            ..std::mem::take(&mut self.next)
        }
    }

    pub(crate) fn finish(&mut self) -> Summary {
        self.last_durable += 1;
        self.under_way
            .take()
            .expect("only a save that was started can finish")
    }

    pub(crate) fn is_all_saved(&self, ledger_version: u64) -> bool {
        self.under_way.is_none()
            && self.next_summary.since.is_none()
            && ledger_version == self.saved_version
    }

    fn total(&self, part: impl Fn(&Summary) -> usize) -> usize {
        part(&self.next_summary) + self.under_way.as_ref().map_or(0, part)
    }

    /// How many confirmed messages a crash would repeat.
    pub(crate) fn repeatable(&self) -> usize {
        self.total(|summary| summary.repeatable)
    }

    /// How many messages are in memory until they are stored.
    pub(crate) fn messages(&self) -> usize {
        self.total(Summary::messages)
    }

    pub(crate) fn messages_of_next_save(&self) -> usize {
        self.next_summary.messages()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.total(|summary| summary.bytes)
    }

    pub(crate) fn last_durable(&self) -> SaveNumber {
        self.last_durable
    }

    /// The save that will hold what is added now.
    pub(crate) fn next_number(&self) -> SaveNumber {
        self.last_durable + 1 + u64::from(self.under_way.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_is_due_sooner_the_more_a_crash_would_cost() {
        let limits = Limits {
            window_events: 4,
            ..Limits::default()
        };
        let now = Time::from_secs(1);
        let mut unsaved = Unsaved::default();
        assert_eq!(unsaved.due(&limits, 0), None);
        assert_eq!(unsaved.due(&limits, 1), Some(IDLE_DELAY));
        unsaved.add_confirmed(Discipline::OneAtATime, now);
        assert_eq!(unsaved.due(&limits, 1), Some(now + CONFIRM_DELAY));
        unsaved.add_confirmed(Discipline::OneAtATime, now);
        assert_eq!(unsaved.due(&limits, 1), Some(Time::ZERO));
    }

    #[test]
    fn confirms_stay_repeatable_until_their_save_is_durable() {
        let mut unsaved = Unsaved::default();
        unsaved.add_confirmed(Discipline::Pipelined, Time::ZERO);
        unsaved.start(Progress::default(), 1, Time::ZERO);
        assert_eq!((unsaved.repeatable(), unsaved.next_number()), (1, 2));
        unsaved.finish();
        assert_eq!((unsaved.repeatable(), unsaved.is_all_saved(1)), (0, true));
    }
}
