//! Memory follows the largest row, and not the number of large rows.

use postrider_testkit::{Finished, Relay, Result};

use crate::{drained_ids, stack};

const MEGABYTE: u64 = 1_000_000;

/// The most memory that the process has had.
fn peak_bytes(relay: &Relay) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{}/status", relay.pid()))?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .expect("Linux reports it");
    Ok(line.trim().trim_end_matches(" kB").parse::<u64>()? * 1024)
}

#[tokio::test]
async fn three_huge_rows_are_stored_whole_in_about_twice_the_memory_of_one() -> Result<()> {
    let stack = stack().await?;
    stack
        .sql
        .run("CREATE TABLE other (note text); CREATE PUBLICATION postrider FOR ALL TABLES")
        .await?;
    let relay = stack.relay().await?;
    let idle = peak_bytes(&relay)?;
    stack
        .sql
        .run("INSERT INTO other VALUES (repeat('x', 60000000))")
        .await?;
    stack.caught_up().await?;
    assert!(
        peak_bytes(&relay)? < idle + 20 * MEGABYTE,
        "a row of another table was read"
    );

    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_id, payload)
            SELECT n, repeat(md5(n::text), 1875000) FROM generate_series(1, 3) n",
        )
        .await?;
    stack.caught_up().await?;
    let growth = peak_bytes(&relay)? - idle;
    assert!(growth < 150 * MEGABYTE, "{growth}");
    let whole = "SELECT count(*)
        FROM postrider.dead_letters d JOIN outbox o ON o.id::text = event_id
        WHERE reason = 'too_large'
        AND substr(tuple, length(tuple) - 60000001, 60000000) = convert_to(payload,
        'UTF8')";
    assert_eq!(stack.sql.number(whole).await?, 3);
    assert_eq!(
        stack
            .sql
            .number("SELECT count(*) FROM postrider.spool")
            .await?,
        0
    );
    assert_eq!(drained_ids(&stack).await?, ["1", "5"]);
    Ok(())
}

#[tokio::test]
async fn commands_on_many_large_letters_need_little_memory_and_print_little() -> Result<()> {
    let stack = stack().await?;
    stack.setup().await?;
    stack
        .sql
        .run(
            "INSERT INTO outbox (aggregate_type, payload) SELECT 'stray', repeat('x', 8000000)
            FROM generate_series(1, 30)",
        )
        .await?;
    stack.once().await?;
    for command in ["replay --all --dry-run", "show --all"] {
        let postrider = stack.command(&[]);
        let mut limited = std::process::Command::new("sh");
        limited
            .args([
                "-c",
                &format!("ulimit -d 150000; exec \"$0\" dlq {command}"),
            ])
            .arg(postrider.get_program());
        limited.envs(
            postrider
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        let printed = Finished::run(limited, "").await?.ok()?;
        assert!(
            printed.contains("30") && printed.len() < 200_000,
            "{command}"
        );
    }
    Ok(())
}
