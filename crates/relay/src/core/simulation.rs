//! Runs the core against a model Postgres and broker, under seeded random schedules.
//!
//! `POSTRIDER_SCHEDULES` sets how many are tried, and `POSTRIDER_SEED` replays one.

mod broker;
mod database;
mod leader;
mod world;

use std::panic::catch_unwind;

use self::world::World;

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable)
        .ok()
        .map(|text| text.parse().expect("a number"))
}

#[test]
fn every_schedule_keeps_the_promises_and_drains() {
    let seeds = match number("POSTRIDER_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("POSTRIDER_SCHEDULES").unwrap_or(10_000),
    };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let first_failure = |thread| {
        seeds
            .clone()
            .skip(thread)
            .step_by(threads)
            .find(|&seed| catch_unwind(|| World::new(seed).run()).is_err())
    };
    let failed = std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads)
            .map(|thread| scope.spawn(move || first_failure(thread)))
            .collect();
        running
            .into_iter()
            .filter_map(|thread| thread.join().expect("panics are caught"))
            .min()
    });
    assert_eq!(failed, None, "replay this schedule with POSTRIDER_SEED");
}
