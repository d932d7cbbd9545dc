//! The three ways to emit, with the relay and its cleanup running, and what an inbox costs a consumer.

use std::time::Instant;

use anyhow::ensure;
use futures_util::{StreamExt, TryStreamExt, future::try_join_all};
use postrider_client::{Consumer, Event, HalfOutbox, Sent};
use postrider_testkit::{QUEUE, Result, Sql, eventually};

use crate::{
    Options,
    arena::{Arena, Run},
    report::spread,
};

const SESSIONS: usize = 8;
#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Table,
    WalOnly,
    HalfOutbox,
}

const DELETE: &str = "[[outbox]]\nafter_publish = 'delete'";
/// Each with its name and its config.
const WAYS: [(Way, &str, &str); 4] = [
    (Way::Table, "Outbox table, rows deleted", DELETE),
    (
        Way::Table,
        "Outbox table, rows marked and later deleted",
        "[[outbox]]\nafter_publish = 'mark'\nretention = '1s'",
    ),
    (Way::WalOnly, "WAL only", DELETE),
    (Way::HalfOutbox, "Half outbox", DELETE),
];

/// Transactions per second, median milliseconds, and WAL and table bytes per event.
async fn emit(arena: &mut Arena, way: Way, config: &str, events: usize) -> Result<[f64; 4]> {
    arena.prepare(&Run::default()).await?;
    let stack = &arena.stack;
    stack.cli(&["teardown", "--force"]).await?.ok()?;
    stack.sql.run("DROP TABLE outbox").await?;
    stack.configure(config)?;
    stack.setup().await?;
    let (relay, half, start) = (
        stack.relay().await?,
        HalfOutbox::new(&stack.amqp_url, "bench")?,
        stack.sql.text("SELECT pg_current_wal_insert_lsn()").await?,
    );
    let (started, half) = (Instant::now(), &half);
    let session = async |first: usize| {
        let (mut client, mut milliseconds) = (Sql::client(&stack.postgres_url).await?, Vec::new());
        let own_write = client.prepare("INSERT INTO noise VALUES ('order')").await?;
        for n in (first..events).step_by(SESSIONS) {
            let (event, began) = (
                Event::new("order", "Placed", format!(r#"{{"note":"{n:0239}"}}"#)).key(n % 10_000),
                Instant::now(),
            );
            let transaction = client.transaction().await?;
            transaction.execute(&own_write, &[]).await?;
            match way {
                Way::Table => event.insert(&transaction, "outbox").await?,
                Way::WalOnly => event.emit(&transaction).await?,
                Way::HalfOutbox => {}
            }
            transaction.commit().await?;
            ensure!(
                way != Way::HalfOutbox || half.send(&client, &event).await? == Sent::Direct,
                "an event was stored"
            );
            milliseconds.push(began.elapsed().as_secs_f64() * 1000.0);
        }
        Ok(milliseconds)
    };
    let milliseconds = try_join_all((0..SESSIONS).map(session)).await?.concat();
    let rate = events as f64 / started.elapsed().as_secs_f64();
    eventually("delivery", async || {
        Ok(stack.amqp.depth(QUEUE).await? == events)
    })
    .await?;
    stack
        .sql
        .until("SELECT NOT EXISTS (SELECT FROM outbox)")
        .await?;
    relay.terminate().await?;
    let growth = stack
        .sql
        .number("SELECT pg_total_relation_size('outbox') - 24576")
        .await?
        .max(0);
    stack.sql.run("VACUUM outbox").await?;
    let wal = stack
        .sql
        .number(&format!("SELECT pg_current_wal_insert_lsn() - '{start}'"))
        .await?;
    Ok([
        rate,
        crate::report::median(milliseconds.into_iter()),
        wal as f64 / events as f64,
        growth as f64 / events as f64,
    ])
}

/// Messages per second, each handled by one insert in a transaction, eight at a time.
async fn consume(arena: &mut Arena, with_inbox: bool, events: usize) -> Result<f64> {
    let run = Run {
        events,
        ..Run::default()
    };
    arena.prepare(&run).await?;
    arena.load(&run).await?;
    let (stack, insert) = (&arena.stack, "INSERT INTO noise VALUES ('invoice')");
    stack.once().await?;
    let (started, handled) = (Instant::now(), tokio::sync::watch::Sender::new(0));
    let connect = async || Sql::client(&stack.postgres_url).await;
    let work = async {
        if with_inbox {
            let handler = async |transaction: &tokio_postgres::Transaction<'_>, _: &_| {
                Ok(transaction
                    .batch_execute(insert)
                    .await
                    .map(|()| handled.send_modify(|n| *n += 1))?)
            };
            Consumer::new(&stack.amqp_url, QUEUE)?
                .run(connect, handler)
                .await?;
        }
        let deliveries = stack.amqp.subscribe(QUEUE, 256, false).await?;
        let idle = std::cell::RefCell::new(try_join_all((0..SESSIONS).map(|_| connect())).await?);
        let handle = async |delivery: lapin::Result<lapin::message::Delivery>| {
            let mut client = idle.borrow_mut().pop().expect("a session for each handler");
            let transaction = client.transaction().await?;
            transaction.batch_execute(insert).await?;
            transaction.commit().await?;
            idle.borrow_mut().push(client);
            handled.send_modify(|n| *n += 1);
            Result::<_>::Ok(delivery?.ack(Default::default()).await.map(drop)?)
        };
        deliveries
            .map(handle)
            .buffer_unordered(SESSIONS)
            .try_collect::<()>()
            .await
    };
    let mut count = handled.subscribe();
    tokio::select! {
        failed = work => failed?,
        _ = count.wait_for(|&n| n >= events) => {}
    }
    let rate = events as f64 / started.elapsed().as_secs_f64();
    stack
        .sql
        .run("TRUNCATE postrider.inbox")
        .await
        .map(|()| rate)
}

pub(crate) async fn compare(arena: &mut Arena, options: &Options) -> Result<()> {
    let (events, mut ways, mut consumers) = (
        (16_000.0 * options.scale) as usize,
        [const { Vec::new() }; WAYS.len()],
        [const { Vec::new() }; 2],
    );
    for _ in 0..options.rounds {
        for ((way, _, config), samples) in WAYS.into_iter().zip(&mut ways) {
            samples.push(emit(arena, way, config, events).await?);
        }
        for (with_inbox, rates) in [false, true].into_iter().zip(&mut consumers) {
            rates.push(consume(arena, with_inbox, events).await?);
        }
    }
    println!(
        "\n| Way | Transactions/s | Median ms | WAL bytes per event | Table growth, bytes per event |\n|---|---|---|---|---|"
    );
    for ((_, name, _), samples) in WAYS.iter().zip(ways) {
        let columns = [(0, 0), (1, 2), (2, 0), (3, 0)].map(|(column, decimals)| {
            spread(samples.iter().map(|sample| sample[column]), decimals)
        });
        println!("| {name} | {} |", columns.join(" | "));
    }
    let [without, with] = consumers.map(|rates| spread(rates.iter().copied(), 0));
    println!("\nA consumer handles {with} messages/s with the inbox, and {without} without.");
    Ok(())
}
