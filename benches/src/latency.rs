//! From just before an insert until a consumer has its message, and from a start until the first.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use postrider_testkit::{Daemon, QUEUE, Result, Signal};

use crate::{
    Options,
    arena::{Arena, Run},
    chart::Panel,
    debezium,
    report::{median, spread},
};

const WARM_UP_EVENTS: usize = 30_000;

/// Milliseconds at p50 and p99.
async fn percentiles(
    arena: &Arena,
    consumer: &mut lapin::Consumer,
    per_second: u32,
    events: usize,
) -> Result<[f64; 2]> {
    // Several sessions, so that one commit's flush does not delay the next insert.
    let sessions =
        futures_util::future::try_join_all((0..4).map(|_| arena.stack.postgres.connect())).await?;
    let (started, pause) = (Instant::now(), Duration::from_secs(1) / per_second);
    let write = sessions.iter().enumerate().map(async |(first, sql)| {
        let insert = sql
            .prepare("INSERT INTO outbox (aggregate_id, payload) VALUES ($1, $2::text::json)")
            .await?;
        for n in (first..events).step_by(4) {
            tokio::time::sleep_until((started + pause * n as u32).into()).await;
            let payload = format!(
                r#"{{"at":{:12},"note":"{:222}"}}"#,
                started.elapsed().as_micros(),
                ""
            );
            sql.execute(&insert, &[&(n % 10_000).to_string(), &payload])
                .await?;
        }
        Result::<()>::Ok(())
    });
    let read = async {
        let mut milliseconds = Vec::new();
        while milliseconds.len() < events {
            let delivery = receive(consumer).await?;
            let digits = String::from_utf8_lossy(&delivery)
                .split([':', ','])
                .nth(1)
                .context("no time")?
                .trim()
                .parse::<f64>()?;
            milliseconds.push((started.elapsed().as_micros() as f64 - digits) / 1000.0);
        }
        milliseconds.sort_by(f64::total_cmp);
        Ok([50, 99].map(|percent| milliseconds[events * percent / 100]))
    };
    tokio::try_join!(futures_util::future::try_join_all(write), read).map(|(_, measured)| measured)
}

async fn receive(consumer: &mut lapin::Consumer) -> Result<Vec<u8>> {
    let delivery = tokio::time::timeout(Duration::from_secs(60), consumer.next())
        .await?
        .context("the consumer was cancelled")??;
    if delivery.delivery_tag % 100 == 0 {
        delivery
            .ack(lapin::options::BasicAckOptions { multiple: true })
            .await?;
    }
    Ok(delivery.data)
}

async fn measure(arena: &mut Arena, is_debezium: bool) -> Result<[f64; 4]> {
    arena.prepare(&Run::default()).await?;
    let (stack, arena) = (&arena.stack, &*arena);
    stack
        .sql
        .run("INSERT INTO outbox (aggregate_id, payload) VALUES ('first', '{}')")
        .await?;
    let (mut consumer, started) = (
        stack.amqp.subscribe(QUEUE, 1000, false).await?,
        Instant::now(),
    );
    let listen = format!("127.0.0.1:{}", postrider_testkit::free_port());
    let mut mover = match is_debezium {
        true => debezium::start(arena, true)?,
        false => Daemon::start(
            &mut stack.command(&["run", "--listen", &listen]),
            stack.files.write("log", "")?,
            Signal::SIGKILL,
        )?,
    };
    receive(&mut consumer).await.with_context(|| mover.log())?;
    let first_event = started.elapsed().as_secs_f64() * 1000.0;
    stack.sql.run(&format!("INSERT INTO outbox (aggregate_id, payload) SELECT n, '{{}}' FROM generate_series(1, {WARM_UP_EVENTS}) n")).await?;
    for _ in 0..WARM_UP_EVENTS {
        receive(&mut consumer).await?;
    }
    percentiles(arena, &mut consumer, 1000, 3000).await?;
    let ([p50, p99], [trickle, _]) = (
        percentiles(arena, &mut consumer, 1000, 5000).await?,
        percentiles(arena, &mut consumer, 10, 20).await?,
    );
    ensure!(mover.ended()?.is_none(), "{}", mover.log());
    Ok([p50, p99, trickle, first_event])
}

pub(crate) async fn compare(arena: &mut Arena, options: &Options) -> Result<[Panel; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..options.rounds {
        for is_debezium in [false, true]
            .into_iter()
            .filter(|&is_debezium| !(is_debezium && options.no_debezium))
        {
            samples[usize::from(is_debezium)].push(measure(arena, is_debezium).await?);
        }
    }
    println!(
        "\n| Milliseconds | p50 at 1,000/s | p99 at 1,000/s | p50 at 10/s | Start to first event |\n|---|---|---|---|---|"
    );
    let rows = || {
        ["Postrider", "Debezium"]
            .into_iter()
            .zip(&samples)
            .filter(|(_, samples)| !samples.is_empty())
    };
    for (name, samples) in rows() {
        let columns = [(0, 2), (1, 2), (2, 2), (3, 0)].map(|(column, decimals)| {
            spread(samples.iter().map(|sample| sample[column]), decimals)
        });
        println!("| {name} | {} |", columns.join(" | "));
    }
    Ok([("p50", 0), ("p99", 1)].map(|(percentile, column)| Panel {
        title: format!(
            "Insert to consumer at 1,000 events per second, {percentile}, ms (less is better)"
        ),
        decimals: 1,
        bars: rows()
            .map(|(name, samples)| (name, median(samples.iter().map(|sample| sample[column]))))
            .collect(),
    }))
}
