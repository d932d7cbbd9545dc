//! The set-up as a script, for a relay whose own role may create nothing.

use postrider_checkpoint::Checkpoint;
use postrider_event::{FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::{Connection, quote_identifier, quote_literal, schema};
use postrider_replication::publication::{self, Fingerprint};
use postrider_store::existing::ExistingRows;

use super::{
    first_run::FirstRun,
    missing_tables::TableCensus,
    objects::{create_emit_key_sql, create_table_sql},
};
use crate::SourceConfig;

/// The SQL with which an administrator can do the set-up, for a relay that logs in as `role`.
pub async fn administrator_sql(
    connection: &Connection,
    config: &SourceConfig,
    choice: Option<ExistingRows>,
    role: Option<&str>,
) -> Result<String> {
    let census = TableCensus::take(connection, config).await?;
    let plan = &config.plan_for(connection, &census.present).await?;
    let mut transaction = schema::pending_sql(schema::version(connection).await?);
    let mut after_commit = String::new();
    for table in &census.missing {
        transaction += &create_table_sql(table);
        transaction += "\n";
    }
    if Checkpoint::load(connection, &plan.slot).await?.is_none() {
        let first = first_run(connection, plan, choice).await?;
        transaction += &first.sql(plan);
        after_commit = slot_sql(connection, plan, &first);
    }
    let publication = quote_identifier(&plan.publication);
    for table in tables_to_publish(connection, plan, &census.missing).await? {
        transaction += &format!("ALTER PUBLICATION {publication} ADD TABLE {table};\n");
    }
    if let Some(role) = role {
        transaction += &grants(connection, plan, &census.missing, role).await?;
    }
    Ok(format!("BEGIN;\n{transaction}COMMIT;\n{after_commit}"))
}

/// As [`FirstRun::decide`], for a role that may be unable to look into the tables.
async fn first_run(
    connection: &Connection,
    plan: &Plan,
    choice: Option<ExistingRows>,
) -> Result<FirstRun> {
    let assumed = choice.unwrap_or(ExistingRows::Skip);
    let mut first = FirstRun::decide(connection, plan, Some(assumed)).await?;
    if first.owns_slot && choice.is_none() && !plan.outboxes.is_empty() {
        // Whether rows exist is only known when the slot is made, which the relay's first run does.
        first.existing_rows = ExistingRows::Publish;
        if let Err(fault) = FirstRun::decide(connection, plan, None).await
            && fault.kind != FaultKind::Privilege
        {
            return Err(fault);
        }
    }
    Ok(first)
}

/// A slot can't be created in a transaction that has written, so this comes after the commit.
fn slot_sql(connection: &Connection, plan: &Plan, first: &FirstRun) -> String {
    if first.existing_rows != ExistingRows::Skip {
        let remark =
            "The relay's first run creates the slot, and sends the rows that exist by then.";
        return format!("-- {remark}\n");
    }
    let slot = quote_literal(&plan.slot);
    let mut sql = String::new();
    if first.owns_slot {
        let failover = if connection.version() >= 17 {
            ", failover => true"
        } else {
            ""
        };
        sql +=
            &format!("SELECT pg_create_logical_replication_slot({slot}, 'pgoutput'{failover});\n");
    }
    sql += &format!(
        "UPDATE postrider.checkpoints SET start_lsn = confirmed_flush_lsn \
        FROM pg_replication_slots WHERE slot = {slot} AND slot_name = slot;\n"
    );
    sql + &create_emit_key_sql(&plan.slot)
}

/// The SQL names of the tables that the script must add to the publication.
async fn tables_to_publish(
    connection: &Connection,
    plan: &Plan,
    new_tables: &[String],
) -> Result<Vec<String>> {
    let mut tables = new_tables.to_vec();
    if !publication::exists(connection, &plan.publication).await? {
        return Ok(tables);
    }
    let fingerprint = Fingerprint::take(connection, plan).await?;
    let mut entries = fingerprint
        .tables
        .values()
        .flat_map(|mark| &mark.published_by);
    if entries.any(|entry| entry == "all") {
        return Ok(Vec::new());
    }
    for table in plan.tables().filter(|table| !fingerprint.covers(table)) {
        tables.push(table.sql_name.clone());
    }
    Ok(tables)
}

async fn grants(
    connection: &Connection,
    plan: &Plan,
    new_tables: &[String],
    role: &str,
) -> Result<String> {
    let mut sql = schema::grant_sql(role);
    let role = quote_identifier(role);
    sql += &format!("ALTER ROLE {role} REPLICATION; -- On RDS instead: GRANT rds_replication\n");
    for outbox in &plan.outboxes {
        let table = &outbox.table;
        let privileges = outbox.privileges().join(", ");
        sql += &format!("GRANT USAGE ON SCHEMA {} TO {role};\n", table.sql_schema);
        sql += &format!("GRANT {privileges} ON {} TO {role};\n", table.sql_name);
        let has_policies = format!(
            "SELECT relrowsecurity FROM pg_class WHERE oid = {}",
            table.oid
        );
        if connection
            .row(&has_policies, &[])
            .await?
            .get("relrowsecurity")
        {
            sql += &format!("ALTER ROLE {role} BYPASSRLS; -- The outbox has row security.\n");
        }
        // The relay reads a partition itself to tell whether a detach made Postgres skip rows.
        for partition in table.partitions(connection).await? {
            if partition.sql_schema != table.sql_schema {
                sql += &format!(
                    "GRANT USAGE ON SCHEMA {} TO {role};\n",
                    partition.sql_schema
                );
            }
            sql += &format!("GRANT SELECT ON {} TO {role};\n", partition.sql_name);
        }
    }
    for table in new_tables {
        sql += &format!("GRANT SELECT, UPDATE, DELETE ON {table} TO {role};\n");
    }
    Ok(sql)
}
