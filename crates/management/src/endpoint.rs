//! The management API's URL.

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::url_parts;
use url::Url;

/// Where the API is. It has no `Debug`, for the password.
pub(crate) struct Endpoint {
    /// The URL up to and including `/api`, without a login.
    pub base: String,
    /// The `authorization` header for the URL's own login, if it has one.
    pub authorization: Option<String>,
}

/// Fails unless this can be a `management_url`. No error quotes it.
pub fn validate_url(url: &str) -> Result<()> {
    Endpoint::parse(url).map(drop)
}

pub(crate) fn authorization(user: &str, password: &str) -> String {
    let login = BASE64_STANDARD.encode(format!("{user}:{password}"));
    format!("Basic {login}")
}

impl Endpoint {
    pub(crate) fn parse(url: &str) -> Result<Self> {
        let url = Url::parse(url.trim()).map_err(|error| invalid(&error.to_string()))?;
        if !["http", "https"].contains(&url.scheme()) {
            return Err(invalid("it starts with neither http:// nor https://"));
        }
        let tail = &url[url::Position::BeforePath..];
        if tail.contains('@') {
            return Err(invalid(
                "a `/`, `?` or `#` in the password must be percent-encoded",
            ));
        }
        if url.query().is_some() || url_parts::holds_password(url.path()) {
            return Err(invalid("it takes no parameters"));
        }
        // A URL from the browser's address bar ends in `/#/`, and one from a script in `/api`.
        let prefix = url.path().trim_end_matches('/');
        let prefix = prefix.strip_suffix("/api").unwrap_or(prefix);
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
        let login = |password| authorization(&decoded(url.username()), &decoded(password));
        Ok(Self {
            base: format!("{}{prefix}/api", url.origin().ascii_serialization()),
            authorization: url.password().map(login),
        })
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.base.starts_with("https:")
    }
}

fn invalid(problem: &str) -> Fault {
    let what = format!("the management API's URL is not valid: {problem}");
    Fault::new(FaultKind::Config, what).with_fix("Write it as http://host:15672.")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_ways_to_write_the_url_give_the_same_base() {
        for url in [
            "http://mq:15672",
            " HTTP://MQ:15672/\r\n",
            "http://mq:15672/#/queues",
            "http://mq:15672/api/",
            "http://app:secret@mq:15672",
        ] {
            assert_eq!(Endpoint::parse(url).unwrap().base, "http://mq:15672/api");
        }
        let prefixed = Endpoint::parse("https://mq/rabbit/").unwrap();
        assert_eq!(prefixed.base, "https://mq/rabbit/api");
    }

    #[test]
    fn a_login_in_the_url_is_decoded() {
        let endpoint = Endpoint::parse("http://app:p%40ss@mq").unwrap();
        assert_eq!(endpoint.authorization, Some(authorization("app", "p@ss")));
    }

    #[test]
    fn mistakes_are_refused_without_quoting_the_password() {
        for url in [
            "app:hunter2@mq",
            "amqp://app:hunter2@mq",
            "http://app:hunter2/x@mq",
            "http://app:12/hunter2@mq",
            "http://app:12#hunter2@mq",
            "http://mq?password=hunter2",
        ] {
            let fault = validate_url(url).unwrap_err();
            assert!(!fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
