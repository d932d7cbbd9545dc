//! The tables as one snapshot shows them, and the rows in them that may have been missed.

use std::{collections::HashSet, pin::pin, sync::Arc};

use futures_util::TryStreamExt;
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Position, Record, Relation, Result, Tuple};
use postrider_outbox::{
    AfterPublish, Chronology, Moment, Outbox, Plan, RowSet, Selection, Span, merged_scan,
};
use postrider_postgres::{Connection, OrFault, quote_identifier, quote_literal, redact};
use postrider_replication::publication;
use postrider_store::{
    discarded::is_discarded_sql,
    existing,
    letter_row::{RECORD_COLUMNS, RecordReader},
    schedule, spool,
};
use tokio_postgres::types::{ToSql, Type};

/// A table, and the transactions whose rows in it are looked at.
pub(super) struct Suspect<'a> {
    pub outbox: &'a Outbox,
    pub spans: Vec<Span>,
    /// The oid of a table that it has replaced, and whose rows may have been copied into it.
    pub original: Option<u32>,
}

/// A session that holds one snapshot.
pub(super) struct View {
    pub reader: Connection,
    pub moment: Moment,
}

impl View {
    /// With the snapshot that a new slot has exported, or else with that of this moment.
    pub(super) async fn open(connection: &Connection, exported: Option<&str>) -> Result<Self> {
        let reader = connection.sibling().await?;
        let mut begin = String::from("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;");
        if let Some(snapshot) = exported {
            begin += &format!("SET TRANSACTION SNAPSHOT {}", quote_literal(snapshot));
        }
        reader.run(&begin).await?;
        let moment = Moment::now(&reader).await?;
        Ok(Self { reader, moment })
    }

    /// The suspects' rows that would have been events, less those that are stored or known to be delivered.
    /// It locks their tables, and fails if one has changed since the snapshot.
    pub(super) async fn candidates(
        &self,
        connection: &Connection,
        plan: &Plan,
        checkpoint: &Checkpoint,
        suspects: &[Suspect<'_>],
    ) -> Result<Candidates<'_>> {
        let mut selections = Vec::new();
        for suspect in suspects {
            existing::lock_unchanged(&self.reader, connection, &suspect.outbox.table).await?;
            selections.push(self.selection(plan, suspect).await?);
        }
        Ok(Candidates {
            reader: &self.reader,
            selections,
            stored: self.stored_rows(plan, checkpoint).await?,
        })
    }

    async fn selection(&self, plan: &Plan, suspect: &Suspect<'_>) -> Result<Selection> {
        let mut outbox = suspect.outbox.clone();
        let table = &outbox.table;
        let spans = suspect.spans.iter().map(|span| span.sql(&self.moment));
        let is_in_spans = format!("({})", Vec::from_iter(spans).join(" OR "));
        let mut conditions = Vec::from_iter(self.not_old_copy_sql(suspect, &is_in_spans).await?);
        conditions.push(is_in_spans);
        if outbox.after_publish == AfterPublish::Mark {
            conditions.push(format!("{} IS NULL", outbox.published_at_sql()?));
        }
        conditions.extend(publication::row_filter(&self.reader, &plan.publication, table).await?);
        let is_discarded = is_discarded_sql(&plan.slot, &outbox);
        conditions.extend(is_discarded.map(|sql| format!("NOT {sql}")));

        let unlisted =
            publication::unlisted_columns(&self.reader, &plan.publication, table).await?;
        let columns = &mut Arc::make_mut(&mut outbox.table.relation).columns;
        columns.retain(|column| !unlisted.contains(&column.name));
        Ok(Selection {
            outbox,
            condition: conditions.join(" AND "),
        })
    }

    /// A copy has a new `xmin`. While the original table can be read, that still shows the row's true age.
    async fn not_old_copy_sql(
        &self,
        suspect: &Suspect<'_>,
        is_in_spans: &str,
    ) -> Result<Option<String>> {
        let outbox = suspect.outbox;
        let (Some(original), Some(id)) = (suspect.original, &outbox.id_column) else {
            return Ok(None);
        };
        let sql = "SELECT format('%I.%I', nspname, relname) AS sql_name
            FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
                JOIN pg_attribute ON attrelid = c.oid AND attname = $2
            WHERE c.oid = $1 AND NOT relispartition AND NOT row_security_active(c.oid)
                AND has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE')";
        let parameters = [(&original as _, Type::OID), (id as _, Type::TEXT)];
        let found = self.reader.rows(sql, &parameters).await?.pop();
        let id = quote_identifier(id);
        Ok(found.map(|row| {
            format!(
                "NOT EXISTS (SELECT FROM {} original
                    WHERE original.{id}::text = {}.{id}::text AND NOT {is_in_spans})",
                row.get::<_, &str>("sql_name"),
                outbox.table.sql_name
            )
        }))
    }

    /// The rows that wait as dead letters, in the spool, for their time, or in an earlier copy.
    async fn stored_rows(&self, plan: &Plan, checkpoint: &Checkpoint) -> Result<RowSet> {
        let progress = &checkpoint.progress;
        // The other routes of such an event have yet to get it.
        let partly_settled: HashSet<Position> =
            progress.partly_settled.iter().map(|(at, _)| *at).collect();
        let mut stored = RowSet::default();
        let mut add = |record: &Record| {
            if let Some(outbox) = plan.outbox_with_source(&record.relation.source) {
                stored.insert(outbox, &record.relation, &record.tuple);
            }
        };
        if checkpoint.phase == Phase::Backfilling {
            let mut next = progress.watermark.ordinal;
            loop {
                let rows = existing::read(&self.reader, &plan.slot, checkpoint.start_lsn, next);
                let rows = rows.await?;
                let Some(last) = rows.last() else { break };
                next = last.position.ordinal + 1;
                rows.iter().for_each(&mut add);
            }
        }
        let mut add_if_settled = |record: &Record| {
            if !partly_settled.contains(&record.position) && !record.relation.is_for_some() {
                add(record);
            }
        };
        spool::for_each_waiting_record(&self.reader, &plan.slot, &mut add_if_settled).await?;
        self.for_each_letter(&plan.slot, add_if_settled).await?;
        // These come last, since they can be more than the set takes, and a repeat of one keeps its order.
        let all = schedule::Selection::default();
        schedule::for_each(&self.reader, &plan.slot, all, |event| {
            if !event.record.relation.is_for_some() {
                add(&event.record);
            }
        })
        .await?;
        Ok(stored)
    }

    async fn for_each_letter(&self, slot: &str, mut visit: impl FnMut(&Record)) -> Result<()> {
        // An edit may have changed the key, and the row in the table has the original.
        let sql = format!(
            "SELECT {RECORD_COLUMNS} FROM (SELECT relation, tuple, NULL::bytea AS edited_tuple, lsn,
                ordinal, committed_at, route_id, route, other_routes
            FROM postrider.dead_letters WHERE slot = $1) letters"
        );
        let rows = self.reader.query_raw(&sql, [&slot as &dyn ToSql]).await;
        let mut rows = pin!(rows.or_fault()?);
        let mut records = RecordReader::default();
        while let Some(row) = rows.try_next().await.or_fault()? {
            visit(&records.read(&row));
        }
        Ok(())
    }
}

/// The rows of a [`View`] that may have been missed.
pub(super) struct Candidates<'a> {
    reader: &'a Connection,
    pub selections: Vec<Selection>,
    pub stored: RowSet,
}

/// One of the [`Candidates`].
pub(super) struct Candidate<'a> {
    /// The place of its table among the suspects.
    pub suspect: usize,
    pub outbox: &'a Outbox,
    pub relation: &'a Arc<Relation>,
    pub tuple: Tuple,
}

impl Candidates<'_> {
    /// Shows `visit` each of them, oldest first. Every call gives the same rows in the same order.
    pub(super) async fn for_each(
        &self,
        chronology: Chronology,
        mut visit: impl AsyncFnMut(Candidate<'_>) -> Result<()>,
    ) -> Result<()> {
        if self.selections.is_empty() {
            return Ok(());
        }
        let relations: Vec<_> = self
            .selections
            .iter()
            .map(|selection| selection.outbox.relations())
            .collect();
        // A row filter that fails can quote a row.
        let redacted = |fault| redact(fault, "read the rows that may have been missed");
        let rows = merged_scan(self.reader, &self.selections, chronology).await;
        let mut rows = pin!(rows.map_err(redacted)?);
        while let Some(row) = rows.try_next().await.map_err(redacted)? {
            let outbox = &self.selections[row.selection].outbox;
            let relation = relations[row.selection].of(&row.tuple);
            if !self.stored.contains(outbox, relation, &row.tuple) {
                let candidate = Candidate {
                    suspect: row.selection,
                    outbox,
                    relation,
                    tuple: row.tuple,
                };
                visit(candidate).await?;
            }
        }
        Ok(())
    }
}
