//! `postrider dlq import`, which takes consumers' dead letters from the broker.

use futures_util::StreamExt;
use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};
use postrider_testkit::{Amqp, QUEUE, Result, eventually};

use crate::{BILLING, stack};

#[tokio::test]
async fn an_import_takes_a_message_from_the_broker_only_once_it_is_stored() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL")
        .await?;
    stack.configure(
        "[[queue]]\nname = 'billing'\nbindings = [{ exchange = 'outbox', routing_key = '#' }]",
    )?;
    stack.setup().await?;
    stack
        .sql
        .run(
            r#"INSERT INTO outbox (aggregate_id, payload, headers)
            VALUES ('k', '\xff00', '{"n": 1}')"#,
        )
        .await?;
    stack.once().await?;
    let original = stack.amqp.drain(QUEUE).await?.remove(0);
    stack
        .cli(&["dlq", "import", "--queue", "billing"])
        .await?
        .expect(1, &["still there"])?;
    let rejecter = Amqp::connect(&stack.amqp_url).await?;
    rejecter
        .subscribe("billing", 1, false)
        .await?
        .next()
        .await
        .unwrap()?
        .reject(Default::default())
        .await?;
    let is_dead = async || Ok(stack.amqp.depth("billing.dlq").await? == 1);
    eventually("the rejection", is_dead).await?;
    drop(rejecter);

    stack
        .sql
        .run("ALTER TABLE postrider.dead_letters ADD CONSTRAINT refuse CHECK (false)")
        .await?;
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .expect(1, &["refuse"])?;
    eventually("the message to go back", is_dead).await?;
    stack
        .sql
        .run("ALTER TABLE postrider.dead_letters DROP CONSTRAINT refuse")
        .await?;
    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    assert_eq!(stack.letters().await?, ["1:dead:rejected"]);
    assert_eq!(stack.amqp.depth("billing.dlq").await?, 0);
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    let [again] = &stack.amqp.drain("billing").await?[..] else {
        panic!("not one message")
    };
    let essentials = |message: &postrider_testkit::Received| {
        (
            message.body.clone(),
            message.properties.clone().with_headers(Default::default()),
            ["n", "event-key", "event-position"].map(|name| message.header(name)),
        )
    };
    assert_eq!(essentials(again), essentials(&original));
    assert_eq!(stack.amqp.depth(QUEUE).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_publishers_header_does_not_choose_where_an_imported_message_is_replayed() -> Result<()> {
    let stack = stack().await?;
    stack.configure(BILLING)?;
    stack.once().await?;
    let mut headers = FieldTable::default();
    headers.insert(
        "postrider-rejected-by".into(),
        AMQPValue::LongString(QUEUE.into()),
    );
    let properties = BasicProperties::default()
        .with_headers(headers)
        .with_message_id("1".into());
    let channel = stack.amqp.channel().await?;
    channel
        .basic_publish(
            "".into(),
            "billing".into(),
            Default::default(),
            b"{}",
            properties,
        )
        .await?;
    eventually("the message", async || {
        Ok(stack.amqp.depth("billing").await? == 1)
    })
    .await?;
    channel
        .basic_get("billing".into(), Default::default())
        .await?
        .unwrap()
        .reject(Default::default())
        .await?;
    eventually("the rejection", async || {
        Ok(stack.amqp.depth("billing.dlq").await? == 1)
    })
    .await?;

    stack
        .cli(&["dlq", "import", "--queue", "billing.dlq"])
        .await?
        .ok()?;
    stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
    stack.once().await?;
    assert_eq!(
        [
            stack.amqp.depth("billing").await?,
            stack.amqp.depth(QUEUE).await?
        ],
        [1, 0]
    );
    Ok(())
}
