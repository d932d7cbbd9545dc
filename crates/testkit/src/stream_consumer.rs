//! Reads a stream over the stream protocol, with the decoder of RabbitMQ's own Rust client.

use std::{
    collections::HashMap,
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use anyhow::{Result, anyhow};
use rabbitmq_stream_protocol::{
    Request, Response, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        open::OpenCommand,
        peer_properties::PeerPropertiesCommand,
        sasl_authenticate::SaslAuthenticateCommand,
        sasl_handshake::SaslHandshakeCommand,
        subscribe::{OffsetSpecification, SubscribeCommand},
        tune::TunesCommand,
    },
    message::{Message, SimpleValue},
};

use crate::RabbitMq;

/// A message as a stream consumer sees it.
#[derive(Clone, Debug)]
pub struct Streamed {
    /// Its message id.
    pub id: String,
    /// Its application properties, as text.
    pub headers: Vec<(String, String)>,
    /// Its body.
    pub body: Vec<u8>,
}

impl From<&Message> for Streamed {
    fn from(message: &Message) -> Self {
        let id = message
            .properties()
            .and_then(|properties| properties.message_id.clone()?.try_into().ok());
        let text = |value: &SimpleValue| match value {
            SimpleValue::String(text) => text.clone(),
            SimpleValue::Long(integer) => integer.to_string(),
            SimpleValue::Boolean(boolean) => boolean.to_string(),
            other => format!("{other:?}"),
        };
        let headers = message
            .application_properties()
            .into_iter()
            .flat_map(|headers| headers.iter());
        let headers = headers
            .map(|(name, value)| (name.clone(), text(value)))
            .collect();
        Self {
            id: id.unwrap_or_default(),
            headers,
            body: message.data().unwrap_or_default().into(),
        }
    }
}

fn receive(socket: &mut TcpStream) -> Result<ResponseKind> {
    let mut size = [0; 4];
    socket.read_exact(&mut size)?;
    let mut frame = size.to_vec();
    socket
        .take(u32::from_be_bytes(size).into())
        .read_to_end(&mut frame)?;
    Ok(Response::decode(&frame)
        .map_err(|error| anyhow!("{error:?}"))?
        .1
        .kind())
}

impl RabbitMq {
    /// The first `count` messages of a stream.
    pub fn read_stream(&self, vhost: &str, stream: &str, count: usize) -> Result<Vec<Streamed>> {
        let mut socket = TcpStream::connect(("127.0.0.1", self.stream_port))?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        let requests: [Request; 6] = [
            PeerPropertiesCommand::new(0, HashMap::new()).into(),
            SaslHandshakeCommand::new(1).into(),
            SaslAuthenticateCommand::new(
                2,
                "PLAIN".into(),
                format!("\0app\0{}", Self::PASSWORD).into(),
            )
            .into(),
            TunesCommand::new(1 << 20, 60).into(),
            OpenCommand::new(3, vhost.into()).into(),
            SubscribeCommand::new(
                4,
                0,
                stream.into(),
                OffsetSpecification::First,
                10_000,
                HashMap::new(),
            )
            .into(),
        ];
        for (index, request) in requests.iter().enumerate() {
            let mut bytes = Vec::new();
            request
                .encode(&mut bytes)
                .map_err(|error| anyhow!("{error:?}"))?;
            socket.write_all(&bytes)?;
            // The answer to the last request may come after the first messages.
            if index + 1 < requests.len() {
                receive(&mut socket)?;
            }
        }
        let mut messages = Vec::new();
        while messages.len() < count {
            if let ResponseKind::Deliver(chunk) = receive(&mut socket)? {
                messages.extend(chunk.messages.iter().map(Streamed::from));
            }
        }
        Ok(messages)
    }
}
