//! Each mistake in a first run gives one message with its fix, and leaves nothing behind.

use postrider_testkit::{Postgres, RabbitMq, Result, Stack, free_port};

use crate::{setup::OBJECTS, stack};

async fn fails_with_its_fix(
    stack: &Stack,
    mistake: [&str; 2],
    code: i32,
    phrases: &[&str],
) -> Result<()> {
    let [flag, value] = mistake;
    let finished = stack.cli(&["run", "--once", flag, value]).await?;
    finished.expect(code, phrases)?;
    assert!(
        finished.stderr.lines().count() == 2 && !finished.stderr.contains("s3cret"),
        "{finished:#?}"
    );
    assert_eq!(stack.sql.number(OBJECTS).await?, 0);
    Ok(())
}

#[tokio::test]
async fn a_malformed_postgres_url_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let phrases = ["Postgres URL is not valid", "postgres://user"];
    fails_with_its_fix(
        &stack,
        ["--postgres", "mysql://u:pg-s3cret@h/d"],
        78,
        &phrases,
    )
    .await
}

#[tokio::test]
async fn a_wrong_postgres_password_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = stack
        .postgres_url
        .replace(Postgres::PASSWORD, "pg-s3cret-no");
    let phrases = [
        "password authentication failed",
        "Correct the user or password",
    ];
    fails_with_its_fix(&stack, ["--postgres", &url], 78, &phrases).await
}

#[tokio::test]
async fn a_missing_database_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = format!("{}_no", stack.postgres_url);
    let phrases = [
        "\"postgres_no\" does not exist",
        "Correct the database name",
    ];
    fails_with_its_fix(&stack, ["--postgres", &url], 78, &phrases).await
}

#[tokio::test]
async fn a_postgres_that_is_down_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = Postgres::url_at(free_port());
    let phrases = ["Connection refused", "host and port"];
    fails_with_its_fix(&stack, ["--postgres", &url], 1, &phrases).await
}

#[tokio::test]
async fn a_role_that_may_not_replicate_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE ROLE plain LOGIN PASSWORD 'pg-s3cret'")
        .await?;
    let url = stack.postgres_url.replace("//postgres", "//plain");
    let phrases = ["ALTER ROLE \"plain\" REPLICATION"];
    fails_with_its_fix(&stack, ["--postgres", &url], 78, &phrases).await
}

#[tokio::test]
async fn a_malformed_amqp_url_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let phrases = ["RabbitMQ URL is not valid", "amqp://user"];
    fails_with_its_fix(&stack, ["--amqp", "amqp:/u:mq-s3cret@h"], 78, &phrases).await
}

#[tokio::test]
async fn a_wrong_rabbitmq_password_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = stack.amqp_url.replace(RabbitMq::PASSWORD, "mq-s3cret-no");
    let phrases = ["refused the login", "Correct the user or password"];
    fails_with_its_fix(&stack, ["--amqp", &url], 78, &phrases).await
}

#[tokio::test]
async fn a_missing_virtual_host_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = format!("{}_no", stack.amqp_url);
    let phrases = ["not found", "Correct the virtual host"];
    fails_with_its_fix(&stack, ["--amqp", &url], 78, &phrases).await
}

#[tokio::test]
async fn a_broker_that_is_down_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let url = RabbitMq::url_at(free_port(), "x");
    let phrases = ["Connection refused", "host and port"];
    fails_with_its_fix(&stack, ["--amqp", &url], 1, &phrases).await
}

#[tokio::test]
async fn a_missing_table_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let phrases = ["table missing does not exist", "postrider setup"];
    fails_with_its_fix(&stack, ["--table", "missing"], 78, &phrases).await
}

#[tokio::test]
async fn a_table_without_a_payload_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack.sql.run("CREATE TABLE bare (id int)").await?;
    let phrases = ["no payload column", "columns = { payload"];
    fails_with_its_fix(&stack, ["--table", "bare"], 78, &phrases).await
}

#[tokio::test]
async fn a_table_with_two_ids_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE TABLE torn (id int, event_id int, payload text)")
        .await?;
    let phrases = ["\"id\" and \"event_id\"", "columns = { id"];
    fails_with_its_fix(&stack, ["--table", "torn"], 78, &phrases).await
}

#[tokio::test]
async fn an_unlogged_table_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE UNLOGGED TABLE fast (payload text)")
        .await?;
    let phrases = ["unlogged", "SET LOGGED"];
    fails_with_its_fix(&stack, ["--table", "fast"], 78, &phrases).await
}

#[tokio::test]
async fn a_generated_key_column_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run(
            "CREATE TABLE derived (payload text,
                aggregate_id text GENERATED ALWAYS AS (payload) STORED)",
        )
        .await?;
    let phrases = ["generated column", "key = \"\""];
    fails_with_its_fix(&stack, ["--table", "derived"], 78, &phrases).await
}

#[tokio::test]
async fn a_bad_slot_name_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let phrases = ["slot's name", "lower-case"];
    fails_with_its_fix(&stack, ["--slot", "My Slot"], 78, &phrases).await
}

#[tokio::test]
async fn a_misspelt_config_key_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    let config = "[postgres]\nslot = 'a'\n\nurll = 'postgres://u:pg-s3cret@h/d'\n";
    stack.files.write("typo.toml", config)?;
    let phrases = ["typo.toml:4: unknown field `urll`, expected one of `url`"];
    fails_with_its_fix(&stack, ["--config", "typo.toml"], 78, &phrases).await
}

#[tokio::test]
async fn an_unset_variable_is_named_with_its_fix() -> Result<()> {
    let stack = stack().await?;
    stack
        .files
        .write("unset.toml", "[postgres]\nslot = '${NOT_SET}'")?;
    let phrases = ["unset.toml:2", "NOT_SET is not set"];
    fails_with_its_fix(&stack, ["--config", "unset.toml"], 78, &phrases).await
}
