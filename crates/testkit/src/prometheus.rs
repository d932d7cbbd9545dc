//! A private Prometheus.

use std::{path::Path, process::Command};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::{Daemon, Scratch, free_port, install};

/// A Prometheus that scrapes one relay every second, with the project's alert rules.
pub struct Prometheus {
    /// Its port on 127.0.0.1.
    pub port: u16,
    _daemon: Daemon,
    _scratch: Scratch,
}

impl Prometheus {
    /// Starts `program`.
    pub fn start(program: &Path, relay_port: u16) -> Result<Self> {
        let scratch = Scratch::new()?;
        let port = free_port();
        let rules = install::repository().join("deploy/prometheus/alerts.yml");
        let scrape = format!(
            "{{ job_name: postrider, static_configs: [{{ targets: ['127.0.0.1:{relay_port}'] }}] }}"
        );
        scratch.write(
            "prometheus.yml",
            format!(
                "global: {{ scrape_interval: 1s }}\n\
                 rule_files: [{rules:?}]\n\
                 scrape_configs: [{scrape}]\n"
            ),
        )?;
        let mut command = Command::new(program);
        command
            .current_dir(scratch.path())
            .args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]);
        command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
        Ok(Self {
            port,
            _daemon: Daemon::start(&mut command, scratch.path().join("log"), Signal::SIGKILL)?,
            _scratch: scratch,
        })
    }
}
