use std::time::Duration;

use super::*;
use crate::{failure::may_be_our_limit, fixtures::certificate, provider::crypto_provider};

const DAY: i64 = 24 * 60 * 60;

/// One handshake, with its certificates named as in `fixtures/generate.sh`.
#[derive(Clone, Copy)]
struct Handshake {
    root: Option<&'static str>,
    leaf: &'static str,
    intermediates: &'static [&'static str],
    host: &'static str,
    name_check: NameCheck,
    /// The days since the leaf was issued. The tests never read the clock.
    age_in_days: i64,
}

const VALID: Handshake = Handshake {
    root: Some("root"),
    leaf: "names",
    intermediates: &[],
    host: "db.example",
    name_check: NameCheck::Required,
    age_in_days: 1,
};

impl Handshake {
    fn verify(self) -> Result<(), Error> {
        let roots = self.root.map(|root| vec![certificate(root)]);
        let algorithms = crypto_provider().signature_verification_algorithms;
        let verifier = Verifier::new(roots, self.name_check, algorithms);
        let leaf = certificate(self.leaf);
        let intermediates: Vec<_> = self
            .intermediates
            .iter()
            .copied()
            .map(certificate)
            .collect();
        let issued = parse(&leaf)?.validity().not_before.timestamp();
        let now = Duration::from_secs((issued + self.age_in_days * DAY) as u64);
        let host = ServerName::try_from(self.host).unwrap();
        verifier.verify_server_cert(
            &leaf,
            &intermediates,
            &host,
            &[],
            UnixTime::since_unix_epoch(now),
        )?;
        Ok(())
    }
}

#[track_caller]
fn assert_names(leaf: &'static str, accepted: &[&'static str], refused: &[&'static str]) {
    for &host in accepted {
        assert_eq!(
            Handshake {
                leaf,
                host,
                ..VALID
            }
            .verify(),
            Ok(()),
            "{host}"
        );
    }
    for &host in refused {
        let outcome = Handshake {
            leaf,
            host,
            ..VALID
        }
        .verify();
        assert_eq!(
            outcome,
            Err(CertificateError::NotValidForName.into()),
            "{host}"
        );
    }
}

/// Whether the handshake fails in a way after which `sslmode=prefer` must not go on without TLS.
fn fails_with_no_fallback(handshake: Handshake) -> bool {
    may_be_our_limit(&std::io::Error::other(handshake.verify().unwrap_err()))
}

#[test]
fn alternative_names_match_in_any_case_and_hide_the_common_name() {
    assert_names(
        "names",
        &["db.example", "DB.Example"],
        &["common.example", "a.db.example"],
    );
}

#[test]
fn a_wildcard_stands_for_exactly_one_label() {
    assert_names(
        "names",
        &["a.pool.example"],
        &["pool.example", "a.b.pool.example"],
    );
}

#[test]
fn an_address_must_be_among_the_alternative_addresses() {
    assert_names(
        "names",
        &["192.0.2.1", "2001:db8::1"],
        &["192.0.2.2", "2001:db8::2"],
    );
}

#[test]
fn the_common_name_counts_where_no_alternative_name_is_of_the_hosts_kind() {
    assert_names("common-name", &["db.example"], &["other.example"]);
    assert_names(
        "address-as-common-name",
        &["192.0.2.1", "db.example"],
        &["192.0.2.2"],
    );
}

#[test]
fn without_a_name_check_any_host_is_accepted_and_the_chain_is_still_checked() {
    let handshake = Handshake {
        host: "other.example",
        name_check: NameCheck::Skipped,
        ..VALID
    };
    assert_eq!(handshake.verify(), Ok(()));
    assert!(
        Handshake {
            leaf: "self-signed",
            ..handshake
        }
        .verify()
        .is_err()
    );
}

#[test]
fn without_roots_even_an_expired_certificate_of_another_host_is_accepted() {
    let handshake = Handshake {
        root: None,
        host: "other.example",
        age_in_days: 400,
        ..VALID
    };
    assert_eq!(handshake.verify(), Ok(()));
}

#[test]
fn a_self_signed_certificate_is_accepted_as_its_own_root() {
    let handshake = Handshake {
        root: Some("self-signed"),
        leaf: "self-signed",
        ..VALID
    };
    assert_eq!(handshake.verify(), Ok(()));
}

#[test]
fn a_version_1_certificate_is_accepted_from_a_root() {
    assert_eq!(
        parse(&certificate("version-1")).unwrap().version(),
        X509Version::V1
    );
    assert_names("version-1", &["db.example"], &["other.example"]);
}

#[test]
fn a_version_1_certificate_is_refused_from_a_root_with_name_constraints() {
    let handshake = Handshake {
        root: Some("constrained-root"),
        leaf: "version-1-constrained",
        ..VALID
    };
    assert!(fails_with_no_fallback(handshake));
}

#[test]
fn a_root_on_p521_can_issue_either_version() {
    for leaf in ["under-p521", "version-1-under-p521"] {
        assert_eq!(
            Handshake {
                root: Some("p521-root"),
                leaf,
                ..VALID
            }
            .verify(),
            Ok(()),
            "{leaf}"
        );
    }
}

#[test]
fn a_certificate_outside_its_period_is_refused_even_as_its_own_root() {
    for (root, leaf) in [
        ("root", "names"),
        ("root", "version-1"),
        ("self-signed", "self-signed"),
    ] {
        for age_in_days in [-1, 400] {
            let handshake = Handshake {
                root: Some(root),
                leaf,
                age_in_days,
                ..VALID
            };
            assert_eq!(
                handshake.verify(),
                Err(CertificateError::Expired.into()),
                "{leaf}"
            );
        }
    }
}

#[test]
fn a_strangers_certificate_has_an_unknown_issuer() {
    for leaf in ["under-p521", "version-1-under-p521"] {
        let handshake = Handshake { leaf, ..VALID };
        assert_eq!(
            handshake.verify(),
            Err(CertificateError::UnknownIssuer.into()),
            "{leaf}"
        );
        assert!(!fails_with_no_fallback(handshake));
    }
}

#[test]
fn a_root_with_the_issuers_name_and_another_key_verifies_nothing() {
    for leaf in ["names", "version-1"] {
        assert!(fails_with_no_fallback(Handshake {
            root: Some("namesake-root"),
            leaf,
            ..VALID
        }));
    }
}

#[test]
fn a_certificate_from_an_intermediate_is_accepted_only_with_that_intermediate() {
    let alone = Handshake {
        leaf: "under-intermediate",
        ..VALID
    };
    assert_eq!(alone.verify(), Err(CertificateError::UnknownIssuer.into()));
    assert_eq!(
        Handshake {
            intermediates: &["intermediate"],
            ..alone
        }
        .verify(),
        Ok(())
    );
}

#[test]
fn a_version_1_certificate_from_an_intermediate_is_accepted_only_with_that_intermediate() {
    let handshake = Handshake {
        leaf: "version-1-under-intermediate",
        intermediates: &["intermediate"],
        ..VALID
    };
    assert_eq!(handshake.verify(), Ok(()));
    assert!(
        Handshake {
            intermediates: &[],
            ..handshake
        }
        .verify()
        .is_err()
    );
    assert!(
        Handshake {
            root: Some("namesake-root"),
            ..handshake
        }
        .verify()
        .is_err()
    );
}
