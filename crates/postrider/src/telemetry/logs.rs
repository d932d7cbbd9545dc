//! Logs, as text or JSON, on standard error.

use std::{
    io::{self, IsTerminal, Write},
    sync::OnceLock,
};

use postrider_event::Fault;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

use crate::{
    cli::{Global, LogFormat},
    output::{inert, inert_json, without_login},
};

static FORMAT: OnceLock<LogFormat> = OnceLock::new();

pub(crate) fn install(global: &Global) {
    // Libraries stay silent at every level: they log frames and parameters, and so payloads.
    let ours = tracing_subscriber::registry()
        .with(Targets::new().with_target("postrider", global.log_level));
    let layer = fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| global.log_format) {
        LogFormat::Text => {
            let field = fmt::format::debug_fn(|line, field, value| {
                let value = inert(&format!("{value:?}"));
                match field.name() {
                    "message" => line.write_str(&value),
                    name => write!(line, "{name}={value}"),
                }
            });
            ours.with(
                layer
                    .with_ansi(io::stderr().is_terminal())
                    .fmt_fields(field.delimited(" ")),
            )
            .init()
        }
        LogFormat::Json => ours
            .with(
                layer
                    .json()
                    .flatten_event(true)
                    .with_writer(|| InertJsonLines),
            )
            .init(),
    }
}

/// Standard error, for a formatter that writes each JSON line whole.
struct InertJsonLines;

impl Write for InertJsonLines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        io::stderr().write_all(inert_json(&String::from_utf8_lossy(line)).as_bytes())?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

/// Says why the program ends.
pub(crate) fn fatal(fault: &Fault) {
    let what = without_login(&fault.what);
    if FORMAT.get() == Some(&LogFormat::Json) {
        return tracing::error!(fix = fault.fix, "{what}");
    }
    eprintln!("error: {}", inert(&what));
    if let Some(fix) = &fault.fix {
        eprintln!("  fix: {}", inert(fix));
    }
}
