//! libpq's `require_auth`: the ways in which a server may ask us to log in.

use pgwire_replication::protocol::messages::auth;
use postrider_event::{Fault, FaultKind, Result};

use crate::keywords::bad_url;

/// Each method's name, and the code of the request that begins it. We never answer `gss` or `sspi`,
/// and refuse the mechanism of `oauth`, so allowing those allows nothing.
const METHODS: [(&str, Option<i32>); 7] = [
    ("none", Some(auth::OK)),
    ("password", Some(auth::CLEARTEXT_PASSWORD)),
    ("md5", Some(auth::MD5_PASSWORD)),
    ("scram-sha-256", Some(auth::SASL)),
    ("gss", None),
    ("sspi", None),
    ("oauth", None),
];

#[derive(Clone, Default)]
pub(crate) struct AllowedMethods {
    refused: Vec<&'static str>,
}

impl AllowedMethods {
    /// Reads a list of methods to allow, or of methods to refuse that each start with `!`.
    pub(crate) fn parse(list: &str) -> Result<Self> {
        let is_negated = list.starts_with('!');
        let mut listed = Vec::new();
        for entry in list.split(',') {
            if entry.starts_with('!') != is_negated {
                return Err(bad_url("require_auth mixes methods with and without `!`"));
            }
            let name = entry.strip_prefix('!').unwrap_or(entry);
            if METHODS.iter().all(|(known, _)| *known != name) {
                let known = METHODS.map(|(name, _)| name).join(", ");
                return Err(bad_url(format_args!(
                    "require_auth has a method other than {known}"
                )));
            }
            listed.push(name);
        }
        let names = METHODS.into_iter().map(|(name, _)| name);
        Ok(Self {
            refused: names
                .filter(|name| listed.contains(name) == is_negated)
                .collect(),
        })
    }

    /// Fails if the server's request with this code begins a method that is refused.
    pub(crate) fn admit(&self, code: i32) -> Result<()> {
        let method = METHODS
            .iter()
            .find(|(_, first_code)| *first_code == Some(code));
        match method {
            Some((name, _)) if self.refused.contains(name) => {
                let what = format!(
                    "the server logs us in by the method `{name}`, which `require_auth` rules out"
                );
                Err(Fault::new(FaultKind::PostgresAccess, what).with_fix(
                    "Change the role's method in pg_hba.conf, or `require_auth` in the Postgres URL.",
                ))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(list: &str) -> Vec<&'static str> {
        let allowed = AllowedMethods::parse(list).unwrap();
        let is_admitted = |code: Option<i32>| code.is_some_and(|code| allowed.admit(code).is_ok());
        let methods = METHODS.into_iter().filter(|(_, code)| is_admitted(*code));
        methods.map(|(name, _)| name).collect()
    }

    #[test]
    fn a_list_allows_only_its_methods_and_a_negated_one_all_others() {
        assert_eq!(admitted("scram-sha-256,gss"), ["scram-sha-256"]);
        assert_eq!(admitted("!password,!md5"), ["none", "scram-sha-256"]);
    }

    #[test]
    fn a_mixed_list_and_an_unknown_method_are_refused() {
        for list in ["md5,!none", "!md5,none", "scram", "md5,"] {
            assert!(AllowedMethods::parse(list).is_err(), "{list}");
        }
    }
}
