//! libpq's two spellings of a connection string, as keywords and values.
//!
//! No error here quotes the string, which may hold a password.

use std::collections::BTreeMap;

use postrider_tls::url_parts::holds_password;

pub(crate) type Parameters = BTreeMap<String, String>;

pub(crate) fn parse(text: &str) -> Result<Parameters, &'static str> {
    let text = text.trim();
    match text.split_once("://") {
        Some(("postgres" | "postgresql", rest)) => parse_url(rest),
        Some((scheme, _)) if !scheme.contains('=') => Err("it does not start with postgres://"),
        _ => parse_keywords(text),
    }
}

fn decode(text: &str) -> Result<String, &'static str> {
    let decoded = percent_encoding::percent_decode_str(text).decode_utf8();
    decoded
        .map(Into::into)
        .map_err(|_| "a percent-encoded part is not UTF-8")
}

fn parse_url(url: &str) -> Result<Parameters, &'static str> {
    let (credentials, rest) = match end_of_credentials(url) {
        Some(at) => (&url[..at], &url[at + 1..]),
        None => ("", url),
    };
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (authority, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err("a `/` in the password must be written %2F");
    }
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) = authority.split(',').map(split_host_and_port).unzip();

    let mut parameters = Parameters::new();
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", database),
    ];
    for (keyword, value) in parts {
        if !value.is_empty() {
            parameters.insert(keyword.into(), decode(value)?);
        }
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        // libpq takes this one spelling from JDBC.
        let pair = if pair == "ssl=true" {
            "sslmode=require"
        } else {
            pair
        };
        let (keyword, value) = pair.split_once('=').ok_or("a query parameter has no `=`")?;
        parameters.insert(decode(keyword)?, decode(value)?);
    }
    Ok(parameters)
}

/// Where the `@` after the user and the password is.
fn end_of_credentials(url: &str) -> Option<usize> {
    let before_path = url.split('/').next().unwrap_or_default();
    // A `?` may be part of a password, but not if a `password` parameter follows it.
    match before_path.split_once('?') {
        Some((before_query, query)) if holds_password(query) => before_query.rfind('@'),
        _ => before_path.rfind('@'),
    }
}

/// The port is empty if there is none. An IPv6 address loses its brackets.
pub(crate) fn split_host_and_port(address: &str) -> (&str, &str) {
    if let Some(bracketed) = address.strip_prefix('[')
        && let Some((host, port)) = bracketed.split_once(']')
    {
        return (host, port.trim_start_matches(':'));
    }
    address.split_once(':').unwrap_or((address, ""))
}

fn parse_keywords(mut text: &str) -> Result<Parameters, &'static str> {
    let mut parameters = Parameters::new();
    loop {
        let (keyword, rest) = text
            .split_once('=')
            .ok_or("it is neither a URL nor keyword=value pairs")?;
        text = rest.trim_start();
        parameters.insert(keyword.trim().into(), take_value(&mut text)?);
        if text.is_empty() {
            return Ok(parameters);
        }
    }
}

/// Removes one value, which may be in quotes, and the space after it from the front of `text`.
fn take_value(text: &mut &str) -> Result<String, &'static str> {
    let is_quoted = text.starts_with('\'');
    let mut characters = text.strip_prefix('\'').unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match characters.next() {
            None if is_quoted => return Err("a quoted value is not closed"),
            None => break,
            Some('\'') if is_quoted => break,
            Some(space) if !is_quoted && space.is_whitespace() => break,
            Some('\\') => {
                if let Some(escaped) = characters.next() {
                    value.push(escaped);
                }
            }
            Some(other) => value.push(other),
        }
    }
    *text = characters.as_str().trim_start();
    Ok(value)
}

/// Looks a password up in the text of a `.pgpass` file, by host, port, database and user.
pub(crate) fn password_from_file(file: &str, wanted: [&str; 4]) -> Option<String> {
    for line in file.lines().filter(|line| !line.starts_with('#')) {
        let fields = password_file_fields(line);
        let is_match = fields
            .iter()
            .zip(wanted)
            .all(|(field, wanted)| field == "*" || field == wanted);
        if is_match && let Some(password) = fields.get(wanted.len()) {
            return Some(password.clone());
        }
    }
    None
}

/// Splits a line at each colon that no backslash escapes.
fn password_file_fields(line: &str) -> Vec<String> {
    let mut fields = Vec::new();
    let mut field = String::new();
    let mut characters = line.chars();
    while let Some(character) = characters.next() {
        match character {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => {
                if let Some(escaped) = characters.next() {
                    field.push(escaped);
                }
            }
            other => field.push(other),
        }
    }
    fields.push(field);
    fields
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        parse(text)
            .unwrap()
            .iter()
            .map(|(key, value)| format!("{key}={value}"))
            .collect::<Vec<_>>()
            .join(" ")
    }

    #[test]
    fn urls_give_what_libpq_reads_from_them() {
        assert_eq!(
            parsed("postgresql://a%40b:p%2F?w@one:1,[::1],two/shop?sslmode=require\r\n"),
            "dbname=shop host=one,::1,two password=p/?w port=1,, sslmode=require user=a@b"
        );
        assert_eq!(
            parsed("postgres:///shop?host=/run/pg&port=5"),
            "dbname=shop host=/run/pg port=5"
        );
        assert_eq!(
            parsed("postgres://%2Frun%2Fpg/shop"),
            "dbname=shop host=/run/pg"
        );
        assert_eq!(
            parsed("postgres://app@db:1?password=p@ss"),
            "host=db password=p@ss port=1 user=app"
        );
        assert_eq!(
            parsed("postgres://db:1/shop?port=2"),
            "dbname=shop host=db port=2"
        );
    }

    #[test]
    fn keyword_strings_allow_quotes_escapes_and_spaces() {
        assert_eq!(
            parsed(r"host = db password='a \' b://' user=x"),
            "host=db password=a ' b:// user=x"
        );
    }

    #[test]
    fn other_text_is_refused() {
        for text in [
            "",
            "localhost",
            "mysql://db/shop",
            "postgres://u:a/b@db/shop",
            "password='open",
        ] {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_password_file_gives_its_first_matching_line() {
        let file = "# note\r\nother:*:*:*:no\r\n\r\ndb:5432:*:app:p\\:w\r\n*:*:*:*:late\r\n";
        assert_eq!(
            password_from_file(file, ["db", "5432", "shop", "app"]).as_deref(),
            Some("p:w")
        );
    }
}
