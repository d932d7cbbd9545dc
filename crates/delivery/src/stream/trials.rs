//! Tries the requests that the stream sink will make, in forms that create and store nothing.

use std::collections::HashMap;

use postrider_event::{Fault, FaultKind, Result};
use rabbitmq_stream_protocol::{
    ResponseCode,
    commands::{
        create_stream::CreateStreamCommand, create_super_stream::CreateSuperStreamCommand,
        declare_publisher::DeclarePublisherCommand, delete_publisher::DeletePublisherCommand,
    },
};

use super::{client::Client, requests::refused};
use crate::settings::{Settings, StreamRoute};

const PUBLISHER: u8 = 0;

impl Settings {
    /// What the broker would refuse of finding, creating and publishing to the routes' streams.
    pub async fn stream_refusals(&self) -> Result<Vec<Fault>> {
        let mut refusals = Vec::new();
        if self.streams.is_empty() {
            return Ok(refusals);
        }
        let mut client = Client::connect_any(self, 0).await?.connection;
        for route in &self.streams {
            match client.try_route(route).await {
                Err(fault) if fault.kind == FaultKind::BrokerPermission => refusals.push(fault),
                Err(fault) if fault.kind == FaultKind::Setup => refusals.push(fault),
                other => other?,
            }
        }
        Ok(refusals)
    }
}

impl Client {
    async fn try_route(&mut self, route: &StreamRoute) -> Result<()> {
        let streams = match self.find_unless_creatable(route).await? {
            Some(streams) => streams,
            None => {
                self.try_create(route).await?;
                route.streams_to_create()
            }
        };
        for stream in streams {
            self.try_publisher(&stream).await?;
        }
        Ok(())
    }

    /// The broker checks permissions first, and then finds the request's deliberate mistake.
    async fn try_create(&mut self, route: &StreamRoute) -> Result<()> {
        let name = route.name.clone();
        let code = if route.partitions.is_some() {
            let partitions = route.streams_to_create();
            let too_many_keys = (0..=partitions.len()).map(|n| n.to_string()).collect();
            let arguments = HashMap::new();
            let command =
                |id| CreateSuperStreamCommand::new(id, name, partitions, too_many_keys, arguments);
            self.request_code(command).await?
        } else {
            let no_members = HashMap::from([("initial-cluster-size".into(), "0".into())]);
            let command = |id| CreateStreamCommand::new(id, name, no_members);
            self.request_code(command).await?
        };
        if code == ResponseCode::AccessRefused {
            return Err(refused(&format!("create stream {:?}", route.name), &code));
        }
        Ok(())
    }

    async fn try_publisher(&mut self, stream: &str) -> Result<()> {
        let command = |id| DeclarePublisherCommand::new(id, PUBLISHER, None, stream.into());
        match self.request_code(command).await? {
            code @ ResponseCode::AccessRefused => {
                Err(refused(&format!("publish to stream {stream:?}"), &code))
            }
            ResponseCode::Ok => {
                let command = |id| DeletePublisherCommand::new(id, PUBLISHER);
                self.request_code(command).await.map(drop)
            }
            _ => Ok(()),
        }
    }
}
