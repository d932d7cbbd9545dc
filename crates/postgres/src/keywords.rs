//! Which of libpq's keywords are honoured, and where their values come from.

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::url_parts;

use crate::conninfo::{self, Parameters};

/// The keywords that are honoured, with the environment variables that libpq falls back on.
const KEYWORDS: [(&str, &str); 20] = [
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
    ("sslcrl", "PGSSLCRL"),
    ("sslcrldir", "PGSSLCRLDIR"),
    ("sslnegotiation", "PGSSLNEGOTIATION"),
    ("sslsni", "PGSSLSNI"),
    ("require_auth", "PGREQUIREAUTH"),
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
    "requirepeer",
    "requiressl",
    "service",
    "ssl",
    "ssl_max_protocol_version",
    "ssl_min_protocol_version",
    "sslcertmode",
    "sslcompression",
    "sslpassword",
    "ApplicationName",
    "connection_limit",
    "currentSchema",
    "pgbouncer",
    "pool_timeout",
    "schema",
    "search_path",
    "statement_timeout",
];

/// The keywords of `url` that have a value, with those that it leaves out taken from `variable`.
pub(crate) fn read(url: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Parameters> {
    let mut given = conninfo::parse(url).map_err(bad_url)?;
    given.retain(|keyword, value| !is_ignored(keyword, value));
    if let Some(unknown) = given.keys().find(|keyword| !is_honoured(keyword)) {
        return Err(unsupported(unknown));
    }
    for (keyword, name) in KEYWORDS {
        if let Some(value) = variable(name) {
            given.entry(keyword.into()).or_insert(value);
        }
    }
    given.retain(|_, value| !value.is_empty());
    for (keyword, value) in &given {
        if keyword != "password" && url_parts::holds_password(value) {
            return Err(bad_url(format_args!(
                "its {keyword} holds a password, \
                 as when settings are joined by `;` instead of spaces or `&`"
            )));
        }
    }
    Ok(given)
}

fn is_honoured(keyword: &str) -> bool {
    KEYWORDS.iter().any(|(known, _)| *known == keyword)
}

fn is_ignored(keyword: &str, value: &str) -> bool {
    // GSSAPI encryption is never used, which satisfies every mode but `require`.
    OVERRIDDEN.contains(&keyword) || (keyword == "gssencmode" && value != "require")
}

pub(crate) fn bad_url(problem: impl std::fmt::Display) -> Fault {
    let what = format!("the Postgres URL is not valid: {problem}");
    let fix = "Write it as postgres://user:password@host:5432/database, \
        percent-encoding special characters.";
    Fault::new(FaultKind::Config, what).with_fix(fix)
}

fn unsupported(keyword: &str) -> Fault {
    let is_safe_to_quote = FOREIGN
        .iter()
        .any(|foreign| foreign.eq_ignore_ascii_case(keyword));
    let what = if is_safe_to_quote {
        format!("the Postgres URL has the unsupported parameter {keyword:?}")
    } else {
        "the Postgres URL has an unsupported parameter, or a password with a special character"
            .into()
    };
    let known = KEYWORDS.map(|(keyword, _)| keyword).join(", ");
    let fix = format!(
        "Remove the parameter, or percent-encode the password (among keywords, quote it). \
         The parameters are: {known}."
    );
    Fault::new(FaultKind::Config, what).with_fix(fix)
}
