//! Changes the rows of any number of dead letters, all or none, a page at a time.
//!
//! A repair is one transaction, during which the leader loads no letter. So the leader never sends half
//! of one, and a template that fails on the last event leaves nothing that a second try would change twice.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use postrider_engine::{Whereabouts, may_edit};
use postrider_event::{Fault, FaultKind, LetterId, Relation, Result, Tuple};
use postrider_postgres::Connection;
use postrider_store::{letter_row::RecordReader, sending};
use tokio_postgres::types::Type;

use super::{
    filter::{EVENT, Filter, MATCHING},
    listing::{PAGE_BYTES, Stored},
};

/// How long a letter that is being sent is waited for. With a healthy broker it takes milliseconds.
pub(super) const SENDING_PATIENCE: Duration = Duration::from_secs(2);
const PAGE_LETTERS: usize = 1000;

/// Which letters a repair takes besides the selected ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Those of the same events on other routes.
    Events,
    /// Also those that are held behind a selected one, since its replay releases them.
    EventsAndHeld,
}

/// Whether a repair changes anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It writes.
    Write,
    /// It only reads, and the leader goes on as usual.
    DryRun,
}

/// A letter that a repair has come to.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// What it holds.
    pub stored: Stored,
    /// Whether the filter itself selects it.
    pub is_selected: bool,
    /// Whether it is the oldest letter of its event.
    pub is_first_of_event: bool,
}

/// What becomes of a letter's first values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rewrite {
    /// They are kept beside the new ones. Their columns must be the first of the new shape.
    KeepOriginal,
    /// The new values take their place.
    ReplaceOriginal,
}

/// The row that a letter is to have.
#[derive(Clone, Debug)]
pub struct NewRow {
    /// The letter.
    pub id: LetterId,
    /// The row's shape.
    pub relation: Arc<Relation>,
    /// The row's values.
    pub tuple: Tuple,
    /// What becomes of the letter's first values.
    pub rewrite: Rewrite,
}

/// A letter whose row has yet to be read.
struct Listed {
    id: LetterId,
    bytes: i64,
    is_selected: bool,
    is_first_of_event: bool,
}

/// A repair under way. All of it must run in one transaction of its connection.
pub struct Repair<'a> {
    connection: &'a Connection,
    slot: &'a str,
    effect: Effect,
    listed: VecDeque<Listed>,
    being_sent: HashSet<LetterId>,
    reader: RecordReader,
}

impl<'a> Repair<'a> {
    /// Fixes the set of letters. Those that are parked from here on are not part of it.
    pub async fn begin(
        connection: &'a Connection,
        filter: &'a Filter,
        reach: Reach,
        effect: Effect,
    ) -> Result<Self> {
        let being_sent = match effect {
            Effect::Write => sending::lock_and_list(connection, &filter.slot).await?,
            Effect::DryRun => Vec::new(),
        };
        let declare = format!(
            "DECLARE repair NO SCROLL CURSOR FOR
            WITH selected AS (SELECT id, lane, {EVENT} FROM postrider.dead_letters WHERE {MATCHING}),
            events AS (SELECT {EVENT} FROM selected UNION SELECT {EVENT} FROM postrider.dead_letters
                JOIN (SELECT lane, min(id) AS first FROM selected GROUP BY lane) lanes USING (lane)
                WHERE $10 AND slot = $1 AND state = 'held' AND id > first)
            SELECT id, ({MATCHING}) IS TRUE AS is_selected,
                id = min(id) OVER (PARTITION BY {EVENT}) AS is_first_of_event,
                octet_length(tuple)::bigint + coalesce(octet_length(edited_tuple), 0) AS bytes
            FROM postrider.dead_letters JOIN events USING ({EVENT}) WHERE slot = $1 ORDER BY id"
        );
        // A table that has just filled has no statistics. The planner would join all its letters in
        // nested loops here, and would read all of them again for each page.
        connection.run("SET LOCAL enable_nestloop = off").await?;
        let takes_held = reach == Reach::EventsAndHeld;
        filter
            .query(connection, &declare, &[(&takes_held, Type::BOOL)])
            .await?;
        connection
            .run("SET LOCAL enable_nestloop = on; SET LOCAL enable_seqscan = off")
            .await?;
        Ok(Self {
            connection,
            slot: &filter.slot,
            effect,
            listed: VecDeque::new(),
            being_sent: being_sent.into_iter().collect(),
            reader: RecordReader::default(),
        })
    }

    /// The next letters, oldest first. It fails on one that the leader is sending.
    pub async fn next_page(&mut self) -> Result<Option<Vec<Candidate>>> {
        let listed = self.next_listed().await?;
        if listed.is_empty() {
            return Ok(None);
        }
        let ids: Vec<LetterId> = listed.iter().map(|letter| letter.id).collect();
        self.wait_until_stored(&ids).await?;
        let sql = format!(
            "SELECT {} FROM postrider.dead_letters WHERE id = ANY ($1) ORDER BY id",
            Stored::columns_sql()
        );
        let mut page = Vec::new();
        // A letter that was delivered while it was waited for has no row any more.
        for row in self
            .connection
            .rows(&sql, &[(&ids, Type::INT8_ARRAY)])
            .await?
        {
            let stored = Stored::read(&row, &mut self.reader);
            let letter = &listed[ids.partition_point(|&id| id < stored.id)];
            page.push(Candidate {
                stored,
                is_selected: letter.is_selected,
                is_first_of_event: letter.is_first_of_event,
            });
        }
        Ok(Some(page))
    }

    async fn next_listed(&mut self) -> Result<Vec<Listed>> {
        if self.listed.is_empty() {
            let fetch = format!("FETCH {PAGE_LETTERS} FROM repair");
            for row in self.connection.rows(&fetch, &[]).await? {
                self.listed.push_back(Listed {
                    id: row.get("id"),
                    bytes: row.get("bytes"),
                    is_selected: row.get("is_selected"),
                    is_first_of_event: row.get("is_first_of_event"),
                });
            }
        }
        let mut page = Vec::new();
        let mut bytes = 0;
        while bytes < PAGE_BYTES
            && let Some(letter) = self.listed.pop_front()
        {
            bytes += letter.bytes;
            page.push(letter);
        }
        Ok(page)
    }

    /// The leader loads nothing new meanwhile, so the letters that it is sending only get fewer.
    async fn wait_until_stored(&mut self, ids: &[LetterId]) -> Result<()> {
        let started = Instant::now();
        while let Some(id) = ids.iter().find(|&&id| !may_edit(self.whereabouts(id))) {
            if started.elapsed() > SENDING_PATIENCE {
                let what = format!(
                    "dead letter {id} was not edited, because the relay is sending it as it is"
                );
                return Err(Fault::new(FaultKind::Refused, what).with_fix(
                    "Nothing was changed. Try again once the broker has answered, or stop the relay first.",
                ));
            }
            tokio::time::sleep(SENDING_PATIENCE / 20).await;
            let being_sent = sending::lock_and_list(self.connection, self.slot).await?;
            self.being_sent = being_sent.into_iter().collect();
        }
        Ok(())
    }

    fn whereabouts(&self, id: LetterId) -> Whereabouts {
        if self.being_sent.contains(&id) {
            Whereabouts::BeingSent
        } else {
            Whereabouts::Stored
        }
    }

    /// Gives letters of the last page their new rows, unless this is a dry run.
    pub async fn write(&self, rows: &[NewRow]) -> Result<()> {
        if self.effect == Effect::DryRun {
            return Ok(());
        }
        let sql = "UPDATE postrider.dead_letters d SET relation = $1, updated_at = now(),
                tuple = CASE WHEN $2 THEN new.tuple ELSE d.tuple END,
                edited_tuple = CASE WHEN NOT $2 THEN nullif(new.tuple, d.tuple) END
            FROM unnest($3, $4) AS new(id, tuple) WHERE d.id = new.id AND d.id = ANY ($3)";
        let is_alike = |one: &NewRow, other: &NewRow| {
            one.rewrite == other.rewrite && one.relation == other.relation
        };
        let mut rest: Vec<&NewRow> = rows.iter().collect();
        while let Some(&first) = rest.first() {
            let alike: Vec<&NewRow> = rest.extract_if(.., |row| is_alike(row, first)).collect();
            let relation = serde_json::json!(first.relation).to_string();
            let replaces = first.rewrite == Rewrite::ReplaceOriginal;
            let ids: Vec<LetterId> = alike.iter().map(|row| row.id).collect();
            let tuples: Vec<&[u8]> = alike.iter().map(|row| &row.tuple.bytes()[..]).collect();
            let parameters = [
                (&relation as _, Type::TEXT),
                (&replaces as _, Type::BOOL),
                (&ids as _, Type::INT8_ARRAY),
                (&tuples as _, Type::BYTEA_ARRAY),
            ];
            self.connection.rows(sql, &parameters).await?;
        }
        Ok(())
    }
}
