//! What a consumer with the inbox makes of the main queue.

use anyhow::Result;

use crate::{Audit, QUEUE, Received, Sql, Stack};

/// A message's `app_id`, or nothing.
pub fn app_id(message: &Received) -> &str {
    let app_id = message.properties.app_id().as_ref();
    app_id.map_or("", |id| id.as_str())
}

/// The messages that arrived, by what the inbox said of them.
pub struct Consumed {
    /// Those that it let through, in their order.
    pub handled: Vec<Received>,
    /// How many it knew already.
    pub dropped: usize,
}

impl Consumed {
    /// Empties the queue into a new inbox, in a database of its own.
    pub async fn from(stack: &Stack) -> Result<Self> {
        let url = stack.postgres.url() + "_consumer";
        stack.sql.run("CREATE DATABASE postgres_consumer").await?;
        let setup = ["setup", "--inbox", "--postgres", &url];
        stack.cli(&setup).await?.ok()?;
        let messages = stack.amqp.drain(QUEUE).await?;
        let sources: Vec<&str> = messages.iter().map(app_id).collect();
        let ids: Vec<&str> = messages.iter().map(Received::id).collect();
        let claim = "SELECT postrider.inbox_claim('billing', source, id) AS is_first
            FROM unnest($1::text[], $2::text[]) AS message(source, id)";
        let claims = Sql::connect(&url)
            .await?
            .query(claim, &[&sources, &ids])
            .await?;
        let mut consumed = Self {
            handled: Vec::new(),
            dropped: 0,
        };
        for (message, claim) in messages.into_iter().zip(claims) {
            if claim.get("is_first") {
                consumed.handled.push(message);
            } else {
                consumed.dropped += 1;
            }
        }
        Ok(consumed)
    }

    /// Compares what was handled with the whole outbox.
    pub async fn audit(&self, stack: &Stack) -> Result<Audit> {
        Ok(stack.expected("true").await?.audit(&self.handled))
    }

    /// The bodies of what was handled.
    pub fn bodies(&self) -> Vec<&str> {
        self.handled.iter().map(Received::text).collect()
    }
}
