//! Random real faults under steady load, with a leader and a standby.

mod faults;

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use postrider_testkit::{Amqp, Audit, RabbitMq, Writers, inbox::Consumed};
use tokio::time::sleep;

use self::faults::{Fault, Rig};

pub(crate) async fn run(binary: &Path, duration: Duration, seed: u64) -> Result<()> {
    let mut rig = Rig::start(binary).await?;
    let writers = Writers::start(&rig.stack.postgres.url(), 3, Duration::from_millis(50));
    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut injected = BTreeMap::<Fault, u32>::new();
    // Each round has every fault once, so that a short run misses none.
    let mut round = Vec::new();
    while started.elapsed() < duration {
        let Some(fault) = round.pop() else {
            round = Fault::value_variants().to_vec();
            random.shuffle(&mut round);
            continue;
        };
        sleep(Duration::from_millis(random.u64(500..8000))).await;
        println!("{:4} s  {fault:?}", started.elapsed().as_secs());
        *injected.entry(fault).or_default() += 1;
        rig.inject(fault, &mut random).await?;
        for relay in &mut rig.relays {
            ensure!(
                relay.ended()?.is_none(),
                "a relay ended by itself:\n{}",
                relay.log()
            );
        }
    }
    writers.stop().await?;
    println!("\n{} faults: {injected:?}", injected.values().sum::<u32>());
    audit(rig).await
}

/// Fails unless a consumer with the inbox would handle each event once, and in its key's order.
async fn audit(mut rig: Rig) -> Result<()> {
    rig.lift_queue_limit()?;
    let stack = &mut rig.stack;
    stack.caught_up().await?;
    for relay in rig.relays {
        relay.terminate().await?;
    }
    stack.amqp = Amqp::connect(&RabbitMq::url_at(rig.broker.port, &stack.vhost)).await?;
    let sent = stack.sql.number("SELECT count(*) FROM outbox").await?;
    let letters = stack.letters().await?.len();
    let consumed = Consumed::from(stack).await?;
    let audit = consumed.audit(stack).await?;
    println!(
        "{sent} events, {letters} dead letters, {} repeats that the inbox dropped, and after it {audit:?}",
        consumed.dropped
    );
    ensure!(
        audit == Audit::default() && letters == 0,
        "a promise was broken"
    );
    Ok(())
}
