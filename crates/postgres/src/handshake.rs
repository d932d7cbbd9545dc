//! Logs in for replication, which tokio-postgres can't do.
//!
//! pgwire-replication's client can, but only with its own socket and its own rules for certificates
//! and passwords. Here TLS and SCRAM come from the same code as for SQL sessions, so a URL means the
//! same on both kinds of connection.

use std::sync::Arc;

use pgwire_replication::protocol::{
    ErrorFields,
    framing::{read_backend_message, write_password_message, write_query, write_startup_message},
    messages::parse_auth_request,
};
use postgres_protocol::escape::escape_identifier;
use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::Socket;
use tokio_postgres::config::SslNegotiation;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{
    authentication::Authentication,
    connection::{Connection, Origin},
    deadline::within,
    error::{OrFault, server_fault},
    session::{self, Purpose},
    socket,
    tls_rules::Encryption,
};

const PROTOCOL_3_0: i32 = 3 << 16;

// The tags of the protocol's messages.
const AUTHENTICATION: u8 = b'R';
const DATA_ROW: u8 = b'D';
const ERROR_RESPONSE: u8 = b'E';
const READY_FOR_QUERY: u8 = b'Z';

impl Connection {
    /// Logs in to the same server for replication. The socket belongs to the runtime that awaits this.
    pub fn replication_socket(&self) -> impl Future<Output = Result<Socket>> + Send + use<> {
        let origin = self.origin().clone();
        let encoding = self.transfer_encoding();
        let version = self.version();
        async move {
            let open = async {
                let mut socket = log_in(&origin, encoding).await?;
                prepare_session(&mut socket, version).await?;
                Ok(socket)
            };
            let limit = origin.target.connect_timeout;
            within(limit, "opening the replication connection", open).await
        }
    }
}

async fn log_in(origin: &Origin, encoding: &str) -> Result<Socket> {
    let Origin {
        target,
        endpoint,
        encryption,
    } = origin;
    let login = target.login(endpoint)?;
    let mut socket = socket::open(endpoint, Purpose::Replication)
        .await
        .or_fault()?;
    let mut certificate_hash = None;
    if *encryption == Encryption::Tls {
        let stream = start_tls(socket, origin).await?;
        certificate_hash = hash_of_certificate(&stream);
        socket = Box::new(stream);
    }

    let parameters = [
        ("user", &*login.user),
        ("database", &target.database),
        ("replication", "database"),
        ("client_encoding", encoding),
        ("application_name", &target.application_name),
        ("options", &target.options),
    ];
    write_startup_message(&mut socket, PROTOCOL_3_0, &parameters)
        .await
        .or_fault()?;

    let mut authentication = Authentication::new(
        &login.user,
        login.password.unwrap_or_default(),
        target.channel_binding,
        certificate_hash,
    )
    .allowing(&target.allowed_methods);
    loop {
        let message = read_backend_message(&mut socket).await.or_fault()?;
        match message.tag {
            AUTHENTICATION => {
                let (code, data) = parse_auth_request(&message.payload).or_fault()?;
                if let Some(answer) = authentication.answer(code, data)? {
                    write_password_message(&mut socket, &answer)
                        .await
                        .or_fault()?;
                }
            }
            ERROR_RESPONSE => {
                let fault = fault_from_response(&message.payload);
                return Err(with_replication_fix(fault, &login.user));
            }
            READY_FOR_QUERY => {
                authentication.finish()?;
                return Ok(socket);
            }
            _ => {}
        }
    }
}

async fn start_tls(mut socket: Socket, origin: &Origin) -> Result<TlsStream<Socket>> {
    if origin.target.tls.negotiation == SslNegotiation::Postgres {
        socket::request_tls(&mut socket).await?;
    }
    let config = origin.target.tls.client_config()?;
    let connector = TlsConnector::from(Arc::new(config));
    let name = postrider_tls::server_name(&origin.endpoint.host)?;
    connector.connect(name, socket).await.or_fault()
}

fn hash_of_certificate(stream: &TlsStream<Socket>) -> Option<Vec<u8>> {
    let (_, session) = stream.get_ref();
    postrider_tls::end_point_hash(session.peer_certificates()?.first()?)
}

/// Applies the settings of a replication session, and refuses a pooler.
async fn prepare_session(socket: &mut Socket, server_version: u32) -> Result<()> {
    /// In a row of one column, the value follows the count of columns and its own length.
    const VALUE_OFFSET: usize = 6;

    let settings = session::set_statements(Purpose::Replication, server_version);
    let sql = format!("{settings} SELECT {}", session::IS_DIRECT);
    write_query(socket, &sql).await.or_fault()?;
    let mut is_direct = None;
    loop {
        let message = read_backend_message(socket).await.or_fault()?;
        match message.tag {
            DATA_ROW => {
                let value = message.payload.get(VALUE_OFFSET..).unwrap_or_default();
                is_direct = Some(String::from_utf8_lossy(value).into_owned());
            }
            ERROR_RESPONSE => return Err(fault_from_response(&message.payload)),
            READY_FOR_QUERY => return session::require_direct(is_direct.as_deref()),
            _ => {}
        }
    }
}

fn fault_from_response(body: &[u8]) -> Fault {
    let fields = ErrorFields::parse(body);
    let code = fields.code.unwrap_or_default();
    let message = fields.message.unwrap_or_default();
    server_fault(&code, &message)
}

/// A replication login needs another privilege, and counts against another limit, than an SQL one.
fn with_replication_fix(fault: Fault, user: &str) -> Fault {
    let role = escape_identifier(user);
    match fault.kind {
        FaultKind::Privilege => fault.with_fix(format!(
            "Run: ALTER ROLE {role} REPLICATION; (on RDS: GRANT rds_replication TO {role};)"
        )),
        FaultKind::TooManyConnections => Fault {
            sqlstate: fault.sqlstate,
            ..Fault::new(FaultKind::NoFreeWalSender, fault.what)
        },
        _ => fault,
    }
}
