//! `postrider backfill`.

use postrider_admin::setup;
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Result};
use postrider_outbox::Plan;
use postrider_postgres::Connection;
use postrider_relay::{BackfillRequest, Backfilled, StatusBoard, preview_backfill};
use postrider_store::backfill::{self as stored, Selection, Unfinished};

use crate::{
    cli::Backfill,
    config::Config,
    output::{self, Fields, Format},
    progress, shell,
};

pub(super) async fn backfill(config: &Config, arguments: Backfill, format: Format) -> Result<()> {
    if let Some(id) = arguments.abandon {
        return abandon(config, id, format).await;
    }
    let relay = config.relay()?;
    if !arguments.dry_run || arguments.queue.is_some() {
        config.require_broker()?;
    }
    let connection = relay.source.postgres.connect().await?;
    // Failures become dead letters, which need a relay that is set up.
    Checkpoint::require(&connection, &relay.source.slot).await?;
    if !arguments.dry_run {
        setup::bring_up_to_date(&connection).await?;
    }
    let plan = relay.source.plan(&connection).await?;
    let request = request(&plan, &arguments);
    let all = stored::list(&connection, &plan.slot).await?;
    let unfinished = all
        .iter()
        .find(|other| other.selection == request.selection && other.rows_left.is_some());
    // Once the rows are copied, the condition need no longer fit the tables.
    if unfinished.is_none() || arguments.dry_run {
        validate(&connection, &plan, &request).await?;
    }
    drop(connection);

    if arguments.dry_run {
        let preview = Box::pin(preview_backfill(&relay, &plan, &request)).await?;
        print_preview(&preview, unfinished, format);
    } else {
        let board = StatusBoard::default();
        let work = postrider_relay::backfill(&relay, &plan, &request, &board);
        let done = progress::show_during(&board, Box::pin(work)).await?;
        print_done(&done, format);
    }
    Ok(())
}

fn request(plan: &Plan, arguments: &Backfill) -> BackfillRequest {
    let mut routes = arguments.routes.clone();
    routes.sort();
    routes.dedup();
    let mut flags = Vec::new();
    flags.extend(
        arguments
            .condition
            .iter()
            .map(|sql| shell::flag("where", sql)),
    );
    flags.extend(routes.iter().map(|name| shell::flag("route", name)));
    flags.extend(
        arguments
            .queue
            .iter()
            .map(|name| shell::flag("queue", name)),
    );
    let broker = arguments.broker.as_ref();
    flags.extend(broker.map(|name| shell::flag("broker", name.as_str())));
    BackfillRequest {
        selection: Selection {
            tables: plan.tables().map(|table| table.name().into()).collect(),
            flags: flags.join(" "),
        },
        condition: arguments.condition.clone(),
        routes,
        queue: arguments.queue.clone(),
        broker: arguments.broker.clone(),
        rate: arguments.rate,
    }
}

async fn validate(connection: &Connection, plan: &Plan, request: &BackfillRequest) -> Result<()> {
    if plan.outboxes.is_empty() {
        let what = "no outbox table is configured, and emitted events leave no rows";
        return Err(Fault::new(FaultKind::Config, what).with_fix("Name a table with --table."));
    }
    for outbox in &plan.outboxes {
        if let Err(fault) = outbox
            .scan(request.condition.clone())
            .validate(connection)
            .await
        {
            let fault = fault.context(format_args!("can't select from {}", outbox.table.name()));
            return Err(fault.with_fix("Correct --where, or choose one table with --table."));
        }
    }
    Ok(())
}

fn print_preview(preview: &Backfilled, unfinished: Option<&Unfinished>, format: Format) {
    match format {
        Format::Json => output::json(preview),
        Format::Text => output::line(format!(
            "Would read {} rows, publish {} messages, and make {} dead letters.",
            preview.rows, preview.published, preview.dead_letters
        )),
    }
    if let Some(Unfinished {
        id,
        rows_left: Some(rows),
        ..
    }) = unfinished
    {
        output::note(format!(
            "That is for a new backfill. This command would resume backfill {id}, which has {rows} rows left."
        ));
    }
}

fn print_done(done: &Backfilled, format: Format) {
    if format == Format::Json {
        return output::json(done);
    }
    if let Some(rows) = done.resumed_after {
        output::line(format!("Resumed an unfinished backfill after {rows} rows."));
    }
    output::line(format!(
        "Read {} rows, published {} messages, and made {} dead letters.",
        done.rows, done.published, done.dead_letters
    ));
}

async fn abandon(config: &Config, id: i64, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    stored::abandon(&connection, &source.slot, id).await?;
    match format {
        Format::Json => output::json(&serde_json::json!({ "abandoned": id })),
        Format::Text => output::line(format!("Abandoned backfill {id}.")),
    }
    Ok(())
}

/// Adds a line of `status` for each unfinished backfill.
pub(super) fn add_unfinished(fields: &mut Fields, slot: &str, backfills: &[Unfinished]) {
    for backfill in backfills {
        let Unfinished {
            id,
            selection,
            started_at,
            ..
        } = backfill;
        let left = match backfill.rows_left {
            Some(rows) => format!("{rows} rows left"),
            None => "not yet copied".into(),
        };
        let tables = selection.tables.join(", ");
        let mut command = format!("postrider backfill {}", shell::flag("slot", slot));
        if let [table] = &selection.tables[..] {
            command += &format!(" {}", shell::flag("table", table));
        }
        command += &format!(" {}", selection.flags);
        fields.add(
            &format!("Backfill {id}"),
            format!(
                "{left}, of {tables}, begun {started_at}. Unless it is running, `{}` resumes it",
                command.trim_end()
            ),
        );
    }
}
