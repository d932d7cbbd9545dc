//! Mends the publication and the slot, for a reset or a recovery.

use postrider_checkpoint::{Baseline, Checkpoint};
use postrider_event::{Fault, Lsn, Result};
use postrider_outbox::{Plan, succession};
use postrider_postgres::Connection;
use postrider_replication::{
    publication::{self, Fingerprint},
    slot::{self, Slot},
    storage::Sighting,
};

use crate::setup::objects::{self, NewSlot};

/// Gives the tables of a restored database their identities. It comes before any repair, which would
/// blur which rows were restored.
pub(crate) async fn follow_restore(connection: &Connection, plan: &mut Plan) -> Result<()> {
    for outbox in &mut plan.outboxes {
        let id_column = outbox.id_column.as_deref();
        let identity = succession::identity_after_restore(connection, &outbox.table, id_column);
        let identity = identity.await?;
        outbox.table.set_identity(identity);
    }
    Ok(())
}

/// Makes the publication carry every table's inserts if it is Postrider's own, and fails unless it then does.
pub(crate) async fn publication(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<Baseline> {
    let mut owns_publication =
        checkpoint.owns_publication && checkpoint.publication == plan.publication;
    if !publication::exists(connection, &plan.publication).await? {
        connection
            .run(&objects::create_publication_sql(plan))
            .await?;
        owns_publication = true;
    } else if owns_publication {
        publish_every_table(connection, plan).await?;
    }
    let fingerprint = Fingerprint::take(connection, plan).await?;
    fingerprint.require_coverage(&plan.publication, plan.tables())?;
    connection
        .run(&objects::create_emit_key_sql(&plan.slot))
        .await?;
    Ok(Baseline {
        fingerprint,
        owns_publication,
        sighting: Sighting::take(connection, plan).await?,
    })
}

async fn publish_every_table(connection: &Connection, plan: &Plan) -> Result<()> {
    let name = &plan.publication;
    let mut fingerprint = Fingerprint::take(connection, plan).await?;
    if fingerprint.publication.is_none() {
        connection
            .run(&publication::publish_inserts_sql(name))
            .await?;
        fingerprint = Fingerprint::take(connection, plan).await?;
    }
    for table in plan.tables().filter(|table| !fingerprint.covers(table)) {
        connection
            .run(&publication::add_table_sql(name, table))
            .await?;
    }
    Ok(())
}

/// The slot that a relay goes on with.
pub(crate) enum MendedSlot {
    /// It is still valid, and stands here.
    Kept(Lsn),
    Created(NewSlot),
}

impl MendedSlot {
    pub(crate) fn confirmed(&self) -> Lsn {
        match self {
            Self::Kept(confirmed) => *confirmed,
            Self::Created(slot) => slot.start,
        }
    }

    pub(crate) fn is_kept(&self) -> bool {
        matches!(self, Self::Kept(_))
    }
}

/// Creates the slot anew if it is gone or invalid.
pub(crate) async fn slot(connection: &Connection, name: &str) -> Result<MendedSlot> {
    match Slot::find(connection, name).await? {
        Some(slot) if !slot.is_usable => {
            let what = format!("slot {name:?} now belongs to another database or program");
            let fix = "Drop that slot if nothing needs it, and try again.";
            return Err(Fault::setup(what, fix));
        }
        Some(slot) if !slot.is_lost => return Ok(MendedSlot::Kept(slot.confirmed)),
        Some(_) => slot::remove(connection, name).await?,
        None => {}
    }
    let created = objects::create_slot(connection, name).await?;
    Ok(MendedSlot::Created(created))
}
