//! Which transactions had ended at some moment.

/// A snapshot, with its transactions' ids cut to the 32 bits that rows have.
pub(super) struct Snapshot {
    pub oldest_running: u32,
    first_unassigned: u32,
    running: Vec<u32>,
}

impl Snapshot {
    /// Reads what `pg_current_snapshot()` prints.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut ids = text
            .split([':', ','])
            .filter_map(|id| id.parse::<u64>().ok())
            .map(|id| id as u32);
        Some(Self {
            oldest_running: ids.next()?,
            first_unassigned: ids.next()?,
            running: ids.collect(),
        })
    }

    /// Snapshots list no subtransactions, so one that was running may pass for one that had ended.
    pub(super) fn had_not_ended(&self, xid: u32) -> bool {
        let is_later = xid.wrapping_sub(self.first_unassigned).cast_signed() >= 0;
        is_later || self.running.contains(&xid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_tells_running_and_later_transactions_across_a_wraparound() {
        let snapshot = Snapshot::parse("4294967290:4294967300:4294967290,4294967299").unwrap();
        let unfinished =
            [u32::MAX - 6, u32::MAX - 5, u32::MAX, 3, 4].map(|xid| snapshot.had_not_ended(xid));
        assert_eq!(unfinished, [false, true, false, true, true]);
    }
}
