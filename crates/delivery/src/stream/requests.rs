//! The requests that set up a session: for streams, their leaders, and publishers.

use std::collections::HashMap;

use postrider_event::{Fault, FaultKind, Result};
use rabbitmq_stream_protocol::{
    ResponseCode, ResponseKind,
    commands::{
        create_stream::CreateStreamCommand,
        create_super_stream::CreateSuperStreamCommand,
        declare_publisher::DeclarePublisherCommand,
        metadata::{MetadataCommand, MetadataResponse},
        query_publisher_sequence::{QueryPublisherRequest, QueryPublisherResponse},
        superstream_partitions::SuperStreamPartitionsRequest,
    },
};

use super::{
    client::{Client, Version},
    codec::unexpected_answer,
};
use crate::{permissions::permission_fault, settings::StreamRoute};

impl Client {
    pub(super) async fn metadata(&mut self, streams: Vec<String>) -> Result<MetadataResponse> {
        match self.request(|id| MetadataCommand::new(id, streams)).await? {
            ResponseKind::Metadata(metadata) => Ok(metadata),
            _ => Err(unexpected_answer()),
        }
    }

    /// The names of a route's streams, or `None` if they are absent and may be created.
    pub(super) async fn find_unless_creatable(
        &mut self,
        route: &StreamRoute,
    ) -> Result<Option<Vec<String>>> {
        let name = &route.name;
        if route.partitions.is_some() && self.version < Version::V3_13 {
            return Err(Fault::setup(
                "super streams need RabbitMQ 3.13 or later",
                "Upgrade the broker, or use `stream`.",
            ));
        }
        let streams = self.find(route).await?;
        if streams.is_none() && !route.declare {
            return Err(Fault::setup(
                format!("stream {name:?} does not exist"),
                "Create it, or remove `declare = false` from its route.",
            ));
        }
        Ok(streams)
    }

    /// The names of a route's streams. An existing super stream keeps the partitions that it has.
    pub(super) async fn find_or_create(&mut self, route: &StreamRoute) -> Result<Vec<String>> {
        if let Some(streams) = self.find_unless_creatable(route).await? {
            return Ok(streams);
        }
        let name = &route.name;
        let mut code = self.create(route).await?;
        // Another relay may have created it first, so the code matters only if it is still absent.
        if let Some(streams) = self.find(route).await? {
            return Ok(streams);
        }
        if code == ResponseCode::StreamAlreadyExists {
            code = ResponseCode::PreconditionFailed;
        }
        Err(refused(&format!("create stream {name:?}"), &code))
    }

    async fn find(&mut self, route: &StreamRoute) -> Result<Option<Vec<String>>> {
        let name = route.name.clone();
        if route.partitions.is_none() {
            let metadata = self.metadata(vec![name.clone()]).await?;
            let mut streams = metadata.stream_metadata.iter();
            let exists = streams.all(|stream| stream.code != ResponseCode::StreamDoesNotExist);
            return Ok(exists.then(|| vec![name]));
        }
        let command = |id| SuperStreamPartitionsRequest::new(id, name);
        let ResponseKind::SuperStreamPartitions(found) = self.request(command).await? else {
            return Err(unexpected_answer());
        };
        let exists = found.is_ok() && !found.streams.is_empty();
        Ok(exists.then_some(found.streams))
    }

    async fn create(&mut self, route: &StreamRoute) -> Result<ResponseCode> {
        let name = route.name.clone();
        let Some(count) = route.partitions else {
            let command = |id| CreateStreamCommand::new(id, name, HashMap::new());
            return self.request_code(command).await;
        };
        let partitions = route.streams_to_create();
        let keys = (0..count).map(|n| n.to_string()).collect();
        self.request_code(|id| {
            CreateSuperStreamCommand::new(id, name, partitions, keys, HashMap::new())
        })
        .await
    }

    /// The broker drops repeats only from a publisher that has a name.
    pub(super) async fn declare_publisher(
        &mut self,
        publisher_id: u8,
        name: Option<String>,
        stream: &str,
    ) -> Result<()> {
        let command = |id| DeclarePublisherCommand::new(id, publisher_id, name, stream.into());
        match self.request_code(command).await? {
            ResponseCode::Ok => Ok(()),
            code => Err(refused(&format!("publish to stream {stream:?}"), &code)),
        }
    }

    /// The last id that a stream has from this publisher. None if the user may not read the stream.
    pub(super) async fn last_publishing_id(
        &mut self,
        name: &str,
        stream: &str,
    ) -> Result<Option<u64>> {
        let command = |id| QueryPublisherRequest::new(id, name.into(), stream.into());
        let ResponseKind::QueryPublisherSequence(answer) = self.request(command).await? else {
            return Err(unexpected_answer());
        };
        let last_id = answer.from_response();
        // The library has no getter for the answer's code, so it is found by comparing answers.
        let has_code =
            |code| answer == QueryPublisherResponse::new(self.last_correlation_id(), code, last_id);
        if has_code(ResponseCode::Ok) {
            Ok(Some(last_id))
        } else if has_code(ResponseCode::AccessRefused) {
            Ok(None)
        } else {
            let what = format!("stream {stream:?} is not available");
            Err(Fault::new(FaultKind::Pushback, what))
        }
    }
}

pub(super) fn refused(doing: &str, code: &ResponseCode) -> Fault {
    let what = format!("RabbitMQ answered {code:?} when asked to {doing}");
    match code {
        ResponseCode::AccessRefused => permission_fault(what),
        ResponseCode::PreconditionFailed => Fault::setup(
            what,
            "Check that no queue or exchange of another kind has that name.",
        ),
        // The stream is electing a leader, or was deleted and is created again by the next session.
        ResponseCode::StreamNotAvailable | ResponseCode::StreamDoesNotExist => {
            Fault::new(FaultKind::Pushback, what)
        }
        _ => Fault::new(FaultKind::Unknown, what),
    }
}
