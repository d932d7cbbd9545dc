//! Random real faults under steady load, with a leader and a standby.

use std::{
    collections::BTreeMap,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use postrider_testkit::{Amqp, Audit, Postgres, Proxy, RabbitMq, Signal, Stack, Writers};
use tokio::time::sleep;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Fault {
    KillRelay,
    TerminateRelay,
    FreezeRelay,
    CutPostgres,
    CutBroker,
    SilencePostgres,
    SilenceBroker,
    CrashPostgres,
    RestartPostgres,
    KillBroker,
    BrokerAlarm,
    HugeTransaction,
}

pub(crate) async fn run(binary: &Path, duration: Duration, seed: u64) -> Result<()> {
    let mut broker = RabbitMq::start("").await?;
    let mut stack = Stack::start(binary, &broker, "", &[("x-queue-type", "quorum")]).await?;
    let database_proxy = Proxy::to(stack.postgres.port)?;
    let broker_proxy = Proxy::to(broker.port)?;
    let direct_amqp_url = stack.amqp_url.clone();
    stack.postgres_url = Postgres::url_at(database_proxy.port);
    stack.amqp_url = RabbitMq::url_at(broker_proxy.port, &stack.vhost);
    stack.setup().await?;
    let mut relays = vec![stack.spawn()?, stack.spawn()?];
    let writers = Writers::start(&stack.postgres.url(), 3, Duration::from_millis(50));
    let started = Instant::now();
    let mut random = fastrand::Rng::with_seed(seed);
    let mut injected = BTreeMap::<Fault, u32>::new();
    while started.elapsed() < duration {
        sleep(Duration::from_millis(random.u64(500..8000))).await;
        let faults = Fault::value_variants();
        let fault = faults[random.usize(..faults.len())];
        let outage = Duration::from_millis(random.u64(100..14_000));
        let leader = relays
            .iter()
            .position(|relay| relay.is("standby").is_ok_and(|standby| !standby))
            .unwrap_or(0);
        println!("{:4} s  {fault:?}", started.elapsed().as_secs());
        *injected.entry(fault).or_default() += 1;
        match fault {
            Fault::KillRelay => relays[leader] = stack.spawn()?,
            Fault::TerminateRelay => {
                let old_leader = std::mem::replace(&mut relays[leader], stack.spawn()?);
                old_leader.terminate().await?;
            }
            Fault::FreezeRelay => {
                relays[leader].signal(Signal::SIGSTOP)?;
                sleep(outage).await;
                relays[leader].signal(Signal::SIGCONT)?;
            }
            Fault::CutPostgres => database_proxy.cut(),
            Fault::CutBroker => broker_proxy.cut(),
            Fault::SilencePostgres => {
                database_proxy.silence(if random.bool() { "replication" } else { "" })
            }
            Fault::SilenceBroker => broker_proxy.silence(""),
            Fault::CrashPostgres => restart_postgres(&mut stack, Signal::SIGQUIT).await?,
            Fault::RestartPostgres => restart_postgres(&mut stack, Signal::SIGINT).await?,
            Fault::KillBroker => {
                broker.kill();
                broker.resume().await?;
            }
            Fault::BrokerAlarm => {
                broker.set_alarm(true)?;
                sleep(outage).await;
                broker.set_alarm(false)?;
            }
            Fault::HugeTransaction => stack.insert(20_000, 1000).await?,
        }
        for relay in &mut relays {
            ensure!(
                relay.ended()?.is_none(),
                "a relay ended by itself:\n{}",
                relay.log()
            );
        }
    }
    writers.stop().await?;
    stack.caught_up().await?;
    for relay in relays {
        relay.terminate().await?;
    }
    stack.amqp = Amqp::connect(&direct_amqp_url).await?;
    let sent = stack.sql.number("SELECT count(*) FROM outbox").await?;
    let letters = stack.letters().await?.len();
    let audit = stack.audit().await?;
    println!(
        "\n{} faults: {injected:?}\n{sent} events, {letters} dead letters, {audit:?}",
        injected.values().sum::<u32>()
    );
    ensure!(
        audit.but_for_repeats() == Audit::default() && letters == 0,
        "a promise was broken"
    );
    Ok(())
}

async fn restart_postgres(stack: &mut Stack, signal: Signal) -> Result<()> {
    stack.postgres.stop(signal, 30).await?;
    stack.postgres.resume().await?;
    stack.sql = stack.postgres.connect().await?;
    Ok(())
}
