//! Proves that an API belongs to the broker and virtual host that the relay publishes to.
//!
//! Two brokers can have the same cluster name, users and queues. But only one of them has our own
//! AMQP connection, the *witness*, which stays open so that each reading can look for it.
//!
//! The broker names a connection after its two addresses, and lists that name at once. Behind a
//! proxy or NAT it sees other addresses than we do. Then the witness is found by the random name
//! that we gave it, which only the broker's statistics show, and a few seconds late.

use std::{
    sync::OnceLock,
    time::{Duration, Instant},
};

use postrider_delivery::{Broker, Node};
use postrider_event::Result;
use serde::Deserialize;

use crate::api::{Batch, encoded};

/// By default the broker collects statistics every five seconds.
const PATIENCE: Duration = Duration::from_secs(7);

/// An idle AMQP connection.
pub(crate) struct Witness {
    pub broker: Broker,
    token: String,
    opened: Instant,
    /// The broker's name for it, once that has been seen.
    listed_as: OnceLock<String>,
}

#[derive(Deserialize)]
struct Page {
    items: Vec<Connection>,
}

#[derive(Deserialize)]
struct Connection {
    name: String,
    #[serde(default)]
    vhost: String,
    #[serde(default)]
    client_properties: ClientProperties,
}

#[derive(Default, Deserialize)]
struct ClientProperties {
    #[serde(default)]
    connection_name: serde_json::Value,
}

impl Witness {
    pub(crate) async fn open(nodes: &[Node]) -> Result<Self> {
        let token = format!("postrider witness {}", uuid::Uuid::now_v7());
        Ok(Self {
            broker: Broker::connect_as(nodes, &token).await?,
            token,
            opened: Instant::now(),
            listed_as: OnceLock::new(),
        })
    }

    /// Whether the API lists it now.
    pub(crate) fn is_listed(&self, batch: &Batch) -> Result<bool> {
        if let Some(name) = self.listed_as.get() {
            return lists(batch, name);
        }
        let found = match self.broker.addresses() {
            Some(name) if lists(batch, &name)? => Some(name),
            _ => self.find_by_token(batch)?,
        };
        if let Some(name) = found {
            // Another reading may have been first, and has then found the same name.
            let _ = self.listed_as.set(name);
        }
        Ok(self.was_listed())
    }

    fn find_by_token(&self, batch: &Batch) -> Result<Option<String>> {
        let path = "connections?columns=name,vhost,client_properties";
        let connections: Vec<Connection> = batch.get(path)?;
        let own = connections.into_iter().find(|connection| {
            connection.vhost == batch.vhost()
                && connection.client_properties.connection_name == *self.token
        });
        Ok(own.map(|connection| connection.name))
    }

    /// Whether the API has ever listed it.
    pub(crate) fn was_listed(&self) -> bool {
        self.listed_as.get().is_some()
    }

    /// Whether the right API would list it by now.
    pub(crate) fn is_overdue(&self) -> bool {
        self.opened.elapsed() > PATIENCE
    }
}

/// It filters the list, because asking for a connection that does not exist gives status 500.
fn lists(batch: &Batch, name: &str) -> Result<bool> {
    let filter = encoded(name);
    let page: Page = batch.get(&format!(
        "connections?disable_stats=true&page=1&name={filter}"
    ))?;
    let is_own = |listed: &Connection| listed.name == name && listed.vhost == batch.vhost();
    Ok(page.items.iter().any(is_own))
}
