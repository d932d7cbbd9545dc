//! Compares what was committed with what arrived.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hasher},
};

use anyhow::Result;
use futures_util::TryStreamExt;
use tokio_postgres::types::ToSql;

use crate::{Received, Sql};

/// The verdict. All is well when it equals its default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Audit {
    /// Committed events that never arrived.
    pub lost: usize,
    /// Arrivals after an event's first.
    pub repeated: usize,
    /// Events that first arrived after a later one of their key.
    pub out_of_order: usize,
    /// Messages that match no committed event in id and body.
    pub unexpected: usize,
}

impl Audit {
    /// The same, for where repeats are allowed.
    pub fn but_for_repeats(self) -> Self {
        Self {
            repeated: 0,
            ..self
        }
    }
}

struct Committed {
    /// Its place in commit order.
    rank: usize,
    key: Option<u64>,
    body: u64,
    arrived: bool,
}

/// The committed events, and what has arrived of them so far.
#[derive(Default)]
pub struct Expected {
    events: HashMap<String, Committed>,
    /// For each key, the highest rank that has arrived.
    latest: HashMap<u64, usize>,
    audit: Audit,
}

fn hash(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(bytes);
    hasher.finish()
}

impl Expected {
    /// From a query that gives id, key and payload as text, with each key's events in commit order.
    pub async fn from_query(sql: &Sql, query: &str) -> Result<Self> {
        let mut expected = Self::default();
        let mut rows = std::pin::pin!(
            sql.query_raw(query, std::iter::empty::<&dyn ToSql>())
                .await?
        );
        while let Some(row) = rows.try_next().await? {
            // Callers name their columns freely, so only the order tells which is which.
            let id: String = row.get(0);
            let key: Option<&str> = row.get(1);
            let body: Option<&str> = row.get(2);
            let event = Committed {
                rank: expected.events.len(),
                key: key.map(|key| hash(key.as_bytes())),
                body: hash(body.unwrap_or_default().as_bytes()),
                arrived: false,
            };
            expected.events.insert(id, event);
        }
        expected.audit.lost = expected.events.len();
        Ok(expected)
    }

    /// How many events were committed.
    pub fn count(&self) -> usize {
        self.events.len()
    }

    /// Takes the next arrival.
    pub fn see(&mut self, id: &str, body: &[u8]) {
        match self
            .events
            .get_mut(id)
            .filter(|event| event.body == hash(body))
        {
            None => self.audit.unexpected += 1,
            Some(event) if event.arrived => self.audit.repeated += 1,
            Some(event) => {
                event.arrived = true;
                self.audit.lost -= 1;
                if let Some(key) = event.key {
                    let latest = self.latest.entry(key).or_default();
                    self.audit.out_of_order += usize::from(event.rank < *latest);
                    *latest = event.rank.max(*latest);
                }
            }
        }
    }

    /// The verdict after these further arrivals.
    pub fn audit(&mut self, arrivals: &[Received]) -> Audit {
        for message in arrivals {
            self.see(message.id(), &message.body);
        }
        self.audit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_fault_is_counted() {
        let event = |rank| {
            (
                format!("e{rank}"),
                Committed {
                    rank,
                    key: Some(1),
                    body: hash(b"x"),
                    arrived: false,
                },
            )
        };
        let mut expected = Expected {
            events: (0..4).map(event).collect(),
            audit: Audit {
                lost: 4,
                ..Audit::default()
            },
            ..Expected::default()
        };
        let arrivals = [
            ("e1", "x"),
            ("e0", "x"),
            ("e1", "x"),
            ("e2", "altered"),
            ("e9", "x"),
        ];
        for (id, body) in arrivals {
            expected.see(id, body.as_bytes());
        }
        assert_eq!(
            expected.audit(&[]),
            Audit {
                lost: 2,
                repeated: 1,
                out_of_order: 1,
                unexpected: 2
            }
        );
    }
}
