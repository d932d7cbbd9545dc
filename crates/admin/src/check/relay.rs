//! The checks of one relay's tables, role, publication and slot.

use postrider_checkpoint::{Checkpoint, Phase};
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::{Plan, Table};
use postrider_postgres::{Connection, quote_identifier, schema};
use postrider_replication::{
    publication::{self, Fingerprint},
    slot::Slot,
};
use postrider_store::existing::ExistingRows;
use tokio_postgres::types::Type;

use super::{columns, findings::Findings, holes, new_tables};
use crate::{
    Purpose, SourceConfig, can_run,
    readiness::{find_hole, require_coverage},
    setup::first_run::FirstRun,
};

pub(super) async fn check(
    connection: &Connection,
    config: &SourceConfig,
    slot: Option<&Slot>,
    findings: &mut Findings,
) -> Result<()> {
    let plan = match config.plan(connection).await {
        Ok(plan) => plan,
        Err(fault) => {
            findings.fail("tables", fault);
            if let Some(hole) = find_hole(connection, &config.slot).await {
                findings.fail("slot", hole);
            }
            return Ok(());
        }
    };
    let names: Vec<&str> = plan.tables().map(Table::name).collect();
    if names.is_empty() {
        findings.ok("tables", "there are none, only postrider.emit");
    } else {
        findings.ok("tables", format!("the config fits {}", names.join(", ")));
    }

    for outbox in &plan.outboxes {
        columns::check(connection, outbox, findings).await?;
    }

    let privileges = require_privileges(connection, &plan).await;
    findings.record(
        "privileges",
        privileges,
        "the role may do all that the relay needs",
    );
    for table in plan.tables().filter(|table| table.is_partitioned) {
        unreadable_partitions(connection, table, findings).await?;
    }

    let checkpoint = Checkpoint::load(connection, &plan.slot).await?;
    let mut coverage = Ok(());
    if publication::exists(connection, &plan.publication).await? {
        let fingerprint = Fingerprint::take(connection, &plan).await?;
        coverage = require_coverage(&plan, &fingerprint, checkpoint.as_ref());
        let mut outside = plan
            .tables()
            .filter(|table| !fingerprint.covers(table))
            .peekable();
        if coverage.is_err() || outside.peek().is_none() {
            let message = format!("{} carries the inserts of every table", plan.publication);
            findings.record("publication", coverage.clone(), &message);
        } else {
            for table in outside {
                new_tables::check(connection, &plan.publication, table, findings).await?;
            }
        }
        filters(connection, &plan, findings).await?;
    }

    row_security(connection, &plan, checkpoint.as_ref(), findings).await?;

    match checkpoint.map(|checkpoint| checkpoint.phase) {
        None => first_run(connection, &plan, slot, findings).await,
        Some(Phase::Creating) => findings.ok("slot", "the first run completes its set-up"),
        Some(Phase::Backfilling | Phase::Streaming) => {
            match can_run(connection, &plan, Purpose::Report).await {
                // Coverage is the last thing that it looks at, and has its own finding.
                Err(fault) if coverage.as_ref().err() != Some(&fault) => {
                    findings.fail("slot", fault)
                }
                _ => {
                    let lag = slot.map_or(0, |slot| slot.lag_bytes);
                    findings.ok(
                        "slot",
                        format!("there is no hole, and it is {lag} bytes behind"),
                    );
                    holes::check(connection, config, &plan, findings).await;
                }
            }
        }
    }
    Ok(())
}

async fn first_run(
    connection: &Connection,
    plan: &Plan,
    slot: Option<&Slot>,
    findings: &mut Findings,
) {
    match (FirstRun::decide(connection, plan, None).await, slot) {
        (Ok(_), Some(_)) => findings.ok("slot", "the first run adopts it where it stands"),
        (Ok(_), None) => findings.ok("slot", "the first run creates it"),
        // The first run may be given `--existing-rows`, which `check` does not take.
        (Err(fault), None) if fault.kind == FaultKind::Setup => findings.warn_of("slot", fault),
        (Err(fault), _) => findings.fail("slot", fault),
    }
}

/// Row security does not apply to the WAL, so it stops only what reads the tables themselves.
async fn row_security(
    connection: &Connection,
    plan: &Plan,
    checkpoint: Option<&Checkpoint>,
    findings: &mut Findings,
) -> Result<()> {
    let must_copy = checkpoint.is_some_and(|known| {
        known.phase == Phase::Creating && known.existing_rows != ExistingRows::Skip
    });
    let role = connection.target().user();
    let fix = format!("Run: ALTER ROLE {} BYPASSRLS;", quote_identifier(role));
    for table in plan.tables() {
        let sql = "SELECT row_security_active($1) AS is_active";
        let row = connection.row(sql, &[(&table.oid, Type::OID)]).await?;
        if !row.get::<_, bool>("is_active") {
            continue;
        }
        let hides = format!(
            "row security hides rows of {} from role {role}",
            table.name()
        );
        if must_copy {
            let what = format!("{hides}, so the first run can't copy them");
            let fault = Fault::new(FaultKind::Privilege, what).with_fix(&fix);
            findings.fail("privileges", fault);
        } else {
            let message = format!("{hides}, so it can't recover or backfill them");
            findings.warn("privileges", message, &fix);
        }
    }
    Ok(())
}

async fn require_privileges(connection: &Connection, plan: &Plan) -> Result<()> {
    let sql = "SELECT has_database_privilege(current_database(), 'CREATE') AS may_create,
        (SELECT coalesce(bool_and(pg_has_role(relowner, 'USAGE')), true)
            FROM pg_class WHERE oid = ANY ($1)) AS owns_tables,
        (SELECT coalesce(bool_and(has_table_privilege(oid, privilege)), true)
            FROM pg_class, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) privilege
            WHERE relnamespace = to_regnamespace('postrider')
                AND relname IN ('checkpoints', 'dead_letters', 'spool', 'emit_keys',
                    'origins', 'holes', 'discarded_events', 'relay_states', 'scheduled')
        ) AS may_save,
        (SELECT coalesce(bool_and(pg_has_role(relowner, 'USAGE')), true)
            FROM pg_class WHERE relnamespace = to_regnamespace('postrider')) AS owns_schema";
    let oids: Vec<u32> = plan.tables().map(|table| table.oid).collect();
    let row = connection.row(sql, &[(&oids, Type::OID_ARRAY)]).await?;
    let may_save: bool = row.get("may_save");
    let may_create: bool = row.get("may_create");
    let owns_schema: bool = row.get("owns_schema");
    let may_publish = may_create && row.get("owns_tables");
    let lacks = if !may_save {
        "write to the tables in the postrider schema"
    } else if !may_create && schema::require(connection).await.is_err() {
        "create the postrider schema"
    } else if !owns_schema && schema::require(connection).await.is_err() {
        "migrate the postrider schema"
    } else if !may_publish && !publication::exists(connection, &plan.publication).await? {
        "create the publication"
    } else {
        return Ok(());
    };
    let role = connection.target().user();
    let fix = format!(
        "Have an administrator run the SQL that `postrider setup --print-sql --role {role}` prints."
    );
    Err(Fault::new(FaultKind::Privilege, format!("role {role} may not {lacks}")).with_fix(fix))
}

/// A grant on a table does not reach its partitions.
async fn unreadable_partitions(
    connection: &Connection,
    table: &Table,
    findings: &mut Findings,
) -> Result<()> {
    let mut partitions = table.partitions(connection).await?;
    partitions.retain(|partition| !partition.is_readable);
    if partitions.is_empty() {
        return Ok(());
    }
    let role = connection.target().user();
    let message = format!(
        "role {role} may not read every partition of {}, \
        so it may miss rows that a concurrent detach makes Postgres skip",
        table.name()
    );
    let role = quote_identifier(role);
    let names: Vec<&str> = partitions
        .iter()
        .map(|partition| &*partition.sql_name)
        .collect();
    let mut fix = format!("Run: GRANT SELECT ON {} TO {role};", names.join(", "));
    let mut schemas: Vec<&str> = partitions
        .iter()
        .map(|partition| &*partition.sql_schema)
        .collect();
    schemas.dedup();
    for schema in schemas
        .into_iter()
        .filter(|schema| *schema != table.sql_schema)
    {
        fix += &format!(" GRANT USAGE ON SCHEMA {schema} TO {role};");
    }
    findings.warn("privileges", message, fix);
    Ok(())
}

async fn filters(connection: &Connection, plan: &Plan, findings: &mut Findings) -> Result<()> {
    let name = &plan.publication;
    for table in plan.tables() {
        if !publication::filters(connection, name, table).await? {
            continue;
        }
        let message = format!(
            "{name} filters the rows or columns of {}, and the relay never sees what it leaves out",
            table.name()
        );
        let fix = format!(
            "Unless that is meant: ALTER PUBLICATION {} DROP TABLE {}; {}",
            quote_identifier(name),
            table.sql_name,
            publication::add_table_sql(name, table)
        );
        findings.warn("publication", message, fix);
    }
    Ok(())
}
