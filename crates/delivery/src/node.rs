//! RabbitMQ's URLs.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use lapin::uri::AMQPUri;
use postrider_event::{Fault, FaultKind, Protocol, Result};
use postrider_tls::{Roots, ServerUrl, TlsSettings, UrlSource, url_parts};

/// A broker that is silent for twice this long is given up.
pub(crate) const HEARTBEAT_SECONDS: u16 = 10;

const PARAMETERS: &str = "heartbeat, connection_timeout, channel_max, frame_max, auth_mechanism, \
    cacertfile, certfile, keyfile, verify and server_name_indication";
/// The parameters that lapin's URI parser reads.
const AMQP_PARAMETERS: [&str; 5] = [
    "heartbeat",
    "connection_timeout",
    "channel_max",
    "frame_max",
    "auth_mechanism",
];

/// One listener of one broker, and how to log in. It has no `Debug`, for the password.
#[derive(Clone)]
pub struct Node {
    pub(crate) uri: AMQPUri,
    pub(crate) tls: Option<TlsSettings>,
    server_name: Option<String>,
    /// Where each connection reads its login.
    source: UrlSource,
    /// The protocol that the source's URL is written for.
    source_protocol: Protocol,
}

/// Who one connection logs in as. It has no `Debug`, for the password.
pub struct Login {
    /// The user.
    pub user: String,
    /// The password.
    pub password: String,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Transport {
    Plain,
    Tls,
}

struct Scheme {
    name: &'static str,
    default_port: u16,
}

impl Scheme {
    fn of(protocol: Protocol, transport: Transport) -> Self {
        let scheme = |name, default_port| Self { name, default_port };
        match (protocol, transport) {
            (Protocol::Amqp, Transport::Plain) => scheme("amqp", 5672),
            (Protocol::Amqp, Transport::Tls) => scheme("amqps", 5671),
            (Protocol::Stream, Transport::Plain) => scheme("rabbitmq-stream", 5552),
            (Protocol::Stream, Transport::Tls) => scheme("rabbitmq-stream+tls", 5551),
        }
    }
}

impl Node {
    /// Reads a URL with one host, or with several between commas. No error quotes it.
    pub fn parse(url: &str, protocol: Protocol) -> Result<Vec<Self>> {
        Self::from_source(&UrlSource::fixed(url), protocol)
    }

    /// As [`Self::parse`]. Each connection asks the source again for its login.
    pub fn from_source(source: &UrlSource, protocol: Protocol) -> Result<Vec<Self>> {
        parse_nodes(&source.read()?, source, protocol).map_err(|problem| {
            let Scheme { name, default_port } = Scheme::of(protocol, Transport::Plain);
            let what = format!("the RabbitMQ URL is not valid: {problem}");
            Fault::new(FaultKind::Config, what).with_fix(format!(
                "Write it as {name}://user:password@host:{default_port}/vhost, \
                 percent-encoding special characters."
            ))
        })
    }

    /// The same broker's stream listener, on its default port.
    pub fn stream_listener(&self) -> Self {
        let transport = match self.tls {
            Some(_) => Transport::Tls,
            None => Transport::Plain,
        };
        let mut node = self.clone();
        node.uri.authority.port = Scheme::of(Protocol::Stream, transport).default_port;
        node
    }

    /// The virtual host.
    pub fn vhost(&self) -> &str {
        &self.uri.vhost
    }

    /// The user and password as they are now. It may read files, so call it once for each connection.
    pub fn credentials(&self) -> Result<Login> {
        // A URL has at least one host, and all its hosts share the login.
        let current = Self::from_source(&self.source, self.source_protocol)?.swap_remove(0);
        let login = current.uri.authority.userinfo;
        Ok(Login {
            user: login.username,
            password: login.password,
        })
    }

    /// The file of certificate authorities that the URL names.
    pub fn authorities(&self) -> Option<&Path> {
        match self.tls.as_ref()?.roots.as_ref()? {
            Roots::File(path) | Roots::Revocable { file: path, .. } => Some(path),
            Roots::System => None,
        }
    }

    pub(crate) fn server_name(&self) -> &str {
        self.server_name
            .as_deref()
            .unwrap_or(&self.uri.authority.host)
    }
}

fn parse_nodes(
    server: &ServerUrl,
    source: &UrlSource,
    protocol: Protocol,
) -> Result<Vec<Node>, String> {
    let (scheme, rest) = server.url.trim().split_once("://").unwrap_or_default();
    let transport = parse_scheme(scheme, protocol)?;
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    if tail.contains('@') {
        return Err("a `/`, `?` or `#` in the password must be percent-encoded".into());
    }
    let decoded_tail = percent_encoding::percent_decode_str(tail).decode_utf8_lossy();
    if url_parts::holds_password(&decoded_tail) {
        return Err("a password belongs before the host".into());
    }
    let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    let (_, query) = tail.split_once('?').unwrap_or_default();
    let parameters = TlsParameters::parse(query, transport)?;

    let mut nodes = Vec::new();
    for host in hosts.split(',') {
        let address = with_port(host, Scheme::of(protocol, transport).default_port);
        let mut uri = parse_uri(&format!("amqp://{credentials}{address}{tail}"))?;
        fill_in_login(&mut uri, credentials, server);
        nodes.push(Node {
            uri,
            source: source.clone(),
            source_protocol: protocol,
            tls: (transport == Transport::Tls).then(|| parameters.settings()),
            server_name: parameters.server_name.clone(),
        });
    }
    Ok(nodes)
}

/// Puts the login that is given beside a URL in place of the parts that its `credentials` leave out.
fn fill_in_login(uri: &mut AMQPUri, credentials: &str, server: &ServerUrl) {
    let written = credentials.strip_suffix('@').unwrap_or_default();
    let (own_user, own_password) = written.split_once(':').unwrap_or((written, ""));
    let login = &mut uri.authority.userinfo;
    if let ("", Some(user)) = (own_user, &server.user) {
        login.username.clone_from(user);
    }
    if let ("", Some(password)) = (own_password, &server.password) {
        login.password.clone_from(password);
    }
}

fn parse_scheme(scheme: &str, protocol: Protocol) -> Result<Transport, String> {
    let plain = Scheme::of(protocol, Transport::Plain).name;
    let secure = Scheme::of(protocol, Transport::Tls).name;
    if scheme.eq_ignore_ascii_case(plain) {
        Ok(Transport::Plain)
    } else if scheme.eq_ignore_ascii_case(secure) {
        Ok(Transport::Tls)
    } else {
        Err(format!("it starts with neither {plain}:// nor {secure}://"))
    }
}

fn with_port(host: &str, default_port: u16) -> String {
    // An IPv6 address has colons of its own, within brackets.
    let after_brackets = host.rsplit(']').next().unwrap_or_default();
    if after_brackets.contains(':') {
        host.to_owned()
    } else {
        format!("{host}:{default_port}")
    }
}

/// Reads a URL with one host, and fills in the defaults.
fn parse_uri(url: &str) -> Result<AMQPUri, String> {
    let mut uri: AMQPUri = url.parse()?;
    if !url_parts::is_host(&uri.authority.host) {
        return Err("a host has a character that no host name has".into());
    }
    if uri.vhost.is_empty() {
        uri.vhost = "/".into();
    }
    // Heartbeats can't be turned off, because nothing else reveals a silent broker.
    if let None | Some(0) = uri.query.heartbeat {
        uri.query.heartbeat = Some(HEARTBEAT_SECONDS);
    }
    Ok(uri)
}

/// The TLS parameters that RabbitMQ's "URI query parameters" page defines.
#[derive(Default)]
struct TlsParameters {
    authorities: Option<PathBuf>,
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    server_name: Option<String>,
    verify_none: bool,
}

impl TlsParameters {
    fn parse(query: &str, transport: Transport) -> Result<Self, String> {
        let mut parameters = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            if AMQP_PARAMETERS.contains(&&*name) {
                continue;
            }
            parameters.set(&name, &value)?;
            if transport == Transport::Plain {
                return Err(format!(
                    "it has the TLS parameter {name:?}, but a scheme without TLS"
                ));
            }
        }
        Ok(parameters)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "cacertfile" => self.authorities = Some(value.into()),
            "certfile" => self.certificate = Some(value.into()),
            "keyfile" => self.key = Some(value.into()),
            "server_name_indication" => self.server_name = Some(value.into()),
            "verify" if value == "verify_peer" => self.verify_none = false,
            "verify" if value == "verify_none" => self.verify_none = true,
            "verify" => return Err("`verify` is neither verify_peer nor verify_none".into()),
            // The name is left out, because it may be a piece of a password.
            _ => return Err(format!("it has a parameter other than {PARAMETERS}")),
        }
        Ok(())
    }

    fn settings(&self) -> TlsSettings {
        let roots = match &self.authorities {
            _ if self.verify_none => None,
            Some(path) => Some(Roots::File(path.clone())),
            None => Some(Roots::System),
        };
        // Without a `keyfile`, the key is in the certificate's file.
        let identity = self.certificate.as_ref().map(|certificate| {
            let key = self.key.as_ref().unwrap_or(certificate);
            (certificate.clone(), key.clone())
        });
        TlsSettings {
            roots,
            verify_name: true,
            identity,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_with_several_hosts_gives_a_node_for_each() {
        let nodes = Node::parse(
            "amqps://app:p%40ss@one,[::1],two:1/shop?verify=verify_none\n",
            Protocol::Amqp,
        )
        .unwrap();
        assert_eq!(
            nodes.iter().map(Node::to_string).collect::<Vec<_>>(),
            ["one:5671", "::1:5671", "two:1"]
        );
        for node in nodes {
            let Login { user, password } = node.credentials().unwrap();
            assert_eq!([&*user, &*password, node.vhost()], ["app", "p@ss", "shop"]);
        }
    }

    #[test]
    fn mistakes_are_refused_without_quoting_the_password() {
        for url in [
            "http://u:hunter2@h",
            "amqp://u:hunter2/x@h",
            "amqp://u:hunter2@h:x",
            "amqp://u:hunter2@h?cacertfile=a",
        ] {
            let fault = Node::parse(url, Protocol::Amqp).err().unwrap();
            assert!(!fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
