//! The checks of Postgres. None of them changes anything.

use postrider_admin::{Purpose, Ready, can_run};
use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Fault, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, quote_identifier, schema};
use postrider_replication::{
    Link, publication,
    slot::{self, Slot},
};
use tokio_postgres::types::Type;

use super::Findings;
use crate::config::Config;

const ADMINISTRATOR: &str =
    "Have an administrator run the SQL that `postrider setup --print-sql --role <role>` prints.";

pub(super) async fn check(config: &Config, findings: &mut Findings) -> Result<()> {
    let relay = config.source()?;
    let connection = &relay.postgres.connect().await?;
    findings.ok(
        "postgres",
        format!(
            "connected to the primary, Postgres {}",
            connection.version()
        ),
    );
    findings.step(
        "wal_level",
        slot::require_logical_wal(connection).await,
        |()| "it is logical".into(),
    );
    let slot = Slot::find(connection, &relay.slot).await?;
    capacity(connection, slot.as_ref(), findings).await?;
    if slot.as_ref().is_some_and(|slot| slot.is_two_phase) {
        let fault = slot::two_phase_fault(&relay.slot);
        findings.warn("slot", fault.what, fault.fix.unwrap_or_default());
    }
    // Some hosts grant replication without setting rolreplication, so only a connection can tell.
    let replicate = async {
        Link::new(connection.replication_socket().await?)
            .identify()
            .await
    };
    findings.step("replication", replicate.await, |_| {
        "the role may replicate, and no pooler is in the way".into()
    });
    retention(connection, findings).await?;
    failover(connection, &relay.slot, slot.as_ref(), findings).await?;

    dumps(connection, findings).await?;

    let names = |plan: &Plan| {
        plan.tables()
            .map(|table| table.name())
            .collect::<Vec<_>>()
            .join(", ")
    };
    let describe = |plan: &Plan| {
        if plan.outboxes.is_empty() {
            "there are none, only postrider.emit".into()
        } else {
            format!("the config fits {}", names(plan))
        }
    };
    let Some(plan) = findings.step("tables", relay.plan(connection).await, describe) else {
        return Ok(());
    };
    let checkpoint = Checkpoint::load(connection, &relay.slot).await?;
    let has_publication = publication::exists(connection, &plan.publication).await?;
    privileges(connection, &plan, has_publication, findings).await?;
    if has_publication {
        coverage(connection, &plan, checkpoint.as_ref(), findings).await?;
    }
    match checkpoint {
        Some(checkpoint) if checkpoint.phase != Phase::Creating => {
            findings.step(
                "slot",
                can_run(connection, &plan, Purpose::Report).await,
                |Ready { slot, .. }| {
                    format!(
                        "there is no hole, and it is {} bytes behind",
                        slot.lag_bytes
                    )
                },
            );
        }
        Some(_) => findings.ok("slot", "the first run completes its set-up"),
        None => match postrider_admin::setup::rehearse(connection, &plan).await {
            Ok(()) => findings.ok(
                "slot",
                if slot.is_some() {
                    "the first run adopts it where it stands"
                } else {
                    "the first run creates it"
                },
            ),
            Err(fault) if slot.is_none() => {
                findings.warn("slot", fault.what, fault.fix.unwrap_or_default())
            }
            Err(fault) => findings.fail("slot", fault),
        },
    }
    Ok(())
}

async fn capacity(
    connection: &Connection,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    let sql = "SELECT current_setting('max_replication_slots')::bigint, (SELECT count(*) FROM pg_replication_slots),
        current_setting('max_wal_senders')::bigint, (SELECT count(*) FROM pg_stat_replication)";
    let row = connection.row(sql, &[]).await?;
    let needs = [
        ("max_replication_slots", slot.is_none()),
        (
            "max_wal_senders",
            slot.is_none_or(|slot| slot.active_pid.is_none()),
        ),
    ];
    for ((setting, needs_one), column) in needs.into_iter().zip([0, 2]) {
        let (limit, used): (i64, i64) = (row.get(column), row.get(column + 1));
        let message = format!("{used} of {setting} = {limit} are in use");
        if needs_one && used >= limit {
            findings.fail(
                "capacity",
                Fault::setup(
                    message,
                    format!(
                        "Run `ALTER SYSTEM SET {setting} = {};` and restart Postgres.",
                        limit + 4
                    ),
                ),
            );
        } else {
            findings.ok("capacity", message);
        }
    }
    Ok(())
}

async fn retention(connection: &Connection, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT current_setting('max_slot_wal_keep_size'), nullif(current_setting('idle_replication_slot_timeout', true), '0')";
    let row = connection.row(sql, &[]).await?;
    match row.get(0) {
        "-1" => findings.warn(
            "wal_retention",
            "max_slot_wal_keep_size has no limit, so a relay that stays down can fill the database's disk",
            "Choose a size that the disk can spare: ALTER SYSTEM SET max_slot_wal_keep_size = '50GB'; SELECT pg_reload_conf();",
        ),
        limit => findings.ok("wal_retention", format!("the slot is lost if it falls behind by max_slot_wal_keep_size = {limit}")),
    }
    if let Some(timeout) = row.get::<_, Option<&str>>(1) {
        let fix = "Unless that is meant: ALTER SYSTEM SET idle_replication_slot_timeout = 0; SELECT pg_reload_conf();";
        findings.warn(
            "wal_retention",
            format!("the slot is lost if no relay reads it for {timeout}"),
            fix,
        );
    }
    Ok(())
}

/// `pg_dump` fails on a table whose rows it may not see, and the secret of `postrider.emit` is in one.
async fn dumps(connection: &Connection, findings: &mut Findings) -> Result<()> {
    let sql = "SELECT quote_ident(rolname) FROM pg_roles
        WHERE rolcanlogin AND NOT rolsuper AND NOT rolbypassrls AND pg_has_role(oid, 'pg_read_all_data', 'USAGE')";
    for row in connection.rows(sql, &[]).await? {
        let role: &str = row.get(0);
        findings.warn(
            "backups",
            format!(
                "pg_dump fails as role {role}, since row security hides postrider.emit_keys from it"
            ),
            format!("If it takes dumps: ALTER ROLE {role} BYPASSRLS;"),
        );
    }
    Ok(())
}

async fn failover(
    connection: &Connection,
    name: &str,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    let (message, fix) = if connection.version() < 17 {
        (
            "before Postgres 17, the slot does not survive a failover",
            "Upgrade, or keep delivered rows so that `postrider backfill` can fill the hole."
                .into(),
        )
    } else if slot.is_some_and(|slot| !slot.survives_failover) {
        let command = format!(
            "psql \"dbname=... replication=database\" -c 'ALTER_REPLICATION_SLOT {name} (FAILOVER true)'"
        );
        (
            "the slot is not a failover slot, so standbys keep no copy",
            format!("With the relay stopped, run: {command}"),
        )
    } else if slot::standby_progress(connection).await?.is_none() {
        (
            "synchronized_standby_slots names no standby, so a failover can lose the slot or erase commits that were published",
            "If there is a standby: ALTER SYSTEM SET synchronized_standby_slots = '<its slot>'; and on it, set sync_replication_slots and hot_standby_feedback on.".into(),
        )
    } else {
        findings.ok(
            "failover",
            "it is a failover slot, and waits for the standbys in synchronized_standby_slots",
        );
        return Ok(());
    };
    findings.warn("failover", message, fix);
    Ok(())
}

async fn privileges(
    connection: &Connection,
    plan: &Plan,
    has_publication: bool,
    findings: &mut Findings,
) -> Result<()> {
    let sql = "SELECT has_database_privilege(current_database(), 'CREATE'),
        (SELECT coalesce(bool_and(pg_has_role(relowner, 'USAGE')), true) FROM pg_class WHERE oid = ANY ($1)),
        (SELECT coalesce(bool_and(has_table_privilege(oid, privilege)), true) FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
            WHERE relnamespace = to_regnamespace('postrider') AND relname IN ('checkpoints', 'dead_letters', 'existing_rows', 'emit_keys'))";
    let oids: Vec<u32> = plan.tables().map(|table| table.oid).collect();
    let row = connection.row(sql, &[(&oids, Type::OID_ARRAY)]).await?;
    let (may_create, owns_tables, may_save): (bool, bool, bool) =
        (row.get(0), row.get(1), row.get(2));
    let lacks = if !may_save {
        "write to the tables in the postrider schema"
    } else if !may_create && schema::require(connection).await.is_err() {
        "create the postrider schema"
    } else if !(has_publication || may_create && owns_tables) {
        "create the publication"
    } else {
        findings.ok("privileges", "the role may do all that the relay needs");
        return Ok(());
    };
    let role = connection.target().user();
    findings.fail(
        "privileges",
        Fault::setup(
            format!("role {role} may not {lacks}"),
            ADMINISTRATOR.replace("<role>", role),
        ),
    );
    Ok(())
}

async fn coverage(
    connection: &Connection,
    plan: &Plan,
    checkpoint: Option<&Checkpoint>,
    findings: &mut Findings,
) -> Result<()> {
    let name = &plan.publication;
    // The next leader adds new tables to a publication of its own.
    let is_added_later = |oid| {
        checkpoint.is_some_and(|known| {
            known.owns_publication
                && known
                    .fingerprint
                    .tables
                    .values()
                    .all(|mark| mark.oid != oid)
        })
    };
    let covered = publication::Fingerprint::take(connection, plan)
        .await?
        .require_coverage(
            name,
            plan.tables().filter(|table| !is_added_later(table.oid)),
        );
    findings.step("publication", covered, |()| {
        format!("{name} carries the inserts of every table")
    });
    if connection.version() < 15 {
        return Ok(());
    }
    let sql = "SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = prpubid
        WHERE pubname = $1 AND prrelid = $2 AND (prqual IS NOT NULL OR prattrs IS NOT NULL)";
    for table in plan.tables() {
        if !connection
            .rows(sql, &[(name, Type::TEXT), (&table.oid, Type::OID)])
            .await?
            .is_empty()
        {
            let (publication, sql_name) = (quote_identifier(name), &table.sql_name);
            findings.warn(
                "publication",
                format!(
                    "{name} filters the rows or columns of {}, and the relay never sees what it leaves out",
                    table.name()
                ),
                format!(
                    "Unless that is meant: ALTER PUBLICATION {publication} DROP TABLE {sql_name}; {}",
                    publication::add_table_sql(name, table)
                ),
            );
        }
    }
    Ok(())
}
