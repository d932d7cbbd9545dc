//! Notices when a broker that works, but slowly, puts the slot or the disk at risk.

/// Without a limit on the slot, the lag may grow by this much. It is Postgres' default `max_wal_size`.
const MOST_GROWTH: u64 = 1 << 30;

#[derive(Default)]
pub(crate) struct WalPressure {
    /// The least lag since the window last had room.
    least_lag: Option<u64>,
    is_high: bool,
}

impl WalPressure {
    pub(crate) fn is_high(&self) -> bool {
        self.is_high
    }

    /// Takes a probe during which the window had room, so that the broker is not what holds the slot.
    pub(crate) fn handle_keeping_up(&mut self) {
        *self = Self::default();
    }

    /// Takes a probe during which the window was full. `lag` is the WAL that is not read yet.
    pub(crate) fn handle_full_window(&mut self, lag: u64, headroom: Option<u64>) {
        let least = self.least_lag.map_or(lag, |least| least.min(lag));
        self.least_lag = Some(least);
        let growth = lag - least;
        let has_used_half = headroom.is_some_and(|headroom| headroom < lag);
        self.is_high = growth > MOST_GROWTH || (growth > 0 && has_used_half);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_high_after(lags: &[u64], headroom: Option<u64>) -> bool {
        let mut pressure = WalPressure::default();
        for &lag in lags {
            pressure.handle_full_window(lag, headroom);
        }
        pressure.is_high()
    }

    #[test]
    fn a_backlog_that_shrinks_is_no_risk_however_large() {
        assert!(!is_high_after(&[9 << 30, 8 << 30], Some(1)));
    }

    #[test]
    fn a_lag_that_grows_is_a_risk_from_half_of_the_limit_or_a_gibibyte() {
        assert!(!is_high_after(&[100, 200], Some(200)));
        assert!(is_high_after(&[100, 201], Some(200)));
        assert!(!is_high_after(&[100, 1 << 30], None));
        assert!(is_high_after(&[100, 2 << 30], None));
    }
}
