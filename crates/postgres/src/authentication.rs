//! Answers a server's authentication requests on a replication connection. There is no I/O here.

use pgwire_replication::protocol::messages::auth;
use postgres_protocol::authentication::{
    md5_hash,
    sasl::{ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256},
};
use postrider_event::{Fault, FaultKind, Result};
use tokio_postgres::config::ChannelBinding as BindingMode;

use crate::{allowed_methods::AllowedMethods, error::OrFault};

/// One login.
pub(crate) struct Authentication<'a> {
    user: &'a str,
    password: String,
    binding_mode: BindingMode,
    /// The hash of the server's certificate, if the login may be bound to it.
    certificate_hash: Option<Vec<u8>>,
    /// The SCRAM exchange, until the server has proved that it knows the password.
    scram: Option<ScramSha256>,
    is_bound: bool,
    allowed: AllowedMethods,
    has_been_asked: bool,
}

impl<'a> Authentication<'a> {
    pub(crate) fn new(
        user: &'a str,
        password: String,
        binding_mode: BindingMode,
        certificate_hash: Option<Vec<u8>>,
    ) -> Self {
        Self {
            user,
            password,
            binding_mode,
            certificate_hash: certificate_hash.filter(|_| binding_mode != BindingMode::Disable),
            scram: None,
            is_bound: false,
            allowed: AllowedMethods::default(),
            has_been_asked: false,
        }
    }

    pub(crate) fn allowing(self, allowed: &AllowedMethods) -> Self {
        Self {
            allowed: allowed.clone(),
            ..self
        }
    }

    /// Fails unless the server may declare the login complete now.
    pub(crate) fn finish(&self) -> Result<()> {
        if !self.has_been_asked {
            self.allowed.admit(auth::OK)?;
        }
        self.require_no_proof_missing()
    }

    /// The body of the message that answers a request, if the request needs an answer.
    pub(crate) fn answer(&mut self, code: i32, data: &[u8]) -> Result<Option<Vec<u8>>> {
        if code != auth::OK {
            self.allowed.admit(code)?;
            self.has_been_asked = true;
        }
        match (code, &mut self.scram) {
            (auth::OK, _) => {
                self.finish()?;
                Ok(None)
            }
            (auth::CLEARTEXT_PASSWORD, None) => {
                self.require_no_proof_missing()?;
                Ok(Some(c_string(&self.password)))
            }
            (auth::MD5_PASSWORD, None) if let Ok(salt) = data.try_into() => {
                self.require_no_proof_missing()?;
                let hash = md5_hash(self.user.as_bytes(), self.password.as_bytes(), salt);
                Ok(Some(c_string(&hash)))
            }
            (auth::SASL, None) => Ok(Some(self.start_scram(data))),
            (auth::SASL_CONTINUE, Some(scram)) => {
                scram.update(data).or_fault()?;
                Ok(Some(scram.message().into()))
            }
            (auth::SASL_FINAL, Some(scram)) => {
                scram.finish(data).or_fault()?;
                self.scram = None;
                Ok(None)
            }
            _ => Err(unsupported(code)),
        }
    }

    /// Chooses among the server's mechanisms, and returns the body of a SASLInitialResponse.
    fn start_scram(&mut self, mechanisms: &[u8]) -> Vec<u8> {
        let offers_binding = mechanisms
            .split(|&byte| byte == 0)
            .any(|name| name == SCRAM_SHA_256_PLUS.as_bytes());
        self.is_bound = offers_binding && self.certificate_hash.is_some();
        let binding = match self.certificate_hash.take() {
            Some(hash) if offers_binding => ChannelBinding::tls_server_end_point(hash),
            Some(_) => ChannelBinding::unrequested(),
            None => ChannelBinding::unsupported(),
        };
        let mechanism = if self.is_bound {
            SCRAM_SHA_256_PLUS
        } else {
            SCRAM_SHA_256
        };
        let scram = ScramSha256::new(self.password.as_bytes(), binding);

        let mut body = c_string(mechanism);
        body.extend_from_slice(&(scram.message().len() as i32).to_be_bytes());
        body.extend_from_slice(scram.message());
        self.scram = Some(scram);
        body
    }

    /// Fails if the server has left SCRAM unfinished, or has avoided a channel binding that is required.
    fn require_no_proof_missing(&self) -> Result<()> {
        let lacks_binding = self.binding_mode == BindingMode::Require && !self.is_bound;
        if self.scram.is_some() || lacks_binding {
            let what = "the server did not prove itself as SCRAM and `channel_binding` require";
            return Err(Fault::new(FaultKind::PostgresAccess, what)
                .with_fix("Check what answers at the Postgres URL."));
        }
        Ok(())
    }
}

fn c_string(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

fn unsupported(code: i32) -> Fault {
    let what = format!("the server asks for an unsupported kind of authentication (code {code})");
    Fault::new(FaultKind::PostgresAccess, what)
        .with_fix("Use scram-sha-256, md5, password, cert or peer in pg_hba.conf.")
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH_MECHANISMS: &[u8] = b"SCRAM-SHA-256-PLUS\0SCRAM-SHA-256\0\0";

    fn over_tls(mode: BindingMode) -> Authentication<'static> {
        Authentication::new("app", "secret".into(), mode, Some(vec![1; 32]))
    }

    #[test]
    fn scram_is_bound_to_the_certificate_unless_that_is_disabled() {
        let first_answer = |mode| {
            over_tls(mode)
                .answer(auth::SASL, BOTH_MECHANISMS)
                .unwrap()
                .unwrap()
        };
        assert!(first_answer(BindingMode::Prefer).starts_with(b"SCRAM-SHA-256-PLUS\0"));
        assert!(first_answer(BindingMode::Disable).starts_with(b"SCRAM-SHA-256\0"));
    }

    #[test]
    fn a_server_that_breaks_off_scram_is_refused() {
        for code in [auth::OK, auth::CLEARTEXT_PASSWORD] {
            let mut login = over_tls(BindingMode::Prefer);
            login.answer(auth::SASL, BOTH_MECHANISMS).unwrap();
            assert!(login.answer(code, b"").is_err());
        }
    }

    #[test]
    fn require_auth_refuses_another_method_and_a_server_that_asks_for_nothing() {
        let scram_only = AllowedMethods::parse("scram-sha-256").unwrap();
        let login = || over_tls(BindingMode::Prefer).allowing(&scram_only);
        assert!(login().answer(auth::SASL, BOTH_MECHANISMS).is_ok());
        assert!(login().answer(auth::CLEARTEXT_PASSWORD, b"").is_err());
        assert!(login().answer(auth::OK, b"").is_err());
        assert!(login().finish().is_err());
    }

    #[test]
    fn a_password_is_sent_without_scram_only_if_binding_is_not_required() {
        let answer = over_tls(BindingMode::Prefer).answer(auth::CLEARTEXT_PASSWORD, b"");
        assert_eq!(answer, Ok(Some(b"secret\0".into())));
        for code in [auth::CLEARTEXT_PASSWORD, auth::MD5_PASSWORD] {
            assert!(
                over_tls(BindingMode::Require)
                    .answer(code, b"salt")
                    .is_err()
            );
        }
    }
}
