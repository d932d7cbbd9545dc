use std::{fmt, path::PathBuf, time::Duration};

use postrider_event::{Fault, Result};
use postrider_tls::{Roots, TlsSettings, url_parts};
use tokio_postgres::config::ChannelBinding;

use crate::{
    connection::session::STARTUP_OPTIONS,
    conninfo::{self, Parameters},
};

/// The keywords that are honoured, with the environment variables that libpq falls back on.
const KEYWORDS: [(&str, &str); 15] = [
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("user", "PGUSER"),
    ("password", "PGPASSWORD"),
    ("passfile", "PGPASSFILE"),
    ("dbname", "PGDATABASE"),
    ("options", "PGOPTIONS"),
    ("application_name", "PGAPPNAME"),
    ("connect_timeout", "PGCONNECT_TIMEOUT"),
    ("channel_binding", "PGCHANNELBINDING"),
    ("sslmode", "PGSSLMODE"),
    ("sslrootcert", "PGSSLROOTCERT"),
    ("sslcert", "PGSSLCERT"),
    ("sslkey", "PGSSLKEY"),
];

/// Keywords that ask for what the relay decides itself: it always needs the primary, in UTF-8, and
/// keeps its own deadlines.
const OVERRIDDEN: [&str; 9] = [
    "target_session_attrs",
    "load_balance_hosts",
    "client_encoding",
    "fallback_application_name",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "keepalives_count",
    "tcp_user_timeout",
];

/// Keywords of libpq and of other drivers that are not supported. An error names only these, because any
/// other word may be a piece of a password.
const FOREIGN: &[&str] = &[
    "gssdelegation",
    "gssencmode",
    "gsslib",
    "krbsrvname",
    "max_protocol_version",
    "min_protocol_version",
    "replication",
    "require_auth",
    "requirepeer",
    "requiressl",
    "service",
    "ssl",
    "ssl_max_protocol_version",
    "ssl_min_protocol_version",
    "sslcertmode",
    "sslcompression",
    "sslcrl",
    "sslcrldir",
    "sslnegotiation",
    "sslpassword",
    "sslsni",
    "ApplicationName",
    "connection_limit",
    "currentSchema",
    "pgbouncer",
    "pool_timeout",
    "schema",
    "search_path",
    "statement_timeout",
];

/// One server of a [`Target`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Endpoint {
    pub host: String,
    /// Where to connect, if not to `host`.
    pub address: Option<String>,
    pub port: u16,
}

impl Endpoint {
    pub(crate) fn is_unix(&self) -> bool {
        self.address.is_none() && self.host.starts_with('/')
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// A database, the servers that may hold it, and how to log in. It has no `Debug`, for the password.
#[derive(Clone)]
pub struct Target {
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) user: String,
    pub(crate) database: String,
    pub(crate) options: String,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Duration,
    pub(crate) channel_binding: ChannelBinding,
    /// Whether to use TLS, for each attempt that `sslmode` allows.
    pub(crate) encryption: &'static [bool],
    pub(crate) tls: TlsSettings,
    password: Option<String>,
    password_file: PathBuf,
}

fn bad_url(problem: impl fmt::Display) -> Fault {
    let fix = "Write it as postgres://user:password@host:5432/database, percent-encoding special characters.";
    Fault::setup(format!("the Postgres URL is not valid: {problem}"), fix)
}

fn unsupported(keyword: &str) -> Fault {
    let what = if FOREIGN
        .iter()
        .any(|foreign| foreign.eq_ignore_ascii_case(keyword))
    {
        format!("the Postgres URL has the unsupported parameter {keyword:?}")
    } else {
        "the Postgres URL has an unsupported parameter, or a password with a special character"
            .to_owned()
    };
    let known = KEYWORDS.map(|(keyword, _)| keyword).join(", ");
    let fix = format!(
        "Remove the parameter, or percent-encode the password (among keywords, quote it). The parameters are: {known}."
    );
    Fault::setup(what, fix)
}

impl Target {
    /// Reads a URL or keyword string as libpq does, with its environment variables and default files.
    pub fn parse(url: &str) -> Result<Self> {
        let mut given = conninfo::parse(url).map_err(bad_url)?;
        given.retain(|keyword, value| {
            !OVERRIDDEN.contains(&&**keyword) && (keyword != "gssencmode" || value == "require")
        });
        if let Some(unknown) = given
            .keys()
            .find(|given| KEYWORDS.iter().all(|(known, _)| known != given))
        {
            return Err(unsupported(unknown));
        }
        for (keyword, variable) in KEYWORDS {
            if let Ok(value) = std::env::var(variable) {
                given.entry(keyword.into()).or_insert(value);
            }
        }
        given.retain(|_, value| !value.is_empty());
        for (keyword, value) in &given {
            if keyword != "password" && url_parts::holds_password(value) {
                return Err(bad_url(format_args!(
                    "its {keyword} holds a password, as when settings are joined by `;` instead of spaces or `&`"
                )));
            }
        }

        let home = std::env::home_dir().unwrap_or_default();
        let user = given.remove("user").or_else(|| std::env::var("USER").ok());
        let user = user.ok_or_else(|| bad_url("it names no user"))?;
        let (encryption, tls) = tls(&given, &home.join(".postgresql"))?;
        let seconds = given
            .get("connect_timeout")
            .map(|text| text.parse::<u64>())
            .transpose();
        let seconds = seconds.map_err(|_| bad_url("connect_timeout is not a number of seconds"))?;
        Ok(Self {
            endpoints: endpoints(&given)?,
            database: given.remove("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: format!(
                "{} {STARTUP_OPTIONS}",
                given.remove("options").unwrap_or_default()
            ),
            application_name: given
                .remove("application_name")
                .unwrap_or_else(|| "postrider".into()),
            connect_timeout: Duration::from_secs(
                seconds.filter(|&seconds| seconds > 0).unwrap_or(5),
            ),
            channel_binding: match given.get("channel_binding").map(String::as_str) {
                None | Some("prefer") => ChannelBinding::Prefer,
                Some("require") => ChannelBinding::Require,
                Some("disable") => ChannelBinding::Disable,
                Some(_) => {
                    return Err(bad_url("channel_binding is not disable, prefer or require"));
                }
            },
            encryption,
            tls,
            password: given.remove("password"),
            password_file: given
                .get("passfile")
                .map_or_else(|| home.join(".pgpass"), PathBuf::from),
        })
    }

    /// The database's name.
    pub fn database(&self) -> &str {
        &self.database
    }

    /// The role that logs in.
    pub fn user(&self) -> &str {
        &self.user
    }

    pub(crate) fn password(&self, endpoint: &Endpoint) -> Option<String> {
        self.password.clone().or_else(|| {
            let host = if endpoint.is_unix() {
                "localhost"
            } else {
                &endpoint.host
            };
            let file = std::fs::read_to_string(&self.password_file).ok()?;
            conninfo::password_from_file(
                &file,
                [host, &endpoint.port.to_string(), &self.database, &self.user],
            )
        })
    }
}

fn endpoints(given: &Parameters) -> Result<Vec<Endpoint>> {
    let list = |keyword| {
        given
            .get(keyword)
            .map_or("", String::as_str)
            .split(',')
            .collect::<Vec<_>>()
    };
    let (hosts, addresses, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = hosts.len().max(addresses.len());
    if ports.len() != 1 && ports.len() != count {
        return Err(bad_url("it has a different number of hosts and ports"));
    }
    let entry = |list: &[&str], n: usize| {
        list.get(n)
            .filter(|text| !text.is_empty())
            .map(|text| text.to_string())
    };
    (0..count)
        .map(|n| {
            let port = entry(&ports, n.min(ports.len() - 1)).map_or(Ok(5432), |port| port.parse());
            let port = port.map_err(|_| bad_url("a port is not a number up to 65535"))?;
            let address = entry(&addresses, n);
            let host = entry(&hosts, n)
                .or(address.clone())
                .unwrap_or_else(|| default_socket_directory().into());
            // A socket's folder may be any path.
            let host_is_valid = host.starts_with('/') || url_parts::is_host(&host);
            if !host_is_valid || !address.as_deref().is_none_or(url_parts::is_host) {
                return Err(bad_url("a host has a character that no host name has"));
            }
            Ok(Endpoint {
                host,
                address,
                port,
            })
        })
        .collect()
}

/// libpq's is fixed when it is built: Debian's and Red Hat's builds have the first.
fn default_socket_directory() -> &'static str {
    if std::path::Path::new("/var/run/postgresql").is_dir() {
        "/var/run/postgresql"
    } else {
        "/tmp"
    }
}

fn tls(given: &Parameters, defaults: &std::path::Path) -> Result<(&'static [bool], TlsSettings)> {
    let path = |keyword, default| {
        given
            .get(keyword)
            .map_or_else(|| defaults.join(default), PathBuf::from)
    };
    let system_roots = given
        .get("sslrootcert")
        .is_some_and(|roots| roots == "system");
    let mode = given.get("sslmode").map_or(
        if system_roots {
            "verify-full"
        } else {
            "prefer"
        },
        String::as_str,
    );
    let encryption: &[bool] = match mode {
        "disable" => &[false],
        "allow" => &[false, true],
        "prefer" => &[true, false],
        "require" | "verify-ca" | "verify-full" => &[true],
        _ => {
            return Err(bad_url(
                "sslmode is not disable, allow, prefer, require, verify-ca or verify-full",
            ));
        }
    };
    let root_file = path("sslrootcert", "root.crt");
    let roots = if system_roots && mode != "verify-full" {
        return Err(bad_url("sslrootcert=system needs sslmode=verify-full"));
    } else if system_roots {
        Some(Roots::System)
    } else if root_file.exists() {
        // With a root file, libpq checks the chain in every mode.
        Some(Roots::File(root_file))
    } else if mode.starts_with("verify") {
        return Err(Fault::setup(
            format!(
                "sslmode={mode} needs a root certificate, and {} does not exist",
                root_file.display()
            ),
            "Set sslrootcert in the Postgres URL to a PEM file, or to `system`.",
        ));
    } else {
        None
    };
    let certificate = path("sslcert", "postgresql.crt");
    let identity = certificate
        .exists()
        .then(|| (certificate, path("sslkey", "postgresql.key")));
    Ok((
        encryption,
        TlsSettings {
            roots,
            verify_name: mode == "verify-full",
            identity,
        },
    ))
}
