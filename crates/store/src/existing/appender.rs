//! Adds rows to line 0 of the spool.
//!
//! A chunk with rows of several relations has two bytes for each row in `details`: its place in `relations`.

use std::sync::Arc;

use postrider_event::{Relation, Result, Tuple};
use postrider_postgres::Connection;
use tokio_postgres::types::Type;

use crate::letter_row::to_json;

const CHUNK_BYTES: usize = 256 << 10;
const CHUNK_RELATIONS: usize = 16;
const ROWS_PER_LOG_LINE: u64 = 500_000;

/// Stores rows in chunks, inside its connection's transaction.
pub struct Appender<'a> {
    connection: &'a Connection,
    slot: &'a str,
    /// The number of the first row of the chunk that is being filled.
    first: u64,
    relations: Vec<Arc<Relation>>,
    /// For each row, its place in `relations`.
    places: Vec<u16>,
    tuples: Vec<u8>,
}

impl<'a> Appender<'a> {
    /// Numbers the rows from `first` on.
    pub fn new(connection: &'a Connection, slot: &'a str, first: u64) -> Self {
        Self {
            connection,
            slot,
            first,
            relations: Vec::new(),
            places: Vec::new(),
            tuples: Vec::new(),
        }
    }

    /// Adds a row behind the others.
    pub async fn push(&mut self, relation: &Arc<Relation>, tuple: &Tuple) -> Result<()> {
        let mut known = self.relations.iter();
        let place = known.position(|other| Arc::ptr_eq(other, relation));
        let place = place.unwrap_or_else(|| {
            self.relations.push(relation.clone());
            self.relations.len() - 1
        });
        self.places.push(place as u16);
        self.tuples.extend_from_slice(tuple.bytes());
        if self.tuples.len() >= CHUNK_BYTES || self.relations.len() >= CHUNK_RELATIONS {
            self.store_chunk().await?;
        }
        Ok(())
    }

    /// Stores the last chunk, and returns the number after that of the last row.
    pub async fn finish(mut self) -> Result<u64> {
        if !self.places.is_empty() {
            self.store_chunk().await?;
        }
        Ok(self.first)
    }

    async fn store_chunk(&mut self) -> Result<()> {
        let sql = "INSERT INTO postrider.spool (slot, number, count, relations, details, tuples)
            VALUES ($1, $2, $3, $4, $5, $6)";
        let places = self.places.iter().flat_map(|place| place.to_be_bytes());
        let details: Option<Vec<u8>> = (self.relations.len() > 1).then(|| places.collect());
        let parameters = [
            (&self.slot as _, Type::TEXT),
            (&(self.first as i64) as _, Type::INT8),
            (&(self.places.len() as i32) as _, Type::INT4),
            (&to_json(&self.relations) as _, Type::TEXT),
            (&details as _, Type::BYTEA),
            (&self.tuples as _, Type::BYTEA),
        ];
        self.connection.prepared_rows(sql, &parameters).await?;
        let lines_logged = self.first / ROWS_PER_LOG_LINE;
        self.first += self.places.len() as u64;
        if self.first / ROWS_PER_LOG_LINE > lines_logged {
            tracing::info!(rows = self.first, "copying existing rows");
        }
        self.relations.clear();
        self.places.clear();
        self.tuples.clear();
        Ok(())
    }
}
