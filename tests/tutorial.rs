//! The tutorial works as it is typed.

use std::{path::Path, process::Command};

use anyhow::Context;
use postrider_testkit::{Finished, Result, Stack, install};

use crate::{BINARY, stack};

/// Shell commands, and pieces of what they print.
struct Step<'a> {
    script: &'a str,
    output: Vec<&'a str>,
}

fn steps(page: &str) -> Vec<Step<'_>> {
    let step = |script| Step {
        script,
        output: Vec::new(),
    };
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n') {
            Some(("sh", script)) => steps.push(step(script)),
            Some(("console", session)) => {
                for line in session.lines() {
                    match (line.strip_prefix("$ "), steps.last_mut()) {
                        (None, Some(last)) => last.output.push(line),
                        (command, _) => steps.extend(command.map(step)),
                    }
                }
            }
            _ => {}
        }
    }
    steps
}

/// A shell with the variables that the tutorial has its reader set.
fn shell(stack: &Stack, script: &str) -> Result<Command> {
    let programs = Path::new(BINARY).parent().context("no folder")?;
    let path = std::env::join_paths([
        programs,
        &install::postgres()?,
        Path::new("/usr/bin"),
        Path::new("/bin"),
    ])?;
    let mut shell = Command::new("/bin/sh");
    shell
        .args(["-ec", script])
        .current_dir(stack.files.path())
        .env_clear()
        .env("PATH", path)
        .env("POSTRIDER_POSTGRES", &stack.postgres_url)
        .env("POSTRIDER_AMQP", &stack.amqp_url)
        .env("POSTRIDER_CONFIG", "postrider.toml");
    Ok(shell)
}

#[tokio::test]
async fn the_tutorial_leads_from_an_empty_database_to_a_replayed_dead_letter() -> Result<()> {
    let stack = stack().await?;
    stack.sql.run("DROP TABLE outbox").await?;
    let page = std::fs::read_to_string(install::repository().join("docs/tutorial.md"))?;
    for Step { script, output } in steps(&page) {
        let finished = Finished::run(shell(&stack, script)?, "").await?;
        finished.expect(0, &output).context(script.to_owned())?;
    }
    let messages = stack.amqp.drain("billing").await?;
    let bodies: Vec<&str> = messages
        .iter()
        .map(|message| message.text().trim())
        .collect();
    assert_eq!(
        bodies,
        [
            r#"{"total": 9}"#,
            r#"{"total": 7}"#,
            r#"{"total": 25}"#,
            "{}"
        ]
    );
    Ok(())
}
