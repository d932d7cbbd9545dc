//! The project's own commands. Each installs the servers that it needs and runs private copies.

mod cargo;
mod dist;
mod test;

use std::{os::unix::process::CommandExt, process::Command, time::Duration};

use anyhow::{Context, Result, anyhow};
use clap::{ArgMatches, arg, value_parser};

use crate::cargo::{build, run, target_folder};

const SCENARIOS: &str = "postrider-scenarios";
const BENCHES: &str = "postrider-benches";

fn command_line() -> clap::Command {
    let demo = clap::Command::new("demo")
        .about("Run Postgres, RabbitMQ, the relay, a sample shop and a consumer, all on loopback")
        .arg(
            arg!(--seconds <SECONDS> "Stop after this long, instead of on Ctrl-C")
                .value_parser(value_parser!(u64)),
        );
    let test = clap::Command::new("test")
        .about("Run every test")
        .arg(arg!(--quick "Only the tests that need no server").conflicts_with("servers"))
        .arg(
            arg!(--servers <SERVERS> "Which versions of Postgres and RabbitMQ to test against")
                .value_parser(["installed", "oldest", "newest"])
                .default_value("installed"),
        )
        .arg(
            arg!(--schedules <SCHEDULES>)
                .help("How many schedules the simulation tries [default: 10000, or 1000 if quick]")
                .value_parser(value_parser!(u64)),
        )
        .arg(arg!([FILTER] "Only tests whose names contain this"));
    let soak = clap::Command::new("soak")
        .about("Inject random real faults under steady load, and audit what arrives")
        .arg(
            arg!(--duration <DURATION>)
                .value_parser(humantime::parse_duration)
                .default_value("15m"),
        )
        .arg(
            arg!(--seed <SEED>)
                .value_parser(value_parser!(u64))
                .default_value("1"),
        );
    let dist = clap::Command::new("dist")
        .about("Build the release archive for this machine, under target/dist");
    let bench = clap::Command::new("bench")
        .about("Measure the release build. `cargo xtask bench -- --help` lists the options")
        .arg(
            arg!([ARGUMENTS]...)
                .trailing_var_arg(true)
                .allow_hyphen_values(true),
        );
    clap::Command::new("cargo xtask")
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([demo, test, soak, dist, bench])
}

fn main() -> Result<()> {
    match command_line().get_matches().subcommand() {
        Some(("demo", arguments)) => demo(arguments),
        Some(("test", arguments)) => test(arguments),
        Some(("soak", arguments)) => soak(arguments),
        Some(("dist", _)) => dist(),
        Some(("bench", arguments)) => bench(arguments),
        _ => unreachable!("clap accepts no other command"),
    }
}

fn demo(arguments: &ArgMatches) -> Result<()> {
    // Installing mostly waits for the network, so it goes on during the build.
    let installing = std::thread::spawn(install_servers);
    let built = build("unoptimised", &["postrider", SCENARIOS]);
    let installed = installing
        .join()
        .map_err(|_| anyhow!("the installation panicked"))?;
    let programs = built?;
    installed?;

    let mut demo = Command::new(programs.join(SCENARIOS));
    demo.arg("demo");
    if let Some(seconds) = arguments.get_one::<u64>("seconds") {
        demo.arg(seconds.to_string());
    }
    replace_this_process(&mut demo)
}

fn install_servers() -> Result<()> {
    postrider_install::postgres()?;
    postrider_install::rabbitmq()?;
    Ok(())
}

fn test(arguments: &ArgMatches) -> Result<()> {
    let options = test::Options {
        filter: arguments.get_one("FILTER").cloned(),
        schedules: arguments.get_one("schedules").copied(),
    };
    if arguments.get_flag("quick") {
        return test::quick(&options);
    }
    let servers: &String = arguments.get_one("servers").context("no servers")?;
    test::all(&options, servers)
}

fn soak(arguments: &ArgMatches) -> Result<()> {
    let duration: &Duration = arguments.get_one("duration").context("no duration")?;
    let seed: &u64 = arguments.get_one("seed").context("no seed")?;
    let programs = build("release", &["postrider", SCENARIOS])?;
    let mut soak = Command::new(programs.join(SCENARIOS));
    soak.arg("soak")
        .arg(humantime::format_duration(*duration).to_string())
        .arg(seed.to_string());
    replace_this_process(&mut soak)
}

fn dist() -> Result<()> {
    build("release", &["postrider"])?;
    let archive = dist::pack(&target_folder()?)?;
    println!("{}", archive.display());
    Ok(())
}

fn bench(arguments: &ArgMatches) -> Result<()> {
    let programs = build("release", &["postrider", BENCHES])?;
    let passed_on = arguments
        .get_many::<String>("ARGUMENTS")
        .unwrap_or_default();
    run(Command::new(programs.join(BENCHES)).args(passed_on))
}

/// After Ctrl-C, the shell then waits until the command has stopped its servers.
fn replace_this_process(command: &mut Command) -> Result<()> {
    let error = command.exec();
    Err(error).with_context(|| format!("can't run {command:?}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<ArgMatches, clap::Error> {
        command_line().try_get_matches_from(line.split(' '))
    }

    #[test]
    fn quick_tests_take_no_choice_of_servers() {
        assert!(parse("xtask test --quick").is_ok());
        assert!(parse("xtask test --quick --servers newest").is_err());
    }

    #[test]
    fn bench_passes_its_flags_on() -> Result<()> {
        let matches = parse("xtask bench wide --rounds 2")?;
        let bench = matches.subcommand_matches("bench").context("no bench")?;
        let passed_on: Vec<&String> = bench.get_many("ARGUMENTS").context("none")?.collect();
        assert_eq!(passed_on, ["wide", "--rounds", "2"]);
        Ok(())
    }
}
