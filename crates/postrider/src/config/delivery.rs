//! What the config asks of the brokers.

use std::path::Path;

use postrider_delivery::{Brokers, Names, Node, QueueConfig, Settings, StreamRoute};
use postrider_event::{BrokerName, Protocol, Result, Sink};
use postrider_routing::{Router, Target};

use super::{
    file::{ConfigFile, RabbitmqSection, Urls, invalid},
    secrets::{LoginSecrets, Secret},
    substitution::Servers,
};
use crate::cli::Global;

/// RabbitMQ's default `stream.frame_max`.
const DEFAULT_STREAM_FRAME_MAX: u32 = 1 << 20;

/// Each broker has connections of its own, and may keep two windows of messages in memory.
const MOST_FURTHER_BROKERS: usize = 32;

/// What flags and variables say of a broker. They concern only the default one.
#[derive(Default)]
struct Overrides<'a> {
    url: Option<&'a String>,
    management_url: Option<&'a String>,
    password_file: Option<&'a Path>,
}

pub(super) fn brokers(
    global: &Global,
    file: &ConfigFile,
    router: &Router,
    servers: Servers,
) -> Result<Brokers> {
    require_valid_names(file, router)?;
    let folder = global.config_folder();
    let password_file = global.password_files.amqp_password_file.as_deref();
    let overrides = Overrides {
        url: global.amqp.as_ref(),
        management_url: global.management.as_ref(),
        password_file: password_file.filter(|_| servers == Servers::Needed),
    };
    let build = |name: BrokerName, section: &RabbitmqSection, overrides: &Overrides<'_>| {
        let mut settings = Settings {
            name,
            is_one_of_several: !file.broker.is_empty(),
            ..Settings::default()
        };
        add_servers(&mut settings, section, overrides, folder)
            .and_then(|()| add_targets(&mut settings, file, router))
            .map_err(|fault| settings.blame(fault))?;
        Result::<_>::Ok(settings)
    };
    let mut all = vec![build(BrokerName::default(), &file.rabbitmq, &overrides)?];
    for section in &file.broker {
        let settings = build(
            section.name.clone(),
            &section.settings(),
            &Overrides::default(),
        )?;
        // A command that needs no server has skipped any URL whose file or variable is missing.
        if servers == Servers::Needed {
            require_url(&settings)?;
        }
        all.push(settings);
    }
    Ok(Brokers::new(all))
}

/// Fails unless the broker has a URL for each protocol that it is used with.
pub(super) fn require_url(settings: &Settings) -> Result<()> {
    let nodes = if settings.uses_amqp {
        &settings.nodes
    } else {
        &settings.stream_nodes
    };
    if !nodes.is_empty() {
        return Ok(());
    }
    if !settings.name.is_default() {
        let what = format!("{} has no `url`", settings.section());
        return Err(
            invalid(what).with_fix("Add one, such as url = \"amqp://user:password@host/vhost\".")
        );
    }
    let fix = "Pass --amqp URL, set POSTRIDER_AMQP, \
        or set `url` under [rabbitmq] in the --config file.";
    let what = if settings.is_one_of_several {
        "a route or queue names no `broker`, and no default broker is given"
    } else {
        "no broker is given"
    };
    Err(invalid(what).with_fix(fix))
}

fn require_valid_names(file: &ConfigFile, router: &Router) -> Result<()> {
    if file.broker.len() > MOST_FURTHER_BROKERS {
        let what = format!(
            "there are {} [[broker]] sections, and the limit is {MOST_FURTHER_BROKERS}",
            file.broker.len()
        );
        return Err(
            invalid(what).with_fix("Split them between relays, each with a slot of its own.")
        );
    }
    let mut names = vec![BrokerName::default()];
    for section in &file.broker {
        let name = section.name.as_str();
        if let Some(other) = names.iter().find(|other| other.id() == section.name.id()) {
            let what = match other.as_str() {
                _ if other.is_default() => {
                    format!("the [[broker]] name {name:?} is that of [rabbitmq]")
                }
                other if other == name => format!("the [[broker]] name {name:?} is used twice"),
                other => format!("the [[broker]] names {other:?} and {name:?} have the same hash"),
            };
            return Err(invalid(what).with_fix("Give it another name."));
        }
        names.push(section.name.clone());
    }
    for (route, policy) in file.route.iter().zip(router.policies()) {
        require_known(&route.broker, &names)
            .map_err(|fault| fault.context(format_args!("route {:?}", policy.name)))?;
    }
    for queue in &file.queue {
        require_known(&queue.broker, &names)
            .map_err(|fault| fault.context(format_args!("queue {:?}", queue.name)))?;
    }
    Ok(())
}

fn require_known(name: &BrokerName, names: &[BrokerName]) -> Result<()> {
    if names.contains(name) {
        return Ok(());
    }
    let names: Vec<_> = names.iter().map(BrokerName::as_str).collect();
    let what = format!("there is no broker {:?}", name.as_str());
    let fix = format!(
        "Add a [[broker]] with that name, or name one of: {}.",
        names.join(", ")
    );
    Err(invalid(what).with_fix(fix))
}

fn add_servers(
    settings: &mut Settings,
    section: &RabbitmqSection,
    overrides: &Overrides<'_>,
    folder: &Path,
) -> Result<()> {
    let login = LoginSecrets::configured(section.user.as_ref(), section.password.as_ref(), folder)
        .with_password_file(overrides.password_file);
    let urls = match overrides.url {
        Some(url) => vec![Secret::Fixed(url.clone())],
        None => configured(section.url.as_ref(), folder),
    };
    let stream_urls = configured(section.stream_url.as_ref(), folder);
    settings.nodes = nodes(urls, &login, Protocol::Amqp)?;
    settings.stream_nodes = nodes(stream_urls, &login, Protocol::Stream)?;
    settings.stream_frame_max = section.stream_frame_max.unwrap_or(DEFAULT_STREAM_FRAME_MAX);
    settings.management_url =
        management_url(overrides.management_url.or(section.management_url.as_ref()))?;
    if settings.stream_nodes.is_empty() {
        settings.stream_nodes = settings.nodes.iter().map(Node::stream_listener).collect();
    }
    Ok(())
}

/// Adds what the broker's own routes and queues publish to.
fn add_targets(settings: &mut Settings, file: &ConfigFile, router: &Router) -> Result<()> {
    let broker = settings.name.id();
    let queues = file
        .queue
        .iter()
        .filter(|queue| queue.broker == settings.name);
    settings.queues = queues.cloned().collect();
    let has_amqp_route = router
        .policies()
        .any(|route| route.sink == Sink::amqp(broker));
    settings.uses_amqp = has_amqp_route || !settings.queues.is_empty();
    for (_, target) in router
        .routes()
        .filter(|(route, _)| route.sink.broker == broker)
    {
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
    require_distinct_names(&settings.queues)
}

/// An empty flag or variable turns off the file's URL.
fn management_url(url: Option<&String>) -> Result<Option<String>> {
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

fn nodes(urls: Vec<Secret>, login: &LoginSecrets, protocol: Protocol) -> Result<Vec<Node>> {
    let mut nodes = Vec::new();
    for url in urls {
        nodes.extend(Node::from_source(&login.beside(url), protocol)?);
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
