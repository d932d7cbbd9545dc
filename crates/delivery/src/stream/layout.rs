//! Which streams there are, which node leads each, and the publishers declared on them.

use std::{collections::HashMap, time::Duration};

use postrider_event::{Fault, FaultKind, Publish, Result};
use rabbitmq_stream_protocol::ResponseCode;

use super::{
    client::{Address, Client},
    codec::unexpected_answer,
    partition::{partition_of, publisher_name},
    publisher::Publisher,
};
use crate::{connect::Connected, node::Node, settings::Settings};

const LEADER_TIMEOUT: Duration = Duration::from_secs(2);
/// The connection to a node from the config, through which the others are found.
const FIRST_CONNECTION: usize = 0;

/// Names a publisher within a session.
#[derive(Clone, Copy)]
pub(super) struct PublisherId {
    pub connection: usize,
    /// Its id on that connection.
    pub id: u8,
}

/// A stream, or one partition of a super stream.
struct Stream {
    name: String,
    /// The publisher for replays, which must not be dropped as repeats.
    unnamed: PublisherId,
    /// The publisher for each route's live events, by route, for the routes that lead here.
    named: Vec<Option<PublisherId>>,
}

/// Where a message goes.
pub(super) struct Target {
    pub stream: usize,
    pub publisher: PublisherId,
}

pub(super) struct Layout {
    streams: Vec<Stream>,
    /// For each route, its partitions among `streams`.
    routes: Vec<Vec<usize>>,
    /// By connection and id.
    publishers: Vec<Vec<Publisher>>,
}

impl Layout {
    pub(super) fn target(&self, route: usize, publish: &Publish) -> Target {
        let partitions = &self.routes[route];
        let stream = partitions[partition_of(&publish.message, partitions.len())];
        let Stream { named, unnamed, .. } = &self.streams[stream];
        let publisher = match named[route] {
            Some(named) if publish.sequence.is_some() => named,
            _ => *unnamed,
        };
        Target { stream, publisher }
    }

    pub(super) fn publisher(&mut self, publisher: PublisherId) -> Option<&mut Publisher> {
        self.publishers[publisher.connection].get_mut(usize::from(publisher.id))
    }

    pub(super) fn publishers(&mut self) -> impl Iterator<Item = &mut Publisher> {
        self.publishers.iter_mut().flatten()
    }
}

/// All that a session sets up before it publishes.
pub(super) struct Discovery {
    pub layout: Layout,
    /// By connection.
    pub clients: Vec<Client>,
    /// The highest publishing id that any stream has from this producer. None if one won't tell.
    pub highest_id: Option<u64>,
    /// The connection that serves each leader.
    leaders: HashMap<Address, usize>,
}

impl Discovery {
    /// Creates the streams that are absent, connects to their leaders, and declares publishers.
    pub(super) async fn run(
        settings: &Settings,
        producer: &str,
        first_node: usize,
    ) -> Result<Self> {
        let Connected {
            connection: mut first,
            node,
        } = Client::connect_any(settings, first_node).await?;
        let mut partitions_by_route = Vec::new();
        for route in &settings.streams {
            partitions_by_route.push(first.find_or_create(route).await?);
        }
        let mut names = partitions_by_route.concat();
        names.sort();
        names.dedup();
        let metadata = first.metadata(names).await?;

        let mut discovery = Self::new(first);
        for stream in metadata.stream_metadata {
            let name = stream.stream_name;
            let mut brokers = metadata.brokers.iter();
            let leader = brokers.find(|broker| broker.reference == stream.leader_reference);
            let Some(leader) = leader.filter(|_| stream.code == ResponseCode::Ok) else {
                let what = format!("stream {name:?} has no leader");
                return Err(Fault::new(FaultKind::Pushback, what));
            };
            let leader = Address {
                host: leader.host.clone(),
                port: leader.port,
            };
            let connection = discovery.connection_to(leader, node, settings).await;
            discovery
                .add_stream(name, connection, producer, &partitions_by_route)
                .await?;
        }
        for partitions in &partitions_by_route {
            discovery.add_route(partitions)?;
        }
        Ok(discovery)
    }

    fn new(first: Client) -> Self {
        Self {
            layout: Layout {
                streams: Vec::new(),
                routes: Vec::new(),
                publishers: vec![Vec::new()],
            },
            leaders: HashMap::from([(first.advertised.clone(), FIRST_CONNECTION)]),
            clients: vec![first],
            highest_id: Some(0),
        }
    }

    /// Connects to a leader once, with the login and TLS settings of `known`.
    async fn connection_to(&mut self, leader: Address, known: &Node, settings: &Settings) -> usize {
        if let Some(&connection) = self.leaders.get(&leader) {
            return connection;
        }
        let mut node = known.clone();
        node.uri.authority.host = leader.host.clone();
        node.uri.authority.port = leader.port as u16;
        let connecting = Client::connect(&node, settings.stream_frame_max);
        let connection = match tokio::time::timeout(LEADER_TIMEOUT, connecting).await {
            Ok(Ok(client)) => {
                self.clients.push(client);
                self.layout.publishers.push(Vec::new());
                self.clients.len() - 1
            }
            // Behind a load balancer the leader can't be reached, and any node passes messages on.
            _ => FIRST_CONNECTION,
        };
        self.leaders.insert(leader, connection);
        connection
    }

    async fn add_stream(
        &mut self,
        stream: String,
        connection: usize,
        producer: &str,
        partitions_by_route: &[Vec<String>],
    ) -> Result<()> {
        let mut named = vec![None; partitions_by_route.len()];
        for (route, partitions) in partitions_by_route.iter().enumerate() {
            if !partitions.contains(&stream) {
                continue;
            }
            let name = publisher_name(producer, route, partitions);
            let client = &mut self.clients[connection];
            let last_id = client.last_publishing_id(&name, &stream).await?;
            self.highest_id = match (self.highest_id, last_id) {
                (Some(highest), Some(last)) => Some(highest.max(last)),
                _ => None,
            };
            named[route] = Some(self.add_publisher(connection, Some(name), &stream).await?);
        }
        let unnamed = self.add_publisher(connection, None, &stream).await?;
        self.layout.streams.push(Stream {
            name: stream,
            unnamed,
            named,
        });
        Ok(())
    }

    async fn add_publisher(
        &mut self,
        connection: usize,
        name: Option<String>,
        stream: &str,
    ) -> Result<PublisherId> {
        let declared = &mut self.layout.publishers[connection];
        // A connection has 256 ids, and each stream takes at least two.
        let Ok(id) = u8::try_from(declared.len()) else {
            let what = "one node leads more than 128 of the relay's streams and partitions";
            let fix = "Use fewer, or split them between relays.";
            return Err(Fault::new(FaultKind::Config, what).with_fix(fix));
        };
        let client = &mut self.clients[connection];
        client.declare_publisher(id, name, stream).await?;
        declared.push(Publisher::new());
        Ok(PublisherId { connection, id })
    }

    fn add_route(&mut self, partitions: &[String]) -> Result<()> {
        let mut indexes = Vec::new();
        for name in partitions {
            let mut streams = self.layout.streams.iter();
            let index = streams.position(|stream| stream.name == *name);
            indexes.push(index.ok_or_else(unexpected_answer)?);
        }
        self.layout.routes.push(indexes);
        Ok(())
    }
}
