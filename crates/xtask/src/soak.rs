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
    let (database_proxy, broker_proxy, direct) = (
        Proxy::to(stack.postgres.port)?,
        Proxy::to(broker.port)?,
        stack.amqp_url.clone(),
    );
    (stack.postgres_url, stack.amqp_url) = (
        Postgres::url_at(database_proxy.port),
        RabbitMq::url_at(broker_proxy.port, &stack.vhost),
    );
    stack.setup().await?;
    let mut relays = vec![stack.spawn()?, stack.spawn()?];
    let writers = Writers::start(&stack.postgres.url(), 3, Duration::from_millis(50));
    let (started, mut random, mut injected) = (
        Instant::now(),
        fastrand::Rng::with_seed(seed),
        BTreeMap::<Fault, u32>::new(),
    );
    while started.elapsed() < duration {
        sleep(Duration::from_millis(random.u64(500..8000))).await;
        let faults = Fault::value_variants();
        let (fault, outage) = (
            faults[random.usize(..faults.len())],
            Duration::from_millis(random.u64(100..14_000)),
        );
        let leader = relays
            .iter()
            .position(|relay| relay.is("standby").is_ok_and(|standby| !standby))
            .unwrap_or(0);
        println!("{:4} s  {fault:?}", started.elapsed().as_secs());
        *injected.entry(fault).or_default() += 1;
        match fault {
            Fault::KillRelay => relays[leader] = stack.spawn()?,
            Fault::TerminateRelay => drop(
                std::mem::replace(&mut relays[leader], stack.spawn()?)
                    .terminate()
                    .await?,
            ),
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
            Fault::CrashPostgres | Fault::RestartPostgres => {
                stack
                    .postgres
                    .stop(
                        if fault == Fault::CrashPostgres {
                            Signal::SIGQUIT
                        } else {
                            Signal::SIGINT
                        },
                        30,
                    )
                    .await?;
                stack.postgres.resume().await?;
                stack.sql = stack.postgres.connect().await?;
            }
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
    stack.amqp = Amqp::connect(&direct).await?;
    let (sent, letters, audit) = (
        stack.sql.number("SELECT count(*) FROM outbox").await?,
        stack.letters().await?.len(),
        stack.audit().await?,
    );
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
