//! `postrider dlq`.

mod edit;
mod import;
mod request;
mod view;

use std::process::ExitCode;

use clap::{CommandFactory, error::ErrorKind};
use postrider_admin::operator::{self, Action, Filter};
use postrider_admin::setup;
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, Result};
use postrider_postgres::Connection;
use postrider_relay::{Dispatcher, RelayConfig};

use crate::{
    cli::{Cli, Dlq, Selection},
    config::Config,
};

/// What every `dlq` command works with.
struct Session {
    relay: RelayConfig,
    connection: Connection,
    checkpoint: Checkpoint,
    json: bool,
}

fn usage_error(message: &str) -> ! {
    Cli::command()
        .error(ErrorKind::MissingRequiredArgument, message)
        .exit()
}

impl Selection {
    fn has_filter(&self) -> bool {
        self.all
            || self.since.is_some()
            || [&self.state, &self.reason, &self.route, &self.key]
                .iter()
                .any(|given| given.is_some())
    }
}

impl Session {
    /// Fails on an id that names no letter, before anything is done to the others.
    async fn filter(&self, selection: &Selection) -> Result<Filter> {
        let ids = (!selection.ids.is_empty()).then(|| selection.ids.clone());
        let by_id = Filter {
            slot: self.relay.source.slot.clone(),
            ids,
            ..Filter::default()
        };
        if let Some(wanted) = &by_id.ids {
            let found = operator::list(&self.connection, &by_id, 0, wanted.len() as u64).await?;
            if let Some(id) = wanted
                .iter()
                .find(|id| found.binary_search_by_key(*id, |entry| entry.id).is_err())
            {
                return Err(no_such_letter(*id));
            }
        }
        let lower = |name: &Option<String>| name.as_deref().map(str::to_lowercase);
        let (route, key) = (selection.route.clone(), selection.key.clone());
        Ok(Filter {
            state: lower(&selection.state),
            reason: lower(&selection.reason),
            route,
            key,
            since: selection.since,
            ..by_id
        })
    }

    fn dispatcher(&self) -> Dispatcher<'_> {
        Dispatcher::new(&self.relay, &self.checkpoint)
    }
}

/// What to do about a letter that can't be called back.
const WHILE_BEING_SENT: &str = "Try again once the broker has answered, or stop the relay first.";

fn no_such_letter(id: i64) -> Fault {
    Fault::transient(format!("there is no dead letter {id}"))
        .with_fix("It may have been replayed or discarded. See `postrider dlq list`.")
}

pub(super) async fn dlq(config: &Config, command: Dlq, json: bool) -> Result<ExitCode> {
    if let Dlq::Show(selection) | Dlq::Replay { selection, .. } | Dlq::Discard { selection, .. } =
        &command
        && selection.ids.is_empty()
        && !selection.has_filter()
    {
        usage_error(
            "name dead letters by id, or select them with --all, --state, --reason, --route, --key or --since",
        );
    }
    if let Dlq::Discard {
        selection,
        yes: false,
        dry_run: false,
        ..
    } = &command
        && selection.ids.is_empty()
    {
        usage_error(
            "a discard by filter loses events for good: see them with --dry-run, then confirm with --yes",
        );
    }
    let relay = config.relay()?;
    let connection = relay.source.postgres.connect().await?;
    let checkpoint = Checkpoint::require(&connection, &relay.source.slot).await?;
    if !matches!(command, Dlq::Summary(_) | Dlq::List { .. }) {
        setup::bring_up_to_date(&connection).await?;
    }
    // These read a page at a time.
    if matches!(
        command,
        Dlq::List { .. } | Dlq::Show(_) | Dlq::Replay { dry_run: true, .. }
    ) {
        connection.prefer_indexes().await?;
    }
    let session = Session {
        relay,
        connection,
        checkpoint,
        json,
    };
    match command {
        Dlq::Summary(selection) => {
            view::summary(&session, &session.filter(&selection).await?).await?
        }
        Dlq::List { selection, limit } => {
            let limit = limit.or((!json && !selection.all).then_some(50));
            view::list(&session, &session.filter(&selection).await?, limit).await?;
        }
        Dlq::Show(selection) => {
            view::show(
                &session,
                &session.filter(&selection).await?,
                selection.ids.len() == 1,
            )
            .await?
        }
        Dlq::Import { queue } => {
            config.require_broker()?;
            import::import(&session, &queue).await?;
        }
        Dlq::Edit(change) => edit::edit(&session, change).await?,
        Dlq::Replay {
            selection,
            dry_run: true,
            ..
        } => request::rehearse_replay(&session, &session.filter(&selection).await?).await?,
        Dlq::Discard {
            selection,
            dry_run: true,
            ..
        } => view::summary(&session, &session.filter(&selection).await?).await?,
        Dlq::Replay {
            selection,
            rate,
            no_wait,
            ..
        } => {
            let spacing = rate
                .map(|rate| std::time::Duration::from_secs(1) / rate)
                .unwrap_or_default();
            return request::request(
                &session,
                &session.filter(&selection).await?,
                Action::Replay(spacing),
                !no_wait,
            )
            .await;
        }
        Dlq::Discard {
            selection, no_wait, ..
        } => {
            return request::request(
                &session,
                &session.filter(&selection).await?,
                Action::Discard,
                !no_wait,
            )
            .await;
        }
    }
    Ok(ExitCode::SUCCESS)
}
