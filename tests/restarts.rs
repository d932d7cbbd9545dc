//! Stops, kills and takeovers.

use std::time::Duration;

use postrider_testkit::{QUEUE, Result, Signal, Stack, Writers, http_get, within};

use crate::{CLEAN, stack};

/// A backlog of small transactions around a huge one.
async fn backlog(stack: &Stack, huge: usize) -> Result<()> {
    stack.setup().await?;
    stack.insert_singly(5000, 300).await?;
    stack.insert(huge, 5000).await?;
    stack.insert_singly(5000, 7).await
}

#[tokio::test]
async fn sigterm_at_random_moments_loses_and_repeats_nothing() -> Result<()> {
    let stack = stack().await?;
    let mut random = fastrand::Rng::with_seed(1);
    backlog(&stack, 70_000).await?;
    let mut stops_inside_a_transaction = 0;
    for round in 0..12 {
        let relay = stack.spawn()?;
        if round % 4 != 0 {
            relay.publishes(random.u64(1..2500)).await?;
        }
        tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
        relay.terminate().await?;
        stops_inside_a_transaction += stack
            .sql
            .number("SELECT (ordinal > 0)::int FROM postrider.checkpoints")
            .await?;
    }
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    assert!(stops_inside_a_transaction >= 2);
    Ok(())
}

#[tokio::test]
async fn sigkill_loses_nothing_keeps_order_and_repeats_at_most_6000() -> Result<()> {
    let stack = stack().await?;
    let mut random = fastrand::Rng::with_seed(2);
    backlog(&stack, 70_000).await?;
    let mut expected = stack.expected("true").await?;
    let mut repeated = 0;
    for _ in 0..6 {
        let relay = stack.spawn()?;
        relay.publishes(random.u64(6500..9000)).await?;
        drop(relay);
        // The auditor knows an event by its message id, so a repeat under another id is unexpected.
        let audit = expected.audit(&stack.amqp.drain(QUEUE).await?);
        assert!(
            audit.repeated - std::mem::replace(&mut repeated, audit.repeated) <= 6000,
            "{audit:?}"
        );
    }
    stack.once().await?;
    let audit = expected.audit(&stack.amqp.drain(QUEUE).await?);
    assert_eq!(audit.but_for_repeats(), CLEAN);
    assert!(
        audit.repeated > 0 && audit.repeated - repeated <= 6000,
        "{audit:?}"
    );
    Ok(())
}

#[tokio::test]
async fn a_stop_between_one_events_two_routes_repeats_neither() -> Result<()> {
    let stack = stack().await?;
    stack
        .amqp
        .declare_queue(
            "full",
            &[("x-max-length", "1"), ("x-overflow", "reject-publish")],
        )
        .await?;
    stack.amqp.bind("full", "second", "#").await?;
    stack.configure("[[route]]\ncontinue = true\n[[route]]\nexchange = 'second'")?;
    let relay = stack.relay().await?;
    stack.insert(2, 2).await?;
    relay.publishes(3).await?;
    relay.terminate().await?;

    let mut second = stack.amqp.drain("full").await?;
    stack.once().await?;
    second.extend(stack.amqp.drain("full").await?);
    assert_eq!(stack.audit().await?, CLEAN);
    assert_eq!(stack.expected("true").await?.audit(&second), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_standby_takes_over_within_3_s_of_a_kill() -> Result<()> {
    let stack = stack().await?;
    let one = stack.spawn()?;
    let other = stack.spawn()?;
    postrider_testkit::eventually("a leader", async || {
        Ok(one.is("streaming")? || other.is("streaming")?)
    })
    .await?;
    let (leader, standby) = if one.is("streaming")? {
        (one, other)
    } else {
        (other, one)
    };
    standby.reaches("standby").await?;
    assert_eq!(http_get(standby.port, "/readyz")?.0, 200);
    let writers = Writers::start(&stack.postgres_url, 2, Duration::from_millis(5));
    leader.publishes(300).await?;
    assert_eq!(standby.published()?, 0);

    drop(leader);
    within(3, "the takeover", async || standby.is("streaming")).await?;
    standby.publishes(300).await?;
    writers.stop().await?;
    stack.caught_up().await?;
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_standby_takes_over_within_15_s_of_a_freeze_and_the_woken_leader_saves_nothing()
-> Result<()> {
    let stack = stack().await?;
    let leader = stack.relay().await?;
    let standby = stack.spawn()?;
    standby.reaches("standby").await?;
    stack
        .sql
        .run(
            "CREATE TABLE saves (n serial, pid int, epoch bigint);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO saves (pid, epoch) VALUES (pg_backend_pid(), NEW.epoch); RETURN NEW; END';
            CREATE TRIGGER note AFTER UPDATE ON postrider.checkpoints
            FOR EACH ROW EXECUTE FUNCTION note()",
        )
        .await?;
    let writers = Writers::start(&stack.postgres_url, 2, Duration::from_millis(10));
    leader.publishes(300).await?;

    leader.signal(Signal::SIGSTOP)?;
    within(15, "the takeover", async || standby.is("streaming")).await?;
    standby.publishes(300).await?;
    leader.signal(Signal::SIGCONT)?;
    leader.reaches("standby").await?;
    writers.stop().await?;
    stack.caught_up().await?;
    assert_eq!(
        stack
            .sql
            .number(
                "SELECT count(DISTINCT pid) FROM saves WHERE epoch = (SELECT max(epoch) FROM saves)"
            )
            .await?,
        1
    );
    assert_eq!(stack.audit().await?.but_for_repeats(), CLEAN);
    Ok(())
}

#[tokio::test]
async fn a_leader_whose_epoch_has_passed_saves_neither_progress_nor_dead_letters() -> Result<()> {
    let stack = stack().await?;
    let relay = stack.relay().await?;
    stack
        .sql
        .run(
            "UPDATE postrider.checkpoints SET epoch = epoch + 1;
            INSERT INTO outbox (aggregate_type) VALUES ('nowhere')",
        )
        .await?;
    stack.caught_up().await?;
    assert!(
        relay.log().contains("another relay has taken over"),
        "{}",
        relay.log()
    );
    assert_eq!(stack.letters().await?, ["1:dead:unroutable"]);
    Ok(())
}
