//! Removes what a set-up made. Adopted objects and outbox tables stay.

mod ownership;

use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Lsn, Result};
use postrider_postgres::{Connection, quote_identifier, schema};
use postrider_replication::slot::{self, Slot};
use postrider_store::{backfill, schedule, spool};
use tokio_postgres::types::Type;

use crate::{
    Purpose, SourceConfig, can_run,
    operator::{self, Filter},
    setup::{self, lock::exclusively},
    survey,
};

/// The tables with rows of one slot, of which an older schema lacks some. Deleting letters and scheduled
/// events can add discarded events.
const TABLES: [&str; 10] = [
    "emit_keys",
    "dead_letters",
    "scheduled",
    "discarded_events",
    "existing_rows",
    "spool",
    "holes",
    "origins",
    "relay_states",
    "checkpoints",
];

/// What became of one of a relay's objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Removal {
    /// The slot was dropped.
    DroppedSlot,
    /// The slot stays, since Postrider did not create it.
    KeptSlot,
    /// The publication was dropped.
    DroppedPublication,
    /// The publication stays, since it was adopted or another relay uses it.
    KeptPublication,
    /// The `postrider` schema was dropped.
    DroppedSchema,
    /// The schema stays, for another relay or an inbox.
    KeptSchemaInUse,
    /// The schema stays, because Postgres refused in these words to drop it.
    KeptSchemaRefused(String),
}

/// Fails if a teardown would lose events or dead letters, or if that can't be told.
pub async fn require_all_delivered(
    connection: &Connection,
    config: &SourceConfig,
    checkpoint: &Checkpoint,
) -> Result<()> {
    let slot = Slot::find(connection, &config.slot).await?;
    // [`remove`] refuses while a relay runs, and a set-up that never got its slot has no events.
    if slot.is_some_and(|slot| slot.active_pid.is_some()) || checkpoint.start_lsn == Lsn(0) {
        return Ok(());
    }
    let groups = operator::summary(connection, &Filter::all(&config.slot)).await?;
    let letters: u64 = groups.iter().map(|group| group.count).sum();
    let refuse = |what: &str, remedy: &str| {
        let fix = format!("{remedy}, or pass --force to lose them.");
        Err(Fault::new(FaultKind::Refused, what).with_fix(fix))
    };
    let spooled = spool::summary(connection, &config.slot).await?.messages();
    let scheduled = schedule::summary(connection, &config.slot).await?.events;
    if let Some(unfinished) = backfill::list(connection, &config.slot).await?.first() {
        let id = unfinished.id;
        return refuse(
            &format!("backfill {id} has rows left to send"),
            &format!(
                "Resume it as `postrider status` says, run `postrider backfill --abandon {id}`"
            ),
        );
    }
    match has_undelivered(connection, config).await {
        Err(fault) if fault.needs_a_person() => {
            let what = format!("can't tell whether events are undelivered: {}", fault.what);
            refuse(&what, "Correct that")
        }
        Err(fault) => Err(fault),
        Ok(true) => refuse(
            "the slot holds undelivered events",
            "Send them with `postrider run --once`",
        ),
        Ok(false) if letters > 0 => {
            let what = format!("{letters} dead letters are undelivered");
            refuse(&what, "Replay or discard them with `postrider dlq`")
        }
        Ok(false) if spooled > 0 => refuse(
            &format!("{spooled} spooled events are undelivered"),
            "Send them with `postrider run --once`",
        ),
        Ok(false) if scheduled > 0 => refuse(
            &format!("{scheduled} scheduled events are undelivered"),
            "Let the relay run until they are due",
        ),
        Ok(false) => Ok(()),
    }
}

async fn has_undelivered(connection: &Connection, config: &SourceConfig) -> Result<bool> {
    let plan = config.plan(connection).await?;
    // A slot that an administrator's script made may hold events before any relay has run.
    setup::ensure(connection, &plan, None).await?;
    let ready = can_run(connection, &plan, Purpose::Act).await?;
    survey::has_undelivered(connection, &plan, &ready.checkpoint).await
}

/// Removes the relay's objects, and says what became of each.
pub async fn remove(connection: &Connection, checkpoint: &Checkpoint) -> Result<Vec<Removal>> {
    let work = async {
        ownership::require(connection, checkpoint).await?;
        let mut removals = Vec::new();
        if let Some(slot) = Slot::find(connection, &checkpoint.slot).await? {
            removals.push(remove_slot(connection, checkpoint, &slot).await?);
        }
        let remove_state = async {
            delete_rows(connection, &checkpoint.slot).await?;
            remove_publication(connection, checkpoint).await
        };
        removals.push(connection.atomically(remove_state).await?);
        removals.push(remove_schema(connection).await?);
        Ok(removals)
    };
    exclusively(connection, work).await
}

async fn remove_slot(
    connection: &Connection,
    checkpoint: &Checkpoint,
    slot: &Slot,
) -> Result<Removal> {
    let name = &checkpoint.slot;
    if let Some(pid) = slot.active_pid {
        let what = format!("slot {name:?} is being read (by server process {pid})");
        return Err(Fault::setup(what, "Stop the relay first."));
    }
    if !checkpoint.owns_slot || !slot.is_usable {
        return Ok(Removal::KeptSlot);
    }
    slot::remove(connection, name).await?;
    Ok(Removal::DroppedSlot)
}

async fn delete_rows(connection: &Connection, slot: &str) -> Result<()> {
    for unfinished in backfill::list(connection, slot).await? {
        backfill::remove(connection, unfinished.id).await?;
    }
    let sql = "SELECT attrelid::regclass::text AS name FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        WHERE relnamespace = 'postrider'::regnamespace AND attname = 'slot' AND relname = ANY ($1)
        ORDER BY array_position($1, relname::text)";
    for row in connection
        .rows(sql, &[(&&TABLES[..], Type::TEXT_ARRAY)])
        .await?
    {
        let table: &str = row.get("name");
        let sql = format!("DELETE FROM {table} WHERE slot = $1");
        connection.rows(&sql, &[(&slot, Type::TEXT)]).await?;
    }
    Ok(())
}

async fn remove_publication(connection: &Connection, checkpoint: &Checkpoint) -> Result<Removal> {
    let Checkpoint {
        publication,
        owns_publication,
        ..
    } = checkpoint;
    // Other relays that use it become its owners, so that the last of them drops it.
    let sql = "UPDATE postrider.checkpoints SET owns_publication = owns_publication OR $2
        WHERE publication = $1 RETURNING slot";
    let parameters = [
        (publication as _, Type::TEXT),
        (owns_publication as _, Type::BOOL),
    ];
    let other_relays = connection.rows(sql, &parameters).await?;
    if !owns_publication || !other_relays.is_empty() {
        return Ok(Removal::KeptPublication);
    }
    let sql = format!(
        "DROP PUBLICATION IF EXISTS {}",
        quote_identifier(publication)
    );
    connection.run(&sql).await?;
    Ok(Removal::DroppedPublication)
}

async fn remove_schema(connection: &Connection) -> Result<Removal> {
    let sql = "SELECT EXISTS (SELECT FROM postrider.checkpoints)
        OR EXISTS (SELECT FROM postrider.inbox) AS is_in_use";
    if connection.row(sql, &[]).await?.get("is_in_use") {
        return Ok(Removal::KeptSchemaInUse);
    }
    // There is no CASCADE, because whatever users have built on these objects is theirs.
    match connection.run(schema::DROP_SQL).await {
        Ok(()) => Ok(Removal::DroppedSchema),
        Err(fault) if fault.sqlstate.is_some() => Ok(Removal::KeptSchemaRefused(fault.what)),
        Err(fault) => Err(fault),
    }
}
