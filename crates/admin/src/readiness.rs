//! The one answer to "can this relay run?".

use postrider_checkpoint::{
    Checkpoint, Lease, emit_key, hole, origin,
    table_spans::{self, Earlier},
};
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::{Outbox, Plan, Table};
use postrider_postgres::Connection;
use postrider_replication::{
    publication::{self, Fingerprint, TableMark},
    slot::Slot,
};

/// Why [`can_run`] is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// The caller goes on to use the slot. The tables' storage is left to the leader, whose first
    /// probe looks at it and records any hole.
    Act,
    /// The caller only reports the answer, and may log in as another role than the relay does.
    Report,
}

/// What [`can_run`] saw of a relay that can.
#[derive(Clone, Debug)]
pub struct Ready {
    /// Its checkpoint.
    pub checkpoint: Checkpoint,
    /// Its slot.
    pub slot: Slot,
}

/// Fails with the reason why a relay with this plan can't run. It changes nothing, and is safe
/// beside a running leader.
///
/// That the config fits the tables is settled by then, since
/// [`SourceConfig::plan`](crate::SourceConfig::plan) makes no plan otherwise.
pub async fn can_run(connection: &Connection, plan: &Plan, purpose: Purpose) -> Result<Ready> {
    // The slot is read first, or a running leader could move it past the checkpoint in between.
    let slot = Slot::find(connection, &plan.slot).await?;
    let checkpoint = Checkpoint::require(connection, &plan.slot).await?;
    let slot = hole::check_slot(slot, &checkpoint)?;
    hole::check_recorded(&checkpoint)?;
    let fingerprint = Fingerprint::take(connection, plan).await?;
    hole::check_publication(&checkpoint, &fingerprint, &plan.publication)?;
    // A running leader moves the slot, and looks at the storage itself.
    if purpose == Purpose::Report && slot.active_pid.is_none() {
        hole::check_storage(connection, plan, &checkpoint).await?;
    }
    require_known_tables(plan, &checkpoint)?;
    if purpose == Purpose::Act || sees_all_emit_keys(connection).await? {
        emit_key(connection, &plan.slot).await?;
    }
    require_coverage(plan, &fingerprint, Some(&checkpoint))?;
    Ok(Ready { checkpoint, slot })
}

/// Looks for a hole in the ways that need no plan, for when something else keeps one from being made.
pub(crate) async fn find_hole(connection: &Connection, slot: &str) -> Option<Fault> {
    let look = async {
        let found = Slot::find(connection, slot).await?;
        let checkpoint = Checkpoint::require(connection, slot).await?;
        hole::check_slot(found, &checkpoint)?;
        hole::check_recorded(&checkpoint)?;
        let publication = &checkpoint.publication;
        let fingerprint = checkpoint.fingerprint.retake(connection, publication);
        hole::check_publication(&checkpoint, &fingerprint.await?, publication)
    };
    let fault = look.await.err();
    fault.filter(|fault| fault.kind == FaultKind::Hole)
}

/// Lets a new leader begin to relay the tables that its config has gained. They are added to the
/// publication if that is Postrider's own. [`can_run`] must have passed since the lease was taken.
pub async fn adopt_new_tables(connection: &Connection, plan: &Plan, lease: &Lease) -> Result<()> {
    let checkpoint = &lease.checkpoint;
    require_none_passed_over(connection, plan, checkpoint).await?;
    let mut fingerprint = Fingerprint::take(connection, plan).await?;
    for table in plan.tables().filter(|table| is_new(table, checkpoint)) {
        if checkpoint.owns_publication && !fingerprint.covers(table) {
            join_publication(connection, &plan.publication, table).await?;
            fingerprint = Fingerprint::take(connection, plan).await?;
        }
        tracing::warn!(
            table = table.name(),
            "relaying a new table from now on; `postrider backfill` sends its older rows"
        );
    }
    // This fingerprint replaces the stored one, so a change that it hid would never be found.
    hole::check_publication(checkpoint, &fingerprint, &plan.publication)?;
    fingerprint.require_coverage(&plan.publication, plan.tables())?;
    lease.save_fingerprint(connection, fingerprint).await?;
    table_spans::note_cleanup(connection, plan, Earlier::Kept).await?;
    origin::stamp(connection, &plan.slot).await
}

/// Postgres never sends a row that was inserted before its table joined, even if it commits later. So the
/// table joins at a moment when no transaction has written to it. Writers queue behind the lock that
/// ensures this, and so it is not awaited for long.
async fn join_publication(connection: &Connection, name: &str, table: &Table) -> Result<()> {
    let sql = format!(
        "{} SET LOCAL lock_timeout = '200ms'; LOCK TABLE {} IN SHARE MODE",
        publication::add_table_sql(name, table),
        table.sql_name
    );
    let joined = connection.atomically(connection.run(&sql)).await;
    joined.map_err(|fault| {
        fault.context(format_args!(
            "can't add table {} to the publication",
            table.name()
        ))
    })
}

/// Fails if relays with an older config have passed over rows of a table that this one has gained.
/// [`recovery::attend`](crate::recovery::attend) then stores those rows.
pub async fn require_none_passed_over(
    connection: &Connection,
    plan: &Plan,
    checkpoint: &Checkpoint,
) -> Result<()> {
    for table in plan.tables().filter(|table| is_new(table, checkpoint)) {
        let since = table_spans::passed_over_since(connection, &plan.slot, table).await?;
        if since.is_some() {
            let what = format!(
                "relays without table {} have passed over its rows",
                table.name()
            );
            return Err(Fault::new(FaultKind::TableChanged, what));
        }
    }
    Ok(())
}

fn is_new(table: &Table, checkpoint: &Checkpoint) -> bool {
    checkpoint.fingerprint.mark_of(table.oid).is_none()
}

/// The checkpoint's mark of this outbox, or of the table that it has replaced.
pub(crate) fn mark_of<'a>(outbox: &Outbox, checkpoint: &'a Checkpoint) -> Option<&'a TableMark> {
    let fingerprint = &checkpoint.fingerprint;
    let by_name = fingerprint.tables.get(&outbox.configured);
    by_name.or_else(|| fingerprint.mark_of(outbox.table.oid))
}

/// Fails unless the publication carries every table, apart from those that the next leader adds.
pub(crate) fn require_coverage(
    plan: &Plan,
    fingerprint: &Fingerprint,
    checkpoint: Option<&Checkpoint>,
) -> Result<()> {
    let is_added_later = |table: &Table| {
        checkpoint.is_some_and(|known| known.owns_publication && is_new(table, known))
    };
    let required = plan.tables().filter(|table| !is_added_later(table));
    fingerprint.require_coverage(&plan.publication, required)
}

/// Fails if the config lacks a table whose rows the slot may still carry, since relaying would skip
/// them. A standby with an older config looks the same as a table that was meant to go.
pub(crate) fn require_known_tables(plan: &Plan, checkpoint: &Checkpoint) -> Result<()> {
    for mark in checkpoint.fingerprint.tables.values() {
        let mut outboxes = plan.outboxes.iter();
        if !outboxes
            .any(|outbox| mark_of(outbox, checkpoint).is_some_and(|own| own.oid == mark.oid))
        {
            let what = format!(
                "slot {:?} has been relaying table {}, which this config leaves out",
                plan.slot, mark.name
            );
            let fix = "Add it as an [[outbox]]. \
                To stop relaying it, run `postrider reset --accept-gap` with this config.";
            return Err(Fault::halt(what, fix));
        }
    }
    Ok(())
}

/// Row security hides the keys from most roles, and a hidden key looks like a missing one.
async fn sees_all_emit_keys(connection: &Connection) -> Result<bool> {
    let sql = "SELECT has_table_privilege(keys, 'SELECT') AND NOT row_security_active(keys) AS sees
        FROM to_regclass('postrider.emit_keys') keys";
    let row = connection.row(sql, &[]).await?;
    Ok(row.get::<_, Option<bool>>("sees") == Some(true))
}
