//! Dead letters and checkpoints recognise their routes after the config has changed.

use postrider_testkit::{Result, Stack};

use crate::{CLEAN, drained_ids, stack};

const TO_SECOND: &str = "[[route]]\nexchange = 'second'\ncontinue = true\n";
const TO_ORDERS: &str = "[[route]]\ncontinue = true\n";

async fn ids_in(stack: &Stack, queue: &str) -> Result<Vec<String>> {
    Ok(stack
        .amqp
        .drain(queue)
        .await?
        .iter()
        .map(|message| message.id().to_owned())
        .collect())
}

#[tokio::test]
async fn a_replay_reaches_its_own_queue_and_no_other_after_routes_are_added_swapped_or_named()
-> Result<()> {
    let never = "[[route]]\nwhen = 'false'\nrouting_key = 'other'\n";
    let configs = [
        [never, TO_SECOND, TO_ORDERS].concat(),
        [TO_ORDERS, TO_SECOND].concat(),
        format!("{TO_SECOND}name = 'route-2'\n{TO_ORDERS}name = 'route-1'"),
        format!("{TO_SECOND}{TO_ORDERS}headers = {{ edited = true }}"),
    ];
    let stack = stack().await?;
    stack.setup().await?;
    for (config, id) in configs.iter().zip(1..) {
        stack.configure(&[TO_SECOND, TO_ORDERS].concat())?;
        stack.insert(1, 1).await?;
        stack.once().await?;
        assert_eq!(drained_ids(&stack).await?, [id.to_string()]);

        stack.configure(config)?;
        stack.amqp.declare_queue("late", &[]).await?;
        stack.amqp.bind("late", "second", "#").await?;
        stack.cli(&["dlq", "replay", "--all"]).await?.ok()?;
        stack.once().await?;
        assert_eq!(ids_in(&stack, "late").await?, [id.to_string()], "{config}");
        assert_eq!(drained_ids(&stack).await?, [""; 0], "{config}");
        stack
            .amqp
            .channel()
            .await?
            .queue_delete("late".into(), Default::default())
            .await?;
    }
    Ok(())
}

/// `first` and `second` are further lines for the two routes.
async fn blocked_route_keeps_its_events(first: &str, second: &str) -> Result<()> {
    let stack = stack().await?;
    stack
        .amqp
        .declare_queue(
            "full",
            &[("x-max-length", "0"), ("x-overflow", "reject-publish")],
        )
        .await?;
    stack.amqp.bind("full", "second", "#").await?;
    stack.configure(&[TO_ORDERS, first, TO_SECOND, second].concat())?;
    let relay = stack.relay().await?;
    stack.insert(20, 20).await?;
    relay.publishes(20).await?;
    relay.terminate().await?;

    stack
        .amqp
        .channel()
        .await?
        .queue_delete("full".into(), Default::default())
        .await?;
    stack.amqp.declare_queue("roomy", &[]).await?;
    stack.amqp.bind("roomy", "second", "#").await?;
    // The route that is left takes the deleted one's name.
    stack.configure(&[TO_SECOND, first].concat())?;
    stack.once().await?;
    assert_eq!(
        stack
            .expected("true")
            .await?
            .audit(&stack.amqp.drain("roomy").await?),
        CLEAN
    );
    Ok(())
}

#[tokio::test]
async fn deleting_a_route_while_another_is_blocked_settles_none_of_the_others_events() -> Result<()>
{
    blocked_route_keeps_its_events("", "").await
}

#[tokio::test]
async fn deleting_a_named_route_while_another_is_blocked_settles_none_of_the_others_events()
-> Result<()> {
    blocked_route_keeps_its_events("name = 'a'\n", "name = 'b'\n").await
}
