//! The config file, as it is written.

use std::path::Path;

use postrider_admin::OnHole;
use postrider_delivery::QueueConfig;
use postrider_event::{BrokerName, Fault, FaultKind, Result};
use postrider_relay::Limits;
use postrider_routing::RouteConfig;
use postrider_tls::url_parts::holds_password;
use serde::Deserialize;
use toml::de::{DeTable, DeValue};

use super::{
    outbox::OutboxSection,
    secrets::Unresolved,
    span::Span,
    substitution::{Servers, substitute_sections},
};
use crate::{cli::Global, output::without_login};

/// The fault for a config that breaks a rule.
pub(super) fn invalid(what: impl Into<String>) -> Fault {
    Fault::new(FaultKind::Config, what)
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct ConfigFile {
    pub postgres: PostgresSection,
    pub rabbitmq: RabbitmqSection,
    pub broker: Vec<BrokerSection>,
    pub http: HttpSection,
    pub relay: RelaySection,
    /// Absent means the default table. Empty means none.
    pub outbox: Option<Vec<OutboxSection>>,
    pub route: Vec<RouteConfig>,
    pub queue: Vec<QueueConfig>,
    pub contract: Vec<ContractSection>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[contract]] section")]
pub(super) struct ContractSection {
    #[serde(rename = "type")]
    pub kind: String,
    pub version: Option<u32>,
    pub schema: std::path::PathBuf,
    #[serde(default)]
    pub deprecated: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [postgres] section")]
pub(super) struct PostgresSection {
    pub url: Option<Unresolved>,
    pub user: Option<Unresolved>,
    pub password: Option<Unresolved>,
    pub slot: Option<String>,
    pub publication: Option<String>,
    #[serde(default)]
    pub on_hole: OnHole,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [rabbitmq] section")]
pub(super) struct RabbitmqSection {
    pub url: Option<Urls>,
    pub user: Option<Unresolved>,
    pub password: Option<Unresolved>,
    pub stream_url: Option<Urls>,
    pub stream_frame_max: Option<u32>,
    pub management_url: Option<String>,
}

/// A name, and all that `[rabbitmq]` takes. serde can't both flatten a section and refuse unknown keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[broker]] section")]
pub(super) struct BrokerSection {
    pub name: BrokerName,
    url: Option<Urls>,
    user: Option<Unresolved>,
    password: Option<Unresolved>,
    stream_url: Option<Urls>,
    stream_frame_max: Option<u32>,
    management_url: Option<String>,
}

impl BrokerSection {
    pub(super) fn settings(&self) -> RabbitmqSection {
        RabbitmqSection {
            url: self.url.clone(),
            user: self.user.clone(),
            password: self.password.clone(),
            stream_url: self.stream_url.clone(),
            stream_frame_max: self.stream_frame_max,
            management_url: self.management_url.clone(),
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "a URL or a list of URLs")]
pub(super) enum Urls {
    One(Unresolved),
    Several(Vec<Unresolved>),
}

impl Urls {
    pub(super) fn all(&self) -> &[Unresolved] {
        match self {
            Self::One(url) => std::slice::from_ref(url),
            Self::Several(urls) => urls,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an [http] section")]
pub(super) struct HttpSection {
    pub listen: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [relay] section")]
pub(super) struct RelaySection {
    window_events: Option<usize>,
    window_bytes: Option<usize>,
    max_attempts: Option<u32>,
    max_held: Option<usize>,
    max_spool_bytes: Option<u64>,
    retry_delay: Option<Span>,
}

impl RelaySection {
    pub(super) fn limits(&self) -> Result<Limits, &'static str> {
        let default = Limits::default();
        let limits = Limits {
            window_events: self.window_events.unwrap_or(default.window_events),
            window_bytes: self.window_bytes.unwrap_or(default.window_bytes),
            max_attempts: self.max_attempts.unwrap_or(default.max_attempts),
            max_held: self.max_held.unwrap_or(default.max_held),
            max_spool_bytes: self.max_spool_bytes.unwrap_or(default.max_spool_bytes),
            retry_delay: self
                .retry_delay
                .map_or(default.retry_delay, |delay| delay.0),
        };
        if !(1..=1_000_000).contains(&limits.window_events)
            || !(1..=1 << 30).contains(&limits.window_bytes)
        {
            Err("`window_events` must be from 1 to 1000000, \
                and `window_bytes` from 1 to 1073741824")
        } else if limits.max_attempts == 0 || limits.max_held == 0 {
            Err("`max_attempts` and `max_held` must be at least 1")
        } else {
            Ok(limits)
        }
    }
}

impl ConfigFile {
    pub(super) fn read(path: &Path, global: &Global, servers: Servers) -> Result<Self> {
        let shown = without_login(&path.to_string_lossy());
        let unreadable = |error| {
            invalid(format!("can't read the config file {shown}: {error}"))
                .with_fix("Check its path, and that it is saved as UTF-8.")
        };
        let text = std::fs::read_to_string(path)
            .map_err(unreadable)?
            .replace("\r\n", "\n");
        // toml's own report would quote the line, and the line may hold a password.
        let at = |offset: usize, problem: &str| {
            let line = 1 + text
                .bytes()
                .take(offset)
                .filter(|&byte| byte == b'\n')
                .count();
            invalid(format!("{shown}:{line}: {}", without_urls(problem)))
                .with_fix(format!("Correct line {line} of the config file."))
        };
        let mistake = |error: toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            let hint = if error.message().ends_with("expected a sequence") {
                "; write this section's name in [[double brackets]]"
            } else if has_typographic_mark(&text, offset) {
                "; the line has a curly quote or a special space, as text from a web page can"
            } else {
                ""
            };
            at(offset, &format!("{}{hint}", error.message()))
        };
        let mut document = DeTable::parse(&text).map_err(mistake)?;
        // A URL that a flag replaces need not be resolvable.
        if global.postgres.is_some() {
            remove_url(document.get_mut(), "postgres");
        }
        if global.amqp.is_some() {
            remove_url(document.get_mut(), "rabbitmq");
        }
        let folder = path.parent().unwrap_or(Path::new(""));
        let excused = substitute_sections(document.get_mut(), folder, servers)
            .map_err(|failure| at(failure.offset, &failure.problem))?;
        for failure in excused {
            let what = at(failure.offset, &failure.problem).what;
            tracing::warn!("{what}; this command needs no server, so it skips that setting");
        }
        Self::deserialize(toml::de::Deserializer::from(document)).map_err(mistake)
    }
}

/// Whether the line at this offset has a character that only looks like one of TOML's own.
fn has_typographic_mark(text: &str, offset: usize) -> bool {
    let (before, after) = text.split_at_checked(offset).unwrap_or_default();
    let start = before.rsplit('\n').next().unwrap_or_default();
    let end = after.lines().next().unwrap_or_default();
    let is_mark =
        |letter: char| "‘’“”".contains(letter) || (letter.is_whitespace() && !letter.is_ascii());
    start.contains(is_mark) || end.contains(is_mark)
}

/// The login that stands beside the URL goes with it, so that it is never sent to another server.
fn remove_url(document: &mut DeTable<'_>, section: &str) {
    if let Some(section) = document.get_mut(section)
        && let DeValue::Table(section) = section.get_mut()
        && section.remove("url").is_some()
    {
        section.remove("user");
        section.remove("password");
    }
}

/// serde quotes a value that is in the wrong place, between `"` or backticks. The value may hold either.
fn without_urls(message: &str) -> String {
    let (found, expected) = message.split_at(message.rfind(", expected ").unwrap_or(message.len()));
    let Some(quote) = found.find(['"', '`']) else {
        return message.to_owned();
    };
    let (kind, value) = found.split_at(quote);
    if value.contains("://") || value.contains('@') || holds_password(value) {
        format!("{kind}\"...\"{expected}")
    } else {
        message.to_owned()
    }
}
