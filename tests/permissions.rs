//! The broker's permissions: what `setup` prints, and what `check` finds.

use futures_util::StreamExt;
use postrider_testkit::{Amqp, QUEUE, RabbitMq, Result, Stack, eventually};
use serde_json::{Value, json};

use crate::stack;

/// A config with every kind of thing that the relay declares or publishes to.
fn every_feature(broker: &RabbitMq) -> Result<String> {
    let mut config = format!(
        "[rabbitmq]\nmanagement_url = '{}'\n\
        [[route]]\nexchange = 'shop (é)'\ncontinue = true\n\
        [[route]]\nexchange = 'amq.fanout'\ncontinue = true\nunroutable = 'drop'\n\
        [[route]]\nstream = 'all'\ncontinue = true\n\
        [[queue]]\nname = 'billing'\n\
        bindings = [{{ exchange = 'shop (é)', routing_key = '#' }}, {{ exchange = 'side' }}]\n\
        [[queue]]\nname = 'audit'\narguments = {{ x-dead-letter-exchange = 'lost' }}\n",
        broker.management_url()
    );
    if has_super_streams(broker)? {
        config += "[[route]]\nsuper_stream = 'parts'\npartitions = 2\ncontinue = true\n";
    }
    Ok(config + "[[route]]\nexchange = \"out{{ 'box' if id }}\"")
}

fn has_super_streams(broker: &RabbitMq) -> Result<bool> {
    let overview: Value = broker.manage("GET", "overview", &json!({}))?.parse()?;
    Ok(overview["rabbitmq_version"].as_str() >= Some("4"))
}

/// Makes the relay's user one with these permissions.
fn grant(stack: &mut Stack, broker: &RabbitMq, permissions: &Value) -> Result<()> {
    let expressions =
        ["configure", "write", "read"].map(|kind| permissions[kind].as_str().unwrap());
    stack.amqp_url = broker.add_user(&stack.vhost, expressions)?;
    let stream_url = stack
        .amqp_url
        .replace("amqp:", "rabbitmq-stream:")
        .replace(&broker.port.to_string(), &broker.stream_port.to_string());
    let section = format!("[rabbitmq]\nstream_url = '{stream_url}'");
    stack.configure(&every_feature(broker)?.replace("[rabbitmq]", &section))
}

async fn printed_permissions(stack: &Stack, broker: &RabbitMq) -> Result<Value> {
    stack.configure(&every_feature(broker)?)?;
    stack
        .cli(&["setup", "--print-permissions", "--json"])
        .await?
        .json()
}

fn objects(stack: &Stack, broker: &RabbitMq) -> Result<Vec<String>> {
    let list = |kind| {
        let path = format!(
            "{kind}/{}?disable_stats=true&columns=name,destination",
            stack.vhost
        );
        broker.manage("GET", &path, &json!({}))
    };
    ["queues", "exchanges", "bindings"]
        .into_iter()
        .map(list)
        .collect()
}

#[tokio::test]
async fn every_feature_works_with_exactly_the_printed_permissions() -> Result<()> {
    let mut stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    let admin_url = stack.amqp_url.clone();
    let permissions = printed_permissions(&stack, broker).await?;
    grant(&mut stack, broker, &permissions)?;
    let command = format!(
        "rabbitmqctl set_permissions -p {0} user-of-{0} '^(",
        stack.vhost
    );
    let printed = stack.cli(&["setup", "--print-permissions"]).await?;
    printed.expect(0, &[&command, "set_user_tags"])?;
    let allowed = ["the broker allows what this config needs"];
    stack.cli(&["check"]).await?.expect(0, &allowed)?;

    let relay = stack.relay().await?;
    stack.insert(1, 1).await?;
    let rejecter = Amqp::connect(&admin_url).await?;
    let delivery = rejecter.subscribe("billing", 1, false).await?.next().await;
    delivery.unwrap()?.reject(Default::default()).await?;
    let rejects = r#"postrider_queue_messages{queue="billing.dlq",role="dead_letter"}"#;
    eventually(rejects, async || Ok(relay.metric(rejects)? == 1.0)).await?;
    drop(rejecter);
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.cli(&["backfill", "--where", "true"]).await?.ok()?;
    let explained = stack.cli(&["explain", "--id", "1"]).await?;
    explained.expect(0, &["billing"])?;
    stack.cli(&["check"]).await?.expect(0, &allowed)?;

    assert_eq!(stack.letters().await?.len(), 0);
    assert_eq!(stack.amqp.drain(QUEUE).await?.len(), 2);
    assert_eq!(stack.amqp.drain("billing").await?.len(), 2);
    assert_eq!(stack.amqp.read_stream("all").await?.len(), 2);
    assert!(!relay.terminate().await?.contains("WARN"));
    Ok(())
}

#[tokio::test]
async fn check_notices_each_missing_permission_and_changes_nothing() -> Result<()> {
    let mut stack = stack().await?;
    let broker = RabbitMq::shared().await?;
    stack.amqp.bind(QUEUE, "outbox", "#").await?;
    let fanout = format!("bindings/{}/e/amq.fanout/q/{QUEUE}", stack.vhost);
    broker.manage("POST", &fanout, &json!({}))?;
    let before = objects(&stack, broker)?;
    let least = printed_permissions(&stack, broker).await?;
    grant(&mut stack, broker, &least)?;
    stack.cli(&["check"]).await?.ok()?;
    // The relay runs without these. They are for `dlq import`, templates and dropping repeats.
    let optional = [
        r"read billing\.dlq",
        "write out.*",
        "read all",
        "read parts-[0-9]+",
    ];
    let mut tried = 0;
    for kind in ["configure", "write", "read"] {
        let expression = least[kind].as_str().unwrap();
        let names: Vec<_> = expression[2..expression.len() - 2].split('|').collect();
        for left_out in &names {
            if optional.contains(&&*format!("{kind} {left_out}")) {
                continue;
            }
            let others: Vec<_> = names
                .iter()
                .copied()
                .filter(|name| name != left_out)
                .collect();
            let mut fewer = least.clone();
            fewer[kind] = format!("^({})$", others.join("|")).into();
            grant(&mut stack, broker, &fewer)?;
            let outcome = stack
                .cli(&["check"])
                .await?
                .expect(78, &["--print-permissions"]);
            outcome.map_err(|error| error.context(format!("without {kind} {left_out}")))?;
            tried += 1;
        }
    }
    assert!(tried >= 16, "{least}");
    assert_eq!(objects(&stack, broker)?, before);
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    Ok(())
}
