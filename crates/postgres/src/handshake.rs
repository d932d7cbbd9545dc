//! Logs in for replication, which tokio-postgres can't. TLS and SCRAM come from the same code as
//! for SQL sessions, so a URL means the same on both.

use pgwire_replication::protocol::{
    ErrorFields,
    framing::{
        read_backend_message, write_password_message, write_query, write_ssl_request,
        write_startup_message,
    },
    messages::{auth, parse_auth_request},
};
use postgres_protocol::authentication::{
    md5_hash,
    sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
};
use postrider_event::{Fault, Result};
use postrider_tls::Socket;
use tokio::io::AsyncReadExt;
use tokio_postgres::config;

use crate::{
    OrFault, Target,
    connection::{
        open_socket,
        session::{self, Purpose},
    },
    error::no_tls,
    quote_identifier, server_fault,
    target::Endpoint,
};

const PROTOCOL_3_0: i32 = 3 << 16;

/// Asks the server for TLS, and fails if it offers none.
pub(crate) async fn request_tls(socket: &mut Socket) -> Result<()> {
    write_ssl_request(socket).await.or_fault()?;
    match socket.read_u8().await.or_fault()? {
        b'S' => Ok(()),
        _ => Err(no_tls()),
    }
}

pub(crate) async fn log_in(
    target: &Target,
    endpoint: &Endpoint,
    encrypted: bool,
    encoding: &str,
) -> Result<Socket> {
    let mut socket = open_socket(endpoint, Purpose::Replication)
        .await
        .or_fault()?;
    let mut certificate_hash = None;
    if encrypted {
        request_tls(&mut socket).await?;
        let connector =
            tokio_rustls::TlsConnector::from(std::sync::Arc::new(target.tls.client_config()?));
        let stream = connector
            .connect(postrider_tls::server_name(&endpoint.host)?, socket)
            .await
            .or_fault()?;
        let certificate = stream
            .get_ref()
            .1
            .peer_certificates()
            .and_then(<[_]>::first);
        certificate_hash = certificate.and_then(postrider_tls::end_point_hash);
        socket = Box::new(stream);
    }
    let parameters = [
        ("user", &*target.user),
        ("database", &target.database),
        ("replication", "database"),
        ("client_encoding", encoding),
        ("application_name", &target.application_name),
        ("options", &target.options),
    ];
    write_startup_message(&mut socket, PROTOCOL_3_0, &parameters)
        .await
        .or_fault()?;
    let mut login = Login {
        target,
        password: target.password(endpoint).unwrap_or_default(),
        certificate_hash: certificate_hash
            .filter(|_| target.channel_binding != config::ChannelBinding::Disable),
        scram: None,
        bound: false,
    };
    loop {
        let message = read_backend_message(&mut socket).await.or_fault()?;
        match message.tag {
            b'R' => {
                let (code, data) = parse_auth_request(&message.payload).or_fault()?;
                if let Some(answer) = login.answer(code, data)? {
                    write_password_message(&mut socket, &answer)
                        .await
                        .or_fault()?;
                }
            }
            b'E' => return Err(refusal(&ErrorFields::parse(&message.payload), &target.user)),
            b'Z' => return login.check_finished().map(|()| socket),
            _ => {}
        }
    }
}

/// Applies the settings of a replication session, and refuses a pooler.
pub(crate) async fn prepare_session(socket: &mut Socket, server_version: u32) -> Result<()> {
    /// In a row of one column, its value follows the count of columns and its own length.
    const VALUE_OFFSET: usize = 6;

    let settings = session::set_statements(Purpose::Replication, server_version);
    write_query(socket, &format!("{settings} SELECT {}", session::IS_DIRECT))
        .await
        .or_fault()?;
    let mut is_direct = None;
    loop {
        let message = read_backend_message(socket).await.or_fault()?;
        match message.tag {
            b'D' => {
                let value = message.payload.get(VALUE_OFFSET..).unwrap_or_default();
                is_direct = Some(String::from_utf8_lossy(value).into_owned());
            }
            b'E' => return Err(reported(&ErrorFields::parse(&message.payload))),
            b'Z' => return session::require_direct(is_direct.as_deref()),
            _ => {}
        }
    }
}

fn reported(error: &ErrorFields) -> Fault {
    server_fault(
        error.code.as_deref().unwrap_or_default(),
        error.message.as_deref().unwrap_or_default(),
    )
}

fn refusal(error: &ErrorFields, user: &str) -> Fault {
    let fault = reported(error);
    let role = quote_identifier(user);
    if fault.is("42501") {
        fault.with_fix(format!(
            "Run: ALTER ROLE {role} REPLICATION; (on RDS: GRANT rds_replication TO {role};)"
        ))
    } else if fault.is("53300") {
        fault.with_fix("Raise max_wal_senders and restart Postgres.")
    } else {
        fault
    }
}

struct Login<'a> {
    target: &'a Target,
    password: String,
    certificate_hash: Option<Vec<u8>>,
    /// Present until the server has proved that it knows the password.
    scram: Option<ScramSha256>,
    bound: bool,
}

impl Login<'_> {
    fn answer(&mut self, code: i32, data: &[u8]) -> Result<Option<Vec<u8>>> {
        let terminated = |text: &str| Some([text.as_bytes(), b"\0"].concat());
        match (code, &mut self.scram) {
            (auth::OK, _) => self.check_finished().map(|()| None),
            (auth::CLEARTEXT_PASSWORD, None) => {
                self.check_finished().map(|()| terminated(&self.password))
            }
            (auth::MD5_PASSWORD, None) if let Ok(salt) = data.try_into() => {
                self.check_finished()?;
                Ok(terminated(&md5_hash(
                    self.target.user.as_bytes(),
                    self.password.as_bytes(),
                    salt,
                )))
            }
            (auth::SASL, None) => {
                let offered = data
                    .split(|&byte| byte == 0)
                    .any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
                let (mechanism, binding) = match self.certificate_hash.take() {
                    Some(hash) if offered => (
                        SCRAM_SHA_256_PLUS,
                        ChannelBinding::tls_server_end_point(hash),
                    ),
                    Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                    None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
                };
                self.bound = mechanism == SCRAM_SHA_256_PLUS;
                let first = self
                    .scram
                    .insert(ScramSha256::new(self.password.as_bytes(), binding))
                    .message();
                Ok(Some(
                    [
                        mechanism.as_bytes(),
                        b"\0",
                        &(first.len() as i32).to_be_bytes(),
                        first,
                    ]
                    .concat(),
                ))
            }
            (auth::SASL_CONTINUE, Some(scram)) => scram
                .update(data)
                .or_fault()
                .map(|()| Some(scram.message().into())),
            (auth::SASL_FINAL, Some(scram)) => {
                scram.finish(data).or_fault()?;
                self.scram = None;
                Ok(None)
            }
            _ => Err(Fault::setup(
                format!("the server asks for an unsupported kind of authentication (code {code})"),
                "Use scram-sha-256, md5, password, cert or peer in pg_hba.conf.",
            )),
        }
    }

    fn check_finished(&self) -> Result<()> {
        if self.scram.is_some()
            || (self.target.channel_binding == config::ChannelBinding::Require && !self.bound)
        {
            let what = "the server did not prove itself as SCRAM and `channel_binding` require";
            return Err(Fault::setup(
                what,
                "Check what answers at the Postgres URL.",
            ));
        }
        Ok(())
    }
}
