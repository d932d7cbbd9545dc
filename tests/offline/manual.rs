//! The references in docs/ match the program, and their samples load.

use std::{path::PathBuf, process::Command};

use postrider_testkit::{Finished, Result, Scratch, install};

use crate::BINARY;

fn page(name: &str) -> Result<String> {
    Ok(std::fs::read_to_string(
        install::repository().join("docs").join(name),
    )?)
}

async fn check(config: &str) -> Result<Finished> {
    let scratch = Scratch::new()?;
    let mut command = Command::new(BINARY);
    std::fs::create_dir(scratch.path().join("contracts"))?;
    for schema in config
        .split('"')
        .filter(|text| text.starts_with("contracts/"))
    {
        scratch.write(schema, "{}")?;
    }
    command.env_clear().envs([
        ("DATABASE_URL", "postgres://app@localhost/shop"),
        ("AMQP_URL", "amqp://localhost"),
    ]);
    command
        .args(["check", "--offline", "--config"])
        .arg(scratch.write("config.toml", config)?);
    Finished::run(command, "").await
}

#[tokio::test]
async fn every_config_sample_loads() -> Result<()> {
    let pages = std::fs::read_dir(install::repository().join("docs"))?
        .flatten()
        .map(|entry| entry.path());
    let pages: Vec<PathBuf> = pages
        .chain([install::repository().join("README.md")])
        .filter(|path| path.extension().is_some_and(|end| end == "md"))
        .collect();
    let mut samples = 0;
    for path in pages {
        for block in std::fs::read_to_string(&path)?.split("```toml\n").skip(1) {
            check(block.split("```").next().unwrap())
                .await?
                .ok()
                .map_err(|error| error.context(path.display().to_string()))?;
            samples += 1;
        }
    }
    assert!(samples > 10);
    Ok(())
}

#[tokio::test]
async fn every_config_key_is_in_the_reference() -> Result<()> {
    let reference = page("configuration.md")?;
    let sections = [
        "",
        "[postgres]",
        "[rabbitmq]",
        "[[broker]]",
        "[http]",
        "[relay]",
        "[[outbox]]",
        "[[outbox]]\n[outbox.columns]",
        "[[route]]",
        "[[route]]\n[route.properties]",
        "[[queue]]",
        "[[contract]]",
    ];
    for section in sections {
        // The error for an unknown key lists the known ones.
        let report = check(&format!("{section}\nunknown = 1")).await?.stdout;
        let keys: Vec<_> = report
            .split("expected")
            .nth(1)
            .expect(section)
            .lines()
            .next()
            .unwrap()
            .split('`')
            .skip(1)
            .step_by(2)
            .collect();
        let is_documented = |key: &&str| {
            [format!("`{key}`"), format!("[{key}]")]
                .iter()
                .any(|form| reference.contains(form))
        };
        assert!(
            !keys.is_empty() && keys.iter().all(is_documented),
            "{section}: {keys:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn every_command_and_flag_is_in_the_reference() -> Result<()> {
    let reference = page("commands.md")?;
    let mut commands = vec![Vec::<String>::new()];
    while let Some(words) = commands.pop() {
        let help = String::from_utf8(Command::new(BINARY).args(&words).arg("-h").output()?.stdout)?;
        let listed = help
            .split("Commands:\n")
            .nth(1)
            .unwrap_or_default()
            .lines()
            .take_while(|line| !line.is_empty());
        let names = listed
            .filter_map(|line| line.split_whitespace().next())
            .filter(|name| *name != "help");
        commands.extend(names.map(|name| [&words[..], &[name.into()]].concat()));
        let flags = help
            .lines()
            .filter_map(|line| line.split_whitespace().next())
            .filter(|word| word.starts_with("--"));
        for name in flags.chain([&*words.join(" ")]) {
            assert!(reference.contains(name), "{name}");
        }
    }
    Ok(())
}
