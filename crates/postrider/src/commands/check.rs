//! `postrider check`: the config first, then each server. Every finding comes with its fix.

mod broker;
mod database;

use std::process::ExitCode;

use postrider_event::{Fault, Result};
use serde::Serialize;

use crate::{NEEDS_A_PERSON, config::Config, output};

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Level {
    Ok,
    /// It works today, and may not after a restart, an outage or a failover.
    Warning,
    Error,
}

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    level: Level,
    message: String,
    fix: Option<String>,
}

#[derive(Default)]
struct Findings {
    all: Vec<Finding>,
    needs_a_person: bool,
}

impl Findings {
    fn ok(&mut self, check: &'static str, message: impl Into<String>) {
        self.all.push(Finding {
            check,
            level: Level::Ok,
            message: message.into(),
            fix: None,
        });
    }

    fn warn(&mut self, check: &'static str, message: impl Into<String>, fix: impl Into<String>) {
        self.all.push(Finding {
            check,
            level: Level::Warning,
            message: message.into(),
            fix: Some(fix.into()),
        });
    }

    fn fail(&mut self, check: &'static str, fault: Fault) {
        self.needs_a_person |= fault.needs_a_person();
        self.all.push(Finding {
            check,
            level: Level::Error,
            message: output::without_login(&fault.what),
            fix: fault.fix,
        });
    }

    /// Records a step's outcome, and returns its value if it passed.
    fn step<T>(
        &mut self,
        check: &'static str,
        outcome: Result<T>,
        passed: impl FnOnce(&T) -> String,
    ) -> Option<T> {
        outcome
            .inspect(|value| self.ok(check, passed(value)))
            .map_err(|fault| self.fail(check, fault))
            .ok()
    }
}

pub(super) async fn check(config: Result<Config>, offline: bool, json: bool) -> ExitCode {
    let mut findings = Findings::default();
    let describe = |config: &Config| {
        format!(
            "it is valid (tables: {}, routes: {})",
            config.outboxes.len(),
            config.router.routes().count()
        )
    };
    if let Some(config) = findings.step("config", config, describe) {
        for (route, earlier) in config.router.shadowed() {
            let message = format!(
                "route {route:?} is shadowed: route {earlier:?} comes first and takes all its events"
            );
            findings.warn(
                "routes",
                message,
                format!("Move it up, or give {earlier:?} a narrower `when` or `continue = true`."),
            );
        }
        if !offline {
            if let Err(fault) = database::check(&config, &mut findings).await {
                findings.fail("postgres", fault);
            }
            if let Err(fault) = broker::check(&config, &mut findings).await {
                findings.fail("rabbitmq", fault);
            }
        }
    }
    if json {
        output::json(&findings.all);
    } else {
        output::table(findings.all.iter().flat_map(|finding| {
            let level = match finding.level {
                Level::Ok => "ok",
                Level::Warning => "warning",
                Level::Error => "error",
            };
            let fix = finding
                .fix
                .iter()
                .map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
            [[level.into(), finding.check.into(), finding.message.clone()]]
                .into_iter()
                .chain(fix)
        }));
    }
    match findings
        .all
        .iter()
        .any(|finding| finding.level == Level::Error)
    {
        true if findings.needs_a_person => ExitCode::from(NEEDS_A_PERSON),
        true => ExitCode::FAILURE,
        false => ExitCode::SUCCESS,
    }
}
