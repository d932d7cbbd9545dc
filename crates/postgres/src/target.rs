//! What a Postgres URL says: the servers, the login and the rules for TLS.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::{Roots, TlsSettings, url_parts};
use tokio_postgres::config::ChannelBinding;

use crate::{
    conninfo::{self, Parameters},
    keywords::{self, bad_url},
    session::STARTUP_OPTIONS,
};

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Whether a connection uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encryption {
    Plain,
    Tls,
}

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

/// A database, the servers that may hold it, and how to log in.
///
/// It does not implement `Debug`, because it holds the password.
#[derive(Clone)]
pub struct Target {
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) user: String,
    pub(crate) database: String,
    pub(crate) options: String,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Duration,
    pub(crate) channel_binding: ChannelBinding,
    /// The one or two attempts to connect that `sslmode` allows, in order.
    pub(crate) attempts: &'static [Encryption],
    pub(crate) tls: TlsSettings,
    password: Option<String>,
    password_file: PathBuf,
}

impl Target {
    /// Reads a URL or keyword string as libpq does, with its environment variables and default files.
    pub fn parse(url: &str) -> Result<Self> {
        let home = std::env::home_dir().unwrap_or_default();
        Self::parse_with(url, &home, |name| std::env::var(name).ok())
    }

    fn parse_with(
        url: &str,
        home: &Path,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        let given = keywords::read(url, &variable)?;
        let text = |keyword: &str| given.get(keyword).cloned();
        let user = text("user").or_else(|| variable("USER"));
        let user = user.ok_or_else(|| bad_url("it names no user"))?;
        let options = text("options").unwrap_or_default();
        Ok(Self {
            attempts: attempts(ssl_mode(&given))?,
            tls: tls_settings(&given, &home.join(".postgresql"))?,
            connect_timeout: connect_timeout(&given)?,
            endpoints: endpoints(&given)?,
            channel_binding: channel_binding(&given)?,
            database: text("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: format!("{options} {STARTUP_OPTIONS}"),
            application_name: text("application_name").unwrap_or_else(|| "postrider".into()),
            password: text("password"),
            password_file: text("passfile").map_or_else(|| home.join(".pgpass"), PathBuf::from),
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

    /// The password file is read for each connection, so a change to it needs no restart.
    pub(crate) fn password(&self, endpoint: &Endpoint) -> Option<String> {
        if self.password.is_some() {
            return self.password.clone();
        }
        let host = if endpoint.is_unix() {
            "localhost"
        } else {
            &endpoint.host
        };
        let port = endpoint.port.to_string();
        let file = std::fs::read_to_string(&self.password_file).ok()?;
        conninfo::password_from_file(&file, [host, &port, &self.database, &self.user])
    }
}

fn connect_timeout(given: &Parameters) -> Result<Duration> {
    match given.get("connect_timeout").map(|text| text.parse()) {
        // To libpq, zero means waiting for ever, which would keep the relay from the other hosts.
        None | Some(Ok(0)) => Ok(DEFAULT_CONNECT_TIMEOUT),
        Some(Ok(seconds)) => Ok(Duration::from_secs(seconds)),
        Some(Err(_)) => Err(bad_url("connect_timeout is not a number of seconds")),
    }
}

fn channel_binding(given: &Parameters) -> Result<ChannelBinding> {
    match given.get("channel_binding").map(String::as_str) {
        None | Some("prefer") => Ok(ChannelBinding::Prefer),
        Some("require") => Ok(ChannelBinding::Require),
        Some("disable") => Ok(ChannelBinding::Disable),
        Some(_) => Err(bad_url("channel_binding is not disable, prefer or require")),
    }
}

/// Pairs up the lists in `host`, `hostaddr` and `port`. A single port applies to every host.
fn endpoints(given: &Parameters) -> Result<Vec<Endpoint>> {
    let list = |keyword: &str| -> Vec<&str> {
        let text = given.get(keyword).map_or("", String::as_str);
        text.split(',').collect()
    };
    let hosts = list("host");
    let addresses = list("hostaddr");
    let mut ports = list("port");
    let count = hosts.len().max(addresses.len());
    if let [port] = ports[..] {
        ports = vec![port; count];
    }
    if ports.len() != count {
        return Err(bad_url("it has a different number of hosts and ports"));
    }

    let mut endpoints = Vec::new();
    for (index, port) in ports.into_iter().enumerate() {
        let host = hosts.get(index).copied().unwrap_or_default();
        let address = addresses.get(index).copied().unwrap_or_default();
        endpoints.push(endpoint(host, address, port)?);
    }
    Ok(endpoints)
}

/// A part that was not given is empty.
fn endpoint(host: &str, address: &str, port: &str) -> Result<Endpoint> {
    let port = match port {
        "" => DEFAULT_PORT,
        digits => digits
            .parse()
            .map_err(|_| bad_url("a port is not a number up to 65535"))?,
    };
    let host = match (host, address) {
        ("", "") => default_socket_directory(),
        ("", address) => address,
        (host, _) => host,
    };
    // A socket's folder may be any path.
    let host_is_valid = host.starts_with('/') || url_parts::is_host(host);
    if !host_is_valid || !url_parts::is_host(address) {
        return Err(bad_url("a host has a character that no host name has"));
    }
    Ok(Endpoint {
        host: host.into(),
        address: (!address.is_empty()).then(|| address.into()),
        port,
    })
}

/// libpq's default is fixed when it is built. Debian's and Red Hat's builds use the first of these.
fn default_socket_directory() -> &'static str {
    if Path::new("/var/run/postgresql").is_dir() {
        "/var/run/postgresql"
    } else {
        "/tmp"
    }
}

fn uses_system_roots(given: &Parameters) -> bool {
    given
        .get("sslrootcert")
        .is_some_and(|roots| roots == "system")
}

fn ssl_mode(given: &Parameters) -> &str {
    match given.get("sslmode") {
        Some(mode) => mode,
        None if uses_system_roots(given) => "verify-full",
        None => "prefer",
    }
}

fn attempts(ssl_mode: &str) -> Result<&'static [Encryption]> {
    match ssl_mode {
        "disable" => Ok(&[Encryption::Plain]),
        "allow" => Ok(&[Encryption::Plain, Encryption::Tls]),
        "prefer" => Ok(&[Encryption::Tls, Encryption::Plain]),
        "require" | "verify-ca" | "verify-full" => Ok(&[Encryption::Tls]),
        _ => Err(bad_url(
            "sslmode is not disable, allow, prefer, require, verify-ca or verify-full",
        )),
    }
}

fn tls_settings(given: &Parameters, default_folder: &Path) -> Result<TlsSettings> {
    let path = |keyword: &str, default_name: &str| match given.get(keyword) {
        Some(path) => PathBuf::from(path),
        None => default_folder.join(default_name),
    };
    let certificate = path("sslcert", "postgresql.crt");
    let key = path("sslkey", "postgresql.key");
    Ok(TlsSettings {
        roots: roots(given, path("sslrootcert", "root.crt"))?,
        verify_name: ssl_mode(given) == "verify-full",
        identity: certificate.exists().then_some((certificate, key)),
    })
}

fn roots(given: &Parameters, root_file: PathBuf) -> Result<Option<Roots>> {
    let mode = ssl_mode(given);
    if uses_system_roots(given) {
        if mode != "verify-full" {
            return Err(bad_url("sslrootcert=system needs sslmode=verify-full"));
        }
        return Ok(Some(Roots::System));
    }
    if root_file.exists() {
        // With a root file, libpq checks the chain in every mode.
        return Ok(Some(Roots::File(root_file)));
    }
    if mode.starts_with("verify") {
        let file = root_file.display();
        let what = format!("sslmode={mode} needs a root certificate, and {file} does not exist");
        return Err(Fault::new(FaultKind::Tls, what)
            .with_fix("Set sslrootcert in the Postgres URL to a PEM file, or to `system`."));
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::{
        Encryption::{Plain, Tls},
        *,
    };

    fn parse_in(url: &str, variables: &[(&str, &str)]) -> Result<Target> {
        let variable = |wanted: &str| {
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some(value.to_string())
        };
        Target::parse_with(url, Path::new("/no/such/home"), variable)
    }

    fn parse(url: &str) -> Target {
        parse_in(url, &[]).unwrap()
    }

    fn refusal(url: &str) -> Fault {
        parse_in(url, &[]).err().expect(url)
    }

    fn addresses(url: &str) -> Vec<String> {
        parse(url)
            .endpoints
            .iter()
            .map(Endpoint::to_string)
            .collect()
    }

    #[test]
    fn a_bare_url_gets_the_defaults() {
        let target = parse("postgres://app@db?connect_timeout=0");
        assert_eq!(target.database(), "app");
        assert_eq!(target.application_name, "postrider");
        assert_eq!(target.connect_timeout, DEFAULT_CONNECT_TIMEOUT);
        assert_eq!(target.attempts, [Tls, Plain]);
        assert_eq!(target.tls.roots, None);
        assert_eq!(target.password(&target.endpoints[0]), None);
    }

    #[test]
    fn variables_fill_in_only_what_the_url_leaves_out() {
        let variables = [
            ("PGDATABASE", "other"),
            ("PGPASSWORD", "secret"),
            ("USER", "me"),
        ];
        let target = parse_in("postgres://db/shop", &variables).unwrap();
        assert_eq!(target.database(), "shop");
        assert_eq!(target.user(), "me");
        assert_eq!(
            target.password(&target.endpoints[0]).as_deref(),
            Some("secret")
        );
    }

    #[test]
    fn hosts_take_their_own_port_or_share_a_single_one() {
        assert_eq!(addresses("postgres://app@one:1,two"), ["one:1", "two:5432"]);
        assert_eq!(
            addresses("user=app host=one,two port=7"),
            ["one:7", "two:7"]
        );
        assert_eq!(addresses("user=app hostaddr=192.0.2.1"), ["192.0.2.1:5432"]);
        assert!(parse("user=app host=/run/pg").endpoints[0].is_unix());
    }

    #[test]
    fn our_startup_options_follow_those_of_the_url() {
        let target = parse("user=app host=db options='-c statement_timeout=5'");
        assert_eq!(
            target.options,
            format!("-c statement_timeout=5 {STARTUP_OPTIONS}")
        );
    }

    #[test]
    fn sslmode_decides_the_attempts() {
        let attempts = |mode: &str| parse(&format!("postgres://app@db?{mode}")).attempts;
        assert_eq!(attempts("sslmode=disable"), [Plain]);
        assert_eq!(attempts("sslmode=allow"), [Plain, Tls]);
        assert_eq!(attempts("sslmode=require"), [Tls]);
        assert_eq!(attempts("ssl=true"), [Tls]);
    }

    #[test]
    fn system_roots_imply_verify_full_and_allow_nothing_weaker() {
        let target = parse("postgres://app@db?sslrootcert=system");
        assert_eq!(target.tls.roots, Some(Roots::System));
        assert!(target.tls.verify_name);
        let weaker = refusal("postgres://app@db?sslrootcert=system&sslmode=require");
        assert!(weaker.what.contains("needs sslmode=verify-full"));
    }

    #[test]
    fn a_root_file_is_used_in_any_mode_and_is_required_to_verify() {
        let file = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let target = parse_in("postgres://app@db", &[("PGSSLROOTCERT", file)]).unwrap();
        assert_eq!(target.tls.roots, Some(Roots::File(file.into())));
        assert!(!target.tls.verify_name);
        assert_eq!(
            refusal("postgres://app@db?sslmode=verify-ca").kind,
            FaultKind::Tls
        );
    }

    #[test]
    fn keywords_that_the_relay_decides_are_ignored_and_known_unsupported_ones_are_named() {
        let url = "postgres://app@db?target_session_attrs=any&gssencmode=disable";
        assert_eq!(addresses(url), ["db:5432"]);
        assert!(
            refusal("postgres://app@db?gssencmode=require")
                .what
                .contains("gssencmode")
        );
    }

    #[test]
    fn a_bad_url_is_a_config_fault_that_never_quotes_the_password() {
        for url in [
            "postgres://:hunter2@db",
            "postgres://app:hunter2@db:99999",
            "postgres://app:hunter2@db?sslmode=maybe",
            "postgres://app:hunter2@db?connect_timeout=soon",
            "postgres://app:hunter2@db?channel_binding=maybe",
            "postgres://app@db?password=a&hunter2=b",
            "user=app host=db;password=hunter2",
            "user=app host=a,b,c port=1,2 password=hunter2",
            "user=app host=app:hunter2@db",
        ] {
            let fault = refusal(url);
            assert_eq!(fault.kind, FaultKind::Config, "{url}");
            assert!(!fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
