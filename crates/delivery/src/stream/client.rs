//! A stream connection while it is being set up, which takes one request at a time.

use std::collections::HashMap;

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::Socket;
use rabbitmq_stream_protocol::{
    RequestKind, ResponseCode, ResponseKind,
    commands::{
        Command, open::OpenCommand, peer_properties::PeerPropertiesCommand,
        sasl_authenticate::SaslAuthenticateCommand, sasl_handshake::SaslHandshakeCommand,
        tune::TunesCommand,
    },
};
use tokio::io::BufReader;

use super::codec::{self, unexpected_answer};
use crate::{
    connect::{Connected, connect_any, open_socket},
    node::{HEARTBEAT_SECONDS, Node},
    settings::Settings,
};

/// Heartbeats keep coming while the broker takes long, so their count serves as a deadline.
const HEARTBEATS_PER_REQUEST: usize = 4;

/// A version of RabbitMQ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    major: u32,
    minor: u32,
}

impl Version {
    pub(super) const V3_13: Self = Self {
        major: 3,
        minor: 13,
    };

    /// A version that can't be read counts as the newest.
    fn parse(text: &str) -> Self {
        let mut numbers = text.split('.').map(|number| number.parse().ok());
        let major = numbers.next().flatten().unwrap_or(u32::MAX);
        let minor = numbers.next().flatten().unwrap_or(0);
        Self { major, minor }
    }
}

/// The host and port that a node advertises.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Address {
    pub host: String,
    pub port: u32,
}

pub(crate) struct Client {
    socket: BufReader<Socket>,
    correlation_id: u32,
    pub(super) version: Version,
    pub(super) advertised: Address,
}

impl Client {
    /// Connects to the first node that answers, starting at the one numbered `first`.
    pub(crate) async fn connect_any(
        settings: &Settings,
        first: usize,
    ) -> Result<Connected<'_, Self>> {
        let connect = |node| Self::connect(node, settings.stream_frame_max);
        match connect_any(&settings.stream_nodes, first, connect).await {
            Err(fault) if fault.kind == FaultKind::BrokerUnreachable => Err(fault.with_fix(
                "Check `stream_url`, and run `rabbitmq-plugins enable rabbitmq_stream` on the \
                 broker.",
            )),
            other => other,
        }
    }

    pub(super) async fn connect(node: &Node, frame_max: u32) -> Result<Self> {
        let mut client = Self {
            socket: BufReader::new(open_socket(node).await?),
            correlation_id: 0,
            version: Version::default(),
            advertised: Address::default(),
        };
        client.exchange_properties().await?;
        client.log_in(node).await?;
        client.tune(frame_max).await?;
        client.open(node).await?;
        Ok(client)
    }

    async fn exchange_properties(&mut self) -> Result<()> {
        let properties = HashMap::from([("connection_name".into(), "postrider".into())]);
        let command = |id| PeerPropertiesCommand::new(id, properties);
        let ResponseKind::PeerProperties(peer) = self.request(command).await? else {
            return Err(unexpected_answer());
        };
        let version = peer.server_properties().get("version");
        self.version = Version::parse(version.map_or("", String::as_str));
        Ok(())
    }

    async fn log_in(&mut self, node: &Node) -> Result<()> {
        self.request(SaslHandshakeCommand::new).await?;
        let mechanism = node.uri.query.auth_mechanism.unwrap_or_default().name();
        let login = node.credentials()?;
        let response = format!("\0{}\0{}", login.user, login.password);
        let command = |id| SaslAuthenticateCommand::new(id, mechanism.into(), response.into());
        if self.request_code(command).await? != ResponseCode::Ok {
            let fault = Fault::new(FaultKind::BrokerLogin, "it refused the login");
            return Err(fault.with_fix("Correct the user or password in `stream_url`."));
        }
        Ok(())
    }

    async fn tune(&mut self, frame_max: u32) -> Result<()> {
        let ResponseKind::Tunes(offer) = codec::read(&mut self.socket).await? else {
            return Err(unexpected_answer());
        };
        let limit = offer.max_frame_size;
        // A limit of 0 stands for none.
        if limit != 0 && limit < frame_max {
            let what = format!("it takes stream frames of only {limit} bytes");
            let fix = format!("Set `stream_frame_max = {limit}` under [rabbitmq].");
            return Err(Fault::new(FaultKind::Config, what).with_fix(fix));
        }
        let tune = TunesCommand::new(frame_max, HEARTBEAT_SECONDS.into());
        codec::write(&mut self.socket, &codec::encode(tune)).await
    }

    async fn open(&mut self, node: &Node) -> Result<()> {
        let command = |id| OpenCommand::new(id, node.vhost().into());
        let ResponseKind::Open(opened) = self.request(command).await? else {
            return Err(unexpected_answer());
        };
        if !opened.is_ok() {
            let fix = "Correct it in `stream_url`, or give the user permissions on it.";
            let fault = Fault::new(FaultKind::BrokerLogin, "it refused the virtual host");
            return Err(fault.with_fix(fix));
        }
        let properties = &opened.connection_properties;
        let property = |name| properties.get(name).cloned().unwrap_or_default();
        self.advertised = Address {
            host: property("advertised_host"),
            port: property("advertised_port").parse().unwrap_or(0),
        };
        Ok(())
    }

    /// Sends the command that is made from the next correlation id, and waits for its answer.
    pub(super) async fn request<C: Into<RequestKind> + Command>(
        &mut self,
        command: impl FnOnce(u32) -> C,
    ) -> Result<ResponseKind> {
        self.correlation_id += 1;
        let frame = codec::encode(command(self.correlation_id));
        codec::write(&mut self.socket, &frame).await?;
        for _ in 0..HEARTBEATS_PER_REQUEST {
            match codec::read(&mut self.socket).await? {
                ResponseKind::Heartbeat(_) => {}
                answer => return Ok(answer),
            }
        }
        let what = "RabbitMQ did not answer a stream request";
        Err(Fault::new(FaultKind::Pushback, what))
    }

    /// For a request whose answer is only a code.
    pub(super) async fn request_code<C: Into<RequestKind> + Command>(
        &mut self,
        command: impl FnOnce(u32) -> C,
    ) -> Result<ResponseCode> {
        match self.request(command).await? {
            ResponseKind::Generic(answer) => Ok(answer.code().clone()),
            _ => Err(unexpected_answer()),
        }
    }

    pub(super) fn last_correlation_id(&self) -> u32 {
        self.correlation_id
    }

    pub(super) fn into_socket(self) -> BufReader<Socket> {
        self.socket
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number_and_an_unreadable_one_is_the_newest() {
        assert!(Version::parse("3.9.29") < Version::V3_13);
        assert_eq!(Version::parse("3.13.7"), Version::V3_13);
        assert!(Version::parse("4.0.0-rc.1") > Version::V3_13);
        assert!(Version::parse("") > Version::V3_13);
    }
}
