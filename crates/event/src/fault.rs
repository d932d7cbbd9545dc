use std::fmt;

/// The result of anything that involves a server or the config.
pub type Result<T, E = Fault> = std::result::Result<T, E>;

/// What it takes to get past a [`Fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Remedy {
    /// Time: an outage, a restart, a lost connection.
    Retry,
    /// A person who changes the config or a server's set-up.
    Configure,
    /// A person who decides, because going on could skip events.
    Decide,
}

/// A problem with a server or the set-up, as opposed to one with a single event.
///
/// Its text is logged and served, so it never holds a payload or a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What it takes to get past it.
    pub remedy: Remedy,
    /// What went wrong.
    pub what: String,
    /// The next step.
    pub fix: Option<String>,
    /// Postgres' error code, if Postgres reported it.
    pub sqlstate: Option<String>,
}

impl Fault {
    /// A fault that may pass by itself.
    pub fn transient(what: impl Into<String>) -> Self {
        Self { remedy: Remedy::Retry, what: what.into(), fix: None, sqlstate: None }
    }

    /// A fault in the config or a server's set-up.
    pub fn setup(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { remedy: Remedy::Configure, ..Self::transient(what).with_fix(fix) }
    }

    /// A fault on which the relay halts.
    pub fn halt(what: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { remedy: Remedy::Decide, ..Self::transient(what).with_fix(fix) }
    }

    /// A newer leader has raised the checkpoint's epoch.
    pub fn superseded() -> Self {
        Self::transient("another relay has taken over, so this one saved nothing")
    }

    /// Names the next step.
    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    /// Says what was being done.
    pub fn context(self, doing: impl fmt::Display) -> Self {
        Self { what: format!("{doing}: {}", self.what), ..self }
    }

    /// Whether Postgres reported it with this code.
    pub fn is(&self, sqlstate: &str) -> bool {
        self.sqlstate.as_deref() == Some(sqlstate)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.fix {
            Some(fix) => write!(f, "{}. {fix}", self.what.trim_end_matches('.')),
            None => f.write_str(&self.what),
        }
    }
}

impl std::error::Error for Fault {}
