//! What a consumer with the inbox makes of the main queue.

use postrider_testkit::{Audit, QUEUE, Received, Result, Sql, Stack};

pub(crate) fn app_id(message: &Received) -> &str {
    let app_id = message.properties.app_id().as_ref();
    app_id.map_or("", |id| id.as_str())
}

/// The messages that arrived, by what the inbox said of them.
pub(crate) struct Consumed {
    pub handled: Vec<Received>,
    pub dropped: usize,
}

impl Consumed {
    /// Empties the queue into a new inbox, in a database of its own.
    pub(crate) async fn from(stack: &Stack) -> Result<Self> {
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
    pub(crate) async fn audit(&self, stack: &Stack) -> Result<Audit> {
        Ok(stack.expected("true").await?.audit(&self.handled))
    }

    /// The bodies of what was handled.
    pub(crate) fn bodies(&self) -> Vec<&str> {
        self.handled.iter().map(Received::text).collect()
    }
}
