//! Which streams there are, which node leads each, and the publishers declared on them.

use std::{collections::HashMap, time::Duration};

use postrider_event::{Fault, KEY_HEADER, Message, Result};
use rabbitmq_stream_protocol::{
    ResponseCode, ResponseKind,
    commands::{
        create_stream::CreateStreamCommand,
        create_super_stream::CreateSuperStreamCommand,
        declare_publisher::DeclarePublisherCommand,
        metadata::MetadataCommand,
        query_publisher_sequence::{QueryPublisherRequest, QueryPublisherResponse},
        superstream_partitions::SuperStreamPartitionsRequest,
    },
};
use tokio::sync::mpsc;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    client::{Client, Connection, unexpected},
    publisher::Publisher,
};
use crate::{Settings, StreamRoute};

/// The seed with which RabbitMQ's own clients hash a routing key to a partition.
const PARTITION_SEED: u32 = 104_729;
const LEADER_TIMEOUT: Duration = Duration::from_secs(2);

/// A stream, or one partition of a super stream.
struct Stream {
    name: String,
    connection: usize,
    unnamed: u8,
    /// Each route that publishes to it, with its named publisher.
    named: Vec<(usize, u8)>,
}

pub(super) struct Layout {
    pub connections: Vec<Connection>,
    pub responses: mpsc::UnboundedReceiver<(usize, Result<ResponseKind>)>,
    pub frame_max: usize,
    /// The highest publishing id that any of the streams remembered of this producer, if all would tell.
    pub highest_id: Option<u64>,
    streams: Vec<Stream>,
    /// For each route, its partitions among `streams`.
    routes: Vec<Vec<usize>>,
    /// By connection and id.
    publishers: Vec<Vec<Publisher>>,
}

fn refused(doing: &str, code: &ResponseCode) -> Fault {
    let what = format!("RabbitMQ answered {code:?} when asked to {doing}");
    match code {
        ResponseCode::AccessRefused => Fault::setup(
            what,
            "Grant the user that permission with `rabbitmqctl set_permissions`.",
        ),
        ResponseCode::PreconditionFailed => Fault::setup(
            what,
            "Check that no queue or exchange of another kind has that name.",
        ),
        _ => Fault::transient(what),
    }
}

impl Layout {
    pub(super) async fn discover(
        settings: &Settings,
        producer: &str,
        first_node: usize,
    ) -> Result<Self> {
        let crate::connect::Connected {
            connection: mut seed,
            node: seed_node,
        } = Client::connect_any(settings, first_node).await?;
        let mut partitions = Vec::new();
        for route in &settings.streams {
            partitions.push(find_or_create(&mut seed, route).await?);
        }
        let mut names = partitions.concat();
        names.sort();
        names.dedup();
        let ResponseKind::Metadata(metadata) =
            seed.ask(|id| MetadataCommand::new(id, names)).await?
        else {
            return Err(unexpected());
        };

        let mut reached = HashMap::from([(seed.advertised.clone(), 0)]);
        let (mut clients, mut publishers, mut streams) = (vec![seed], vec![Vec::new()], Vec::new());
        let mut highest_id = Some(0);
        for stream in metadata.stream_metadata {
            let leader = metadata.brokers.iter().find(|broker| {
                broker.reference == stream.leader_reference && stream.code == ResponseCode::Ok
            });
            let leader = leader.ok_or_else(|| {
                Fault::transient(format!("stream {:?} has no leader", stream.stream_name))
            })?;
            let address = (leader.host.clone(), leader.port);
            if !reached.contains_key(&address) {
                let mut node = seed_node.clone();
                (node.uri.authority.host, node.uri.authority.port) =
                    (leader.host.clone(), leader.port as u16);
                // Behind a load balancer the leader can't be reached, and any node passes messages on.
                let direct = tokio::time::timeout(
                    LEADER_TIMEOUT,
                    Client::connect(&node, settings.stream_frame_max),
                )
                .await;
                reached.insert(
                    address.clone(),
                    if matches!(direct, Ok(Ok(_))) {
                        clients.len()
                    } else {
                        0
                    },
                );
                clients.extend(direct.into_iter().flatten());
                publishers.resize_with(clients.len(), Vec::new);
            }
            let (name, connection) = (stream.stream_name, reached[&address]);
            let (client, declared) = (&mut clients[connection], &mut publishers[connection]);
            let mut named = Vec::new();
            for (route, partitions) in partitions
                .iter()
                .enumerate()
                .filter(|(_, partitions)| partitions.contains(&name))
            {
                // With other partitions a key goes elsewhere, where its id would look like a repeat.
                let producer = format!(
                    "{producer}/{route}/{:08x}",
                    xxh3_64(partitions.join("\0").as_bytes()) as u32
                );
                let last = last_id(client, &producer, &name).await?;
                highest_id = highest_id
                    .zip(last)
                    .map(|(highest, last)| last.max(highest));
                named.push((
                    route,
                    declare(client, declared, Some(producer), &name).await?,
                ));
            }
            streams.push(Stream {
                unnamed: declare(client, declared, None, &name).await?,
                name,
                connection,
                named,
            });
        }
        let place = |name: &String| {
            streams
                .iter()
                .position(|stream| stream.name == *name)
                .ok_or_else(unexpected)
        };
        let routes = partitions
            .iter()
            .map(|names| names.iter().map(place).collect())
            .collect::<Result<_>>()?;
        let (send, responses) = mpsc::unbounded_channel();
        let connections = clients
            .into_iter()
            .enumerate()
            .map(|(number, client)| client.into_connection(number, &send))
            .collect();
        Ok(Self {
            connections,
            responses,
            frame_max: settings.stream_frame_max as usize,
            highest_id,
            streams,
            routes,
            publishers,
        })
    }

    /// The stream that a route's message goes to.
    pub(super) fn choose(&self, route: usize, message: &Message) -> usize {
        match &self.routes[route][..] {
            [only] => *only,
            partitions => {
                let mut key = message
                    .header(KEY_HEADER)
                    .unwrap_or(&message.properties.message_id)
                    .as_bytes();
                partitions[murmur3::murmur3_32(&mut key, PARTITION_SEED).unwrap_or_default()
                    as usize
                    % partitions.len()]
            }
        }
    }

    /// The connection and publisher for a route's messages to one of its streams.
    pub(super) fn publisher_for(
        &mut self,
        stream: usize,
        route: usize,
        named: bool,
    ) -> (usize, &mut Publisher) {
        let stream = &self.streams[stream];
        let id = stream
            .named
            .iter()
            .find(|(owner, _)| named && *owner == route)
            .map_or(stream.unnamed, |(_, id)| *id);
        (
            stream.connection,
            &mut self.publishers[stream.connection][usize::from(id)],
        )
    }

    pub(super) fn publishers(&mut self) -> impl Iterator<Item = &mut Publisher> {
        self.publishers.iter_mut().flatten()
    }

    pub(super) fn publisher(&mut self, connection: usize, id: u8) -> Result<&mut Publisher> {
        self.publishers[connection]
            .get_mut(usize::from(id))
            .ok_or_else(unexpected)
    }
}

async fn declare(
    client: &mut Client,
    declared: &mut Vec<Publisher>,
    producer: Option<String>,
    stream: &str,
) -> Result<u8> {
    let too_many = |_| {
        Fault::setup(
            "one node leads more than 128 of the relay's streams and partitions",
            "Use fewer, or split them between relays.",
        )
    };
    let id = u8::try_from(declared.len()).map_err(too_many)?;
    match client
        .status(|correlation| {
            DeclarePublisherCommand::new(correlation, id, producer, stream.into())
        })
        .await?
    {
        ResponseCode::Ok => declared.push(Publisher::new(id)),
        code => return Err(refused(&format!("publish to stream {stream:?}"), &code)),
    }
    Ok(id)
}

/// None if the user lacks the permission to read the stream.
async fn last_id(client: &mut Client, producer: &str, stream: &str) -> Result<Option<u64>> {
    let mut correlation = 0;
    let ask = |id| {
        correlation = id;
        QueryPublisherRequest::new(id, producer.into(), stream.into())
    };
    let ResponseKind::QueryPublisherSequence(answer) = client.ask(ask).await? else {
        return Err(unexpected());
    };
    // The library shows the answer's code only to a comparison.
    let has_code =
        |code| answer == QueryPublisherResponse::new(correlation, code, answer.from_response());
    if has_code(ResponseCode::Ok) {
        Ok(Some(answer.from_response()))
    } else if has_code(ResponseCode::AccessRefused) {
        Ok(None)
    } else {
        Err(Fault::transient(format!(
            "stream {stream:?} is not available"
        )))
    }
}

/// The names of a route's streams. An existing super stream keeps the partitions that it has.
async fn find_or_create(client: &mut Client, route: &StreamRoute) -> Result<Vec<String>> {
    let name = &route.name;
    if route.partitions.is_some() && client.version < (3, 13) {
        return Err(Fault::setup(
            "super streams need RabbitMQ 3.13 or later",
            "Upgrade the broker, or use `stream`.",
        ));
    }
    if let Some(found) = find(client, route).await? {
        return Ok(found);
    } else if !route.declare {
        return Err(Fault::setup(
            format!("stream {name:?} does not exist"),
            "Create it, or remove `declare = false` from its route.",
        ));
    }
    let code = match route.partitions {
        None => {
            client
                .status(|id| CreateStreamCommand::new(id, name.clone(), HashMap::new()))
                .await?
        }
        Some(count) => {
            let (partitions, keys) = (0..count)
                .map(|n| (format!("{name}-{n}"), n.to_string()))
                .unzip();
            client
                .status(|id| {
                    CreateSuperStreamCommand::new(
                        id,
                        name.clone(),
                        partitions,
                        keys,
                        HashMap::new(),
                    )
                })
                .await?
        }
    };
    find(client, route).await?.ok_or_else(|| {
        let code = if code == ResponseCode::StreamAlreadyExists {
            ResponseCode::PreconditionFailed
        } else {
            code
        };
        refused(&format!("create stream {name:?}"), &code)
    })
}

async fn find(client: &mut Client, route: &StreamRoute) -> Result<Option<Vec<String>>> {
    let name = route.name.clone();
    let answer = match route.partitions {
        None => {
            client
                .ask(|id| MetadataCommand::new(id, vec![name.clone()]))
                .await?
        }
        Some(_) => {
            client
                .ask(|id| SuperStreamPartitionsRequest::new(id, name.clone()))
                .await?
        }
    };
    match answer {
        ResponseKind::Metadata(found) => Ok(found
            .stream_metadata
            .iter()
            .all(|stream| stream.code != ResponseCode::StreamDoesNotExist)
            .then(|| vec![name])),
        ResponseKind::SuperStreamPartitions(found) => {
            Ok((found.is_ok() && !found.streams.is_empty()).then_some(found.streams))
        }
        _ => Err(unexpected()),
    }
}
