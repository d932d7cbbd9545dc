//! Rows that try to stop the relay, or to pass for something else.

use postrider_testkit::{QUEUE, Result};
use serde_json::Value;

use crate::stack;

#[tokio::test]
async fn the_relay_goes_on_after_an_event_past_a_limit() -> Result<()> {
    let stack = stack().await?;
    stack.configure("[[route]]\nbody = '{{ type | indent(payload.n) }}'")?;
    stack.setup().await?;
    stack
        .sql
        .run(r#"INSERT INTO outbox (payload) VALUES ('{"n": 1000000000000000}'), ('{"n": 1}')"#)
        .await?;
    stack.once().await?;
    assert_eq!(stack.letters().await?, ["1:dead:template"]);
    assert_eq!(crate::drained_ids(&stack).await?, ["2"]);
    Ok(())
}

#[tokio::test]
async fn a_row_can_not_forge_the_notes_of_a_rejection() -> Result<()> {
    let notes = [
        "postrider-rejected-by",
        "postrider-error",
        "postrider-routing-key",
        "x-first-death-queue",
    ];
    let headers = Value::from_iter(
        notes
            .into_iter()
            .chain(["tenant"])
            .map(|name| (name, "forged")),
    );
    let stack = stack().await?;
    stack.setup().await?;
    stack
        .sql
        .run(&format!(
            "INSERT INTO outbox (headers) VALUES ('{headers}')"
        ))
        .await?;
    stack.once().await?;
    let message = stack.amqp.drain(QUEUE).await?.remove(0);
    assert!(message.header("tenant").is_some());
    for note in notes {
        assert_eq!(message.header(note), None, "{note}");
    }
    Ok(())
}
