//! A server's URL with the login that is given beside it, and where to read both again.

use std::sync::Arc;

use postrider_event::Result;

/// A URL, and what it may leave out. It has no `Debug`, for the password.
#[derive(Clone, Default)]
pub struct ServerUrl {
    /// The URL.
    pub url: String,
    /// The user, unless the URL names one.
    pub user: Option<String>,
    /// The password, unless the URL has one. It is not percent-encoded.
    pub password: Option<String>,
}

/// Gives a URL as it is now. Each connection asks again, so a rotated secret needs no restart.
///
/// Only the login may change in this way. The hosts stay as they were first read, because a relay must
/// not move to another database or broker merely by reconnecting.
#[derive(Clone)]
pub struct UrlSource(Arc<dyn Fn() -> Result<ServerUrl> + Send + Sync>);

impl UrlSource {
    /// A source that calls `read` each time.
    pub fn new(read: impl Fn() -> Result<ServerUrl> + Send + Sync + 'static) -> Self {
        Self(Arc::new(read))
    }

    /// A URL that never changes.
    pub fn fixed(url: &str) -> Self {
        let fixed = ServerUrl {
            url: url.into(),
            ..ServerUrl::default()
        };
        Self::new(move || Ok(fixed.clone()))
    }

    /// The URL and login as they are now.
    pub fn read(&self) -> Result<ServerUrl> {
        (self.0)()
    }
}
