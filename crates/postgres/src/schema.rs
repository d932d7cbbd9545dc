//! The `postrider` schema and its versioned migrations.
//!
//! A released migration is never edited: a change is a new file at the end of the list.

use postgres_protocol::escape::escape_identifier;
use postrider_event::{Fault, Result};
use tokio_postgres::types::Type;

use crate::connection::Connection;

const MIGRATIONS: [&str; 9] = [
    include_str!("../migrations/001_relay.sql"),
    include_str!("../migrations/002_application.sql"),
    include_str!("../migrations/003_safeguards.sql"),
    include_str!("../migrations/004_spool.sql"),
    include_str!("../migrations/005_recovery.sql"),
    include_str!("../migrations/006_diagnosis.sql"),
    include_str!("../migrations/007_backfill.sql"),
    include_str!("../migrations/008_brokers.sql"),
    include_str!("../migrations/009_schedule.sql"),
];

/// Removes all that the migrations made, and fails if anything else depends on it.
pub const DROP_SQL: &str = "
    DROP FUNCTION postrider.inbox_claim, postrider.inbox_expire, postrider.store_failed;
    DROP TABLE postrider.inbox;
    DROP FUNCTION IF EXISTS postrider.emit_at_once;
    DROP FUNCTION postrider.emit, postrider.emit_key, postrider.event_tuple, postrider.time_value,
        postrider.tuple_value;
    DROP TABLE postrider.emit_keys, postrider.dead_letters, postrider.spool,
        postrider.checkpoints, postrider.migrations;
    DROP TABLE postrider.origins, postrider.holes, postrider.discarded_events,
        postrider.relay_states, postrider.backfills, postrider.scheduled;
    DROP FUNCTION postrider.note_discard;
    DROP SCHEMA postrider";

/// The advisory lock that lets one session at a time change the set-up: "postride" in ASCII.
pub const SETUP_LOCK: i64 = 0x706f_7374_7269_6465;

/// How many migrations this database has had.
pub async fn version(connection: &Connection) -> Result<usize> {
    let sql = "SELECT EXISTS (
        SELECT FROM pg_tables WHERE schemaname = 'postrider' AND tablename = 'migrations'
    ) AS is_set_up";
    let is_set_up: bool = connection.row(sql, &[]).await?.get("is_set_up");
    if !is_set_up {
        return Ok(0);
    }
    // A dump of the schema alone has no rows. It does have the column's default, which migrations set
    // from version 4 on. Earlier releases are told apart by a column.
    let sql = "SELECT coalesce((SELECT max(version) FROM postrider.migrations),
        (SELECT pg_get_expr(adbin, adrelid)::integer FROM pg_attrdef
            WHERE adrelid = 'postrider.migrations'::regclass AND adnum = 1),
        (SELECT 3 FROM pg_attribute
            WHERE attrelid = to_regclass('postrider.dead_letters') AND attname = 'route_id'),
        2) AS version";
    let version: i32 = connection.row(sql, &[]).await?.get("version");
    let version = version as usize;
    if version > MIGRATIONS.len() {
        let what = format!(
            "the postrider schema is at version {version}, and this program knows {}",
            MIGRATIONS.len()
        );
        return Err(Fault::setup(what, "Upgrade Postrider."));
    }
    Ok(version)
}

/// Whether the schema has this table yet. Commands that change nothing also read a schema that awaits its
/// migration.
pub async fn has_table(connection: &Connection, name: &str) -> Result<bool> {
    let sql = "SELECT to_regclass('postrider.' || $1) IS NOT NULL AS has_table";
    let row = connection.row(sql, &[(&name, Type::TEXT)]).await?;
    Ok(row.get("has_table"))
}

/// The SQL that brings a database at `version` up to date. It is empty if there is nothing to do.
pub fn pending_sql(version: usize) -> String {
    let latest = MIGRATIONS.len();
    let record = match version {
        _ if version == latest => return String::new(),
        0 => format!("INSERT INTO postrider.migrations (version) VALUES ({latest});"),
        // A subscriber that was migrated first would stop at an insert of a row that it has. It
        // passes over an update of a row that it lacks.
        _ => format!(
            "UPDATE postrider.migrations SET version = {latest}, applied_at = now() \
             WHERE version = {version};"
        ),
    };
    let for_dumps = format!("ALTER TABLE postrider.migrations ALTER version SET DEFAULT {latest};");
    format!(
        "{}\n{record}\n{for_dumps}\n",
        MIGRATIONS[version..].join("\n")
    )
}

/// Brings the schema up to date. The caller holds [`SETUP_LOCK`].
pub async fn migrate(connection: &Connection) -> Result<()> {
    let version = version(connection).await?;
    let sql = pending_sql(version);
    if sql.is_empty() {
        return Ok(());
    }
    require_subscribers_ready(connection, version).await?;
    let verb = if version == 0 { "create" } else { "migrate" };
    let outcome = connection.run(&sql).await;
    outcome.map_err(|fault| fault.context(format_args!("can't {verb} the postrider schema")))
}

/// Fails if a subscription may take Postrider's tables, until an operator has said that it is ready.
///
/// A subscription stops for good at the first row with a table or column that its own database lacks.
/// Its walsender is recognised by an application name that equals its slot's name.
async fn require_subscribers_ready(connection: &Connection, version: usize) -> Result<()> {
    let sql = "
        SELECT slot_name::text, to_regnamespace('postrider') IS NOT NULL AS has_schema,
            obj_description(to_regnamespace('postrider'), 'pg_namespace') AS comment
        FROM pg_replication_slots JOIN pg_stat_replication ON pid = active_pid
        WHERE database = current_database() AND application_name = slot_name
            AND EXISTS (SELECT FROM pg_publication WHERE puballtables)";
    let Some(row) = connection.rows(sql, &[]).await?.pop() else {
        return Ok(());
    };
    let ready = format!("subscribers have version {}", MIGRATIONS.len());
    let (is_ready, way_on) = if version == 0 {
        (row.get("has_schema"), "CREATE SCHEMA postrider;".into())
    } else {
        let comment: Option<&str> = row.get("comment");
        let way_on = format!("COMMENT ON SCHEMA postrider IS '{ready}';");
        (comment == Some(&ready), way_on)
    };
    if is_ready {
        return Ok(());
    }
    let subscription: &str = row.get("slot_name");
    let what = format!(
        "subscription {subscription:?} may take all tables of this database, \
         and would stop at the first row of Postrider's own"
    );
    let fix = format!(
        "Run this version's `postrider setup --inbox` on each such subscriber, so that its tables \
         match. Then run `{way_on}` here to go on."
    );
    Err(Fault::setup(what, fix))
}

/// Fails unless the schema is up to date.
pub async fn require(connection: &Connection) -> Result<()> {
    match version(connection).await? {
        current if current == MIGRATIONS.len() => Ok(()),
        0 => Err(Fault::setup(
            "Postrider is not set up in this database",
            "Run `postrider setup`.",
        )),
        _ => Err(Fault::setup(
            "the postrider schema needs migrating",
            "Run `postrider setup`.",
        )),
    }
}

/// The SQL that lets `role` run a relay on a schema that someone else owns.
pub fn grant_sql(role: &str) -> String {
    let role = escape_identifier(role);
    format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA postrider TO {role};
DROP POLICY IF EXISTS {role} ON postrider.emit_keys;
CREATE POLICY {role} ON postrider.emit_keys TO {role} USING (true);\n"
    )
}
