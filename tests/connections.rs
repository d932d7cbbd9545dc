//! TLS, authentication and sockets, on every kind of connection.

use std::{path::Path, process::Command};

use postrider_testkit::{
    Finished, OptionsDropper, PgBouncer, Postgres, Proxy, QUEUE, RabbitMq, Relay, Result, Scratch,
    Signal, Stack, free_port, install,
};

use crate::{BINARY, CLEAN, stack};

/// Makes `<name>.crt` and `<name>.key` for two authorities and for servers and clients of every kind.
async fn certificates() -> Result<Scratch> {
    let scratch = Scratch::new()?;
    let script = r#"set -e
        key() { "$OPENSSL" req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout $1.key -subj "/CN=$2" -out $3 $4 2>/dev/null; }
        sign() { key $1 "$2" $1.csr; printf "$4" > ext; "$OPENSSL" x509 -req -in $1.csr -CA $3.crt -CAkey $3.key -CAcreateserial -days ${5:-2} ${4:+-extfile ext} -out $1.crt; }
        key root root root.crt -x509; key stranger stranger stranger.crt -x509; key self localhost self.crt -x509
        sign both x root 'subjectAltName=DNS:localhost,IP:127.0.0.1'
        sign other localhost root 'subjectAltName=DNS:db.invalid'
        sign common localhost root ''
        sign expired x root 'subjectAltName=DNS:localhost' 0
        sign middle middle root 'basicConstraints=CA:TRUE'; sign chained x middle 'subjectAltName=DNS:localhost'; cat middle.crt >> chained.crt
        sign client postgres root 'extendedKeyUsage=clientAuth'; sign impostor postgres stranger 'extendedKeyUsage=clientAuth'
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

/// Whether psql gets in, and whether the relay opens both of its connections.
async fn admitted(stack: &Stack, url: &str) -> Result<(bool, bool)> {
    let mut psql = Command::new(install::postgres()?.join("psql"));
    psql.env_clear()
        .env("HOME", stack.files.path())
        .env("PGPASSFILE", stack.files.path().join(".pgpass"))
        .args(["-wc", "SELECT 1", url]);
    let report = stack.cli(&["check", "--postgres", url]).await?.stdout;
    Ok((
        Finished::run(psql, "").await?.code == 0,
        report.contains("the role may replicate"),
    ))
}

#[tokio::test]
async fn each_tls_mode_accepts_and_refuses_the_same_certificates_as_psql() -> Result<()> {
    let (mut stack, certificates) = (stack().await?, certificates().await?);
    let folder = certificates.path();
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    // The relay follows today's libpq. Before 15, psql ignored addresses among a certificate's names.
    let by_address = (stack.sql.version().await? >= 15).then_some(("verify-full", "127.0.0.1"));
    let mut verdicts = Vec::new();
    let servers = ["both", "other", "common", "expired", "chained", "self"]
        .map(|name| (Some(name), "hostssl"));
    for (certificate, kind) in servers
        .into_iter()
        .chain([(Some("both"), "hostnossl"), (None, "host")])
    {
        restart_postgres(
            &mut stack,
            folder,
            certificate,
            &format!("{kind} all all 127.0.0.1/32 trust"),
        )
        .await?;
        let modes = [
            "disable",
            "allow",
            "prefer",
            "require",
            "verify-ca",
            "verify-full",
        ]
        .map(|mode| (mode, "localhost"));
        for (mode, host) in modes.into_iter().chain(by_address) {
            for root in [
                "absent",
                if certificate == Some("self") {
                    "self"
                } else {
                    "root"
                },
                "stranger",
            ] {
                let url = format!(
                    "postgres://postgres@{host}:{}/postgres?hostaddr=127.0.0.1&sslmode={mode}&sslrootcert={}/{root}.crt",
                    stack.postgres.port,
                    folder.display()
                );
                let (psql, relay) = admitted(&stack, &url).await?;
                assert_eq!(relay, psql, "{certificate:?} on {kind}: {url}");
                verdicts.push(psql);
            }
        }
    }
    assert!(
        verdicts.iter().filter(|&&admitted| admitted).count() > 40
            && verdicts.iter().filter(|&&admitted| !admitted).count() > 40
    );
    Ok(())
}

#[tokio::test]
async fn every_kind_of_login_works_on_both_connections() -> Result<()> {
    let (mut stack, certificates) = (stack().await?, certificates().await?);
    stack.sql.run("CREATE ROLE scram SUPERUSER LOGIN PASSWORD 'I\u{ad}X p@ss'; CREATE ROLE plain SUPERUSER LOGIN PASSWORD 'plain';
        SET password_encryption = md5; CREATE ROLE old SUPERUSER LOGIN PASSWORD 'old'").await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    let mut expected = stack.expected("true").await?;
    let hba = "local all all scram-sha-256\nhostssl all postgres 127.0.0.1/32 cert\nhost all plain 127.0.0.1/32 password\nhost all all 127.0.0.1/32 md5";
    restart_postgres(&mut stack, certificates.path(), Some("both"), hba).await?;
    let (port, folder) = (stack.postgres.port, certificates.path().display());
    let passwords = stack.files.write(".pgpass", "*:*:*:old:old\n")?;
    std::fs::set_permissions(
        passwords,
        std::os::unix::fs::PermissionsExt::from_mode(0o600),
    )?;
    let at =
        |user: &str, query: &str| format!("postgres://{user}@127.0.0.1:{port}/postgres?{query}");
    let identity = |name: &str| {
        format!(
            "sslmode=verify-ca&sslrootcert={folder}/root.crt&sslcert={folder}/{name}.crt&sslkey={folder}/{name}.key"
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
        assert_eq!(admitted(&stack, &url).await?, (works, works), "{url}");
    }
    stack.postgres_url = at("postgres", &identity("client"));
    stack.once().await?;
    assert_eq!(expected.audit(&stack.amqp.drain(QUEUE).await?), CLEAN);
    Ok(())
}

#[tokio::test]
async fn both_broker_protocols_verify_the_server_and_present_a_certificate() -> Result<()> {
    let (certificates, amqp_port, stream_port) = (certificates().await?, free_port(), free_port());
    let folder = certificates.path().display();
    let broker = RabbitMq::start(&format!(
        "listeners.ssl.1 = 127.0.0.1:{amqp_port}\nstream.listeners.ssl.1 = 127.0.0.1:{stream_port}\nssl_options.cacertfile = {folder}/root.crt
ssl_options.certfile = {folder}/chained.crt\nssl_options.keyfile = {folder}/chained.key\nssl_options.verify = verify_peer\nssl_options.fail_if_no_peer_cert = true"
    )).await?;
    let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
    let query = |root: &str, name: &str, client: &str| {
        format!(
            "?cacertfile={folder}/{root}.crt&server_name_indication={name}&certfile={folder}/{client}.crt&keyfile={folder}/{client}.key"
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
            "[rabbitmq]\nstream_url = '${file:url}'\n[[route]]\nstream = 'audit'\ncontinue = true\n[[route]]",
        )?;
        assert_eq!(
            stack.cli(&["run", "--once"]).await?.code == 0,
            amqp == stream,
            "{amqp} {stream}"
        );
    }
    stack.insert(2000, 100).await?;
    stack.once().await?;
    assert_eq!(
        (
            stack.audit().await?,
            stack
                .expected("true")
                .await?
                .audit(&stack.amqp.read_stream("audit").await?)
        ),
        (CLEAN, CLEAN)
    );
    Ok(())
}

/// A query that gives true once the creation of a slot has waited a second for an open transaction.
const SLOT_CREATION_WAITS: &str =
    "SELECT EXISTS (SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE backend_type = 'walsender' AND NOT granted AND waitstart < now() - interval '1 s')";

/// Gives later sessions of the superuser settings that would each break a relay that kept them.
async fn set_awkward_defaults(stack: &Stack) -> Result<()> {
    let mut settings = vec![
        "statement_timeout = 300",
        "lock_timeout = 300",
        "idle_session_timeout = 300",
        "idle_in_transaction_session_timeout = 300",
        "default_transaction_read_only = on",
        "default_transaction_isolation = serializable",
        "exit_on_error = on",
        "quote_all_identifiers = on",
        "standard_conforming_strings = off",
        "array_nulls = off",
        "bytea_output = escape",
        "client_min_messages = error",
    ];
    if stack.sql.version().await? >= 17 {
        settings.push("transaction_timeout = 300");
    }
    for setting in settings {
        stack
            .sql
            .run(&format!("ALTER ROLE postgres SET {setting}"))
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_roles_settings_do_not_break_a_set_up_that_waits_for_a_transaction() -> Result<()> {
    let stack = stack().await?;
    let application = stack.postgres.connect().await?;
    set_awkward_defaults(&stack).await?;
    application.run("CREATE TABLE other (n int)").await?;
    application
        .run("BEGIN; INSERT INTO other VALUES (1)")
        .await?;
    let relay = stack.spawn()?;
    stack.sql.until(SLOT_CREATION_WAITS).await?;
    application.run("COMMIT").await?;
    relay.reaches("streaming").await?;
    stack.insert(20, 2).await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_roles_settings_do_not_break_a_slow_backfill() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("ALTER TABLE outbox ALTER payload TYPE bytea USING NULL")
        .await?;
    stack.setup().await?;
    stack
        .sql
        .run(r"INSERT INTO outbox (aggregate_id, payload) VALUES ('a', '\x00ff5c')")
        .await?;
    set_awkward_defaults(&stack).await?;
    stack
        .cli(&["backfill", "--where", "pg_sleep(0.6) IS NOT NULL"])
        .await?
        .ok()?;
    let bodies: Vec<_> = stack
        .amqp
        .drain(QUEUE)
        .await?
        .into_iter()
        .map(|message| message.body)
        .collect();
    assert_eq!(bodies, [b"\x00\xff\\"]);
    Ok(())
}

#[tokio::test]
async fn a_pooler_is_refused_by_name_and_a_plain_proxy_is_not() -> Result<()> {
    let mut stack = stack().await?;
    stack.setup().await?;
    stack.insert(3, 1).await?;
    let refusal = [
        "a pooler such as PgBouncer is in the way",
        "the database's own host and port",
    ];
    let strict = PgBouncer::start(&stack.postgres, "").await?;
    let lenient = PgBouncer::start(&stack.postgres, "ignore_startup_parameters = options").await?;
    let for_all = OptionsDropper::start(&stack.postgres, "user")?;
    for port in [for_all.port, lenient.port, strict.port] {
        stack.postgres_url = Postgres::url_at(port) + "?sslmode=disable";
        for command in [
            &["check"][..],
            &["backfill", "--where", "true"],
            &["run", "--once"],
        ] {
            let finished = stack.cli(command).await?;
            assert_ne!(finished.code, 0, "{finished:?}");
            finished.expect(finished.code, &refusal)?;
        }
    }
    let for_replication = OptionsDropper::start(&stack.postgres, "replication")?;
    stack.postgres_url = Postgres::url_at(for_replication.port) + "?sslmode=disable";
    let finished = stack.cli(&["check"]).await?;
    assert_ne!(finished.code, 0, "{finished:?}");
    finished.expect(finished.code, &refusal)?;

    let proxy = Proxy::to(stack.postgres.port)?;
    stack.postgres_url = Postgres::url_at(proxy.port);
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_process_that_ends_while_the_slot_is_created_leaves_nothing_that_holds_it() -> Result<()>
{
    let stack = stack().await?;
    let application = stack.postgres.connect().await?;
    application.run("CREATE TABLE other (n int)").await?;
    application
        .run("BEGIN; INSERT INTO other VALUES (1)")
        .await?;
    for (command, signal) in [
        ("run", Signal::SIGTERM),
        ("run", Signal::SIGKILL),
        ("setup", Signal::SIGTERM),
    ] {
        let mut process = Relay::spawn(stack.command(&[command]))?;
        stack.sql.until(SLOT_CREATION_WAITS).await?;
        process.signal(signal)?;
        process.wait(30).await?;
        stack
            .sql
            .until("SELECT count(*) = 0 FROM pg_replication_slots")
            .await?;
    }
    application.run("COMMIT").await?;
    stack.setup().await
}

/// Makes an authority with a P-521 key, and servers with keys that ring does not know.
async fn unusual_certificates() -> Result<Scratch> {
    let scratch = Scratch::new()?;
    let script = r#"set -e
        request() { name=$1; shift; "$OPENSSL" req -new -nodes -keyout $name.key -subj "/CN=$name" -out $name.crt "$@" 2>/dev/null; }
        sign() { name=$1; shift; "$OPENSSL" x509 -req -in $name.crt -CA root.crt -CAkey root.key -CAcreateserial -days 2 -out signed "$@"; mv signed $name.crt; }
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

#[tokio::test]
async fn p521_works_as_a_servers_key_as_an_authoritys_and_for_key_exchange() -> Result<()> {
    let mut stack = stack().await?;
    let certificates = unusual_certificates().await?;
    let folder = certificates.path();
    stack.amqp_url = RabbitMq::url_at(free_port(), "unused");
    for (certificate, curve) in [
        ("p521", "prime256v1"),
        ("p256", "secp521r1"),
        ("p521", "secp521r1"),
    ] {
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
                assert_eq!(
                    admitted(&stack, &url).await?,
                    (true, true),
                    "{certificate} {curve} {protocol} {query}"
                );
            }
        }
    }
    Ok(())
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

#[tokio::test]
async fn a_broker_with_only_tls_1_2_picks_a_signature_that_we_can_verify() -> Result<()> {
    let certificates = unusual_certificates().await?;
    let folder = certificates.path().display();
    for certificate in ["p256", "p521"] {
        let port = free_port();
        let broker = RabbitMq::start(&format!(
            "listeners.ssl.1 = 127.0.0.1:{port}\nssl_options.versions.1 = tlsv1.2\nssl_options.verify = verify_none
ssl_options.certfile = {folder}/{certificate}.crt\nssl_options.keyfile = {folder}/{certificate}.key"
        ))
        .await?;
        let mut stack = Stack::start(BINARY, &broker, "", &[]).await?;
        stack.amqp_url =
            RabbitMq::url_at(port, &stack.vhost).replace("amqp:", "amqps:") + "?verify=verify_none";
        stack.once().await?;
    }
    Ok(())
}
