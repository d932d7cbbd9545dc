//! `postrider check`: the config first, then each server.

use std::process::ExitCode;

use postrider_admin::check::{self, Findings, Level};
use postrider_event::Result;

use crate::{
    config::Config,
    exit,
    output::{self, Format},
};

/// How much to check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    ConfigOnly,
    WithServers,
}

pub(super) async fn check(config: Result<Config>, scope: Scope, format: Format) -> ExitCode {
    let mut findings = Findings::default();
    match config {
        Ok(config) => examine(&config, scope, &mut findings).await,
        Err(fault) => findings.fail("config", fault),
    }
    for finding in &mut findings.all {
        if finding.level == Level::Error {
            finding.message = output::without_login(&finding.message);
        }
    }
    match format {
        Format::Json => output::json(&findings.all),
        Format::Text => print(&findings),
    }
    if findings.needs_a_person {
        exit::needs_a_person()
    } else if findings.has_error() {
        ExitCode::FAILURE
    } else {
        ExitCode::SUCCESS
    }
}

async fn examine(config: &Config, scope: Scope, findings: &mut Findings) {
    let tables = config.outboxes.len();
    let routes = config.router.routes().count();
    findings.ok(
        "config",
        format!("it is valid (tables: {tables}, routes: {routes})"),
    );
    check::routes(&config.router, findings);
    if scope == Scope::ConfigOnly {
        return;
    }
    if let Err(fault) = postgres(config, findings).await {
        findings.fail("postgres", fault);
    }
    if let Err(fault) = rabbitmq(config, findings).await {
        findings.fail("rabbitmq", fault);
    }
}

async fn postgres(config: &Config, findings: &mut Findings) -> Result<()> {
    check::postgres(&config.source()?, findings).await
}

async fn rabbitmq(config: &Config, findings: &mut Findings) -> Result<()> {
    config.require_broker()?;
    check::rabbitmq(&config.delivery, &config.router, findings).await;
    Ok(())
}

fn print(findings: &Findings) {
    let mut rows = Vec::new();
    for finding in &findings.all {
        let level = match finding.level {
            Level::Ok => "ok",
            Level::Warning => "warning",
            Level::Error => "error",
        };
        rows.push([level.into(), finding.check.into(), finding.message.clone()]);
        if let Some(fix) = &finding.fix {
            rows.push([String::new(), String::new(), format!("fix: {fix}")]);
        }
    }
    output::table(rows);
}
