//! `POSTRIDER_SCHEDULES` sets how many schedules run, and `POSTRIDER_SEED` the first one's seed.

use postrider_simulation::{Tracing, run_schedule};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

#[test]
fn every_schedule_keeps_the_promises() {
    let first = setting("POSTRIDER_SEED", 0);
    for seed in first..first + setting("POSTRIDER_SCHEDULES", 10_000) {
        if std::panic::catch_unwind(|| run_schedule(seed, Tracing::Off)).is_err() {
            println!("The schedule with POSTRIDER_SEED={seed} fails. This is its trace:");
            run_schedule(seed, Tracing::Print);
            panic!("seed {seed} failed only without its trace, so something is not deterministic");
        }
    }
}
