//! The set-up as a script, for a relay whose own role may create nothing.

use postrider_checkpoint::Checkpoint;
use postrider_event::Result;
use postrider_outbox::{AfterPublish, Plan};
use postrider_postgres::{Connection, quote_identifier, quote_literal, schema};
use postrider_replication::publication::{self, Fingerprint};
use postrider_store::existing::ExistingRows;

use super::{create_table_sql, emit_key_sql, first_run};

/// The SQL with which an administrator can do the set-up, for a relay that logs in as `role`.
/// `new_tables` are the SQL names of configured tables that don't exist yet.
pub async fn administrator_sql(
    connection: &Connection,
    plan: &Plan,
    new_tables: &[String],
    choice: Option<ExistingRows>,
    role: Option<&str>,
) -> Result<String> {
    let mut sql = format!(
        "BEGIN;\n{}",
        schema::pending_sql(schema::version(connection).await?)
    );
    let mut after_commit = String::new();
    let publication = quote_identifier(&plan.publication);
    let mut unpublished: Vec<&str> = new_tables.iter().map(String::as_str).collect();
    new_tables
        .iter()
        .for_each(|table| sql += &(create_table_sql(table) + "\n"));
    if publication::exists(connection, &plan.publication).await? {
        let fingerprint = Fingerprint::take(connection, plan).await?;
        unpublished.extend(
            plan.tables()
                .filter(|table| !fingerprint.covers(table))
                .map(|table| &*table.sql_name),
        );
        if fingerprint
            .tables
            .values()
            .any(|table| table.published_by.iter().any(|entry| entry == "all"))
        {
            unpublished.clear();
        }
    }
    if Checkpoint::load(connection, &plan.slot).await?.is_none() {
        let mut first = first_run(connection, plan, choice.or(Some(ExistingRows::Skip))).await?;
        first.existing_rows = choice.unwrap_or(ExistingRows::Skip);
        if first.owns_slot && choice.is_none() && plan.tables().next().is_some() {
            // Whether rows exist is only known when the slot is made, which the relay's first run does.
            first.existing_rows = ExistingRows::Publish;
            if let Err(ambiguous) = first_run(connection, plan, None).await
                && !ambiguous.is("42501")
            {
                return Err(ambiguous);
            }
        }
        sql += &first.sql(plan);
        if first.existing_rows == ExistingRows::Skip {
            if first.owns_slot {
                let failover = if connection.version() >= 17 {
                    ", failover => true"
                } else {
                    ""
                };
                let slot = quote_literal(&plan.slot);
                after_commit += &format!(
                    "SELECT pg_create_logical_replication_slot({slot}, 'pgoutput'{failover});\n"
                );
            }
            after_commit += &format!(
                "UPDATE postrider.checkpoints SET start_lsn = confirmed_flush_lsn FROM pg_replication_slots WHERE slot = {} AND slot_name = slot;\n",
                quote_literal(&plan.slot)
            );
            after_commit += &emit_key_sql(&plan.slot);
        } else {
            after_commit += "-- The relay's first run creates the slot, and sends the rows that exist by then.\n";
        }
    }
    unpublished
        .iter()
        .for_each(|table| sql += &format!("ALTER PUBLICATION {publication} ADD TABLE {table};\n"));
    if let Some(role) = role {
        sql += &grants(plan, new_tables, role);
    }
    Ok(format!("{sql}COMMIT;\n{after_commit}"))
}

fn grants(plan: &Plan, new_tables: &[String], role: &str) -> String {
    let mut sql = schema::grant_sql(role);
    let role = quote_identifier(role);
    sql += &format!("ALTER ROLE {role} REPLICATION; -- On RDS instead: GRANT rds_replication\n");
    for outbox in &plan.outboxes {
        let privileges = match (outbox.after_publish, outbox.retention) {
            (AfterPublish::Keep, _) => "SELECT",
            (AfterPublish::Mark, None) => "SELECT, UPDATE",
            (AfterPublish::Mark, Some(_)) => "SELECT, UPDATE, DELETE",
            (AfterPublish::Delete, _) => "SELECT, DELETE",
        };
        sql += &format!(
            "GRANT USAGE ON SCHEMA {} TO {role};\n",
            outbox.table.sql_schema
        );
        sql += &format!(
            "GRANT {privileges} ON {} TO {role};\n",
            outbox.table.sql_name
        );
    }
    new_tables
        .iter()
        .for_each(|table| sql += &format!("GRANT SELECT, UPDATE, DELETE ON {table} TO {role};\n"));
    sql
}
