//! Postgres: the WAL, the slot, the checkpoint and the dead letters.

use std::{collections::BTreeMap, sync::Arc};

use postrider_event::{
    Change, Fetch, Fetched, Hold, Letter, LetterId, LetterState, Lsn, Position, Progress, Record,
    Request, Revision, Save, Verdict,
};

use crate::core::Time;

/// One message: an event's index in the WAL, and a route's.
pub(super) type MessageId = (usize, usize);

pub(super) struct Event {
    pub record: Arc<Record>,
    pub key: Option<u8>,
    /// Empty for a row of someone else's table.
    pub routes: Vec<usize>,
    /// The route that can't make a message of it, until an operator mends it.
    pub broken_for: Option<usize>,
    /// It committed while the publication was broken, so the slot skips it.
    pub skipped: bool,
    pub marked: bool,
}

pub(super) struct Row {
    pub letter: Letter,
    pub state: LetterState,
    pub request: Option<Request>,
    pub due_at: Option<Time>,
}

#[derive(Default)]
pub(super) struct Database {
    pub wal: Vec<Event>,
    pub end_of_wal: Lsn,
    pub slot: Lsn,
    pub progress: Progress,
    pub epoch: u64,
    pub incarnation: u64,
    /// Where the publication was changed, until an operator accepts that.
    pub hole: Option<Lsn>,
    pub letters: BTreeMap<LetterId, Row>,
    pub discarded: Vec<MessageId>,
    pub saves: u64,
    next_id: LetterId,
}

impl Database {
    pub(super) fn index(&self, position: Position) -> usize {
        self.wal
            .binary_search_by_key(&position, |event| event.record.position)
            .expect("a position in the WAL")
    }

    pub(super) fn message(&self, letter: &Letter) -> MessageId {
        (
            self.index(letter.record.position),
            letter
                .route
                .as_str()
                .parse()
                .expect("routes are named by number"),
        )
    }

    pub(super) fn holds(&self) -> Vec<Hold> {
        let hold = |(&id, row): (&LetterId, &Row)| {
            Some(Hold {
                id,
                lane: row.letter.holds?,
                blocked: row.state != LetterState::Held,
            })
        };
        self.letters.iter().filter_map(hold).collect()
    }

    pub(super) fn next_due(&self) -> Option<Time> {
        self.letters.values().filter_map(|row| row.due_at).min()
    }

    /// The fenced transaction.
    pub(super) fn save(&mut self, epoch: u64, save: &Save, now: Time) -> Option<Vec<LetterId>> {
        if epoch != self.epoch || self.hole.is_some() {
            return None;
        }
        assert!(
            save.progress.watermark >= self.progress.watermark,
            "the watermark went back"
        );
        (self.progress, self.saves) = (save.progress.clone(), self.saves + 1);
        let due = |verdict: &Verdict| verdict.retry_in.map(|wait| now + wait);
        for (revision, change) in &save.changes {
            let Some(row) = self.letters.get_mut(&revision.id) else {
                continue;
            };
            let (state, due_at) = match change {
                Change::Remove => {
                    let row = self.letters.remove(&revision.id).expect("just found");
                    self.discarded.extend(
                        (row.request == Some(Request::Discard)).then(|| self.message(&row.letter)),
                    );
                    continue;
                }
                Change::Queue => (LetterState::Held, None),
                Change::Fail(verdict, _) => {
                    (row.letter.holds, row.letter.attempts) = (verdict.holds, verdict.attempts);
                    (verdict.state, due(verdict))
                }
            };
            row.state = state;
            if row.letter.revision == *revision {
                (row.request, row.due_at) = (None, due_at);
            }
        }
        let mut ids = Vec::new();
        for new in &save.letters {
            self.next_id += 1;
            let letter = Letter {
                revision: Revision {
                    id: self.next_id,
                    number: 0,
                },
                holds: new.verdict.holds,
                request: Request::None,
                attempts: new.verdict.attempts,
                route: new.route.clone(),
                other_routes: new.other_routes.clone(),
                record: new.record.clone(),
            };
            assert!(
                self.letters
                    .values()
                    .all(|row| self.message(&row.letter) != self.message(&letter)),
                "a message was parked twice"
            );
            self.letters.insert(
                self.next_id,
                Row {
                    letter,
                    state: new.verdict.state,
                    request: None,
                    due_at: due(&new.verdict),
                },
            );
            ids.push(self.next_id);
        }
        for record in &save.finished {
            let index = self.index(record.position);
            self.wal[index].marked |= self
                .letters
                .values()
                .all(|row| row.letter.record.position != record.position);
        }
        Some(ids)
    }

    pub(super) fn fetch(&self, wanted: &Fetch, now: Time) -> Fetched {
        let is_due = |(id, row): &(&LetterId, &Row)| {
            row.due_at.is_some_and(|at| at <= now) && !wanted.busy.contains(id)
        };
        let mut due: Vec<_> = self
            .letters
            .iter()
            .filter(is_due)
            .map(|(&id, row)| (row.due_at, id))
            .collect();
        due.sort();
        let mut ids: Vec<_> = due
            .into_iter()
            .take(wanted.due)
            .map(|(_, id)| id)
            .chain(wanted.released.iter().copied())
            .collect();
        ids.sort();
        ids.dedup();
        let (mut fetched, mut bytes) = (Fetched::default(), 0);
        for id in ids {
            match self.letters.get(&id) {
                _ if bytes >= wanted.bytes => break,
                None => fetched.missing.push(id),
                Some(row) => {
                    bytes += row.letter.record.tuple.bytes().len();
                    let request = match row.due_at {
                        _ if row.request == Some(Request::Discard) => Request::Discard,
                        Some(at) if at <= now => Request::Send,
                        Some(_) => Request::Later,
                        None => Request::None,
                    };
                    fetched.letters.push(Letter {
                        request,
                        ..row.letter.clone()
                    });
                }
            }
        }
        fetched
    }
}
