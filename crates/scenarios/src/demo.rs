//! A shop that writes orders, the relay, and a consumer that bills them.

use std::{path::Path, time::Duration};

use anyhow::Result;
use postrider_client::{Consumer, Event};
use postrider_testkit::{Prometheus, RabbitMq, Sql, Stack, install};

const CONFIG: &str = r#"
[[outbox]]
after_publish = "delete"

[[queue]]
name = "billing"
bindings = [{ exchange = "outbox", routing_key = "order.*" }]
"#;

/// The tests' outbox goes, so that `postrider setup` creates the table that the client writes to.
const SCHEMA: &str = "DROP TABLE outbox;
    CREATE TABLE orders (id bigint PRIMARY KEY, paid boolean);
    CREATE TABLE ledger (order_id text, event text)";

pub(crate) async fn run(binary: &Path, seconds: Option<u64>) -> Result<()> {
    tokio::select! {
        outcome = show(binary, seconds) => outcome?,
        interrupted = tokio::signal::ctrl_c() => interrupted?,
    }
    println!("Stopped the servers and removed their files.");
    Ok(())
}

async fn show(binary: &Path, seconds: Option<u64>) -> Result<()> {
    println!("Starting a private Postgres and RabbitMQ...");
    let broker = RabbitMq::start(RabbitMq::WITH_STATISTICS).await?;
    let stack = Stack::start(binary, &broker, "", &[]).await?;
    stack.sql.run(SCHEMA).await?;
    stack
        .amqp
        .channel()
        .await?
        .queue_delete(postrider_testkit::QUEUE.into(), Default::default())
        .await?;
    let management_url = broker.management_url();
    stack.configure(&format!(
        "[rabbitmq]\nmanagement_url = {management_url:?}\n{CONFIG}"
    ))?;
    stack.setup().await?;
    let relay = stack.relay().await?;
    println!(
        "\n  Status page  http://127.0.0.1:{0}/\n  Metrics      http://127.0.0.1:{0}/metrics",
        relay.port
    );
    let prometheus = install::installed("prometheus")
        .map(|program| Prometheus::start(&program, relay.port))
        .transpose()?;
    if let Some(prometheus) = &prometheus {
        println!("  Prometheus   http://127.0.0.1:{}/", prometheus.port);
    }
    println!(
        "  Postgres     {}\n  RabbitMQ     {}\n  Management   {management_url}/\n\nPress Ctrl-C to stop.\n",
        stack.postgres_url, stack.amqp_url
    );

    let time_up = async {
        match seconds {
            Some(seconds) => tokio::time::sleep(Duration::from_secs(seconds)).await,
            None => std::future::pending().await,
        }
    };
    tokio::select! {
        failed = shop(&stack.postgres_url) => failed?,
        failed = billing(&stack) => failed?,
        () = time_up => {}
    }
    println!("\nThe relay delivered {} events.", relay.published()?);
    relay.terminate().await?;
    Ok(())
}

/// Each change to an order commits together with its event.
async fn shop(url: &str) -> Result<()> {
    let mut client = Sql::client(url).await?;
    for id in 1_i64.. {
        let total = fastrand::i64(5..200);
        let steps = [
            ("OrderPlaced", "INSERT INTO orders VALUES ($1, false)"),
            ("OrderPaid", "UPDATE orders SET paid = true WHERE id = $1"),
        ];
        for (kind, change) in steps {
            let transaction = client.transaction().await?;
            transaction.execute(change, &[&id]).await?;
            Event::new("order", kind, serde_json::json!({ "total": total }))
                .key(id)
                .insert(&transaction, "outbox")
                .await?;
            transaction.commit().await?;
            tokio::time::sleep(Duration::from_millis(fastrand::u64(100..500))).await;
        }
    }
    Ok(())
}

/// The inbox makes each event take effect once, however often it arrives.
async fn billing(stack: &Stack) -> Result<()> {
    let consumer = Consumer::new(&stack.amqp_url, "billing")?;
    let run = consumer.run(
        async || Sql::client(&stack.postgres_url).await,
        async |transaction, event| {
            transaction
                .execute(
                    "INSERT INTO ledger VALUES ($1, $2)",
                    &[&event.key(), &event.kind()],
                )
                .await?;
            println!(
                "billing got {:12} order {:4} {}",
                event.kind(),
                event.key().unwrap_or_default(),
                String::from_utf8_lossy(event.body())
            );
            Ok(())
        },
    );
    let Err(fault) = run.await;
    Err(fault.into())
}
