//! Where a route publishes.

use postrider_event::SHORT_TEXT_MAX;

use crate::{
    config::{RouteConfig, Target},
    template::{Compiler, Template},
};

const DEFAULT_EXCHANGE: &str = "outbox";
const DEFAULT_PARTITIONS: u16 = 3;
const LONGEST_STREAM_NAME: usize = 200;

/// What a route's messages are addressed to.
pub(super) enum Address {
    Exchange(Template),
    /// A stream, by its route's number among its broker's stream routes.
    Stream(usize),
}

/// A route's address for its messages, and the same place as the set-up needs to know it.
pub(super) struct Addressing {
    pub address: Address,
    pub target: Target,
}

/// `earlier_streams` is how many stream routes of its broker come before this one.
pub(super) fn compile(
    config: &RouteConfig,
    earlier_streams: usize,
    compiler: &mut Compiler<'_>,
) -> Result<Addressing, String> {
    if let Some(partitions) = config.partitions
        && (partitions == 0 || config.super_stream.is_none())
    {
        return Err("`partitions` needs `super_stream`, and must be at least 1".into());
    }
    match (&config.exchange, &config.stream, &config.super_stream) {
        (name, None, None) => exchange(
            config,
            name.as_deref().unwrap_or(DEFAULT_EXCHANGE),
            compiler,
        ),
        (None, Some(name), None) => stream(config, name, None, earlier_streams),
        (None, None, Some(name)) => {
            let partitions = config.partitions.unwrap_or(DEFAULT_PARTITIONS);
            stream(config, name, Some(partitions), earlier_streams)
        }
        _ => {
            let problem = "it has more than one of `exchange`, `stream` and `super_stream`; \
                use a second route and `continue`";
            Err(problem.into())
        }
    }
}

fn exchange(
    config: &RouteConfig,
    name: &str,
    compiler: &mut Compiler<'_>,
) -> Result<Addressing, String> {
    let template = compiler.template("exchange", name)?;
    let target = match template {
        Template::Fixed(_) => {
            if name.len() > SHORT_TEXT_MAX {
                return Err("`exchange` is longer than 255 bytes".into());
            }
            let exchange_type = config.exchange_type.unwrap_or_default();
            let declare = config.declare.unwrap_or(true);
            Target::Exchange(name.into(), declare.then_some(exchange_type))
        }
        Template::Compiled(_) => {
            if config.declare == Some(true) || config.exchange_type.is_some() {
                let problem = "an exchange whose name is a template is never declared, \
                    so it takes no `declare` or `exchange_type`";
                return Err(problem.into());
            }
            Target::Templated(name.into())
        }
    };
    Ok(Addressing {
        address: Address::Exchange(template),
        target,
    })
}

fn stream(
    config: &RouteConfig,
    name: &str,
    partitions: Option<u16>,
    number: usize,
) -> Result<Addressing, String> {
    if name.is_empty() || name.len() > LONGEST_STREAM_NAME || name.contains("{{") {
        return Err(format!(
            "a stream's name must be fixed text of 1 to {LONGEST_STREAM_NAME} bytes"
        ));
    }
    if config.exchange_type.is_some() || config.unroutable.is_some() || config.ordering.is_some() {
        return Err("`exchange_type`, `unroutable` and `ordering` do not apply to streams".into());
    }
    Ok(Addressing {
        address: Address::Stream(number),
        target: Target::Stream {
            name: name.into(),
            partitions,
            declare: config.declare.unwrap_or(true),
        },
    })
}
