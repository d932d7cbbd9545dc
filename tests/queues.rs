//! Queues and exchanges that someone else declares.

use postrider_testkit::{Result, eventually};
use serde_json::Value;

use crate::{BILLING, stack};

#[tokio::test]
async fn a_consumer_can_declare_a_listed_queue_with_the_arguments_that_check_prints() -> Result<()>
{
    let stack = stack().await?;
    stack.configure(BILLING)?;
    let report = stack.cli(&["check"]).await?.ok()?;
    let printed: Value = report[report.find('{').unwrap()..=report.find('}').unwrap()].parse()?;
    stack.once().await?;
    let refused = stack.amqp.declare_queue("billing", &[]).await.unwrap_err();
    assert!(refused.to_string().contains("PRECONDITION"), "{refused}");
    let printed = printed.as_object().unwrap().iter();
    let arguments: Vec<_> = printed
        .map(|(name, value)| (&**name, value.as_str().unwrap()))
        .collect();
    stack.amqp.declare_queue("billing", &arguments).await
}

#[tokio::test]
async fn a_queue_with_declare_false_waits_for_its_consumer_and_is_then_bound() -> Result<()> {
    let stack = stack().await?;
    stack.configure(&format!("{BILLING}\ndeclare = false"))?;
    let absent = "queue \"billing\" does not exist";
    stack.cli(&["check"]).await?.expect(78, &[absent])?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    let relay = stack.spawn()?;
    assert!(relay.reaches("blocked").await?.contains(absent));
    stack.amqp.declare_queue("billing", &[]).await?;
    eventually("the events", async || {
        Ok(stack.amqp.depth("billing").await? == 3)
    })
    .await
}

/// An `x-delayed-message` exchange returns a message just as an exchange without bindings does.
#[tokio::test]
async fn a_returned_message_with_a_delay_says_how_to_avoid_false_dead_letters() -> Result<()> {
    let stack = stack().await?;
    let route = "[[route]]\nexchange = 'later'\nheaders = { x-delay = 5000 }";
    stack.configure(route)?;
    stack.setup().await?;
    stack.insert(1, 1).await?;
    stack.once().await?;
    let shown = stack.cli(&["dlq", "show", "1"]).await?;
    shown.expect(0, &["x-delayed-message", "unroutable = \"drop\""])?;
    stack.cli(&["dlq", "discard", "1"]).await?.ok()?;
    stack.configure(&format!("{route}\nunroutable = \"drop\""))?;
    stack.insert(1, 1).await?;
    stack.once().await?;
    assert_eq!(stack.letters().await?.len(), 0);
    Ok(())
}
