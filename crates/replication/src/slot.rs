//! Replication slots.

use postrider_event::{Fault, Lsn, Result};
use postrider_postgres::Connection;
use tokio_postgres::types::{PgLsn, Type};

/// A slot as `pg_replication_slots` shows it.
#[derive(Clone, Debug)]
pub struct Slot {
    /// Whether it decodes this database with pgoutput.
    pub is_usable: bool,
    /// The process that holds it.
    pub active_pid: Option<i32>,
    /// Transactions that commit before this are never sent again.
    pub confirmed: Lsn,
    /// Whether Postgres has removed WAL that it needs.
    pub is_lost: bool,
    /// Whether standbys keep a copy of it.
    pub survives_failover: bool,
    /// Whether it sends prepared transactions before they commit.
    pub is_two_phase: bool,
    /// The WAL after `confirmed`.
    pub lag_bytes: u64,
    /// The WAL that it keeps on the server's disk.
    pub retained_bytes: u64,
    /// How much more WAL can be written before it is lost, if there is a limit.
    pub headroom_bytes: Option<i64>,
}

/// Reads an LSN column.
pub fn lsn(value: PgLsn) -> Lsn {
    Lsn(value.into())
}

impl Slot {
    /// The slot with this name.
    pub async fn find(connection: &Connection, name: &str) -> Result<Option<Self>> {
        let newer_columns = if connection.version() >= 17 {
            "failover, invalidation_reason IS NOT NULL AS is_invalid"
        } else {
            "false AS failover, false AS is_invalid"
        };
        let sql = format!(
            "SELECT active_pid, safe_wal_size, two_phase, {newer_columns},
                coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS is_usable,
                coalesce(confirmed_flush_lsn, '0/0') AS confirmed,
                coalesce(wal_status = 'lost', false) AS lacks_wal,
                greatest(pg_current_wal_lsn() - confirmed_flush_lsn, 0)::bigint AS lag_bytes,
                greatest(pg_current_wal_lsn() - restart_lsn, 0)::bigint AS retained_bytes
            FROM pg_replication_slots WHERE slot_name = $1"
        );
        let rows = connection
            .prepared_rows(&sql, &[(&name, Type::TEXT)])
            .await?;
        Ok(rows.first().map(|row| Self {
            is_usable: row.get("is_usable"),
            active_pid: row.get("active_pid"),
            confirmed: lsn(row.get("confirmed")),
            is_lost: row.get("lacks_wal") || row.get("is_invalid"),
            survives_failover: row.get("failover"),
            is_two_phase: row.get("two_phase"),
            lag_bytes: row.get::<_, i64>("lag_bytes") as u64,
            retained_bytes: row.get::<_, i64>("retained_bytes") as u64,
            headroom_bytes: row.get("safe_wal_size"),
        }))
    }
}

/// The relay sends only what has committed, and can't keep a prepared transaction until its outcome is known.
pub fn two_phase_fault(name: &str) -> Fault {
    // A copy stands where its original does, and never has `two_phase`.
    let copy = |from: &str, to: &str| {
        format!(
            "SELECT pg_copy_logical_replication_slot('{from}', '{to}'); \
            SELECT pg_drop_replication_slot('{from}');"
        )
    };
    Fault::setup(
        format!(
            "slot {name:?} has two_phase set, so it sends prepared transactions before they commit"
        ),
        format!(
            "Replace it with a copy, which loses nothing. Run: {} {}",
            copy(name, "postrider_copy"),
            copy("postrider_copy", name)
        ),
    )
}

/// Drops a slot that nothing is reading.
pub async fn remove(connection: &Connection, name: &str) -> Result<()> {
    let sql = "SELECT pg_drop_replication_slot($1)";
    connection.rows(sql, &[(&name, Type::TEXT)]).await?;
    Ok(())
}

/// Moves a slot that nothing is reading forward, without decoding its changes.
pub async fn skip_to(connection: &Connection, name: &str, to: Lsn) -> Result<()> {
    let parameters = [
        (&name as _, Type::TEXT),
        (&PgLsn::from(to.0) as _, Type::PG_LSN),
    ];
    let sql = "SELECT pg_replication_slot_advance($1, $2) FROM pg_replication_slots
        WHERE slot_name = $1 AND confirmed_flush_lsn < $2";
    connection.rows(sql, &parameters).await?;
    Ok(())
}

/// Fails unless the server writes the WAL that logical decoding needs.
pub async fn require_logical_wal(connection: &Connection) -> Result<()> {
    match connection
        .row("SHOW wal_level", &[])
        .await?
        .get("wal_level")
    {
        "logical" => Ok(()),
        level => Err(Fault::setup(
            format!("wal_level is {level}, and must be logical"),
            "Run `ALTER SYSTEM SET wal_level = logical;` and restart Postgres. \
            On RDS, set rds.logical_replication = 1.",
        )),
    }
}

/// How far the standbys in `synchronized_standby_slots` are behind.
#[derive(Clone, Copy, Debug)]
pub struct StandbyProgress {
    /// The end of the flushed WAL.
    pub flushed: Lsn,
    /// How far all of the standbys have got.
    pub replicated: Lsn,
}

/// None if `synchronized_standby_slots` names no standby.
pub async fn standby_progress(connection: &Connection) -> Result<Option<StandbyProgress>> {
    if connection.version() < 17 {
        return Ok(None);
    }
    let sql = r#"SELECT pg_current_wal_flush_lsn() AS flushed,
            min(coalesce(restart_lsn, '0/0')) AS replicated
        FROM pg_replication_slots WHERE slot_name = ANY (string_to_array(
            lower(translate(current_setting('synchronized_standby_slots'), ' "', '')), ','))"#;
    let row = connection.row(sql, &[]).await?;
    let replicated: Option<PgLsn> = row.get("replicated");
    Ok(replicated.map(|replicated| StandbyProgress {
        flushed: lsn(row.get("flushed")),
        replicated: lsn(replicated),
    }))
}

/// Makes the synchronous standbys reply once more, by committing an empty transaction.
///
/// Under `synchronous_standby_names = '*'` the relay counts as a standby for the moment in which it
/// acknowledges. A real standby's reply in that moment releases no commit, so the application's
/// commits would wait until that standby next has a reason to reply.
pub async fn prompt_standbys(connection: &Connection) -> Result<()> {
    let sql = "SELECT pg_current_xact_id()::text
        WHERE current_setting('synchronous_standby_names') LIKE '%*%'";
    connection.prepared_rows(sql, &[]).await?;
    Ok(())
}
