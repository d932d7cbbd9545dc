//! Gathers what is found of each event, in memory that does not grow with their number.

use std::{collections::HashMap, sync::Arc};

use postrider_admin::operator::{Entry, Stored};
use postrider_event::{Cause, EventLabels, Position, Record, RouteId, SpooledMessage};
use postrider_routing::{Binding, Field};
use xxhash_rust::xxh3::xxh3_128;

/// What an event's row says of its delivery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RowMark {
    /// Delivered rows are kept as they are.
    SaysNothing,
    /// The row is marked as published at this time.
    Published(String),
    /// A delivery would have marked or deleted the row.
    NotCleanedUp,
    /// A dead letter of its event was discarded.
    Discarded,
    /// It may have been written in a hole that was not recovered.
    InGap,
}

/// A place in which an event waits.
pub(super) enum Trace {
    Letter {
        entry: Box<Entry>,
        stored: Stored,
    },
    Spooled {
        message: SpooledMessage,
        cause: Cause,
    },
    /// It waits for this time, and only these of its routes are settled.
    Scheduled {
        due_at: i64,
        settled_routes: Vec<RouteId>,
    },
    /// It is in the slot or among the existing rows, and only these of its routes are settled.
    Unread {
        settled_routes: Vec<RouteId>,
    },
}

/// One event.
pub(super) struct Case {
    /// As it was committed, if that is known, and else as its row is now.
    pub record: Arc<Record>,
    pub labels: EventLabels,
    /// Known only of an event that waits somewhere.
    pub position: Option<Position>,
    /// None if its row was not found.
    pub row: Option<RowMark>,
    pub traces: Vec<Trace>,
}

/// Tells events apart. One without an id is known by its values.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    source: String,
    hash: u128,
}

impl Identity {
    fn of(record: &Record, binding: &Binding, labels: &EventLabels) -> Self {
        let hash = match binding.column_name(Field::Id) {
            Some(_) => xxh3_128(labels.id.as_bytes()),
            None => xxh3_128(record.tuple.bytes()),
        };
        Self {
            source: record.relation.source.clone(),
            hash,
        }
    }
}

/// An event that has been admitted gets all its traces, and one that has not gets none. So leaving
/// events out never makes another seem delivered.
pub(super) struct Cases {
    cases: Vec<Case>,
    places: HashMap<Identity, usize>,
    /// How many more events without a row are admitted.
    room: usize,
    pub has_left_out_some: bool,
}

impl Cases {
    pub(super) fn new(room: usize) -> Self {
        Self {
            cases: Vec::new(),
            places: HashMap::new(),
            room,
            has_left_out_some: false,
        }
    }

    /// All rows must be added before any trace.
    pub(super) fn add_row(&mut self, record: Record, binding: &Binding, mark: RowMark) {
        let labels = binding.labels(&record);
        let identity = Identity::of(&record, binding, &labels);
        if !self.places.contains_key(&identity) {
            let place = self.admit(identity, Arc::new(record), labels);
            self.cases[place].row = Some(mark);
        }
    }

    pub(super) fn add_trace(&mut self, record: Arc<Record>, binding: &Binding, trace: Trace) {
        let labels = binding.labels(&record);
        let identity = Identity::of(&record, binding, &labels);
        let place = match self.places.get(&identity) {
            Some(&place) => place,
            None if self.room > 0 => {
                self.room -= 1;
                self.admit(identity, record.clone(), labels)
            }
            None => {
                self.has_left_out_some = true;
                return;
            }
        };
        let case = &mut self.cases[place];
        case.position = Some(record.position);
        case.record = record;
        case.traces.push(trace);
    }

    fn admit(&mut self, identity: Identity, record: Arc<Record>, labels: EventLabels) -> usize {
        let place = self.cases.len();
        self.places.insert(identity, place);
        self.cases.push(Case {
            record,
            labels,
            position: None,
            row: None,
            traces: Vec::new(),
        });
        place
    }

    /// Events without a row in commit order, and then each table's rows, oldest first.
    pub(super) fn in_order(&self) -> Vec<&Case> {
        let (mut cases, with_row): (Vec<&Case>, Vec<&Case>) =
            self.cases.iter().partition(|case| case.row.is_none());
        cases.sort_by_key(|case| case.position);
        cases.extend(with_row);
        cases
    }
}
