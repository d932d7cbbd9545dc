//! A server's URL, user and password, which are worked out again for each connection.

use std::path::{Path, PathBuf};

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::{ServerUrl, UrlSource};
use serde::Deserialize;

use super::substitution::{read_text, substitute};
use crate::output::without_login;

/// Text of the config file that still has its `${...}`. It has no `Debug`, for the password.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub(super) struct Unresolved(String);

/// serde's own error for a value of another type would quote it, as it would a password of digits.
impl TryFrom<toml::Value> for Unresolved {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value {
            toml::Value::String(text) => Ok(Self(text)),
            _ => Err("this value must be text, in quotes".into()),
        }
    }
}

/// Where a URL, a user or a password comes from.
#[derive(Clone)]
pub(super) enum Secret {
    /// A flag or a variable.
    Fixed(String),
    /// A file that a flag names.
    File(PathBuf),
    /// The config file, whose paths are relative to `folder`.
    Configured { text: Unresolved, folder: PathBuf },
}

impl Secret {
    pub(super) fn configured(text: &Unresolved, folder: &Path) -> Self {
        Self::Configured {
            text: text.clone(),
            folder: folder.into(),
        }
    }

    fn read(&self) -> Result<String> {
        let outcome = match self {
            Self::Fixed(text) => Ok(text.clone()),
            // The path is left out, since the password itself may have been given in its place.
            Self::File(path) => {
                read_text(path).map_err(|error| format!("can't read the password file: {error}"))
            }
            Self::Configured { text, folder } => substitute(&text.0, folder),
        };
        outcome.map_err(|problem| {
            Fault::new(FaultKind::Config, without_login(&problem))
                .with_fix("Check the file's path, and that the relay's user may read it.")
        })
    }
}

/// The user and password for those URLs of a server that have none.
#[derive(Clone)]
pub(super) struct LoginSecrets {
    user: Option<Secret>,
    password: Option<Secret>,
}

impl LoginSecrets {
    /// From a section's `user` and `password`.
    pub(super) fn configured(
        user: Option<&Unresolved>,
        password: Option<&Unresolved>,
        folder: &Path,
    ) -> Self {
        let secret = |text| Secret::configured(text, folder);
        Self {
            user: user.map(secret),
            password: password.map(secret),
        }
    }

    /// A flag's password file overrides the section's password.
    pub(super) fn with_password_file(self, path: Option<&Path>) -> Self {
        let from_file = path.map(|path| Secret::File(path.into()));
        Self {
            password: from_file.or(self.password),
            ..self
        }
    }

    pub(super) fn beside(&self, url: Secret) -> UrlSource {
        let Self { user, password } = self.clone();
        UrlSource::new(move || {
            Ok(ServerUrl {
                url: url.read()?,
                user: user.as_ref().map(Secret::read).transpose()?,
                password: password.as_ref().map(Secret::read).transpose()?,
            })
        })
    }
}
