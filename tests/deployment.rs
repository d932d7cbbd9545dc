//! Runs the configs and commands in deploy/, with their paths and servers replaced by the test's own.

use std::{os::unix::fs::symlink, path::Path, process::Command};

use anyhow::Context;
use postrider_testkit::{
    Daemon, Finished, Postgres, QUEUE, RabbitMq, Relay, Result, Signal, Stack, install,
};

use crate::{BINARY, scripts::prints, stack};

const NEW_ROUTE: &str = "\n[[route]]\nheaders = { config = 'new' }\n";

/// A file of deploy/, whose URLs name the stack's servers and have no passwords.
fn localized(stack: &Stack, name: &str) -> Result<String> {
    let without_password = |url: &str, password: &str| url.replace(&format!(":{password}@"), "@");
    let postgres = without_password(&stack.postgres_url, Postgres::PASSWORD);
    let amqp = without_password(&stack.amqp_url, RabbitMq::PASSWORD);
    let text = std::fs::read_to_string(install::repository().join("deploy").join(name))?;
    Ok(text
        .replace("postgres://relay@db.example.com/shop", &postgres)
        .replace("amqps://relay@mq.example.com", &amqp)
        .replace("/etc/", &format!("{}/", stack.files.path().display()))
        .replace("/usr/local/bin/postrider", BINARY))
}

fn write_passwords(folder: &Path) -> Result<()> {
    std::fs::create_dir_all(folder)?;
    for (name, password) in [
        ("postgres-password", Postgres::PASSWORD),
        ("rabbitmq-password", RabbitMq::PASSWORD),
    ] {
        std::fs::write(folder.join(name), format!("{password}\n"))?;
    }
    Ok(())
}

/// A command line without quotes, in an empty environment.
fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words).env_clear();
    command
}

async fn assert_new_route_is_used(stack: &Stack, relay: &Relay) -> Result<()> {
    prints(relay, "the config is reloaded").await?;
    stack.insert(1, 1).await?;
    stack.queue_holds(QUEUE, 1).await?;
    assert_eq!(
        stack.amqp.drain(QUEUE).await?[0].header("config").unwrap(),
        "new"
    );
    Ok(())
}

#[tokio::test]
async fn the_systemd_unit_starts_with_secrets_in_files_and_reloads_only_a_sound_config()
-> Result<()> {
    let stack = stack().await?;
    let unit = localized(&stack, "systemd/postrider.service")?;
    let config = localized(&stack, "systemd/postrider.toml")?;
    let values = |key: &'static str| unit.lines().filter_map(move |line| line.strip_prefix(key));
    write_passwords(&stack.files.path().join("postrider/secrets"))?;
    stack.files.write("postrider/postrider.toml", &config)?;
    let relay = Relay::spawn(command(values("ExecStart=").next().context("no start")?))?;
    relay.reaches("streaming").await?;

    let reload = async |addition: &str| {
        stack
            .files
            .write("postrider/postrider.toml", config.clone() + addition)?;
        for line in values("ExecReload=") {
            let line = line.replace("$MAINPID", &relay.pid().to_string());
            Finished::run(command(&line), "").await?.ok()?;
        }
        anyhow::Ok(())
    };
    let refusal = reload("misspelt = 1").await.unwrap_err().to_string();
    assert!(refusal.contains("misspelt"), "{refusal}");
    reload(NEW_ROUTE).await?;
    assert_new_route_is_used(&stack, &relay).await
}

/// The literal block of YAML that follows a line such as `key: |`.
fn block(manifest: &str, opening: &str) -> Result<String> {
    let (_, rest) = manifest.split_once(opening).context("no such block")?;
    let indentation = &rest[..rest.len() - rest.trim_start().len()];
    let lines = rest.lines().map_while(|line| match line {
        "" => Some(line),
        _ => line.strip_prefix(indentation),
    });
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// Updates a ConfigMap's volume as the kubelet does: it writes a new folder, and moves a link there.
fn update_volume(volume: &Path, version: &str, config: &str) -> Result<()> {
    std::fs::create_dir_all(volume.join(version))?;
    std::fs::write(volume.join(version).join("postrider.toml"), config)?;
    symlink(version, volume.join("..data_tmp"))?;
    std::fs::rename(volume.join("..data_tmp"), volume.join("..data"))?;
    Ok(())
}

#[tokio::test]
async fn the_kubernetes_manifest_starts_with_secrets_in_files_and_follows_its_config_map()
-> Result<()> {
    let stack = stack().await?;
    let manifest = localized(&stack, "kubernetes/postrider.yaml")?;
    let config = block(&manifest, "postrider.toml: |\n")?;
    let setting = |start: &str| {
        let (_, rest) = manifest.split_once(start).context("no such setting")?;
        rest.split([',', ' '])
            .next()
            .map(Path::new)
            .context("no value")
    };
    write_passwords(setting("name: secrets, mountPath: ")?)?;
    let volume = setting("name: config, mountPath: ")?;
    update_volume(volume, "..first", &config)?;
    symlink("..data/postrider.toml", volume.join("postrider.toml"))?;
    let mut run = Command::new(BINARY);
    run.arg("run").env_clear();
    run.env("POSTRIDER_CONFIG", setting("POSTRIDER_CONFIG, value: ")?);
    let relay = Relay::spawn(run)?;
    relay.reaches("streaming").await?;

    // A pod has one relay, but this machine has many. So this `pidof` knows only the test's own.
    let pidof = format!("pidof() {{ [ $1 = postrider ] && echo {}; }}", relay.pid());
    let mut shell = Command::new("/bin/sh");
    shell
        .arg("-c")
        .arg(pidof + "\n" + &block(&manifest, "- |\n")?);
    let log = stack.files.path().join("reloader.log");
    let mut reloader = Daemon::start(&mut shell, log, Signal::SIGKILL)?;
    prints(&reloader, "watching the config").await?;

    update_volume(volume, "..second", &(config + NEW_ROUTE))?;
    assert_new_route_is_used(&stack, &relay).await?;
    reloader.signal(Signal::SIGTERM)?;
    assert!(reloader.wait(10).await?.success());
    assert_eq!(reloader.log().matches("asked the relay").count(), 1);
    Ok(())
}
