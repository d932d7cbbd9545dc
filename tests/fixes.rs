//! Each fix that a command prints is followed, and then the command works.

use postrider_testkit::{Finished, Postgres, Result, Stack};

use crate::{CLEAN, stack};

async fn psql(stack: &Stack, url: &str, script: &str) -> Result<()> {
    let mut psql = stack.postgres.command("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", url]);
    Finished::run(psql, script).await?.ok()?;
    Ok(())
}

/// The first text in a command's output that lies between these two.
fn printed_between(finished: &Finished, before: &str, after: &str) -> String {
    let output = format!("{}{}", finished.stdout, finished.stderr);
    let found = output
        .split_once(before)
        .and_then(|(_, rest)| rest.split_once(after));
    found
        .unwrap_or_else(|| panic!("no {before:?} in {output}"))
        .0
        .to_owned()
}

/// Gives the relay the role `relay`, which has only what the administrator's script grants.
async fn set_up_by_script(stack: &mut Stack, more: &[&str]) -> Result<()> {
    let admin = stack.postgres.url();
    let print = [
        "setup",
        "--print-sql",
        "--role",
        "relay",
        "--postgres",
        &admin,
    ];
    let script = stack.cli(&[&print, more].concat()).await?.ok()?;
    psql(stack, &admin, &script).await?;
    stack.postgres_url = admin.replace("//postgres", "//relay");
    Ok(())
}

const CREATE_ROLE: &str = "CREATE ROLE relay LOGIN PASSWORD 'pg-s3cret'";

#[tokio::test]
async fn a_database_loaded_from_a_dump_of_the_schema_alone_simply_works() -> Result<()> {
    let mut stack = stack().await?;
    stack.setup().await?;
    let mut dump = stack.postgres.command("pg_dump");
    dump.args(["--schema-only", "--no-comments", &stack.postgres_url]);
    let schema = Finished::run(dump, "").await?.ok()?;
    stack.cli(&["teardown"]).await?.ok()?;
    stack.sql.run("CREATE DATABASE postgres_copy").await?;
    stack.postgres_url += "_copy";
    psql(&stack, &stack.postgres_url, &schema).await?;
    stack.sql = postrider_testkit::Sql::connect(&stack.postgres_url).await?;

    stack.cli(&["check"]).await?.ok()?;
    stack.setup().await?;
    stack.insert(5, 2).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn the_empty_schemas_of_released_versions_are_recognised_and_migrated() -> Result<()> {
    let released = [
        include_str!("../crates/postgres/migrations/001_relay.sql"),
        include_str!("../crates/postgres/migrations/002_application.sql"),
        include_str!("../crates/postgres/migrations/003_safeguards.sql"),
    ];
    for version in [2, 3] {
        let stack = stack().await?;
        stack.sql.run(&released[..version].join("\n")).await?;
        stack.setup().await?;
        stack.insert(5, 2).await?;
        stack.once().await?;
        assert_eq!(stack.audit().await?, CLEAN);
    }
    Ok(())
}

#[tokio::test]
async fn under_row_security_the_printed_sql_lets_the_relay_read_the_outbox() -> Result<()> {
    let mut stack = stack().await?;
    stack.sql.run(CREATE_ROLE).await?;
    set_up_by_script(&mut stack, &["--existing-rows", "skip"]).await?;
    stack
        .sql
        .run("ALTER TABLE outbox ENABLE ROW LEVEL SECURITY")
        .await?;
    stack.insert(5, 2).await?;
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);

    for command in [&["backfill"][..], &["route", "--sample", "1"]] {
        stack
            .cli(command)
            .await?
            .expect(78, &["BYPASSRLS", "--print-sql"])?;
    }
    set_up_by_script(&mut stack, &[]).await?;
    stack.cli(&["backfill"]).await?.ok()?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn only_a_role_whose_dump_really_fails_is_warned_of_and_its_fix_works() -> Result<()> {
    let mut stack = stack().await?;
    let roles = "CREATE ROLE owner LOGIN REPLICATION PASSWORD 'pg-s3cret' IN ROLE pg_read_all_data;
        CREATE ROLE backup LOGIN PASSWORD 'pg-s3cret' IN ROLE pg_read_all_data;
        GRANT CREATE ON DATABASE postgres TO owner; ALTER TABLE outbox OWNER TO owner";
    stack.sql.run(roles).await?;
    stack.postgres_url = stack.postgres.url().replace("//postgres", "//owner");
    let dump_works = async |role: &str| -> Result<bool> {
        let mut dump = stack.postgres.command("pg_dump");
        dump.arg(
            stack
                .postgres
                .url()
                .replace("//postgres", &format!("//{role}")),
        );
        Ok(Finished::run(dump, "").await?.code == 0)
    };
    let before_setup = stack.cli(&["check"]).await?;
    stack.setup().await?;
    let after_setup = stack.cli(&["check"]).await?;
    assert!(dump_works("owner").await? && !dump_works("backup").await?);
    for report in [&before_setup, &after_setup] {
        assert!(
            !report.stdout.contains("fails as role owner"),
            "{}",
            report.stdout
        );
    }
    stack
        .sql
        .run(&printed_between(&after_setup, "If it takes dumps: ", "\n"))
        .await?;
    assert!(dump_works("backup").await?);
    Ok(())
}

#[tokio::test]
async fn a_teardown_without_privileges_changes_nothing_and_names_the_role_that_can() -> Result<()> {
    let mut stack = stack().await?;
    stack.sql.run(CREATE_ROLE).await?;
    set_up_by_script(&mut stack, &["--existing-rows", "skip"]).await?;
    stack.once().await?;
    let refused = stack.cli(&["teardown"]).await?;
    assert!(
        refused.code != 0 && !refused.stderr.contains("--print-sql"),
        "{refused:?}"
    );
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM pg_replication_slots")
            .await?,
        1
    );

    let role = printed_between(&refused, "with a Postgres URL for role ", ",");
    let url = stack.postgres_url.replace("//relay", &format!("//{role}"));
    stack.cli(&["teardown", "--postgres", &url]).await?.ok()?;
    assert_eq!(stack.sql.number(crate::setup::OBJECTS).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_table_may_be_named_with_or_without_its_schema_in_any_command() -> Result<()> {
    let stack = stack().await?;
    stack
        .cli(&["setup", "--table", "public.outbox"])
        .await?
        .ok()?;
    for table in ["outbox", "OUTBOX", "public.outbox"] {
        stack.insert(2, 1).await?;
        stack.cli(&["check", "--table", table]).await?.ok()?;
        stack
            .cli(&["run", "--once", "--table", table])
            .await?
            .ok()?;
    }
    assert_eq!(stack.audit().await?, CLEAN);
    stack.cli(&["teardown", "--table", "outbox"]).await?.ok()?;

    stack.sql.run("CREATE TABLE other (payload text)").await?;
    stack.configure("outbox = [{ table = 'public.outbox' }, { table = 'other' }]")?;
    stack
        .cli(&["setup", "--existing-rows", "skip"])
        .await?
        .ok()?;
    stack
        .cli(&["backfill", "--table", "public.other"])
        .await?
        .ok()?;
    stack.cli(&["backfill", "--table", "outbox"]).await?.ok()?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn another_drivers_connection_string_gets_a_url_that_works_and_has_no_password() -> Result<()>
{
    let stack = stack().await?;
    let port = stack.postgres.port;
    let password = Postgres::PASSWORD;
    stack.files.write("password", password)?;
    for foreign in [
        format!(
            "Host=127.0.0.1;Port={port};Database=postgres;Username=postgres;Password={password};SSL Mode=Disable"
        ),
        format!("Server=127.0.0.1:{port}; User ID=postgres; Password='{password}'; Pooling=true;"),
        format!(
            "jdbc:postgresql://127.0.0.1:{port}/postgres?user=postgres&password={password}&ApplicationName=shop"
        ),
        format!("postgresql+psycopg2://postgres:{password}@127.0.0.1:{port}/postgres"),
        format!(
            "postgresql://postgres:{password}@127.0.0.1:{port}/postgres?schema=public&connection_limit=5"
        ),
    ] {
        let refused = stack.cli(&["setup", "--postgres", &foreign]).await?;
        assert!(
            refused.code == 78 && !refused.stderr.contains(password),
            "{refused:?}"
        );
        let url = printed_between(&refused, "Write it as ", " ");
        let follow = [
            "setup",
            "--postgres",
            &url,
            "--postgres-password-file",
            "password",
        ];
        stack.cli(&follow).await?.ok()?;
    }
    Ok(())
}
