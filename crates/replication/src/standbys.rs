//! The standbys in `synchronized_standby_slots`. Postgres sends a failover slot nothing that one of
//! them lacks, and tells only its own log that it is waiting.

use std::time::{Duration, Instant};

use postrider_event::{Fault, FaultKind, Lsn, Result};
use postrider_postgres::Connection;
use tokio_postgres::{Row, types::Type};

use crate::slot::lsn;

/// How long a connected standby may stand still behind the end of the WAL.
const PATIENCE: Duration = Duration::from_secs(5);

/// One name in the setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standby {
    slot: String,
    condition: Condition,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Condition {
    Missing,
    Unusable,
    Inactive,
    Behind(Lsn),
    Level,
}

/// The standbys that the named slot waits for, or that a new failover slot would.
pub async fn awaited(connection: &Connection, slot: Option<&str>) -> Result<Vec<Standby>> {
    if connection.version() < 17 {
        return Ok(Vec::new());
    }
    let sql = r#"SELECT name, slot_name IS NULL AS is_missing, active,
            slot_type <> 'physical' OR invalidation_reason IS NOT NULL AS is_unusable,
            coalesce(restart_lsn, '0/0') AS replicated, pg_current_wal_flush_lsn() AS flushed
        FROM string_to_table(
            lower(translate(current_setting('synchronized_standby_slots'), ' "', '')), ',') name
        LEFT JOIN pg_replication_slots ON slot_name = name
        WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND NOT failover)"#;
    let rows = connection
        .prepared_rows(sql, &[(&slot, Type::TEXT)])
        .await?;
    Ok(rows.iter().map(Standby::from_row).collect())
}

impl Standby {
    fn from_row(row: &Row) -> Self {
        let replicated = lsn(row.get("replicated"));
        let condition = if row.get("is_missing") {
            Condition::Missing
        } else if row.get("is_unusable") {
            Condition::Unusable
        } else if !row.get::<_, bool>("active") {
            Condition::Inactive
        } else if replicated < lsn(row.get("flushed")) {
            Condition::Behind(replicated)
        } else {
            Condition::Level
        };
        Self {
            slot: row.get("name"),
            condition,
        }
    }

    /// The fault, if no standby is there to catch up.
    pub fn absence(&self) -> Option<Fault> {
        let problem = match self.condition {
            Condition::Missing => "does not exist",
            Condition::Unusable => "is not a valid physical slot",
            Condition::Inactive => "has no standby connected",
            Condition::Behind(_) | Condition::Level => return None,
        };
        Some(self.fault(problem))
    }

    fn fault(&self, problem: &str) -> Fault {
        let what = format!(
            "Postgres holds events back, because slot {:?} in synchronized_standby_slots {problem}",
            self.slot
        );
        let fix = "Bring that standby back, or take its slot out of the setting. If it is the only one: \
            `ALTER SYSTEM SET synchronized_standby_slots = '';` and then `SELECT pg_reload_conf();`";
        Fault::new(FaultKind::Setup, what).with_fix(fix)
    }
}

/// Tells from one look after another whether a standby holds the stream up.
#[derive(Debug, Default)]
pub struct StandbyWatch {
    /// The standbys that were behind at the last look, and since when each has stood there.
    behind: Vec<(Standby, Instant)>,
    fault: Option<Fault>,
}

impl StandbyWatch {
    /// Takes a new look.
    pub fn see(&mut self, standbys: Vec<Standby>, now: Instant) {
        let absence = standbys.iter().find_map(Standby::absence);
        let earlier = std::mem::take(&mut self.behind);
        for standby in standbys {
            if matches!(standby.condition, Condition::Behind(_)) {
                let same = earlier.iter().find(|(then, _)| *then == standby);
                let since = same.map_or(now, |(_, since)| *since);
                self.behind.push((standby, since));
            }
        }
        let stuck = self
            .behind
            .iter()
            .find(|(_, since)| now > *since + PATIENCE);
        let stall = stuck.map(|(standby, _)| standby.fault("has stopped advancing"));
        self.fault = absence.or(stall);
    }

    /// What held the stream up at the last look.
    pub fn fault(&self) -> Option<&Fault> {
        self.fault.as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connected_standby_is_at_fault_only_while_it_stands_still_behind() {
        let start = Instant::now();
        let mut watch = StandbyWatch::default();
        let looks = [
            (0, Condition::Behind(Lsn(1))),
            (6, Condition::Behind(Lsn(2))),
            (9, Condition::Behind(Lsn(2))),
            (12, Condition::Behind(Lsn(2))),
            (13, Condition::Level),
            (30, Condition::Level),
        ];
        let at_fault = looks.map(|(seconds, condition)| {
            let slot = "standby".into();
            let now = start + Duration::from_secs(seconds);
            watch.see(vec![Standby { slot, condition }], now);
            watch.fault().is_some()
        });
        assert_eq!(at_fault, [false, false, false, true, false, false]);
    }
}
