//! RabbitMQ's URLs.

use std::{fmt, path::PathBuf};

use lapin::uri::AMQPUri;
use postrider_event::{Fault, Result, Sink};
use postrider_tls::{Roots, TlsSettings, url_parts};

/// With the client's own allowance, a silent broker is given up within twice this.
pub(crate) const HEARTBEAT_SECONDS: u16 = 10;

const PARAMETERS: &str = "heartbeat, connection_timeout, channel_max, frame_max, auth_mechanism, cacertfile, \
    certfile, keyfile, verify and server_name_indication";

/// One listener of one broker, and how to log in. It has no `Debug`, for the password.
#[derive(Clone)]
pub struct Node {
    pub(crate) uri: AMQPUri,
    pub(crate) tls: Option<TlsSettings>,
    server_name: Option<String>,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.uri.authority.host, self.uri.authority.port)
    }
}

/// The plain and the TLS scheme of a protocol, with their default ports.
fn schemes(sink: Sink) -> [(&'static str, u16); 2] {
    match sink {
        Sink::Amqp => [("amqp", 5672), ("amqps", 5671)],
        Sink::Stream => [("rabbitmq-stream", 5552), ("rabbitmq-stream+tls", 5551)],
    }
}

impl Node {
    /// Reads a URL with one host, or with several between commas. No error quotes it.
    pub fn parse(url: &str, sink: Sink) -> Result<Vec<Self>> {
        let [(plain, plain_port), (secure, secure_port)] = schemes(sink);
        let invalid = |problem: &str| {
            let fix = format!(
                "Write it as {plain}://user:password@host:{plain_port}/vhost, percent-encoding special characters."
            );
            Fault::setup(format!("the RabbitMQ URL is not valid: {problem}"), fix)
        };
        let (scheme, rest) = url.trim().split_once("://").unwrap_or_default();
        let encrypted = scheme.eq_ignore_ascii_case(secure);
        if !encrypted && !scheme.eq_ignore_ascii_case(plain) {
            return Err(invalid(&format!(
                "it starts with neither {plain}:// nor {secure}://"
            )));
        }
        let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if tail.contains('@') {
            return Err(invalid(
                "a `/`, `?` or `#` in the password must be percent-encoded",
            ));
        }
        if url_parts::holds_password(
            &percent_encoding::percent_decode_str(tail).decode_utf8_lossy(),
        ) {
            return Err(invalid("a password belongs before the host"));
        }
        let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let query = tail.split_once('?').unwrap_or_default().1;
        let (tls, server_name) = tls(query, encrypted).map_err(|problem| invalid(&problem))?;
        let node = |host: &str| {
            let has_port = host.rsplit(']').next().is_some_and(|end| end.contains(':'));
            let port = if has_port {
                String::new()
            } else {
                format!(":{}", if encrypted { secure_port } else { plain_port })
            };
            let mut uri: AMQPUri = format!("amqp://{credentials}{host}{port}{tail}")
                .parse()
                .map_err(|e: String| invalid(&e))?;
            if !url_parts::is_host(&uri.authority.host) {
                return Err(invalid("a host has a character that no host name has"));
            }
            if uri.vhost.is_empty() {
                uri.vhost = "/".into();
            }
            uri.query.heartbeat = uri
                .query
                .heartbeat
                .filter(|&seconds| seconds > 0)
                .or(Some(HEARTBEAT_SECONDS));
            Ok(Self {
                uri,
                tls: tls.clone(),
                server_name: server_name.clone(),
            })
        };
        hosts.split(',').map(node).collect()
    }

    /// The same broker's stream listener, on its default port.
    pub fn stream_listener(&self) -> Self {
        let mut node = self.clone();
        node.uri.authority.port = schemes(Sink::Stream)[usize::from(self.tls.is_some())].1;
        node
    }

    /// The virtual host.
    pub fn vhost(&self) -> &str {
        &self.uri.vhost
    }

    /// The user and password.
    pub fn credentials(&self) -> (&str, &str) {
        (
            &self.uri.authority.userinfo.username,
            &self.uri.authority.userinfo.password,
        )
    }

    pub(crate) fn server_name(&self) -> &str {
        self.server_name
            .as_deref()
            .unwrap_or(&self.uri.authority.host)
    }
}

/// Reads the query parameters that RabbitMQ's "URI query parameters" page defines.
fn tls(query: &str, encrypted: bool) -> Result<(Option<TlsSettings>, Option<String>), String> {
    let mut settings = TlsSettings {
        roots: Some(Roots::System),
        verify_name: true,
        identity: None,
    };
    let (mut certificate, mut key, mut server_name, mut verify) = (None, None, None, true);
    for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
        match (&*name, &*value) {
            (
                "heartbeat" | "connection_timeout" | "channel_max" | "frame_max" | "auth_mechanism",
                _,
            ) => {
                continue;
            }
            ("cacertfile", path) => settings.roots = Some(Roots::File(path.into())),
            ("certfile", path) => certificate = Some(PathBuf::from(path)),
            ("keyfile", path) => key = Some(PathBuf::from(path)),
            ("verify", "verify_peer") => verify = true,
            ("verify", "verify_none") => verify = false,
            ("server_name_indication", name) => server_name = Some(name.into()),
            ("verify", _) => return Err("`verify` is neither verify_peer nor verify_none".into()),
            // The name is left out, because it may be a piece of a password.
            _ => return Err(format!("it has a parameter other than {PARAMETERS}")),
        }
        if !encrypted {
            return Err(format!(
                "it has the TLS parameter {name:?}, but a scheme without TLS"
            ));
        }
    }
    settings.roots = settings.roots.filter(|_| verify);
    settings.identity =
        certificate.map(|certificate| (certificate.clone(), key.unwrap_or(certificate)));
    Ok((encrypted.then_some(settings), server_name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_with_several_hosts_gives_a_node_for_each() {
        let nodes = Node::parse(
            "amqps://app:p%40ss@one,[::1],two:1/shop?verify=verify_none\n",
            Sink::Amqp,
        )
        .unwrap();
        assert_eq!(
            nodes.iter().map(Node::to_string).collect::<Vec<_>>(),
            ["one:5671", "::1:5671", "two:1"]
        );
        assert!(
            nodes
                .iter()
                .all(|node| node.credentials() == ("app", "p@ss") && node.vhost() == "shop")
        );
    }

    #[test]
    fn mistakes_are_refused_without_quoting_the_password() {
        for url in [
            "http://u:hunter2@h",
            "amqp://u:hunter2/x@h",
            "amqp://u:hunter2@h:x",
            "amqp://u:hunter2@h?cacertfile=a",
        ] {
            let fault = Node::parse(url, Sink::Amqp).err().unwrap();
            assert!(!fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
