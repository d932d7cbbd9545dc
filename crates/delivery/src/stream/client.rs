//! One connection of the stream protocol.
//!
//! The official client goes on after a failed batch, and never fails what is pending when the
//! connection is lost. So only its protocol crate is used, for every frame but Publish.

use std::{collections::HashMap, time::Duration};

use postrider_event::{Fault, Result, Retry};
use postrider_tls::Socket;
use rabbitmq_stream_protocol::{
    Request, RequestKind, Response, ResponseCode, ResponseKind,
    codec::{Decoder, Encoder},
    commands::{
        heart_beat::HeartBeatCommand, open::OpenCommand, peer_properties::PeerPropertiesCommand,
        sasl_authenticate::SaslAuthenticateCommand, sasl_handshake::SaslHandshakeCommand,
        tune::TunesCommand,
    },
};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader},
    sync::mpsc,
    task::JoinSet,
};

use super::encode::Dialect;
use crate::{
    Node, Settings,
    connect::{Connected, connect_any, io_fault, open_socket},
    node::HEARTBEAT_SECONDS,
};

const SILENCE_LIMIT: Duration = Duration::from_secs(2 * HEARTBEAT_SECONDS as u64 + 5);
/// Far more than any answer needs. It keeps a listener of another protocol from costing memory.
const LARGEST_RESPONSE: usize = 16 << 20;
const CLOSE_KEY: [u8; 2] = [0, 22];

/// Responses, each with the number of its connection.
pub(super) type Responses = mpsc::UnboundedSender<(usize, Result<ResponseKind>)>;

/// A connection while it is being set up, which takes one request at a time.
pub(crate) struct Client {
    socket: BufReader<Socket>,
    correlation: u32,
    /// The broker's major and minor version.
    pub version: (u32, u32),
    /// The host and port under which other nodes name this one.
    pub advertised: (String, u32),
}

fn frame(command: impl Into<RequestKind> + rabbitmq_stream_protocol::commands::Command) -> Vec<u8> {
    let (request, mut bytes) = (Request::from(command), Vec::new());
    request
        .encode(&mut bytes)
        .expect("writing to memory does not fail");
    bytes
}

async fn read(socket: &mut (impl AsyncRead + Unpin)) -> Result<ResponseKind> {
    let foreign = || {
        Fault::setup(
            "it does not speak the stream protocol",
            "Correct the port of `stream_url`.",
        )
    };
    let whole = async {
        let size = socket.read_u32().await.map_err(|error| io_fault(&error))?;
        if !(4..=LARGEST_RESPONSE).contains(&(size as usize)) {
            return Err(foreign());
        }
        let mut bytes = size.to_be_bytes().to_vec();
        bytes.resize(4 + size as usize, 0);
        socket
            .read_exact(&mut bytes[4..])
            .await
            .map_err(|error| io_fault(&error))?;
        if bytes[4..6] == CLOSE_KEY {
            return Err(Fault::transient("RabbitMQ closed it"));
        }
        Ok(Response::decode(&bytes)
            .map_err(|_| Fault::transient("RabbitMQ sent an unknown frame"))?
            .1
            .kind())
    };
    let outcome = tokio::time::timeout(SILENCE_LIMIT, whole)
        .await
        .unwrap_or_else(|_| Err(Fault::transient("it went silent")));
    outcome.map_err(|fault| fault.context("the stream connection failed"))
}

pub(super) fn unexpected() -> Fault {
    Fault::transient("RabbitMQ gave an answer that does not fit the stream request")
}

impl Client {
    pub(crate) async fn connect_any(
        settings: &Settings,
        first: usize,
    ) -> Result<Connected<'_, Self>> {
        let connect = |node| Self::connect(node, settings.stream_frame_max);
        connect_any(&settings.stream_nodes, first, connect).await.map_err(|fault| match fault.retry() {
            Retry::Soon => fault.with_fix(
                "Check `stream_url`, and run `rabbitmq-plugins enable rabbitmq_stream` on the broker.",
            ),
            _ => fault,
        })
    }

    pub(super) async fn connect(node: &Node, frame_max: u32) -> Result<Self> {
        let socket = open_socket(node).await?;
        let mut client = Self {
            socket: BufReader::new(socket),
            correlation: 0,
            version: (0, 0),
            advertised: Default::default(),
        };
        client.log_in(node).await?;
        client.open(node, frame_max).await.map(|()| client)
    }

    async fn log_in(&mut self, node: &Node) -> Result<()> {
        let properties = HashMap::from([("connection_name".into(), "postrider".into())]);
        let ResponseKind::PeerProperties(peer) = self
            .ask(|id| PeerPropertiesCommand::new(id, properties))
            .await?
        else {
            return Err(unexpected());
        };
        let mut numbers = peer
            .server_properties()
            .get("version")
            .into_iter()
            .flat_map(|version| version.split('.'))
            .map(str::parse);
        self.version = (
            numbers.next().and_then(Result::ok).unwrap_or(u32::MAX),
            numbers.next().and_then(Result::ok).unwrap_or(0),
        );
        self.ask(SaslHandshakeCommand::new).await?;
        let (mechanism, (user, password)) = (
            node.uri.query.auth_mechanism.unwrap_or_default().name(),
            node.credentials(),
        );
        match self
            .status(|id| {
                SaslAuthenticateCommand::new(
                    id,
                    mechanism.into(),
                    format!("\0{user}\0{password}").into(),
                )
            })
            .await?
        {
            ResponseCode::Ok => Ok(()),
            _ => Err(Fault::setup(
                "it refused the login",
                "Correct the user or password in `stream_url`.",
            )),
        }
    }

    async fn open(&mut self, node: &Node, frame_max: u32) -> Result<()> {
        let ResponseKind::Tunes(offer) = read(&mut self.socket).await? else {
            return Err(unexpected());
        };
        if (1..frame_max).contains(&offer.max_frame_size) {
            let limit = offer.max_frame_size;
            return Err(Fault::setup(
                format!("it takes stream frames of only {limit} bytes"),
                format!("Set `stream_frame_max = {limit}` under [rabbitmq]."),
            ));
        }
        self.tell(&frame(TunesCommand::new(
            frame_max,
            HEARTBEAT_SECONDS.into(),
        )))
        .await?;
        let ResponseKind::Open(opened) = self
            .ask(|id| OpenCommand::new(id, node.vhost().into()))
            .await?
        else {
            return Err(unexpected());
        };
        if !opened.is_ok() {
            return Err(Fault::setup(
                "it refused the virtual host",
                "Correct it in `stream_url`, or give the user permissions on it.",
            ));
        }
        let property = |name| {
            opened
                .connection_properties
                .get(name)
                .cloned()
                .unwrap_or_default()
        };
        self.advertised = (
            property("advertised_host"),
            property("advertised_port").parse().unwrap_or(0),
        );
        Ok(())
    }

    async fn tell(&mut self, bytes: &[u8]) -> Result<()> {
        self.socket
            .write_all(bytes)
            .await
            .and(self.socket.flush().await)
            .map_err(|error| io_fault(&error))
    }

    pub(super) async fn ask<C>(&mut self, command: impl FnOnce(u32) -> C) -> Result<ResponseKind>
    where
        C: Into<RequestKind> + rabbitmq_stream_protocol::commands::Command,
    {
        self.correlation += 1;
        self.tell(&frame(command(self.correlation))).await?;
        // Heartbeats keep coming while the broker takes long, so count them as a deadline.
        for _ in 0..4 {
            match read(&mut self.socket).await? {
                ResponseKind::Heartbeat(_) => {}
                answer => return Ok(answer),
            }
        }
        Err(Fault::transient("RabbitMQ did not answer a stream request"))
    }

    /// For a request whose answer is only a code.
    pub(super) async fn status<C>(&mut self, command: impl FnOnce(u32) -> C) -> Result<ResponseCode>
    where
        C: Into<RequestKind> + rabbitmq_stream_protocol::commands::Command,
    {
        match self.ask(command).await? {
            ResponseKind::Generic(answer) => Ok(answer.code().clone()),
            _ => Err(unexpected()),
        }
    }

    /// Ends the set-up. From here on, responses arrive under `number`.
    pub(super) fn into_connection(self, number: usize, responses: &Responses) -> Connection {
        let ((mut reader, mut writer), (outbox, mut queued)) = (
            tokio::io::split(self.socket),
            mpsc::unbounded_channel::<Vec<u8>>(),
        );
        let (mut tasks, responses) = (JoinSet::new(), responses.clone());
        tasks.spawn(async move {
            loop {
                let response = read(&mut reader).await;
                let has_failed = response.is_err();
                if responses.send((number, response)).is_err() || has_failed {
                    return;
                }
            }
        });
        tasks.spawn(async move {
            let idle = Duration::from_secs(u64::from(HEARTBEAT_SECONDS) / 2);
            while let Some(bytes) = tokio::time::timeout(idle, queued.recv())
                .await
                .unwrap_or_else(|_| Some(frame(HeartBeatCommand::default())))
            {
                // The reader meets the same error, and reports it.
                if writer
                    .write_all(&bytes)
                    .await
                    .and(writer.flush().await)
                    .is_err()
                {
                    return;
                }
            }
        });
        Connection {
            outbox,
            dialect: if self.version >= (3, 13) {
                Dialect::Current
            } else {
                Dialect::Before3_13
            },
            _tasks: tasks,
        }
    }
}

/// A connection that publishes. Dropping it closes the socket.
pub(super) struct Connection {
    outbox: mpsc::UnboundedSender<Vec<u8>>,
    pub dialect: Dialect,
    _tasks: JoinSet<()>,
}

impl Connection {
    pub(super) fn write(&self, frames: Vec<u8>) {
        if !frames.is_empty() {
            let _ = self.outbox.send(frames);
        }
    }
}
