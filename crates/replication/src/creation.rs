//! Names the transaction that the creation of a slot waits for.

use std::{convert::Infallible, time::Duration};

use postrider_event::{Fault, FaultKind, Result};
use postrider_postgres::Connection;
use tokio_postgres::{Row, types::Type};

const INTERVAL: Duration = Duration::from_secs(1);

/// Runs `work`, and logs each transaction for which it keeps waiting to create `slot`.
pub async fn logging_waits<T>(
    connection: &Connection,
    slot: &str,
    work: impl Future<Output = T>,
) -> T {
    let log = |wait: Option<&Fault>| {
        if let Some(fault) = wait {
            tracing::warn!("{fault}");
        }
    };
    reporting_waits(connection, slot, log, work).await
}

/// Runs `work`, and reports each change in what the creation of `slot` waits for.
pub async fn reporting_waits<T>(
    connection: &Connection,
    slot: &str,
    report: impl Fn(Option<&Fault>),
    work: impl Future<Output = T>,
) -> T {
    let watch = async {
        loop {
            tokio::time::sleep(INTERVAL).await;
            // A look that fails costs only the name, and the work reports a server that is lost.
            let Err(_) = watch(connection, slot, &report).await;
        }
    };
    tokio::select! {
        outcome = work => outcome,
        never = Box::pin(watch) => never,
    }
}

/// It has a session of its own, because the caller's may be busy or in a transaction.
async fn watch(
    connection: &Connection,
    slot: &str,
    report: impl Fn(Option<&Fault>),
) -> Result<Infallible> {
    let sql = "SELECT transactionid::text AS xid, holder.pid, usename::text, application_name
        FROM pg_replication_slots JOIN pg_locks ON pid = active_pid
        LEFT JOIN pg_stat_activity holder ON backend_xid = transactionid
        WHERE slot_name = $1 AND locktype = 'transactionid' AND NOT granted";
    let observer = connection.sibling().await?;
    let mut reported = None;
    loop {
        let rows = observer.rows(sql, &[(&slot, Type::TEXT)]).await?;
        let wait = rows.first().map(describe);
        if wait != reported {
            report(wait.as_ref());
            reported = wait;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}

fn describe(row: &Row) -> Fault {
    let xid: &str = row.get("xid");
    let waits = format!("creating the slot waits for transaction {xid}");
    let Some(pid) = row.get::<_, Option<i32>>("pid") else {
        let fix = "Commit it or roll it back. `pg_prepared_xacts` has its name.";
        return Fault::new(FaultKind::Locked, format!("{waits}, which is prepared")).with_fix(fix);
    };
    let text = |column: &str| row.get::<_, Option<&str>>(column).unwrap_or_default();
    let what = format!(
        "{waits} of server process {pid} (role {:?}, application {:?})",
        text("usename"),
        text("application_name")
    );
    let fix = format!("Let it end, or end it with `SELECT pg_terminate_backend({pid});`");
    Fault::new(FaultKind::Locked, what).with_fix(fix)
}
