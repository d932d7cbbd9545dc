//! `POSTRIDER_SCHEDULES` sets how many schedules run, and `POSTRIDER_SEED` the first one's seed.

use std::{
    panic::catch_unwind,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use postrider_simulation::{Tracing, run_schedule};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect("a whole number"))
}

#[test]
fn every_schedule_keeps_the_promises() {
    let first = setting("POSTRIDER_SEED", 0);
    let end = first + setting("POSTRIDER_SCHEDULES", 10_000);
    let next = AtomicU64::new(first);
    let first_failure = AtomicU64::new(end);
    let run_schedules = || {
        loop {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= first_failure.load(Ordering::Relaxed) {
                return;
            }
            if catch_unwind(|| run_schedule(seed, Tracing::Off)).is_err() {
                first_failure.fetch_min(seed, Ordering::Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(run_schedules);
        }
    });

    let seed = first_failure.into_inner();
    if seed < end {
        println!("The schedule with POSTRIDER_SEED={seed} fails. This is its trace:");
        run_schedule(seed, Tracing::Print);
        panic!("seed {seed} failed only without its trace, so something is not deterministic");
    }
}
