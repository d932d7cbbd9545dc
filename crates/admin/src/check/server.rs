//! The checks of Postgres' settings.

use postrider_event::{Fault, Result};
use postrider_postgres::Connection;
use postrider_replication::{
    slot::{self, Slot},
    standbys,
};

use super::findings::Findings;
use crate::setup::objects::require_replication;

pub(super) async fn check(
    connection: &Connection,
    slot_name: &str,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    let wal_level = slot::require_logical_wal(connection).await;
    findings.record("wal_level", wal_level, "it is logical");
    capacity(connection, slot, findings).await?;
    if slot.is_some_and(|slot| slot.is_two_phase) {
        findings.warn_of("slot", slot::two_phase_fault(slot_name));
    }
    let replication = require_replication(connection).await;
    findings.record(
        "replication",
        replication,
        "the role may replicate, and no pooler is in the way",
    );
    wal_retention(connection, findings).await?;
    failover(connection, slot_name, slot, findings).await?;
    backups(connection, findings).await
}

async fn capacity(
    connection: &Connection,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    let needs_slot = slot.is_none();
    let needs_sender = slot.is_none_or(|slot| slot.active_pid.is_none());
    for (setting, view, needs_one) in [
        ("max_replication_slots", "pg_replication_slots", needs_slot),
        ("max_wal_senders", "pg_stat_replication", needs_sender),
    ] {
        let sql =
            format!("SELECT current_setting('{setting}')::bigint AS most, count(*) FROM {view}");
        let row = connection.row(&sql, &[]).await?;
        let limit: i64 = row.get("most");
        let used: i64 = row.get("count");
        let message = format!("{used} of {setting} = {limit} are in use");
        if needs_one && used >= limit {
            let raised = limit + 4;
            let fix = format!("Run `ALTER SYSTEM SET {setting} = {raised};` and restart Postgres.");
            findings.fail("capacity", Fault::setup(message, fix));
        } else {
            findings.ok("capacity", message);
        }
    }
    Ok(())
}

async fn wal_retention(connection: &Connection, findings: &mut Findings) -> Result<()> {
    const CHECK: &str = "wal_retention";
    let sql = "SELECT current_setting('max_slot_wal_keep_size') AS keep_size,
        nullif(current_setting('idle_replication_slot_timeout', true), '0') AS idle_timeout";
    let row = connection.row(sql, &[]).await?;
    let limit: &str = row.get("keep_size");
    if limit == "-1" {
        let message = "max_slot_wal_keep_size has no limit, \
            so a relay that stays down can fill the database's disk";
        let fix = "Choose a size that the disk can spare: \
            ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();";
        findings.warn(CHECK, message, fix);
    } else {
        let message =
            format!("the slot is lost if it falls behind by max_slot_wal_keep_size = {limit}");
        findings.ok(CHECK, message);
    }
    if let Some(timeout) = row.get::<_, Option<&str>>("idle_timeout") {
        let message = format!("the slot is lost if no relay reads it for {timeout}");
        let fix = "Unless that is meant: \
            ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf();";
        findings.warn(CHECK, message, fix);
    }
    Ok(())
}

async fn failover(
    connection: &Connection,
    name: &str,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    const CHECK: &str = "failover";
    if connection.version() < 17 {
        let message = "before Postgres 17, the slot does not survive a failover";
        let fix = "Upgrade, or keep delivered rows so that `postrider backfill` can fill the hole.";
        findings.warn(CHECK, message, fix);
    } else if slot.is_some_and(|slot| !slot.survives_failover) {
        let message = "the slot is not a failover slot, so standbys keep no copy";
        let fix = format!(
            "With the relay stopped, run: psql \"dbname=... replication=database\" \
            -c 'ALTER_REPLICATION_SLOT {name} (FAILOVER true)'"
        );
        findings.warn(CHECK, message, fix);
    } else if let Some(fault) = absent_standby(connection).await? {
        findings.fail(CHECK, fault);
    } else if slot::standby_progress(connection).await?.is_none() {
        let message = "synchronized_standby_slots names no standby, \
            so a failover can lose the slot or erase commits that were published";
        let fix = "If there is a standby: \
            ALTER SYSTEM SET synchronized_standby_slots = '<its slot>'; \
            and on it, set sync_replication_slots and hot_standby_feedback on.";
        findings.warn(CHECK, message, fix);
    } else {
        let message =
            "it is a failover slot, and waits for the standbys in synchronized_standby_slots";
        findings.ok(CHECK, message);
    }
    Ok(())
}

async fn absent_standby(connection: &Connection) -> Result<Option<Fault>> {
    let awaited = standbys::awaited(connection, None).await?;
    Ok(awaited.iter().find_map(standbys::Standby::absence))
}

/// `pg_dump` fails on a table whose rows it may not see, and the secret of `postrider.emit` is in
/// such a table. Its owner sees them, and before the set-up that is taken to be the relay's role.
async fn backups(connection: &Connection, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT quote_ident(rolname) AS role FROM pg_roles
        WHERE rolcanlogin AND NOT rolsuper AND NOT rolbypassrls
            AND pg_has_role(oid, 'pg_read_all_data', 'USAGE')
            AND NOT pg_has_role(oid, coalesce(
                (SELECT relowner FROM pg_class WHERE oid = to_regclass('postrider.emit_keys')),
                (SELECT oid FROM pg_roles WHERE rolname = current_user)), 'USAGE')";
    for row in connection.rows(sql, &[]).await? {
        let role: &str = row.get("role");
        let message = format!(
            "pg_dump fails as role {role}, since row security hides postrider.emit_keys from it"
        );
        let fix = format!("If it takes dumps: ALTER ROLE {role} BYPASSRLS;");
        findings.warn("backups", message, fix);
    }
    Ok(())
}
