//! Opens an SQL session as libpq does: on each host in turn, with or without TLS as `sslmode` says.

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::Socket;
use tokio_postgres::{
    Config, NoTls,
    config::{SslMode, SslNegotiation},
    tls::{MakeTlsConnect, TlsConnect},
};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{
    connection::{Connection, Origin},
    deadline::within,
    error::{OrFault, client_fault, no_tls},
    login_guard::Guarded,
    session::Purpose,
    socket,
    target::{Endpoint, Login, Target},
    tls_rules::Encryption,
};

/// How one attempt to connect, with or without TLS, failed.
enum Failure {
    /// libpq would fail too, and then make the other attempt if `sslmode` allows one.
    Refused(Fault),
    /// No other attempt follows. Above all, we must not go without TLS where libpq would have used it.
    Final(Fault),
}

impl Failure {
    fn of_tls_login(error: tokio_postgres::Error) -> Self {
        let cause = std::error::Error::source(&error).and_then(|cause| cause.downcast_ref());
        let fault = client_fault(&error);
        if cause.is_some_and(postrider_tls::may_be_our_limit) {
            Self::Final(fault)
        } else {
            fault.into()
        }
    }

    fn into_fault(self) -> Fault {
        match self {
            Self::Refused(fault) | Self::Final(fault) => fault,
        }
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        if fault.needs_a_person() {
            Self::Refused(fault)
        } else {
            Self::Final(fault)
        }
    }
}

impl Connection {
    /// Opens another SQL session on the same server.
    pub async fn sibling(&self) -> Result<Self> {
        let origin = self.origin();
        origin.target.connect_to(&origin.endpoint).await
    }
}

impl Target {
    /// Connects to whichever of the hosts is the primary.
    pub async fn connect(&self) -> Result<Connection> {
        let mut faults = Vec::new();
        for endpoint in &self.endpoints {
            match self.connect_to(endpoint).await {
                Ok(connection) => return Ok(connection),
                Err(fault) => {
                    faults.push(fault.context(format_args!("can't use Postgres at {endpoint}")))
                }
            }
        }
        Err(fault_of_all_hosts(faults))
    }

    async fn connect_to(&self, endpoint: &Endpoint) -> Result<Connection> {
        let attempts = if endpoint.is_unix() {
            &[Encryption::Plain]
        } else {
            self.tls.attempts
        };
        let first = match self.attempt_in_time(endpoint, attempts[0]).await {
            Ok(connection) => return Ok(connection),
            Err(Failure::Final(fault)) => return Err(fault),
            Err(Failure::Refused(fault)) => fault,
        };
        let Some(&encryption) = attempts.get(1) else {
            return Err(first);
        };
        self.attempt_in_time(endpoint, encryption)
            .await
            .map_err(|second| fault_of_both_attempts(first, second.into_fault()))
    }

    async fn attempt_in_time(
        &self,
        endpoint: &Endpoint,
        encryption: Encryption,
    ) -> Result<Connection, Failure> {
        let attempt = async { Ok(self.attempt(endpoint, encryption).await) };
        within(self.connect_timeout, "connecting", attempt).await?
    }

    async fn attempt(
        &self,
        endpoint: &Endpoint,
        encryption: Encryption,
    ) -> Result<Connection, Failure> {
        let login = self.login(endpoint).map_err(Failure::Final)?;
        let mut config = self.client_config(&login);
        let mut socket = socket::open(endpoint, Purpose::Sql).await.or_fault()?;
        let mut target = self.clone();
        target.user = login.user;
        let origin = Origin {
            target,
            endpoint: endpoint.clone(),
            encryption,
        };
        if encryption == Encryption::Plain {
            config.ssl_mode(SslMode::Disable);
            let socket: Socket = Box::new(Guarded::new(socket, &self.allowed_methods));
            let (client, driver) = config.connect_raw(socket, NoTls).await.or_fault()?;
            return Ok(Connection::start(client, driver, origin).await?);
        }

        let connector = match self.tls_connector(endpoint) {
            Ok(connector) => connector,
            Err(unusable_file) => {
                // The file matters only if the server offers TLS.
                if self.tls.negotiation == SslNegotiation::Postgres {
                    socket::request_tls(&mut socket).await?;
                }
                return Err(Failure::Final(unusable_file));
            }
        };
        config.ssl_mode(SslMode::Require);
        config.ssl_negotiation(self.tls.negotiation);
        let connector = Guarded::new(connector, &self.allowed_methods);
        let login = config.connect_raw(socket, connector).await;
        let (client, driver) = login.map_err(Failure::of_tls_login)?;
        Ok(Connection::start(client, driver, origin).await?)
    }

    fn client_config(&self, login: &Login) -> Config {
        let mut config = Config::new();
        config
            .user(&login.user)
            .dbname(&self.database)
            .options(&self.options)
            .application_name(&self.application_name)
            .channel_binding(self.channel_binding);
        if let Some(password) = &login.password {
            config.password(password);
        }
        config
    }

    fn tls_connector(
        &self,
        endpoint: &Endpoint,
    ) -> Result<
        impl TlsConnect<Socket, Stream: Send + 'static, Error = std::io::Error, Future: Send + 'static>
        + use<>,
    > {
        let mut maker = MakeRustlsConnect::new(self.tls.client_config()?);
        MakeTlsConnect::<Socket>::make_tls_connect(&mut maker, &endpoint.host).map_err(|error| {
            Fault::new(FaultKind::Config, error.to_string())
                .with_fix("Correct the host name in the Postgres URL.")
        })
    }
}

/// What to report when no host could be used: the first fault that needs a person, or else all of them.
fn fault_of_all_hosts(mut faults: Vec<Fault>) -> Fault {
    if let Some(index) = faults.iter().position(Fault::needs_a_person) {
        return faults.swap_remove(index);
    }
    let texts: Vec<_> = faults.into_iter().map(|fault| fault.what).collect();
    Fault::new(FaultKind::PostgresUnreachable, texts.join("; "))
}

/// What to report when the attempts with and without TLS have both failed.
fn fault_of_both_attempts(first: Fault, second: Fault) -> Fault {
    const INVALID_PASSWORD: &str = "28P01";
    if first.is(INVALID_PASSWORD) {
        // A wrong password says more than the other attempt's refusal by pg_hba.conf.
        first
    } else if first == second || first == no_tls() {
        second
    } else {
        Fault {
            what: format!("{}; on a second attempt, {}", first.what, second.what),
            ..second
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::server_fault;

    fn lost(what: &str) -> Fault {
        Fault::new(FaultKind::ConnectionLost, what)
    }

    #[test]
    fn hosts_that_are_down_are_all_named_unless_another_needs_a_person() {
        let all = fault_of_all_hosts(vec![lost("one"), lost("two")]);
        assert_eq!(all, Fault::new(FaultKind::PostgresUnreachable, "one; two"));
        let password = server_fault("28P01", "wrong password");
        assert_eq!(
            fault_of_all_hosts(vec![lost("one"), password.clone()]),
            password
        );
    }

    #[test]
    fn of_two_attempts_only_the_one_that_says_more_is_reported() {
        let password = server_fault("28P01", "wrong password");
        let no_entry = server_fault("28000", "no entry");
        assert_eq!(
            fault_of_both_attempts(password.clone(), no_entry.clone()),
            password
        );
        assert_eq!(fault_of_both_attempts(no_tls(), no_entry.clone()), no_entry);
        assert_eq!(
            fault_of_both_attempts(no_entry, lost("reset")),
            lost("Postgres says: no entry; on a second attempt, reset")
        );
    }
}
