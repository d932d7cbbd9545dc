//! Whose answer `status` gives, when it is stale, and that `check` passes only if `run` would work.

use postrider_testkit::{Finished, Relay, Result, Signal, Stack, eventually};
use serde_json::Value;

use crate::stack;

async fn status_becomes(stack: &Stack, state: &str) -> Result<Value> {
    let mut status = Value::Null;
    eventually(state, async || {
        status = stack.cli(&["status", "--json"]).await?.json()?;
        Ok(status["state"] == state)
    })
    .await?;
    Ok(status)
}

/// Has an administrator do the set-up, and gives later commands the role `relay`.
async fn set_up_for_role(stack: &mut Stack, more: &[&str]) -> Result<()> {
    let role = "CREATE ROLE relay LOGIN PASSWORD 'pg-s3cret'";
    stack.sql.run(role).await?;
    let print = [&["setup", "--print-sql", "--role", "relay"], more].concat();
    let script = stack.cli(&print).await?.ok()?;
    let mut psql = stack.postgres.command("psql");
    psql.args(["-v", "ON_ERROR_STOP=1", &stack.postgres_url]);
    Finished::run(psql, &script).await?.ok()?;
    stack.postgres_url = stack.postgres_url.replace("//postgres", "//relay");
    Ok(())
}

async fn check_and_run_fail(stack: &Stack, cause: &str) -> Result<()> {
    stack.cli(&["run", "--once"]).await?.expect(78, &[])?;
    stack.cli(&["check"]).await?.expect(78, &[cause])
}

#[tokio::test]
async fn only_the_leader_answers_and_an_answer_that_is_not_kept_up_is_stale() -> Result<()> {
    let stack = stack().await?;
    stack.once().await?;
    let answers = "SELECT count(*) FROM postrider.relay_states";
    assert_eq!(stack.sql.number(answers).await?, 0);

    let leader = stack.relay().await?;
    status_becomes(&stack, "streaming").await?;
    let standby = stack.spawn()?;
    standby.reaches("standby").await?;
    stack.cli(&["run", "--once"]).await?.expect(1, &[])?;
    let status = stack.cli(&["status", "--json"]).await?.json()?;
    assert_eq!(status["state"], "streaming");
    assert_eq!(stack.sql.number(answers).await?, 1);
    standby.terminate().await?;

    let refuse = "ALTER TABLE postrider.relay_states ADD CONSTRAINT no CHECK (false) NOT VALID;
        SELECT pg_terminate_backend(pid) FROM postrider.relay_states";
    stack.sql.run(refuse).await?;
    let status = status_becomes(&stack, "unknown").await?;
    assert_eq!(status["stale_answer"]["state"], "streaming");
    let allow = "ALTER TABLE postrider.relay_states DROP CONSTRAINT no";
    stack.sql.run(allow).await?;
    status_becomes(&stack, "streaming").await?;

    leader.signal(Signal::SIGKILL)?;
    status_becomes(&stack, "stopped").await?;
    let phrases = ["no relay is running", "Stale answer"];
    stack.cli(&["status"]).await?.expect(0, &phrases)
}

#[tokio::test]
async fn a_halted_relay_writes_nothing_more_and_its_answer_goes_stale_when_it_freezes() -> Result<()>
{
    let stack = stack().await?;
    let relay = stack.relay().await?;
    let hole = "ALTER PUBLICATION postrider DROP TABLE outbox";
    stack.sql.run(hole).await?;
    let is_settled = "SELECT state_change > recorded_at + interval '3 s'
        FROM postrider.relay_states r JOIN pg_stat_activity USING (pid) WHERE r.state = 'halted'";
    stack.sql.until(is_settled).await?;

    relay.signal(Signal::SIGSTOP)?;
    let is_gone =
        "SELECT count(*) = 0 FROM postrider.relay_states JOIN pg_stat_activity USING (pid)";
    stack.sql.until(is_gone).await?;
    let phrases = ["halted, and no relay is running", "may be missing"];
    stack.cli(&["status"]).await?.expect(0, &phrases)
}

#[tokio::test]
async fn a_missing_grant_hides_no_hole() -> Result<()> {
    let mut stack = stack().await?;
    stack.configure("[[outbox]]\nafter_publish = 'delete'")?;
    set_up_for_role(&mut stack, &["--existing-rows", "skip"]).await?;
    stack.once().await?;
    stack.sql.run("REVOKE DELETE ON outbox FROM relay").await?;
    let phrases = ["stopped", "can't start one", "DELETE"];
    stack.cli(&["status"]).await?.expect(0, &phrases)?;

    let hole = "ALTER PUBLICATION postrider DROP TABLE outbox";
    stack.sql.run(hole).await?;
    let phrases = ["halted", "may be missing"];
    stack.cli(&["status"]).await?.expect(0, &phrases)?;
    let phrases = ["DELETE", "may be missing"];
    stack.cli(&["check"]).await?.expect(78, &phrases)
}

#[tokio::test]
async fn check_fails_with_run_on_row_security_and_on_tables_that_do_not_match() -> Result<()> {
    let mut stack = stack().await?;
    set_up_for_role(&mut stack, &[]).await?;
    let hide = "ALTER TABLE outbox ENABLE ROW LEVEL SECURITY";
    stack.sql.run(hide).await?;
    check_and_run_fail(&stack, "row security hides").await?;
    stack.sql.run("ALTER ROLE relay BYPASSRLS").await?;
    stack.once().await?;

    let second = "CREATE TABLE second (LIKE outbox INCLUDING ALL); GRANT SELECT ON second TO relay";
    stack.sql.run(second).await?;
    stack.configure("[[outbox]]\ntable = 'outbox'\n[[outbox]]\ntable = 'second'")?;
    check_and_run_fail(&stack, "public.second is not in publication").await?;
    let add = "ALTER PUBLICATION postrider ADD TABLE second";
    stack.sql.run(add).await?;
    stack.cli(&["check"]).await?.ok()?;
    stack.once().await?;

    stack.configure("")?;
    check_and_run_fail(&stack, "which this config leaves out").await
}

#[tokio::test]
async fn waiting_to_create_the_slot_names_the_transaction() -> Result<()> {
    let stack = stack().await?;
    let application = stack.postgres.connect().await?;
    application.run("BEGIN").await?;
    let describe = "SELECT format('transaction %s of server process %s',
        pg_current_xact_id()::xid, pg_backend_pid())";
    let transaction = application.text(describe).await?;
    let relay = Relay::spawn(stack.command(&["run"]))?;
    eventually("the page and the log", async || {
        let reason = relay.reaches("starting").await?;
        Ok(reason.contains(&transaction) && relay.log().contains(&transaction))
    })
    .await?;
    status_becomes(&stack, "starting").await?;
    stack.cli(&["status"]).await?.expect(0, &[&transaction])?;
    stack.cli(&["check"]).await?.expect(1, &[&transaction])?;

    application.run("COMMIT").await?;
    status_becomes(&stack, "streaming").await?;
    Ok(())
}
