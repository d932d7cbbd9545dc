//! Which events are open, and so where the watermark stands.
//!
//! Only open events are kept. Everything else before the frontier is settled, so one stuck event
//! costs one entry however far the others get.

use std::{collections::BTreeMap, sync::Arc};

use postrider_event::{Dispatch, Position, Progress, Record, RouteId};

use super::Numbering;

/// Counts inserts and messages as they are read.
pub(super) type EntryId = u64;

struct Entry {
    record: Arc<Record>,
    sequence_before: u64,
    /// When the insert or message before it committed.
    committed_before: Option<i64>,
    bytes: usize,
    unsettled: usize,
    /// Each route and whether it is settled. Empty if there is only one.
    routes: Vec<(RouteId, bool)>,
}

pub(super) struct Ledger {
    inherited: Progress,
    frontier: Position,
    numbering: Numbering,
    last_committed_at: Option<i64>,
    next_id: EntryId,
    open: BTreeMap<EntryId, Entry>,
    messages: usize,
    bytes: usize,
    version: u64,
}

/// What an event costs in memory beyond its row.
pub(super) fn message_bytes(record: &Record, dispatches: &[Dispatch]) -> usize {
    let row = record.tuple.bytes().as_ptr_range();
    let messages = dispatches
        .iter()
        .filter_map(|dispatch| dispatch.message.as_ref().ok());
    messages
        .map(|message| {
            message.header_bytes()
                + if row.contains(&message.body.as_ptr()) {
                    0
                } else {
                    message.body.len()
                }
        })
        .sum()
}

/// Something was still to be sent. If all that is left of it is a failure under a settled route's id,
/// that failure stands for it.
fn drop_settled(dispatches: &mut Vec<Dispatch>, settled: &[RouteId]) {
    let dropped: Vec<_> = dispatches
        .extract_if(.., |dispatch| settled.contains(&dispatch.route.id))
        .collect();
    if dispatches.is_empty() {
        dispatches.extend(
            dropped
                .into_iter()
                .find(|dispatch| dispatch.message.is_err()),
        );
    }
}

impl Ledger {
    pub(super) fn new(inherited: Progress) -> Self {
        Self {
            frontier: inherited.watermark,
            numbering: Numbering::resume(&inherited),
            last_committed_at: inherited.complete_until,
            inherited,
            next_id: 0,
            open: BTreeMap::new(),
            messages: 0,
            bytes: 0,
            version: 0,
        }
    }

    pub(super) fn was_settled(&self, position: Position) -> bool {
        self.inherited.is_settled(position)
    }

    /// Gives the insert or message at this position the next sequence number.
    pub(super) fn pass(&mut self, position: Position, committed_at: i64) {
        if position >= self.frontier {
            self.numbering.advance(position, committed_at);
            self.last_committed_at = Some(committed_at);
            self.next_id += 1;
            self.reach(position.next());
        }
    }

    pub(super) fn reach(&mut self, position: Position) {
        if position > self.frontier {
            self.frontier = position;
            self.version += 1;
        }
    }

    /// Opens an event, and drops the dispatches that an earlier leader settled. Returns its entry and
    /// sequence number, unless nothing is left to send.
    pub(super) fn open(
        &mut self,
        record: Arc<Record>,
        dispatches: &mut Vec<Dispatch>,
    ) -> Option<(EntryId, u64)> {
        assert!(
            record.position >= self.frontier,
            "events must be handed in once, in commit order"
        );
        let id = self.next_id;
        let sequence_before = self.numbering.last();
        let committed_before = self.last_committed_at;
        self.pass(record.position, record.committed_at);
        let mut routes = Vec::new();
        let partly_settled = &self.inherited.partly_settled;
        if let Ok(found) =
            partly_settled.binary_search_by_key(&record.position, |(position, _)| *position)
        {
            let settled = &partly_settled[found].1;
            drop_settled(dispatches, settled);
            let is_open = |route: &RouteId| {
                dispatches
                    .iter()
                    .any(|dispatch| dispatch.route.id == *route)
            };
            routes.extend(
                settled
                    .iter()
                    .filter(|name| !is_open(name))
                    .map(|name| (name.clone(), true)),
            );
        }
        if dispatches.is_empty() {
            return None;
        } else if dispatches.len() + routes.len() > 1 {
            routes.extend(
                dispatches
                    .iter()
                    .map(|dispatch| (dispatch.route.id.clone(), false)),
            );
        }
        let bytes = record.tuple.bytes().len() + message_bytes(&record, dispatches);
        self.messages += dispatches.len();
        self.bytes += bytes;
        self.open.insert(
            id,
            Entry {
                record,
                sequence_before,
                committed_before,
                bytes,
                unsettled: dispatches.len(),
                routes,
            },
        );
        Some((id, self.numbering.last()))
    }

    /// Settles one message of an event. Returns its record if that was the last.
    pub(super) fn settle(&mut self, id: EntryId, route: &RouteId) -> Option<Arc<Record>> {
        let std::collections::btree_map::Entry::Occupied(mut found) = self.open.entry(id) else {
            unreachable!("an event stays open until its last message is settled")
        };
        self.messages -= 1;
        self.version += 1;
        let entry = found.get_mut();
        entry.unsettled -= 1;
        if entry.unsettled > 0 {
            entry
                .routes
                .iter_mut()
                .filter(|(name, _)| name == route)
                .for_each(|(_, settled)| *settled = true);
            return None;
        }
        self.bytes -= entry.bytes;
        Some(found.remove().record)
    }

    pub(super) fn record(&self, id: EntryId) -> &Arc<Record> {
        &self.open[&id].record
    }

    /// The event's routes but one.
    pub(super) fn other_routes(&self, id: EntryId, route: &RouteId) -> Vec<RouteId> {
        self.open[&id]
            .routes
            .iter()
            .map(|(name, _)| name)
            .filter(|name| *name != route)
            .cloned()
            .collect()
    }

    /// Whether some message of the event at this position is still to be settled from the WAL.
    pub(super) fn is_partly_settled(&self, position: Position) -> bool {
        let unread = position >= self.frontier
            && self
                .inherited
                .partly_settled
                .iter()
                .any(|(known, _)| *known == position);
        let at_or_after_oldest = self
            .oldest()
            .is_some_and(|oldest| oldest.position <= position);
        unread
            || (at_or_after_oldest
                && self
                    .open
                    .values()
                    .any(|entry| entry.record.position == position))
    }

    pub(super) fn progress(&self) -> Progress {
        let mut progress = Progress {
            watermark: self.frontier,
            sequence: self.numbering.last(),
            complete_until: self.last_committed_at,
            clock_ids_until: self.inherited.clock_ids_until,
            ..Progress::default()
        };
        if let Some((_, first)) = self.open.first_key_value() {
            progress.watermark = first.record.position;
            progress.sequence = first.sequence_before;
            progress.complete_until = first.committed_before;
        }
        let mut entries = self.open.iter().peekable();
        while let Some((id, entry)) = entries.next() {
            let position = entry.record.position;
            let (next_id, end) = entries
                .peek()
                .map_or((self.next_id, self.frontier), |(id, next)| {
                    (**id, next.record.position)
                });
            if next_id > id + 1 {
                progress.settled.push(position.next()..end);
            }
            let settled: Vec<_> = entry
                .routes
                .iter()
                .filter(|(_, settled)| *settled)
                .map(|(name, _)| name.clone())
                .collect();
            if !settled.is_empty() {
                progress.partly_settled.push((position, settled));
            }
        }
        // What an earlier leader settled beyond our reading must not be forgotten.
        let unread = self
            .inherited
            .settled
            .iter()
            .filter(|range| range.end > self.frontier);
        progress
            .settled
            .extend(unread.map(|range| range.start.max(self.frontier)..range.end));
        let unread = self
            .inherited
            .partly_settled
            .iter()
            .filter(|(position, _)| *position >= self.frontier);
        progress.partly_settled.extend(unread.cloned());
        progress
    }

    /// Changes whenever `progress` might.
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn frontier(&self) -> Position {
        self.frontier
    }

    pub(super) fn oldest(&self) -> Option<&Record> {
        self.open.first_key_value().map(|(_, entry)| &*entry.record)
    }

    pub(super) fn messages(&self) -> usize {
        self.messages
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }
}
