//! TLS and authentication, on every kind of connection.

use std::{path::Path, process::Command};

use postrider_testkit::{
    Amqp, Finished, QUEUE, RabbitMq, Result, Scratch, Signal, Stack, eventually, free_port, install,
};

use crate::{BINARY, CLEAN, stack};

/// Makes `<name>.crt` and `<name>.key` for two authorities and for servers and clients of every kind.
pub(crate) async fn certificates() -> Result<Scratch> {
    let scratch = Scratch::new()?;
    let script = r#"set -e
        key() {
            "$OPENSSL" req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
                -keyout $1.key -subj "/CN=$2" -out $3 $4 2>/dev/null
        }
        sign() {
            key $1 "$2" $1.csr
            printf "$4" > ext
            "$OPENSSL" x509 -req -in $1.csr -CA $3.crt -CAkey $3.key -CAcreateserial \
                -days ${5:-2} ${4:+-extfile ext} -out $1.crt
        }
        key root root root.crt -x509
        key stranger stranger stranger.crt -x509
        key self localhost self.crt -x509
        sign both x root 'subjectAltName=DNS:localhost,IP:127.0.0.1'
        sign other localhost root 'subjectAltName=DNS:db.invalid'
        sign common localhost root ''
        sign expired x root 'subjectAltName=DNS:localhost' 0
        sign middle middle root 'basicConstraints=CA:TRUE'
        sign chained x middle 'subjectAltName=DNS:localhost'
        cat middle.crt >> chained.crt
        sign authority localhost root 'basicConstraints=CA:TRUE'
        sign bare localhost middle ''
        cat middle.crt >> bare.crt
        sign forged localhost both 'basicConstraints=CA:TRUE'
        cat both.crt >> forged.crt
        sign misused localhost root 'basicConstraints=CA:TRUE\nextendedKeyUsage=clientAuth'
        list() {
            : > index
            printf '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256' > ca.conf
            ca="$OPENSSL ca -config ca.conf -cert $2.crt -keyfile $2.key"
            [ -z "$3" ] || $ca -revoke $3.crt 2>/dev/null
            $ca -gencrl -crldays 2 >> $1.crl 2>/dev/null
        }
        list clean root; list clean middle
        list leaf root; list leaf middle chained
        list issuer root middle; list issuer middle
        list partial root
        sign client postgres root 'extendedKeyUsage=clientAuth'
        sign impostor postgres stranger 'extendedKeyUsage=clientAuth'
        chmod 600 *.key"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .current_dir(scratch.path())
        .env("OPENSSL", install::openssl()?);
    Finished::run(shell, "").await?.ok().map(|_| scratch)
}

async fn restart_postgres(
    stack: &mut Stack,
    folder: &Path,
    certificate: Option<&str>,
    hba: &str,
) -> Result<()> {
    stack.postgres.stop(Signal::SIGINT, 30).await?;
    for (from, to) in certificate.iter().flat_map(|name| {
        [
            (format!("{name}.crt"), "server.crt"),
            (format!("{name}.key"), "server.key"),
            ("root.crt".into(), "root.crt"),
        ]
    }) {
        stack
            .postgres
            .write_private(&format!("data/{to}"), std::fs::read(folder.join(from))?)?;
    }
    stack.postgres.configure(if certificate.is_some() {
        "ssl = on\nssl_ca_file = 'root.crt'"
    } else {
        "ssl = off"
    })?;
    stack.postgres.write_private("data/pg_hba.conf", hba)?;
    stack.postgres.resume().await
}

/// Who gets in with a URL.
struct Admitted {
    psql: bool,
    /// The relay opens both of its connections.
    relay: bool,
}

async fn admitted(stack: &Stack, url: &str) -> Result<Admitted> {
    let mut psql = Command::new(install::postgres()?.join("psql"));
    psql.env_clear()
        .env("HOME", stack.files.path())
        .env("PGPASSFILE", stack.files.path().join(".pgpass"))
        .args(["-wc", "SELECT 1", url]);
    let report = stack.cli(&["check", "--postgres", url]).await?.stdout;
    Ok(Admitted {
        psql: Finished::run(psql, "").await?.code == 0,
        relay: report.contains("the role may replicate"),
    })
}

/// Tries six modes with three root certificates each, and compares the relay with psql.
///
/// `kind` is the connection type in pg_hba.conf. `admissions` is how many of the 18 tries get in.
async fn each_mode_agrees_with_psql(
    certificate: Option<&str>,
    kind: &str,
    admissions: usize,
) -> Result<()> {
    let mut stack = stack().await?;
    let certificates = certificates().await?;
    if certificate == Some("expired") {
        // It ends in the second in which it was made, and TLS libraries differ on that last second.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
    }
    let folder = certificates.path();
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    let version = stack.sql.version().await?;
    let hba = format!("{kind} all all 127.0.0.1/32 trust");
    restart_postgres(&mut stack, folder, certificate, &hba).await?;

    let signer = match certificate {
        Some("self") => "self",
        _ => "root",
    };
    let count_admissions = async |mode: &str, host: &str| -> Result<usize> {
        let mut count = 0;
        for root in ["absent", signer, "stranger"] {
            let url = format!(
                "postgres://postgres@{host}:{}/postgres?hostaddr=127.0.0.1\
                 &sslmode={mode}&sslrootcert={}/{root}.crt",
                stack.postgres.port,
                folder.display()
            );
            let Admitted { psql, relay } = admitted(&stack, &url).await?;
            assert_eq!(relay, psql, "{url}");
            count += usize::from(psql);
        }
        Ok(count)
    };
    let mut count = 0;
    for mode in [
        "disable",
        "allow",
        "prefer",
        "require",
        "verify-ca",
        "verify-full",
    ] {
        count += count_admissions(mode, "localhost").await?;
    }
    assert_eq!(count, admissions);
    // The relay follows today's libpq. Before 15, psql ignored addresses among a certificate's names.
    if version >= 15 {
        count_admissions("verify-full", "127.0.0.1").await?;
    }
    Ok(())
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_certificate_with_a_name_and_an_address() -> Result<()>
{
    each_mode_agrees_with_psql(Some("both"), "hostssl", 8).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_certificate_for_another_host() -> Result<()> {
    each_mode_agrees_with_psql(Some("other"), "hostssl", 7).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_certificate_with_only_a_common_name() -> Result<()> {
    each_mode_agrees_with_psql(Some("common"), "hostssl", 8).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_an_expired_certificate() -> Result<()> {
    each_mode_agrees_with_psql(Some("expired"), "hostssl", 3).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_chain_of_certificates() -> Result<()> {
    each_mode_agrees_with_psql(Some("chained"), "hostssl", 8).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_self_signed_certificate() -> Result<()> {
    each_mode_agrees_with_psql(Some("self"), "hostssl", 8).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_server_that_admits_only_plaintext() -> Result<()> {
    each_mode_agrees_with_psql(Some("both"), "hostnossl", 9).await
}

#[tokio::test]
async fn each_tls_mode_agrees_with_psql_on_a_server_without_tls() -> Result<()> {
    each_mode_agrees_with_psql(None, "host", 9).await
}

#[tokio::test]
async fn every_kind_of_login_works_on_both_connections() -> Result<()> {
    let mut stack = stack().await?;
    let certificates = certificates().await?;
    stack
        .sql
        .run(
            "CREATE ROLE scram SUPERUSER LOGIN PASSWORD 'I\u{ad}X p@ss';
            CREATE ROLE plain SUPERUSER LOGIN PASSWORD 'plain';
            SET password_encryption = md5; CREATE ROLE old SUPERUSER LOGIN PASSWORD 'old'",
        )
        .await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    let mut expected = stack.expected("true").await?;
    let hba = "local all all scram-sha-256\n\
        hostssl all postgres 127.0.0.1/32 cert\n\
        host all plain 127.0.0.1/32 password\n\
        host all all 127.0.0.1/32 md5";
    restart_postgres(&mut stack, certificates.path(), Some("both"), hba).await?;
    let port = stack.postgres.port;
    let folder = certificates.path().display();
    let passwords = stack.files.write(".pgpass", "*:*:*:old:old\n")?;
    std::fs::set_permissions(
        passwords,
        std::os::unix::fs::PermissionsExt::from_mode(0o600),
    )?;
    let at =
        |user: &str, query: &str| format!("postgres://{user}@127.0.0.1:{port}/postgres?{query}");
    let identity = |name: &str| {
        format!(
            "sslmode=verify-ca&sslrootcert={folder}/root.crt\
             &sslcert={folder}/{name}.crt&sslkey={folder}/{name}.key"
        )
    };
    let logins = [
        (
            at("scram:I%C2%ADX%20p%40ss", "channel_binding=require"),
            true,
        ),
        (
            at(
                "scram:I%C2%ADX%20p%40ss",
                "channel_binding=require&sslmode=disable",
            ),
            false,
        ),
        (at("old", ""), true),
        (at("plain:plain", ""), true),
        (at("plain:plain", "channel_binding=require"), false),
        (at("postgres", &identity("client")), true),
        (at("postgres", &identity("impostor")), false),
        (
            format!(
                "host={} port={port} user=postgres password=pg-s3cret sslmode=require",
                stack.postgres.folder().display()
            ),
            true,
        ),
    ];
    for (url, works) in logins {
        let admitted = admitted(&stack, &url).await?;
        assert_eq!(admitted.psql, works, "{url}");
        assert_eq!(admitted.relay, works, "{url}");
    }
    stack.postgres_url = at("postgres", &identity("client"));
    stack.once().await?;
    assert_eq!(expected.audit(&stack.amqp.drain(QUEUE).await?), CLEAN);
    Ok(())
}

#[tokio::test]
async fn both_broker_protocols_verify_the_server_and_present_a_certificate() -> Result<()> {
    let certificates = certificates().await?;
    let amqp_port = free_port();
    let stream_port = free_port();
    let folder = certificates.path().display();
    let broker = RabbitMq::start(&format!(
        "listeners.ssl.1 = 127.0.0.1:{amqp_port}\n\
         stream.listeners.ssl.1 = 127.0.0.1:{stream_port}\n\
         ssl_options.cacertfile = {folder}/root.crt\n\
         ssl_options.certfile = {folder}/chained.crt\n\
         ssl_options.keyfile = {folder}/chained.key\n\
         ssl_options.verify = verify_peer\n\
         ssl_options.fail_if_no_peer_cert = true"
    ))
    .await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let query = |root: &str, name: &str, client: &str| {
        format!(
            "?cacertfile={folder}/{root}.crt&server_name_indication={name}\
             &certfile={folder}/{client}.crt&keyfile={folder}/{client}.key"
        )
    };
    let good = query("root", "localhost", "client");
    let bad = [
        query("stranger", "localhost", "client"),
        query("root", "db.invalid", "client"),
        query("root", "localhost", "impostor"),
        String::new(),
    ];
    for (amqp, stream) in bad
        .iter()
        .flat_map(|bad| [(bad, &good), (&good, bad)])
        .chain([(&good, &good)])
    {
        stack.amqp_url =
            RabbitMq::url_at(amqp_port, &stack.vhost).replace("amqp:", "amqps:") + amqp;
        stack.files.write(
            "url",
            RabbitMq::url_at(stream_port, &stack.vhost).replace("amqp:", "rabbitmq-stream+tls:")
                + stream
                + "\n",
        )?;
        stack.configure(
            "[rabbitmq]\n\
             stream_url = '${file:url}'\n\
             [[route]]\n\
             stream = 'audit'\n\
             continue = true\n\
             [[route]]",
        )?;
        assert_eq!(
            stack.cli(&["run", "--once"]).await?.code == 0,
            amqp == stream,
            "{amqp} {stream}"
        );
    }
    stack.insert(2000, 100).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(
        stack
            .expected("true")
            .await?
            .audit(&stack.amqp.read_stream("audit").await?),
        CLEAN
    );
    Ok(())
}

/// Makes an authority with a P-521 key, and servers with keys that ring does not know.
async fn unusual_certificates() -> Result<Scratch> {
    let scratch = Scratch::new()?;
    let script = r#"set -e
        request() {
            name=$1; shift
            "$OPENSSL" req -new -nodes -keyout $name.key -subj "/CN=$name" -out $name.crt \
                "$@" 2>/dev/null
        }
        sign() {
            name=$1; shift
            "$OPENSSL" x509 -req -in $name.crt -CA root.crt -CAkey root.key -CAcreateserial \
                -days 2 -out signed "$@"
            mv signed $name.crt
        }
        p521="-newkey ec -pkeyopt ec_paramgen_curve:P-521"
        echo subjectAltName=IP:127.0.0.1 > ext
        request root $p521 -x509
        request p521 $p521; sign p521 -sha512 -extfile ext
        request p256 -newkey ec -pkeyopt ec_paramgen_curve:P-256; sign p256 -sha256
        request ed448 -newkey ed448; sign ed448 -extfile ext
        request pss -newkey rsa-pss -pkeyopt rsa_keygen_bits:2048; sign pss -extfile ext
        chmod 600 *.key"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-c", script])
        .current_dir(scratch.path())
        .env("OPENSSL", install::openssl()?);
    Finished::run(shell, "").await?.ok().map(|_| scratch)
}

/// The authority's key is always on P-521.
async fn p521_is_accepted(certificate: &str, curve: &str) -> Result<()> {
    let mut stack = stack().await?;
    let certificates = unusual_certificates().await?;
    let folder = certificates.path();
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    for protocol in ["TLSv1.2", "TLSv1.3"] {
        stack.postgres.configure(&format!(
            "ssl_ecdh_curve = {curve}\nssl_max_protocol_version = '{protocol}'"
        ))?;
        restart_postgres(
            &mut stack,
            folder,
            Some(certificate),
            "hostssl all all 127.0.0.1/32 md5",
        )
        .await?;
        for query in [
            "sslmode=prefer".into(),
            format!(
                "sslmode=verify-ca&sslrootcert={}/root.crt",
                folder.display()
            ),
        ] {
            let url = format!("{}?{query}", stack.postgres.url());
            let admitted = admitted(&stack, &url).await?;
            assert!(
                admitted.psql && admitted.relay,
                "{certificate} {curve} {protocol} {query}"
            );
        }
    }
    Ok(())
}

#[tokio::test]
async fn p521_works_as_a_servers_key() -> Result<()> {
    p521_is_accepted("p521", "prime256v1").await
}

#[tokio::test]
async fn p521_works_for_key_exchange() -> Result<()> {
    p521_is_accepted("p256", "secp521r1").await
}

#[tokio::test]
async fn p521_works_as_a_servers_key_and_for_key_exchange_at_once() -> Result<()> {
    p521_is_accepted("p521", "secp521r1").await
}

#[tokio::test]
async fn a_limit_of_our_tls_is_reported_and_never_leads_to_plaintext() -> Result<()> {
    let mut stack = stack().await?;
    let certificates = unusual_certificates().await?;
    let folder = certificates.path();
    let either_way = "host all all 127.0.0.1/32 trust";
    for certificate in ["ed448", "pss"] {
        restart_postgres(&mut stack, folder, Some(certificate), either_way).await?;
        stack
            .cli(&["setup"])
            .await?
            .expect(78, &["TLS failed", "Postrider needs TLS 1.2 or 1.3"])?;
    }
    // libpq can use this client key, and we can't.
    stack.postgres_url += &format!(
        "?sslcert={0}/ed448.crt&sslkey={0}/ed448.key",
        folder.display()
    );
    restart_postgres(&mut stack, folder, Some("p256"), either_way).await?;
    stack
        .cli(&["setup"])
        .await?
        .expect(78, &["can't use", "ed448.key"])?;
    restart_postgres(&mut stack, folder, None, either_way).await?;
    stack.setup().await
}

#[tokio::test]
async fn when_both_attempts_fail_the_error_gives_both_reasons() -> Result<()> {
    let mut stack = stack().await?;
    let certificates = certificates().await?;
    restart_postgres(
        &mut stack,
        certificates.path(),
        Some("both"),
        "hostssl all all 127.0.0.1/32 trust",
    )
    .await?;
    stack.postgres_url += &format!(
        "?sslrootcert={}/stranger.crt",
        certificates.path().display()
    );
    stack
        .cli(&["setup"])
        .await?
        .expect(78, &["UnknownIssuer", "no pg_hba.conf entry"])
}

async fn broker_with_only_tls_1_2_is_accepted(certificate: &str) -> Result<()> {
    let certificates = unusual_certificates().await?;
    let folder = certificates.path().display();
    let port = free_port();
    let broker = RabbitMq::start(&format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\n\
         ssl_options.versions.1 = tlsv1.2\n\
         ssl_options.verify = verify_none\n\
         ssl_options.certfile = {folder}/{certificate}.crt\n\
         ssl_options.keyfile = {folder}/{certificate}.key"
    ))
    .await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    stack.amqp_url =
        RabbitMq::url_at(port, &stack.vhost).replace("amqp:", "amqps:") + "?verify=verify_none";
    stack.once().await?;
    Ok(())
}

#[tokio::test]
async fn a_broker_with_only_tls_1_2_and_a_p256_key_picks_a_signature_that_we_can_verify()
-> Result<()> {
    broker_with_only_tls_1_2_is_accepted("p256").await
}

#[tokio::test]
async fn a_broker_with_only_tls_1_2_and_a_p521_key_picks_a_signature_that_we_can_verify()
-> Result<()> {
    broker_with_only_tls_1_2_is_accepted("p521").await
}

#[tokio::test]
async fn a_running_relay_follows_both_servers_to_a_new_authority() -> Result<()> {
    let old = certificates().await?;
    let new = certificates().await?;
    let live = Scratch::new()?;
    let install = |from: &Scratch, names: &[&str]| -> Result<()> {
        for name in names {
            live.write(name, std::fs::read(from.path().join(name))?)?;
        }
        Ok(())
    };
    let relays_files = ["root.crt", "client.crt", "client.key"];
    install(&old, &relays_files)?;
    install(&old, &["both.crt", "both.key"])?;
    let folder = live.path().display();
    let port = free_port();
    let mut broker = RabbitMq::start(&format!(
        "listeners.ssl.1 = 127.0.0.1:{port}\n\
         ssl_options.cacertfile = {folder}/root.crt\n\
         ssl_options.certfile = {folder}/both.crt\n\
         ssl_options.keyfile = {folder}/both.key\n\
         ssl_options.verify = verify_peer\n\
         ssl_options.fail_if_no_peer_cert = true"
    ))
    .await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let hba = "hostssl all all 127.0.0.1/32 cert\nhostnossl all all 127.0.0.1/32 trust";
    restart_postgres(&mut stack, old.path(), Some("both"), hba).await?;
    let plain_amqp_url = stack.amqp_url.clone();
    stack.amqp_url = RabbitMq::url_at(port, &stack.vhost).replace("amqp:", "amqps:")
        + &format!(
            "?cacertfile={folder}/root.crt&certfile={folder}/client.crt&keyfile={folder}/client.key"
        );
    stack.postgres_url += &format!(
        "?sslmode=verify-full&sslrootcert={folder}/root.crt\
         &sslcert={folder}/client.crt&sslkey={folder}/client.key"
    );
    let relay = stack.relay().await?;

    restart_postgres(&mut stack, new.path(), Some("both"), hba).await?;
    let is_refused = async || Ok(relay.status()?["reason"].to_string().contains("TLS failed"));
    eventually("the old authority to be of no use", is_refused).await?;
    broker.kill();
    install(&new, &["both.crt", "both.key"])?;
    install(&new, &relays_files)?;
    broker.resume().await?;

    stack.sql = stack.postgres.connect().await?;
    stack.amqp = Amqp::connect(&plain_amqp_url).await?;
    stack.insert(20, 2).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

/// Fails unless psql and the relay both get in with each query, or are both refused, as it says.
async fn assert_admissions(stack: &Stack, user: &str, queries: &[(&str, bool)]) -> Result<()> {
    let port = stack.postgres.port;
    for (query, works) in queries {
        let url = format!("postgres://{user}@localhost:{port}/postgres?hostaddr=127.0.0.1&{query}");
        let admitted = admitted(stack, &url).await?;
        assert_eq!(admitted.psql, *works, "psql: {url}");
        assert_eq!(admitted.relay, *works, "relay: {url}");
    }
    Ok(())
}

/// A stack whose commands find `root.crt` in libpq's default place, and need no broker.
async fn stack_trusting(certificates: &Scratch) -> Result<Stack> {
    let mut stack = stack().await?;
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    std::fs::create_dir(stack.files.path().join(".postgresql"))?;
    let root = std::fs::read(certificates.path().join("root.crt"))?;
    stack.files.write(".postgresql/root.crt", root)?;
    Ok(stack)
}

const ONLY_TLS: &str = "hostssl all all 127.0.0.1/32 trust";

#[tokio::test]
async fn unusual_server_certificates_are_judged_as_psql_judges_them() -> Result<()> {
    let certificates = certificates().await?;
    let folder = certificates.path();
    let mut stack = stack_trusting(&certificates).await?;
    let query = format!(
        "sslmode=verify-full&sslrootcert={}/root.crt",
        folder.display()
    );
    for (certificate, works) in [
        ("authority", true),
        ("bare", true),
        ("forged", false),
        ("misused", false),
    ] {
        restart_postgres(&mut stack, folder, Some(certificate), ONLY_TLS).await?;
        let query = format!("{query}&application_name={certificate}");
        assert_admissions(&stack, "postgres", &[(&query, works)]).await?;
    }
    Ok(())
}

#[tokio::test]
async fn revocation_lists_are_applied_as_psql_applies_them() -> Result<()> {
    let certificates = certificates().await?;
    let folder = certificates.path();
    let mut stack = stack_trusting(&certificates).await?;
    restart_postgres(&mut stack, folder, Some("chained"), ONLY_TLS).await?;
    let files = folder.display();
    for (list, works) in [
        ("clean", true),
        ("absent", true),
        ("leaf", false),
        ("issuer", false),
        ("partial", false),
    ] {
        let query =
            format!("sslmode=verify-full&sslrootcert={files}/root.crt&sslcrl={files}/{list}.crl");
        assert_admissions(&stack, "postgres", &[(&query, works)]).await?;
    }

    stack.postgres_url += "?sslmode=verify-ca";
    stack.setup().await?;
    stack.files.write(
        ".postgresql/root.crl",
        std::fs::read(folder.join("leaf.crl"))?,
    )?;
    stack.cli(&["setup"]).await?.expect(78, &["Revoked"])
}

#[tokio::test]
async fn require_auth_sslnegotiation_and_sslsni_mean_what_they_mean_to_psql() -> Result<()> {
    let certificates = certificates().await?;
    let mut stack = stack().await?;
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    let version = stack.sql.version().await?;
    let roles =
        "CREATE ROLE plain SUPERUSER LOGIN PASSWORD 'plain'; CREATE ROLE trusted SUPERUSER LOGIN";
    stack.sql.run(roles).await?;
    let hba = "host all plain 127.0.0.1/32 password\nhost all trusted 127.0.0.1/32 trust\n\
        host all all 127.0.0.1/32 scram-sha-256";
    restart_postgres(&mut stack, certificates.path(), Some("both"), hba).await?;
    let cases = [
        ("postgres:pg-s3cret", "sslmode=require&sslsni=0", true),
        (
            "postgres:pg-s3cret",
            "require_auth=scram-sha-256&channel_binding=require",
            true,
        ),
        ("postgres:pg-s3cret", "require_auth=md5,none", false),
        ("plain:plain", "require_auth=scram-sha-256", false),
        (
            "plain:plain",
            "require_auth=!password&sslmode=disable",
            false,
        ),
        ("plain:plain", "require_auth=!md5", true),
        ("trusted", "require_auth=scram-sha-256", false),
        ("trusted", "require_auth=!none", false),
        ("trusted", "require_auth=none", true),
        ("trusted", "sslnegotiation=postgres", true),
        ("trusted", "sslnegotiation=direct", false),
        (
            "trusted",
            "sslnegotiation=direct&sslmode=require",
            version >= 17,
        ),
    ];
    for (user, query, works) in cases {
        let url = format!(
            "postgres://{user}@127.0.0.1:{}/postgres?{query}",
            stack.postgres.port
        );
        let admitted = admitted(&stack, &url).await?;
        assert_eq!(admitted.relay, works, "relay: {url}");
        // An older psql does not know all these parameters.
        assert!(admitted.psql == works || version < 17, "psql: {url}");
    }

    // `setup --inbox` opens only an SQL session, so that is what refuses here.
    for mode in ["disable", "require"] {
        let url = format!(
            "postgres://plain:plain@127.0.0.1:{}/postgres?require_auth=scram-sha-256&sslmode={mode}",
            stack.postgres.port
        );
        let refused = stack.cli(&["setup", "--inbox", "--postgres", &url]).await?;
        refused.expect(78, &["the method `password`", "`require_auth`"])?;
    }
    Ok(())
}
