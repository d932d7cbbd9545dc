//! Decides what a first run creates, and what it adopts.

use postrider_event::{Fault, Result};
use postrider_outbox::{Outbox, Plan};
use postrider_postgres::{Connection, quote_literal};
use postrider_replication::{
    publication,
    slot::{self, Slot},
};
use postrider_store::existing::ExistingRows;

use super::objects::create_publication_sql;

/// What a first run is going to do.
pub(crate) struct FirstRun {
    pub owns_slot: bool,
    pub owns_publication: bool,
    pub existing_rows: ExistingRows,
}

impl FirstRun {
    /// Fails where a first run would refuse to start. It changes nothing.
    pub(crate) async fn decide(
        connection: &Connection,
        plan: &Plan,
        choice: Option<ExistingRows>,
    ) -> Result<Self> {
        let owns_publication = !publication::exists(connection, &plan.publication).await?;
        if let Some(slot) = Slot::find(connection, &plan.slot).await? {
            let adoption = Self {
                owns_slot: false,
                owns_publication,
                existing_rows: ExistingRows::Skip,
            };
            adoption.require_adoptable(&slot, plan, choice)?;
            return Ok(adoption);
        }
        for outbox in &plan.outboxes {
            match choice {
                None => require_empty(connection, outbox).await?,
                Some(ExistingRows::Unpublished) => {
                    outbox.published_at_sql()?;
                }
                Some(ExistingRows::Publish | ExistingRows::Skip) => {}
            }
        }
        // Rows that arrive between this look and the slot's creation must be sent too.
        let existing_rows = choice.unwrap_or(ExistingRows::Publish);
        Ok(Self {
            owns_slot: true,
            owns_publication,
            existing_rows,
        })
    }

    fn require_adoptable(
        &self,
        slot: &Slot,
        plan: &Plan,
        choice: Option<ExistingRows>,
    ) -> Result<()> {
        let refuse =
            |what: &str, fix: &str| Err(Fault::setup(format!("slot {:?} {what}", plan.slot), fix));
        if !slot.is_usable || slot.is_lost {
            let what = "is invalid, or does not decode this database with pgoutput";
            return refuse(what, "Choose another name with --slot.");
        }
        if let Some(pid) = slot.active_pid {
            let what = format!("is being read by another program (server process {pid})");
            return refuse(
                &what,
                "Stop that program, or choose another name with --slot.",
            );
        }
        if slot.is_two_phase {
            return Err(slot::two_phase_fault(&plan.slot));
        }
        if self.owns_publication {
            let what = format!(
                "exists, but publication {:?} does not, \
                and one made now would not cover its backlog",
                plan.publication
            );
            return refuse(&what, "Name the slot's own publication with --publication.");
        }
        if choice.is_some_and(|choice| choice != ExistingRows::Skip) {
            let what = "exists, so it has no snapshot to send existing rows from";
            return refuse(
                what,
                "Leave out --existing-rows, and use `postrider backfill`.",
            );
        }
        Ok(())
    }

    /// The SQL that creates the publication if need be, and the checkpoint's `creating` row.
    pub(super) fn sql(&self, plan: &Plan) -> String {
        let mut sql = String::new();
        if self.owns_publication {
            sql += &create_publication_sql(plan);
            sql += "\n";
        }
        sql += "INSERT INTO postrider.checkpoints \
            (slot, phase, publication, owns_slot, owns_publication, existing_rows)\n";
        sql += &format!(
            "    VALUES ({}, 'creating', {}, {}, {}, '{}');\n",
            quote_literal(&plan.slot),
            quote_literal(&plan.publication),
            self.owns_slot,
            self.owns_publication,
            self.existing_rows.name()
        );
        sql
    }
}

async fn require_empty(connection: &Connection, outbox: &Outbox) -> Result<()> {
    if !outbox.table.has_rows(connection).await? {
        return Ok(());
    }
    let table = outbox.table.name();
    Err(Fault::setup(
        format!("table {table} already has rows, and a new slot sees only later ones"),
        "Say what to do with them: --existing-rows publish, \
        unpublished (where published_at is NULL) or skip.",
    ))
}
