//! What a Postgres URL asks of TLS, and the files that it names.

use std::path::{Path, PathBuf};

use postrider_event::{Fault, FaultKind, Result};
use postrider_tls::{Roots, TlsSettings};
use tokio_postgres::config::SslNegotiation;
use tokio_rustls::rustls::ClientConfig;

use crate::{conninfo::Parameters, keywords::bad_url};

/// Whether a connection uses TLS.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encryption {
    Plain,
    Tls,
}

/// A file that libpq uses if it exists.
#[derive(Clone)]
struct OptionalFile {
    path: PathBuf,
    existed_at_start: bool,
}

impl OptionalFile {
    fn new(path: PathBuf) -> Self {
        Self {
            existed_at_start: path.exists(),
            path,
        }
    }

    /// A file that was there at the start stays required. Otherwise a rotation that removes it for a
    /// moment would let a connection through without its checks.
    fn in_use(&self) -> Option<PathBuf> {
        (self.existed_at_start || self.path.exists()).then(|| self.path.clone())
    }
}

#[derive(Clone)]
pub(crate) struct TlsRules {
    /// The one or two attempts to connect that `sslmode` allows, in order.
    pub attempts: &'static [Encryption],
    pub negotiation: SslNegotiation,
    mode: String,
    sends_server_name: bool,
    /// None stands for the system's roots.
    roots: Option<OptionalFile>,
    revocation_file: Option<OptionalFile>,
    revocation_folder: Option<PathBuf>,
    certificate: OptionalFile,
    key: PathBuf,
}

impl TlsRules {
    pub(crate) fn new(given: &Parameters, default_folder: &Path) -> Result<Self> {
        let text = |keyword: &str| given.get(keyword).map(String::as_str);
        let path = |keyword: &str, default_name: &str| match text(keyword) {
            Some(path) => PathBuf::from(path),
            None => default_folder.join(default_name),
        };
        let uses_system_roots = text("sslrootcert") == Some("system");
        let mode = match text("sslmode") {
            Some(mode) => mode,
            None if uses_system_roots => "verify-full",
            None => "prefer",
        };
        let attempts = attempts(mode)?;
        if uses_system_roots && mode != "verify-full" {
            return Err(bad_url("sslrootcert=system needs sslmode=verify-full"));
        }
        let root_file = OptionalFile::new(path("sslrootcert", "root.crt"));
        let revocation_folder = text("sslcrldir").map(PathBuf::from);
        // A folder takes the place of the default file.
        let has_revocation_file = text("sslcrl").is_some() || revocation_folder.is_none();
        Ok(Self {
            attempts,
            negotiation: negotiation(text("sslnegotiation"), attempts)?,
            sends_server_name: text("sslsni").is_none_or(|value| value.starts_with('1')),
            revocation_file: has_revocation_file
                .then(|| OptionalFile::new(path("sslcrl", "root.crl"))),
            revocation_folder,
            mode: mode.into(),
            roots: (!uses_system_roots).then_some(root_file),
            certificate: OptionalFile::new(path("sslcert", "postgresql.crt")),
            key: path("sslkey", "postgresql.key"),
        })
    }

    /// The config for one connection, from the files as they are now.
    pub(crate) fn client_config(&self) -> Result<ClientConfig> {
        let mut config = self.settings()?.client_config()?;
        config.enable_sni = self.sends_server_name;
        if self.negotiation == SslNegotiation::Direct {
            config.alpn_protocols = vec![b"postgresql".into()];
        }
        Ok(config)
    }

    fn settings(&self) -> Result<TlsSettings> {
        let certificate = self.certificate.in_use();
        Ok(TlsSettings {
            roots: self.current_roots()?,
            verify_name: self.mode == "verify-full",
            identity: certificate.map(|certificate| (certificate, self.key.clone())),
        })
    }

    fn current_roots(&self) -> Result<Option<Roots>> {
        let Some(file) = &self.roots else {
            return Ok(Some(Roots::System));
        };
        if let Some(path) = file.in_use() {
            // With a root file, libpq checks the chain in every mode.
            let lists = self.revocation_lists()?;
            if lists.is_empty() {
                return Ok(Some(Roots::File(path)));
            }
            return Ok(Some(Roots::Revocable { file: path, lists }));
        }
        let mode = &self.mode;
        if !mode.starts_with("verify") {
            return Ok(None);
        }
        let path = file.path.display();
        let what = format!("sslmode={mode} needs a root certificate, and {path} does not exist");
        Err(Fault::new(FaultKind::Tls, what)
            .with_fix("Set sslrootcert in the Postgres URL to a PEM file, or to `system`."))
    }

    fn revocation_lists(&self) -> Result<Vec<PathBuf>> {
        let file = self.revocation_file.as_ref().and_then(OptionalFile::in_use);
        let mut lists = Vec::from_iter(file);
        let Some(folder) = &self.revocation_folder else {
            return Ok(lists);
        };
        let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
        lists.extend(
            entries
                .map(|entry| entry.path())
                .filter(|path| is_hashed_list(path)),
        );
        if lists.is_empty() {
            let what = format!("sslcrldir {} has no revocation list", folder.display());
            return Err(Fault::new(FaultKind::Tls, what)
                .with_fix("Put the lists there, and run `openssl rehash` on the folder."));
        }
        Ok(lists)
    }
}

/// `openssl rehash` names a revocation list like `9d66eef0.r0`.
fn is_hashed_list(path: &Path) -> bool {
    let number = path
        .extension()
        .and_then(|end| end.to_str()?.strip_prefix('r'));
    number.is_some_and(|digits| digits.parse::<u32>().is_ok())
}

fn negotiation(given: Option<&str>, attempts: &[Encryption]) -> Result<SslNegotiation> {
    match given {
        None | Some("postgres") => Ok(SslNegotiation::Postgres),
        Some("direct") if attempts == [Encryption::Tls] => Ok(SslNegotiation::Direct),
        Some("direct") => Err(bad_url("sslnegotiation=direct needs TLS to be required")
            .with_fix("Set sslmode to require, verify-ca or verify-full.")),
        Some(_) => Err(bad_url("sslnegotiation is neither postgres nor direct")),
    }
}

fn attempts(ssl_mode: &str) -> Result<&'static [Encryption]> {
    match ssl_mode {
        "disable" => Ok(&[Encryption::Plain]),
        "allow" => Ok(&[Encryption::Plain, Encryption::Tls]),
        "prefer" => Ok(&[Encryption::Tls, Encryption::Plain]),
        "require" | "verify-ca" | "verify-full" => Ok(&[Encryption::Tls]),
        _ => Err(bad_url(
            "sslmode is not disable, allow, prefer, require, verify-ca or verify-full",
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::{
        Encryption::{Plain, Tls},
        *,
    };
    use crate::conninfo;

    fn rules_in(folder: &Path, query: &str) -> Result<TlsRules> {
        let given = conninfo::parse(&format!("postgres://app@db?{query}")).unwrap();
        TlsRules::new(&given, folder)
    }

    fn rules(query: &str) -> Result<TlsRules> {
        rules_in(Path::new("/no/such/home"), query)
    }

    #[test]
    fn sslmode_decides_the_attempts() {
        let attempts = |query| rules(query).unwrap().attempts;
        assert_eq!(attempts(""), [Tls, Plain]);
        assert_eq!(attempts("sslmode=disable"), [Plain]);
        assert_eq!(attempts("sslmode=allow"), [Plain, Tls]);
        assert_eq!(attempts("sslmode=require"), [Tls]);
        assert_eq!(attempts("ssl=true"), [Tls]);
    }

    #[test]
    fn the_servers_name_is_sent_unless_sslsni_is_off() {
        let sends_name = |query| rules(query).unwrap().client_config().unwrap().enable_sni;
        assert!(sends_name("") && sends_name("sslsni=1") && !sends_name("sslsni=0"));
    }

    #[test]
    fn a_folder_of_revocation_lists_gives_its_hashed_files_and_must_have_one() {
        let folder = tempfile::tempdir().unwrap();
        let query = format!("sslcrldir={}", folder.path().display());
        let rules = rules_in(folder.path(), &query).unwrap();
        std::fs::write(folder.path().join("root.crl"), "").unwrap();
        assert!(rules.revocation_lists().is_err());
        let hashed = folder.path().join("9d66eef0.r0");
        std::fs::write(&hashed, "").unwrap();
        assert_eq!(rules.revocation_lists().unwrap(), [hashed]);
    }

    #[test]
    fn system_roots_imply_verify_full_and_allow_nothing_weaker() {
        let settings = rules("sslrootcert=system").unwrap().settings().unwrap();
        assert_eq!(settings.roots, Some(Roots::System));
        assert!(settings.verify_name);
        let weaker = rules("sslrootcert=system&sslmode=require").err().unwrap();
        assert!(weaker.what.contains("needs sslmode=verify-full"));
    }

    #[test]
    fn a_root_file_is_required_to_verify_but_only_once_a_connection_is_made() {
        let verifying = rules("sslmode=verify-ca").unwrap();
        assert_eq!(verifying.settings().unwrap_err().kind, FaultKind::Tls);
    }

    #[test]
    fn a_root_file_counts_once_it_appears_and_is_never_done_without_if_it_was_there_at_first() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("root.crt");
        let roots = |rules: &TlsRules| rules.settings().unwrap().roots;
        let started_without = rules_in(folder.path(), "").unwrap();
        assert_eq!(roots(&started_without), None);

        std::fs::write(&file, "").unwrap();
        assert_eq!(roots(&started_without), Some(Roots::File(file.clone())));

        let started_with = rules_in(folder.path(), "").unwrap();
        std::fs::remove_file(&file).unwrap();
        assert_eq!(roots(&started_with), Some(Roots::File(file)));
    }
}
