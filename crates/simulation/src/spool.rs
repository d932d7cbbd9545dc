//! A model of `postrider.spool`.

use std::collections::{BTreeMap, BTreeSet};

use postrider_event::{
    BrokerId, Chunk, ChunkId, ChunkOutline, Save, Sink, SpooledMessage, WantedChunks, places,
};

use crate::{
    label::EventNumber,
    routes::{Config, Target},
    wal::Wal,
};

/// What a stored message stands for.
struct Owed {
    event: EventNumber,
    targets: Vec<Target>,
}

struct Row {
    chunk: Chunk,
    owed: Vec<Owed>,
}

#[derive(Default)]
pub(crate) struct Spool {
    rows: BTreeMap<ChunkId, Row>,
    /// What the waiting messages stand for. The checks ask this far more often than it changes.
    kept: BTreeSet<(EventNumber, Target)>,
    events: BTreeSet<EventNumber>,
}

impl Spool {
    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub(crate) fn outlines(&self) -> impl Iterator<Item = ChunkOutline> {
        self.rows.values().map(|row| row.chunk.outline())
    }

    pub(crate) fn save(&mut self, save: &Save, config: &Config, wal: &Wal) {
        if save.spooled.is_empty() && save.unspooled.is_empty() {
            return;
        }
        for chunk in &save.spooled {
            let owed = |message: &SpooledMessage| {
                let event = wal.event_at(message.record.position);
                let targets =
                    wal.events[event].stands_for(config, &message.route, &message.other_routes);
                Owed { event, targets }
            };
            self.rows.entry(chunk.id).or_insert_with(|| Row {
                chunk: chunk.clone(),
                owed: chunk.messages.iter().map(owed).collect(),
            });
        }
        for (id, mask) in &save.unspooled {
            if let Some(row) = self.rows.get_mut(id) {
                row.chunk.pending &= !mask;
            }
        }
        self.rows.retain(|_, row| row.chunk.pending != 0);
        let kept = self.waiting().flat_map(|owed| {
            let targets = owed.targets.iter();
            targets.map(|&target| (owed.event, target))
        });
        self.kept = kept.collect();
        self.events = self.waiting().map(|owed| owed.event).collect();
    }

    pub(crate) fn fetch(&self, wanted: &[WantedChunks]) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        for line in wanted {
            let mut messages = 0;
            let mut bytes = 0;
            for (id, row) in self.rows.range(line.from..).take(line.chunks) {
                let is_enough = messages >= line.messages || bytes >= line.bytes;
                if id.line != line.from.line || (messages > 0 && is_enough) {
                    break;
                }
                messages += row.chunk.messages.len();
                bytes += row.chunk.bytes as usize;
                chunks.push(row.chunk.clone());
            }
        }
        chunks
    }

    fn waiting(&self) -> impl Iterator<Item = &Owed> {
        let rows = self.rows.values();
        rows.flat_map(|row| places(row.chunk.pending).map(|place| &row.owed[place]))
    }

    pub(crate) fn events(&self) -> impl Iterator<Item = EventNumber> {
        self.events.iter().copied()
    }

    pub(crate) fn keeps(&self, event: EventNumber, target: Target) -> bool {
        self.kept.contains(&(event, target))
    }

    pub(crate) fn first_sequence(&self, broker: BrokerId) -> Option<u64> {
        let own = self
            .rows
            .values()
            .filter(|row| row.chunk.sink == Sink::stream(broker));
        let messages = own.flat_map(|row| &row.chunk.messages);
        messages.filter_map(|message| message.sequence).min()
    }

    pub(crate) fn sequences(&self) -> impl Iterator<Item = u64> {
        let messages = self.rows.values().flat_map(|row| &row.chunk.messages);
        messages.filter_map(|message| message.sequence)
    }
}
