//! Settles the configuration: flag over variable over file.

mod contracts;
mod delivery;
mod file;
mod outbox;
mod secrets;
mod span;
mod substitution;
mod table_names;
#[cfg(test)]
mod tests;

use std::{net::SocketAddr, sync::Arc};

use postrider_admin::{OnHole, OutboxConfig, SourceConfig};
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::AfterPublish;
use postrider_postgres::Target;
use postrider_relay::{Limits, RelayConfig};
use postrider_routing::{Router, TableConfig};
use xxhash_rust::xxh3::xxh3_64;

use self::{
    contracts::Contracts,
    file::{ConfigFile, PostgresSection, invalid},
    outbox::OutboxSection,
    secrets::{LoginSecrets, Secret},
    table_names::is_same_table,
};
pub(crate) use self::{contracts::read_schema, substitution::Servers};
use crate::{address::listen_address, cli::Global};

const DEFAULT_NAME: &str = "postrider";
const DEFAULT_TABLE: &str = "public.outbox";
const DEFAULT_LISTEN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9877);
/// Postgres cuts longer names short without a word.
const NAME_BYTES: usize = 63;

/// The settled configuration. The servers' URLs are only required by commands that use them.
pub(crate) struct Config {
    postgres: Option<Target>,
    pub slot: String,
    pub publication: String,
    on_hole: OnHole,
    pub outboxes: Vec<OutboxConfig>,
    pub router: Arc<Router>,
    pub delivery: Arc<postrider_delivery::Brokers>,
    pub limits: Limits,
    pub listen: SocketAddr,
    /// Whether the user chose `listen`.
    pub listen_is_explicit: bool,
    routing_hash: u64,
    /// Of all but the URLs, to tell whether relays agree.
    pub hash: String,
}

impl Config {
    pub(crate) fn load(global: &Global) -> Result<Self> {
        Self::load_for(global, Servers::Needed)
    }

    /// As [`Self::load`], for a command that may not need the servers' secrets.
    pub(crate) fn load_for(global: &Global, servers: Servers) -> Result<Self> {
        let file = match &global.config {
            Some(path) => ConfigFile::read(path, global, servers)?,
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
        require_valid_names(&slot, &publication)?;
        let outboxes = outboxes(global, file.outbox.as_deref())?;
        let folder = global.config_folder();
        let Contracts { compiled, schemas } = Contracts::load(&file.contract, folder)?;
        let router = Router::new(&file.route)?.with_contracts(compiled);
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
        let listen = match (global.listen, &file.http.listen) {
            (None, Some(text)) => Some(listen_address(text).map_err(invalid)?),
            (from_flag, _) => from_flag,
        };
        Ok(Self {
            postgres: postgres_target(global, &file.postgres, servers)?,
            delivery: Arc::new(delivery::brokers(global, &file, &router, servers)?),
            slot,
            publication,
            on_hole: file.postgres.on_hole,
            outboxes,
            router: Arc::new(router),
            limits,
            listen: listen.unwrap_or(DEFAULT_LISTEN),
            listen_is_explicit: listen.is_some(),
            routing_hash: xxh3_64(routing.to_string().as_bytes()),
            hash: format!("{:08x}", xxh3_64(everything.to_string().as_bytes()) as u32),
        })
    }

    /// For a command that only filters by `--table`. Routes may read the columns of any table, so the
    /// config keeps all its tables if the flag names one of them.
    pub(crate) fn load_with_all_tables(mut global: Global) -> Result<Self> {
        let Some(table) = global.table.take() else {
            return Self::load(&global);
        };
        let whole = Self::load(&global)?;
        if whole
            .outboxes
            .iter()
            .any(|outbox| is_same_table(&outbox.table, &table))
        {
            return Ok(whole);
        }
        global.table = Some(table);
        Self::load(&global)
    }

    /// For a command that needs the database.
    pub(crate) fn source(&self) -> Result<SourceConfig> {
        let Some(postgres) = self.postgres.clone() else {
            let fix = "Pass --postgres URL, set POSTRIDER_POSTGRES, \
                or set `url` under [postgres] in the --config file.";
            return Err(Fault::new(FaultKind::Config, "no database is given").with_fix(fix));
        };
        Ok(SourceConfig {
            postgres,
            slot: self.slot.clone(),
            publication: self.publication.clone(),
            on_hole: self.on_hole,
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

    /// For a command that needs the brokers.
    pub(crate) fn require_broker(&self) -> Result<()> {
        self.delivery
            .in_use()
            .try_for_each(|settings| delivery::require_url(settings))
    }
}

fn postgres_target(
    global: &Global,
    section: &PostgresSection,
    servers: Servers,
) -> Result<Option<Target>> {
    let folder = global.config_folder();
    let url = match (&global.postgres, &section.url) {
        (Some(from_flag), _) => Secret::Fixed(from_flag.clone()),
        (None, Some(text)) => Secret::configured(text, folder),
        (None, None) => return Ok(None),
    };
    let password_file = global.password_files.postgres_password_file.as_deref();
    let login = LoginSecrets::configured(section.user.as_ref(), section.password.as_ref(), folder)
        .with_password_file(password_file.filter(|_| servers == Servers::Needed));
    Target::from_source(login.beside(url)).map(Some)
}

fn require_valid_names(slot: &str, publication: &str) -> Result<()> {
    let fits = |name: &str| (1..=NAME_BYTES).contains(&name.len());
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    if !fits(slot) || !slot.bytes().all(is_allowed) {
        let what = format!("Postgres does not allow {slot:?} as a slot's name");
        let fix = format!("Use 1 to {NAME_BYTES} lower-case letters, digits and underscores.");
        return Err(Fault::new(FaultKind::Config, what).with_fix(fix));
    }
    if !fits(publication) {
        return Err(invalid(format!(
            "a publication's name must have 1 to {NAME_BYTES} bytes"
        )));
    }
    Ok(())
}

/// `--table` renames the config's only table, or chooses one of its several.
fn outboxes(global: &Global, sections: Option<&[OutboxSection]>) -> Result<Vec<OutboxConfig>> {
    let default = [OutboxSection::default()];
    let sections: Vec<&OutboxSection> = match (&global.table, sections) {
        _ if global.no_table => Vec::new(),
        (None, Some(sections)) | (Some(_), Some(sections @ [_])) => sections.iter().collect(),
        (_, None | Some([])) => default.iter().collect(),
        (Some(table), Some(several)) => {
            let named = several.iter().find(|section| {
                is_same_table(section.table.as_deref().unwrap_or(DEFAULT_TABLE), table)
            });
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
                "`retention` needs after_publish = \"mark\", \
                or nothing says which rows were delivered",
            ));
        }
        let configured = section.table.as_deref().unwrap_or(DEFAULT_TABLE);
        // The checkpoint knows a table by the config's spelling, so a flag must not respell it.
        let renamed = global
            .table
            .as_deref()
            .filter(|table| section.table.is_none() || !is_same_table(table, configured));
        Ok(OutboxConfig {
            table: renamed.unwrap_or(configured).into(),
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
