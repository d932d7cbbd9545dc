//! Turns the connection strings of Npgsql, JDBC, SQLAlchemy and Prisma into libpq URLs, for an error's fix.
//!
//! The result is printed. So it has only settings that are known, and nothing where a password may have
//! spilt into another part of the string.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use postrider_tls::url_parts::{holds_password, is_host};

use crate::conninfo::{self, Parameters};

const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const ENCODED_IN_QUERY: &AsciiSet = &ENCODED.remove(b'/');

const PRISMA_PARAMETERS: [&str; 6] = [
    "schema",
    "connection_limit",
    "pool_timeout",
    "pgbouncer",
    "socket_timeout",
    "sslaccept",
];
const KEPT_IN_QUERY: [&str; 5] = [
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "channel_binding",
];

/// The same server and user as a libpq URL without a password, if `text` is another driver's string.
pub(crate) fn equivalent_url(text: &str) -> Option<String> {
    let text = text.trim();
    let given = match text.split_once("://") {
        Some((scheme, rest)) if !scheme.contains('=') => from_url(&scheme.to_lowercase(), rest)?,
        _ => from_npgsql(text)?,
    };
    to_url(&given)
}

fn from_url(scheme: &str, rest: &str) -> Option<Parameters> {
    let is_jdbc = scheme.starts_with("jdbc:");
    let (_, query) = rest.split_once('?').unwrap_or_default();
    // Only JDBC keeps its login in the query. Elsewhere, an `@` there may end a password with a `?`.
    if !scheme.contains("postgres") || (query.contains('@') && !is_jdbc) {
        return None;
    }
    let mut given = conninfo::parse(&format!("postgres://{rest}")).ok()?;
    let is_prisma = PRISMA_PARAMETERS
        .iter()
        .any(|name| given.contains_key(*name));
    if matches!(scheme, "postgres" | "postgresql") && !is_prisma {
        return None;
    }
    // To JDBC, `ssl=true` alone means more than it does to libpq.
    if is_jdbc && query.contains("ssl=true") && !query.contains("sslmode=") {
        given.insert("sslmode".into(), "verify-full".into());
    }
    // This is asyncpg's name.
    if let Some(mode) = given.remove("ssl").filter(|mode| mode != "false") {
        given.entry("sslmode".into()).or_insert(mode);
    }
    // To Prisma, `sslcert` is the root certificate.
    if is_prisma && let Some(roots) = given.remove("sslcert") {
        given.insert("sslrootcert".into(), roots);
    }
    if given
        .get("sslaccept")
        .is_some_and(|value| value == "strict")
    {
        given.insert("sslmode".into(), "verify-full".into());
        given.entry("sslrootcert".into()).or_insert("system".into());
    }
    Some(given)
}

fn from_npgsql(text: &str) -> Option<Parameters> {
    let mut given = Parameters::new();
    for (name, value) in npgsql_settings(text)? {
        let mut value = value.to_owned();
        let keyword = match &*name.to_lowercase().replace([' ', '_'], "") {
            "host" | "server" => "host",
            "port" => "port",
            "database" | "db" => "dbname",
            "username" | "userid" | "user" | "uid" => "user",
            "rootcertificate" => "sslrootcert",
            "sslcertificate" => "sslcert",
            "sslkey" => "sslkey",
            "channelbinding" => {
                value = value.to_lowercase();
                "channel_binding"
            }
            "sslmode" => {
                value = value
                    .to_lowercase()
                    .replace('-', "")
                    .replace("verify", "verify-");
                "sslmode"
            }
            _ => continue,
        };
        given.insert(keyword.into(), value);
    }
    // Each host may have a port of its own.
    let default_port = given.get("port").map_or("", String::as_str);
    let addresses = given.get("host")?.split(',').map(str::trim);
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses
        .map(|address| match conninfo::split_host_and_port(address) {
            (host, "") => (host, default_port),
            with_port => with_port,
        })
        .unzip();
    let addresses = [
        ("host".into(), hosts.join(",")),
        ("port".into(), ports.join(",")),
    ];
    given.extend(addresses);
    if given
        .get("sslmode")
        .is_some_and(|mode| mode == "verify-full")
    {
        given.entry("sslrootcert".into()).or_insert("system".into());
    }
    Some(given)
}

/// The `name=value` pairs between semicolons. A value in quotes may hold semicolons.
fn npgsql_settings(mut text: &str) -> Option<Vec<(&str, &str)>> {
    if !text.contains(';') {
        return None;
    }
    let mut settings = Vec::new();
    while !text.is_empty() {
        let (name, rest) = text.split_once('=')?;
        let rest = rest.trim_start();
        let (value, after) = match rest.chars().next() {
            Some(quote @ ('\'' | '"')) => rest[1..].split_once(quote)?,
            _ => rest.split_at(rest.find(';').unwrap_or(rest.len())),
        };
        let after = after.trim_start();
        if name.contains(';') || !(after.is_empty() || after.starts_with(';')) {
            return None;
        }
        settings.push((name.trim(), value.trim()));
        text = after.trim_start_matches([';', ' ']);
    }
    Some(settings)
}

fn to_url(given: &Parameters) -> Option<String> {
    let text = |keyword: &str| given.get(keyword).map_or("", String::as_str);
    let mut printed = ["user", "dbname"].into_iter().chain(KEPT_IN_QUERY);
    if printed.any(|keyword| holds_password(text(keyword))) {
        return None;
    }
    let ports: Vec<&str> = text("port").split(',').collect();
    let mut addresses = Vec::new();
    for (place, host) in text("host").split(',').enumerate() {
        if host.is_empty() || !is_host(host) {
            return None;
        }
        let mut address = if host.contains(':') {
            format!("[{host}]")
        } else {
            host.into()
        };
        if let Some(port) = ports
            .get(place)
            .or(ports.first())
            .filter(|port| !port.is_empty())
        {
            address += &format!(":{}", port.parse::<u16>().ok()?);
        }
        addresses.push(address);
    }

    let mut url = String::from("postgres://");
    if !text("user").is_empty() {
        url += &format!("{}@", utf8_percent_encode(text("user"), ENCODED));
    }
    url += &format!(
        "{}/{}",
        addresses.join(","),
        utf8_percent_encode(text("dbname"), ENCODED)
    );
    let mut separator = '?';
    for keyword in KEPT_IN_QUERY
        .into_iter()
        .filter(|keyword| given.contains_key(*keyword))
    {
        let value = utf8_percent_encode(text(keyword), ENCODED_IN_QUERY);
        url += &format!("{separator}{keyword}={value}");
        separator = '&';
    }
    Some(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_drivers_string_keeps_its_servers_user_and_strictness() {
        for (foreign, url) in [
            (
                "Server=one,two:7;Port=6;Database=My Shop;User Id=app;Password='a;Host=b';SSL Mode=VerifyFull",
                "postgres://app@one:6,two:7/My%20Shop?sslmode=verify-full&sslrootcert=system",
            ),
            (
                "jdbc:postgresql://[::1]:6/shop?user=a@b&password=p@ss&ssl=true",
                "postgres://a%40b@[::1]:6/shop?sslmode=verify-full",
            ),
            (
                "postgresql+asyncpg://app:secret@db/shop?ssl=require",
                "postgres://app@db/shop?sslmode=require",
            ),
            (
                "postgresql://app:secret@db/shop?schema=public&sslaccept=strict&sslcert=/etc/ca.pem",
                "postgres://app@db/shop?sslmode=verify-full&sslrootcert=/etc/ca.pem",
            ),
        ] {
            assert_eq!(equivalent_url(foreign).as_deref(), Some(url));
        }
    }

    #[test]
    fn other_text_and_strings_with_a_spilt_password_give_nothing() {
        for text in [
            "mysql://app:secret@db/shop",
            "postgres://app:secret@db/shop?colour=red",
            "host=db password=a;b=c",
            "Host=db;Password=a;b;Database=c",
            "Host=db;Username=app Password=secret",
            "postgresql+psycopg2://app:12/secret?a=b@db/shop",
        ] {
            assert_eq!(equivalent_url(text), None, "{text}");
        }
    }
}
