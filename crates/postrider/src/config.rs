//! Settles the configuration: flag over variable over file.

mod file;
mod substitution;

use std::{
    net::{SocketAddr, ToSocketAddrs},
    path::Path,
    sync::Arc,
};

use postrider_admin::{OutboxConfig, SourceConfig};
use postrider_delivery::{Node, StreamRoute};
use postrider_event::{Fault, Result, Sink};
use postrider_outbox::AfterPublish;
use postrider_postgres::Target;
use postrider_relay::{Limits, RelayConfig};
use postrider_routing::{Router, TableConfig, contract::Contract};
use xxhash_rust::xxh3::xxh3_64;

use self::file::{ConfigFile, OutboxSection, Urls};
use crate::cli::Global;

const DEFAULT_NAME: &str = "postrider";
const DEFAULT_TABLE: &str = "public.outbox";
const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9877);
/// RabbitMQ's default `stream.frame_max`.
const DEFAULT_STREAM_FRAME_MAX: u32 = 1 << 20;
/// Postgres cuts longer names short without a word.
const NAME_BYTES: usize = 63;

/// The settled configuration. The servers' URLs are only required by commands that use them.
pub(crate) struct Config {
    postgres: Option<Target>,
    pub slot: String,
    pub publication: String,
    pub outboxes: Vec<OutboxConfig>,
    pub router: Arc<Router>,
    pub delivery: Arc<postrider_delivery::Settings>,
    pub limits: Limits,
    pub listen: SocketAddr,
    /// Whether the user chose `listen`.
    pub listen_is_explicit: bool,
    pub management_url: Option<String>,
    routing_hash: u64,
    /// Of all but the URLs, to tell whether relays agree.
    pub hash: String,
}

pub(crate) fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let found = text
        .to_socket_addrs()
        .ok()
        .and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("{text:?} is not an address and port, such as 127.0.0.1:9877"))
}

fn invalid(what: impl Into<String>) -> Fault {
    Fault::setup(what, "Correct the config.")
}

impl Config {
    pub(crate) fn load(global: &Global) -> Result<Self> {
        let file = match &global.config {
            Some(path) => ConfigFile::read(path, global)?,
            None => ConfigFile::default(),
        };
        let slot = global
            .slot
            .clone()
            .or(file.postgres.slot.clone())
            .unwrap_or(DEFAULT_NAME.into());
        let publication = global
            .publication
            .clone()
            .or(file.postgres.publication.clone())
            .unwrap_or(DEFAULT_NAME.into());
        if !(1..=NAME_BYTES).contains(&slot.len())
            || !slot
                .bytes()
                .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        {
            let fix = format!("Use 1 to {NAME_BYTES} lower-case letters, digits and underscores.");
            return Err(Fault::setup(
                format!("Postgres does not allow {slot:?} as a slot's name"),
                fix,
            ));
        } else if !(1..=NAME_BYTES).contains(&publication.len()) {
            return Err(invalid(format!(
                "a publication's name must have 1 to {NAME_BYTES} bytes"
            )));
        }
        let outboxes = outboxes(global, file.outbox.as_deref())?;
        let (contracts, schemas) = contracts(global, &file)?;
        let router = Router::new(&file.route)?.with_contracts(contracts);
        let limits = file.relay.limits().map_err(invalid)?;
        let readings: Vec<_> = outboxes
            .iter()
            .map(|outbox| (&outbox.table, &outbox.reading))
            .collect();
        let routing = serde_json::json!([readings, file.route]);
        let cleanup: Vec<_> = outboxes
            .iter()
            .map(|outbox| (outbox.after_publish, outbox.retention))
            .collect();
        let everything = serde_json::json!([
            routing,
            schemas,
            cleanup,
            file.queue,
            format!("{limits:?}"),
            slot,
            publication
        ]);
        let listen = global
            .listen
            .map(Ok)
            .or(file.http.listen.as_deref().map(listen_address))
            .transpose()
            .map_err(invalid)?;
        Ok(Self {
            postgres: global
                .postgres
                .as_ref()
                .or(file.postgres.url.as_ref())
                .map(|url| Target::parse(url))
                .transpose()?,
            delivery: Arc::new(delivery(global, &file, &router)?),
            slot,
            publication,
            outboxes,
            router: Arc::new(router),
            limits,
            listen: listen.unwrap_or(DEFAULT_LISTEN),
            listen_is_explicit: listen.is_some(),
            management_url: file.rabbitmq.management_url,
            routing_hash: xxh3_64(routing.to_string().as_bytes()),
            hash: format!("{:08x}", xxh3_64(everything.to_string().as_bytes()) as u32),
        })
    }

    /// For a command that needs the database.
    pub(crate) fn source(&self) -> Result<SourceConfig> {
        let missing = || {
            Fault::setup(
                "no database is given",
                "Pass --postgres URL, set POSTRIDER_POSTGRES, or set `url` under [postgres] in the --config file.",
            )
        };
        Ok(SourceConfig {
            postgres: self.postgres.clone().ok_or_else(missing)?,
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            outboxes: self.outboxes.clone(),
            router: self.router.clone(),
        })
    }

    /// For a command that makes messages of the database's events.
    pub(crate) fn relay(&self) -> Result<RelayConfig> {
        Ok(RelayConfig {
            source: self.source()?,
            routing_hash: self.routing_hash,
            delivery: self.delivery.clone(),
            limits: self.limits,
            existing_rows: None,
            tracer: None,
        })
    }

    /// For a command that needs the broker.
    pub(crate) fn require_broker(&self) -> Result<()> {
        let has_listener = if self.delivery.uses_amqp {
            &self.delivery.nodes
        } else {
            &self.delivery.stream_nodes
        };
        let missing = || {
            Fault::setup(
                "no broker is given",
                "Pass --amqp URL, set POSTRIDER_AMQP, or set `url` under [rabbitmq] in the --config file.",
            )
        };
        has_listener.first().map(drop).ok_or_else(missing)
    }
}

/// A JSON Schema file.
pub(crate) struct Schema {
    /// As written, which keeps the digits of long numbers.
    text: String,
    pub value: serde_json::Value,
}

pub(crate) fn read_schema(path: &Path) -> Result<Schema> {
    let unusable = |error: String| {
        Fault::setup(
            format!("can't use the schema {}: {error}", path.display()),
            "Give a JSON Schema, saved as UTF-8.",
        )
    };
    let text = std::fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
    let text = text.trim_start_matches('\u{feff}').to_owned();
    let value = serde_json::from_str(&text).map_err(|error| unusable(error.to_string()))?;
    Contract::new(String::new(), 1, false, &text).map_err(unusable)?;
    Ok(Schema { text, value })
}

/// The contracts, and their schemas.
fn contracts(
    global: &Global,
    file: &ConfigFile,
) -> Result<(Vec<Contract>, Vec<serde_json::Value>)> {
    let folder = global
        .config
        .as_deref()
        .and_then(Path::parent)
        .unwrap_or(Path::new(""));
    let mut contracts = Vec::<Contract>::new();
    let mut schemas = Vec::new();
    for section in &file.contract {
        let version = section.version.unwrap_or(1);
        let schema = read_schema(&folder.join(&section.schema))?;
        if contracts
            .iter()
            .any(|other| other.kind == section.kind && other.version == version)
        {
            return Err(invalid(format!(
                "{} version {version} has two contracts",
                section.kind
            )));
        }
        contracts.push(
            Contract::new(
                section.kind.clone(),
                version,
                section.deprecated,
                &schema.text,
            )
            .map_err(invalid)?,
        );
        schemas.push(schema.value);
    }
    Ok((contracts, schemas))
}

fn outboxes(global: &Global, sections: Option<&[OutboxSection]>) -> Result<Vec<OutboxConfig>> {
    let default = [OutboxSection::default()];
    let sections: Vec<&OutboxSection> = match (&global.table, sections) {
        _ if global.no_table => Vec::new(),
        (None, Some(sections)) | (Some(_), Some(sections @ [_])) => sections.iter().collect(),
        (_, None | Some([])) => default.iter().collect(),
        (Some(table), Some(several)) => {
            let named = several
                .iter()
                .find(|section| section.table.as_ref() == Some(table));
            vec![named.ok_or_else(|| {
                invalid(format!(
                    "--table {table} is none of the config's several [[outbox]] tables"
                ))
            })?]
        }
    };
    let outbox = |section: &OutboxSection| {
        if section.retention.is_some() && section.after_publish != AfterPublish::Mark {
            return Err(invalid(
                "`retention` needs after_publish = \"mark\", or nothing says which rows were delivered",
            ));
        }
        Ok(OutboxConfig {
            table: global
                .table
                .clone()
                .or(section.table.clone())
                .unwrap_or(DEFAULT_TABLE.into()),
            reading: TableConfig {
                columns: section.columns.clone(),
                source: section.source.clone(),
            },
            after_publish: section.after_publish,
            retention: section.retention.map(|retention| retention.0),
        })
    };
    sections.into_iter().map(outbox).collect()
}

fn delivery(
    global: &Global,
    file: &ConfigFile,
    router: &Router,
) -> Result<postrider_delivery::Settings> {
    let nodes = |urls: Option<&Urls>, sink| -> Result<Vec<Node>> {
        let each = urls
            .map(Urls::all)
            .unwrap_or_default()
            .iter()
            .map(|url| Node::parse(url, sink));
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    };
    let mut settings = postrider_delivery::Settings {
        nodes: nodes(
            global
                .amqp
                .clone()
                .map(Urls::One)
                .as_ref()
                .or(file.rabbitmq.url.as_ref()),
            Sink::Amqp,
        )?,
        stream_nodes: nodes(file.rabbitmq.stream_url.as_ref(), Sink::Stream)?,
        stream_frame_max: file
            .rabbitmq
            .stream_frame_max
            .unwrap_or(DEFAULT_STREAM_FRAME_MAX),
        uses_amqp: !file.queue.is_empty()
            || router.routes().any(|(route, _)| route.sink == Sink::Amqp),
        queues: file.queue.clone(),
        ..Default::default()
    };
    if settings.stream_nodes.is_empty() {
        settings.stream_nodes = settings.nodes.iter().map(Node::stream_listener).collect();
    }
    for (_, target) in router.routes() {
        match target.clone() {
            postrider_routing::Target::Exchange(name, kind) => {
                let kind = kind.map(|kind| kind.name());
                if *settings.exchanges.entry(name.clone()).or_insert(kind) != kind {
                    return Err(invalid(format!(
                        "the routes to exchange {name:?} differ in `exchange_type` or `declare`"
                    )));
                }
            }
            postrider_routing::Target::Stream {
                name,
                partitions,
                declare,
            } => settings.streams.push(StreamRoute {
                name,
                partitions,
                declare,
            }),
            postrider_routing::Target::Templated(_) => {}
        }
    }
    for (n, queue) in file.queue.iter().enumerate() {
        if queue.name.is_empty() || file.queue[..n].iter().any(|other| other.name == queue.name) {
            return Err(invalid(format!(
                "the [[queue]] name {:?} is empty or is used twice",
                queue.name
            )));
        }
    }
    Ok(settings)
}
