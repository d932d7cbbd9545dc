//! What the config asks of the brokers.

use std::path::Path;

use postrider_delivery::{Names, Node, QueueConfig, Settings, StreamRoute};
use postrider_event::{Result, Sink};
use postrider_routing::{Router, Target};

use super::{
    file::{ConfigFile, Urls, invalid},
    secrets::{LoginSecrets, Secret},
    substitution::Servers,
};
use crate::cli::Global;

/// RabbitMQ's default `stream.frame_max`.
const DEFAULT_STREAM_FRAME_MAX: u32 = 1 << 20;

pub(super) fn settings(
    global: &Global,
    file: &ConfigFile,
    router: &Router,
    servers: Servers,
) -> Result<Settings> {
    let rabbitmq = &file.rabbitmq;
    let folder = global.config_folder();
    let password_file = global.password_files.amqp_password_file.as_deref();
    let login =
        LoginSecrets::configured(rabbitmq.user.as_ref(), rabbitmq.password.as_ref(), folder)
            .with_password_file(password_file.filter(|_| servers == Servers::Needed));
    let urls = match &global.amqp {
        Some(url) => vec![Secret::Fixed(url.clone())],
        None => configured(rabbitmq.url.as_ref(), folder),
    };
    let stream_urls = configured(rabbitmq.stream_url.as_ref(), folder);
    let has_amqp_route = router.routes().any(|(route, _)| route.sink == Sink::Amqp);
    let mut settings = Settings {
        nodes: nodes(urls, &login, Sink::Amqp)?,
        stream_nodes: nodes(stream_urls, &login, Sink::Stream)?,
        stream_frame_max: rabbitmq
            .stream_frame_max
            .unwrap_or(DEFAULT_STREAM_FRAME_MAX),
        uses_amqp: has_amqp_route || !file.queue.is_empty(),
        management_url: management_url(global, file)?,
        queues: file.queue.clone(),
        ..Default::default()
    };
    if settings.stream_nodes.is_empty() {
        settings.stream_nodes = settings.nodes.iter().map(Node::stream_listener).collect();
    }
    for (_, target) in router.routes() {
        match target.clone() {
            Target::Exchange(name, kind) => {
                let kind = kind.map(|kind| kind.name());
                let first_kind = *settings.exchanges.entry(name.clone()).or_insert(kind);
                if kind != first_kind {
                    return Err(invalid(format!(
                        "the routes to exchange {name:?} differ in `exchange_type` or `declare`"
                    )));
                }
            }
            Target::Stream {
                name,
                partitions,
                declare,
            } => settings.streams.push(StreamRoute {
                name,
                partitions,
                declare,
            }),
            Target::Templated(template) => {
                let names = Names::of_template(&template);
                settings.templated_exchanges.push(names);
            }
        }
    }
    require_distinct_names(&file.queue)?;
    Ok(settings)
}

/// An empty flag or variable turns off the file's URL.
fn management_url(global: &Global, file: &ConfigFile) -> Result<Option<String>> {
    let in_file = file.rabbitmq.management_url.as_ref();
    let url = global.management.as_ref().or(in_file);
    let Some(url) = url.filter(|url| !url.trim().is_empty()) else {
        return Ok(None);
    };
    postrider_management::validate_url(url)?;
    Ok(Some(url.clone()))
}

fn configured(urls: Option<&Urls>, folder: &Path) -> Vec<Secret> {
    let urls = urls.map(Urls::all).unwrap_or_default();
    urls.iter()
        .map(|url| Secret::configured(url, folder))
        .collect()
}

fn nodes(urls: Vec<Secret>, login: &LoginSecrets, sink: Sink) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for url in urls {
        nodes.extend(Node::from_source(&login.beside(url), sink)?);
    }
    Ok(nodes)
}

fn require_distinct_names(queues: &[QueueConfig]) -> Result<()> {
    for (place, queue) in queues.iter().enumerate() {
        let name = &queue.name;
        if name.is_empty() || queues[..place].iter().any(|other| other.name == *name) {
            return Err(invalid(format!(
                "the [[queue]] name {name:?} is empty or is used twice"
            )));
        }
    }
    Ok(())
}
