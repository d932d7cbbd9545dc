//! CPU time and memory of other processes, from Linux's /proc.

use std::fs::read_to_string;

const TICKS_PER_SECOND: f64 = 100.0;

/// The CPU seconds of a process and all its descendants, living or dead.
pub(crate) fn cpu_seconds(pid: i32) -> f64 {
    let stat = read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(") ").next().unwrap_or_default();
    let own: f64 = after_name
        .split(' ')
        .skip(11)
        .take(4)
        .filter_map(|ticks| ticks.parse::<f64>().ok())
        .sum();
    let children = read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    own / TICKS_PER_SECOND
        + children
            .split_whitespace()
            .filter_map(|child| child.parse().ok())
            .map(cpu_seconds)
            .sum::<f64>()
}

/// The most resident memory that a process has had, in MiB. None once it has ended.
pub(crate) fn peak_mebibytes(pid: i32) -> Option<f64> {
    let status = read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kibibytes = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(kibibytes.split_whitespace().next()?.parse::<f64>().ok()? / 1024.0)
}
