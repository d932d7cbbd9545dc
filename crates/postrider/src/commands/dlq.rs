//! `postrider dlq`.

mod edit;
mod forecast;
mod from_table;
mod import;
mod request;
mod session;
mod view;

use std::{process::ExitCode, time::Duration};

use postrider_admin::{operator::Action, setup};
use postrider_event::Result;

use self::{request::Waiting, session::Session};
use crate::{
    cli::{Dlq, Edit, Selection},
    config::Config,
    exit::usage_error,
    output::Format,
};

/// How many letters `list` shows to a person who has not said how many.
const DEFAULT_LIST_LIMIT: u64 = 50;

pub(super) async fn dlq(config: &Config, command: Dlq, format: Format) -> Result<ExitCode> {
    require_selection(&command);
    let session = &Session::open(config, format).await?;
    // Counting and listing also work on a schema that awaits a migration.
    if !matches!(command, Dlq::Summary(_) | Dlq::List { .. }) {
        setup::bring_up_to_date(&session.connection).await?;
    }
    let reads_pages = matches!(
        command,
        Dlq::List { .. }
            | Dlq::Show(_)
            | Dlq::Replay {
                dry_run: true,
                from_table: false,
                ..
            }
    );
    if reads_pages {
        session.connection.prefer_indexes().await?;
    }
    match command {
        Dlq::Summary(selection)
        | Dlq::Discard {
            selection,
            dry_run: true,
            ..
        } => view::summary(session, &selection).await?,
        Dlq::List { selection, limit } => {
            let is_limited = format == Format::Text && !selection.all;
            let limit = limit.or(is_limited.then_some(DEFAULT_LIST_LIMIT));
            view::list(session, &selection, limit).await?;
        }
        Dlq::Show(selection) => view::show(session, &selection).await?,
        Dlq::Import { queue, broker } => {
            config.require_broker()?;
            let settings = config.delivery.of_queue(&queue, broker.as_ref())?;
            import::import(session, settings, &queue).await?;
        }
        Dlq::Edit(change) => edit::edit(session, change).await?,
        Dlq::Replay {
            selection,
            dry_run: true,
            from_table: true,
            ..
        } => from_table::dry_run(session, &selection).await?,
        Dlq::Replay {
            selection,
            dry_run: true,
            ..
        } => forecast::dry_run_replay(session, &selection).await?,
        Dlq::Replay {
            selection,
            from_table,
            rate,
            no_wait,
            ..
        } => {
            let spacing = rate.map_or(Duration::ZERO, |rate| Duration::from_secs(1) / rate);
            let waiting = if no_wait { Waiting::No } else { Waiting::Yes };
            if from_table {
                return from_table::replay(session, &selection, spacing, waiting).await;
            }
            return request::request(session, &selection, Action::Replay(spacing), waiting).await;
        }
        Dlq::Discard {
            selection, no_wait, ..
        } => {
            let waiting = if no_wait { Waiting::No } else { Waiting::Yes };
            return request::request(session, &selection, Action::Discard, waiting).await;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Ends the program if the command would act on more letters than the user has clearly asked for.
fn require_selection(command: &Dlq) {
    let (Dlq::Show(selection)
    | Dlq::Replay { selection, .. }
    | Dlq::Discard { selection, .. }
    | Dlq::Edit(Edit { selection, .. })) = command
    else {
        return;
    };
    if !selection.ids.is_empty() {
        return;
    }
    if !has_filter(selection) {
        usage_error(
            "name dead letters by id, \
            or select them with --all, --state, --reason, --route, --key, --type, --event-id or --since",
        );
    }
    if matches!(
        command,
        Dlq::Discard {
            yes: false,
            dry_run: false,
            ..
        }
    ) {
        usage_error(
            "a discard by filter loses events for good: \
            see them with --dry-run, then confirm with --yes",
        );
    }
}

fn has_filter(selection: &Selection) -> bool {
    selection.all
        || selection.state.is_some()
        || selection.reason.is_some()
        || selection.route.is_some()
        || selection.key.is_some()
        || selection.kind.is_some()
        || selection.event_id.is_some()
        || selection.since.is_some()
}
