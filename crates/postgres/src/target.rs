//! What a Postgres URL says: the servers, the login and the rules for TLS.

use std::{
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use postrider_event::Result;
use postrider_tls::{UrlSource, url_parts};
use tokio_postgres::config::ChannelBinding;

use crate::{
    allowed_methods::AllowedMethods,
    conninfo::{self, Parameters},
    keywords::{self, bad_url},
    other_drivers::equivalent_url,
    session::STARTUP_OPTIONS,
    tls_rules::TlsRules,
};

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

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
/// It does not implement `Debug`, because it can give the password.
#[derive(Clone)]
pub struct Target {
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) user: String,
    pub(crate) database: String,
    pub(crate) options: String,
    pub(crate) application_name: String,
    pub(crate) connect_timeout: Duration,
    pub(crate) channel_binding: ChannelBinding,
    pub(crate) allowed_methods: AllowedMethods,
    pub(crate) tls: TlsRules,
    source: UrlSource,
}

/// Who one connection logs in as.
pub(crate) struct Login {
    pub user: String,
    pub password: Option<String>,
}

/// Looks an environment variable up.
type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

fn environment(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn home() -> PathBuf {
    std::env::home_dir().unwrap_or_default()
}

impl Target {
    /// Reads a URL or keyword string as libpq does, with its environment variables and default files.
    pub fn parse(url: &str) -> Result<Self> {
        Self::from_source(UrlSource::fixed(url))
    }

    /// As [`Self::parse`]. Each connection asks the source again for its login.
    pub fn from_source(source: UrlSource) -> Result<Self> {
        Self::parse_with(source.clone(), &home(), &environment).or_else(|fault| {
            let Some(url) = equivalent_url(&source.read()?.url) else {
                return Err(fault);
            };
            Err(
                bad_url("it is written for another driver than libpq").with_fix(format!(
                    "Write it as {url} and give the password in PGPASSWORD, in `password` under \
                 [postgres], or with --postgres-password-file."
                )),
            )
        })
    }

    fn parse_with(source: UrlSource, home: &Path, variable: Variables<'_>) -> Result<Self> {
        let given = parameters(&source, variable)?;
        let text = |keyword: &str| given.get(keyword).cloned();
        let user = user(&given, variable)?;
        let options = text("options").unwrap_or_default();
        let allowed_methods = text("require_auth").map(|list| AllowedMethods::parse(&list));
        Ok(Self {
            allowed_methods: allowed_methods.transpose()?.unwrap_or_default(),
            tls: TlsRules::new(&given, &home.join(".postgresql"))?,
            connect_timeout: connect_timeout(&given)?,
            endpoints: endpoints(&given)?,
            channel_binding: channel_binding(&given)?,
            database: text("dbname").unwrap_or_else(|| user.clone()),
            user,
            options: format!("{options} {STARTUP_OPTIONS}"),
            application_name: text("application_name").unwrap_or_else(|| "postrider".into()),
            source,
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

    /// Reads the login anew, so a change to any file that holds it needs no restart.
    pub(crate) fn login(&self, endpoint: &Endpoint) -> Result<Login> {
        self.login_with(endpoint, &home(), &environment)
    }

    fn login_with(
        &self,
        endpoint: &Endpoint,
        home: &Path,
        variable: Variables<'_>,
    ) -> Result<Login> {
        let given = parameters(&self.source, variable)?;
        let user = user(&given, variable)?;
        let from_password_file = || {
            let path = given.get("passfile");
            let path = path.map_or_else(|| home.join(".pgpass"), PathBuf::from);
            let host = if endpoint.is_unix() {
                "localhost"
            } else {
                &endpoint.host
            };
            let port = endpoint.port.to_string();
            let file = std::fs::read_to_string(path).ok()?;
            conninfo::password_from_file(&file, [host, &port, &self.database, &user])
        };
        let password = given.get("password").cloned().or_else(from_password_file);
        Ok(Login { user, password })
    }
}

/// The URL's keywords. The login beside it fills in what it leaves out, ahead of the environment.
fn parameters(source: &UrlSource, variable: Variables<'_>) -> Result<Parameters> {
    let server = source.read()?;
    keywords::read(&server.url, |name| {
        let beside_url = match name {
            "PGUSER" => server.user.clone(),
            "PGPASSWORD" => server.password.clone(),
            _ => None,
        };
        beside_url.or_else(|| variable(name))
    })
}

fn user(given: &Parameters, variable: Variables<'_>) -> Result<String> {
    let user = given.get("user").cloned().or_else(|| variable("USER"));
    user.ok_or_else(|| bad_url("it names no user"))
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

#[cfg(test)]
mod tests {
    use postrider_event::{Fault, FaultKind};
    use postrider_tls::ServerUrl;

    use super::*;

    const HOME: &str = "/no/such/home";

    fn parse_in(url: &str, variable: Variables<'_>) -> Result<Target> {
        Target::parse_with(UrlSource::fixed(url), Path::new(HOME), variable)
    }

    fn parse(url: &str) -> Target {
        parse_in(url, &|_| None).unwrap()
    }

    fn some_variables(name: &str) -> Option<String> {
        let value = match name {
            "PGDATABASE" => "other",
            "PGPASSWORD" => "secret",
            "USER" => "me",
            _ => return None,
        };
        Some(value.into())
    }

    /// The login as `user:password`.
    fn login(target: &Target, variable: Variables<'_>) -> String {
        let login = target.login_with(&target.endpoints[0], Path::new(HOME), variable);
        let Login { user, password } = login.unwrap();
        format!("{user}:{}", password.unwrap_or_default())
    }

    fn refusal(url: &str) -> Fault {
        parse_in(url, &|_| None).err().expect(url)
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
        assert_eq!(login(&target, &|_| None), "app:");
    }

    #[test]
    fn variables_fill_in_only_what_the_url_leaves_out() {
        let target = parse_in("postgres://db/shop", &some_variables).unwrap();
        assert_eq!(target.database(), "shop");
        assert_eq!(login(&target, &some_variables), "me:secret");
    }

    #[test]
    fn a_login_beside_the_url_gives_way_to_the_urls_own_and_not_to_variables() {
        let login_for = |url: &'static str| {
            let source = UrlSource::new(move || {
                Ok(ServerUrl {
                    url: url.into(),
                    user: Some("relay".into()),
                    password: Some("p@/%41 '".into()),
                })
            });
            let target = Target::parse_with(source, Path::new(HOME), &some_variables);
            login(&target.unwrap(), &some_variables)
        };
        assert_eq!(login_for("postgres://db/shop"), "relay:p@/%41 '");
        assert_eq!(login_for("postgres://admin:own@db/shop"), "admin:own");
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
