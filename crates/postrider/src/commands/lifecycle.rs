//! `setup`, `reset` and `teardown`.

use postrider_admin::operator::{self, Filter};
use postrider_admin::{Purpose, SourceConfig, can_run, setup, survey, teardown};
use postrider_checkpoint::Checkpoint;
use postrider_event::{Fault, FaultKind, Lsn, Result};
use postrider_outbox::Table;
use postrider_postgres::Connection;
use postrider_replication::slot::{self, Slot};
use postrider_store::existing::{self, ExistingRows};

use crate::{config::Config, output};

pub(super) async fn setup(
    config: &Config,
    existing_rows: Option<ExistingRows>,
    print_sql: bool,
    role: Option<String>,
) -> Result<()> {
    let relay = config.source()?;
    let connection = relay.postgres.connect().await?;
    let checkpoint = Checkpoint::load(&connection, &relay.slot).await?;
    let (mut present, mut absent) = (Vec::new(), Vec::new());
    for outbox in &relay.outboxes {
        let is_known = checkpoint
            .as_ref()
            .is_some_and(|known| known.fingerprint.tables.contains_key(&outbox.table));
        if is_known || Table::find(&connection, &outbox.table).await?.oid.is_some() {
            present.push(outbox.clone());
        } else {
            absent.push(Table::sql_name_for(&connection, &outbox.table).await?);
        }
    }
    if print_sql {
        let plan = relay.plan_for(&connection, &present).await?;
        output::raw(
            &setup::administrator_sql(&connection, &plan, &absent, existing_rows, role.as_deref())
                .await?,
        );
        return Ok(());
    }
    slot::require_logical_wal(&connection).await?;
    for table in &absent {
        connection.run(&setup::create_table_sql(table)).await?;
        output::line(format!("Created table {table}."));
    }
    let plan = loop {
        let plan = relay.plan(&connection).await?;
        match setup::ensure(&connection, &plan, existing_rows).await {
            Err(fault) if fault.kind == FaultKind::TableChanged => tracing::warn!("{fault}"),
            outcome => break outcome.map(|()| plan)?,
        }
    };
    can_run(&connection, &plan, Purpose::Act).await?;
    if let rows @ 1.. = existing::total(&connection, &relay.slot).await? {
        output::line(format!(
            "{rows} existing rows will be sent before any new event."
        ));
    }
    output::line(format!(
        "Slot {} and publication {} are ready. The slot retains WAL until `postrider run` reads it.",
        relay.slot, relay.publication
    ));
    Ok(())
}

pub(super) async fn setup_inbox(config: &Config) -> Result<()> {
    setup::schema_only(&config.source()?.postgres.connect().await?).await?;
    output::line(
        "The inbox is ready. Other roles need: GRANT EXECUTE ON FUNCTION postrider.inbox_claim TO <role>;",
    );
    Ok(())
}

pub(super) async fn reset(config: &Config, json: bool) -> Result<()> {
    let relay = config.source()?;
    let connection = relay.postgres.connect().await?;
    let reset = postrider_admin::reset(&connection, &relay.plan(&connection).await?).await?;
    if json {
        output::json(
            &serde_json::json!({ "kept_slot": reset.kept_slot, "resumes_at": reset.resumes_at, "gap_until": reset.gap_until }),
        );
        return Ok(());
    }
    let slot = if reset.kept_slot {
        "Kept the slot and its backlog"
    } else {
        "Created the slot anew"
    };
    output::line(format!(
        "{slot}. The relay goes on from {}, and a halted one does so by itself.",
        reset.resumes_at
    ));
    output::line(
        "Send rows that may have been missed with `postrider backfill --where <condition>`.",
    );
    Ok(())
}

pub(super) async fn teardown(config: &Config, force: bool) -> Result<()> {
    let relay = config.source()?;
    let connection = relay.postgres.connect().await?;
    let Some(checkpoint) = Checkpoint::load(&connection, &relay.slot).await? else {
        output::line(format!("Nothing is set up for slot {}.", relay.slot));
        return Ok(());
    };
    let is_running = Slot::find(&connection, &relay.slot)
        .await?
        .is_some_and(|slot| slot.active_pid.is_some());
    if !force && !is_running && checkpoint.start_lsn > Lsn(0) {
        refuse_if_undelivered(&relay, &connection).await?;
    }
    teardown::remove(&connection, &checkpoint)
        .await?
        .iter()
        .for_each(output::line);
    Ok(())
}

async fn refuse_if_undelivered(relay: &SourceConfig, connection: &Connection) -> Result<()> {
    let filter = Filter {
        slot: relay.slot.clone(),
        ..Filter::default()
    };
    let letters: u64 = operator::summary(connection, &filter)
        .await?
        .iter()
        .map(|group| group.count)
        .sum();
    let look = async {
        let plan = relay.plan(connection).await?;
        setup::ensure(connection, &plan, None).await?;
        survey::has_undelivered(
            connection,
            &plan,
            &can_run(connection, &plan, Purpose::Act).await?.checkpoint,
        )
        .await
    };
    let (what, fix) = match look.await {
        Err(fault) if !fault.needs_a_person() => return Err(fault),
        Err(fault) => (
            format!("can't tell whether events are undelivered: {}", fault.what),
            "Correct that",
        ),
        Ok(true) => (
            "the slot holds undelivered events".into(),
            "Send them with `postrider run --once`",
        ),
        Ok(false) if letters > 0 => (
            format!("{letters} dead letters are undelivered"),
            "Replay or discard them with `postrider dlq`",
        ),
        Ok(false) => return Ok(()),
    };
    Err(Fault::transient(what).with_fix(format!("{fix}, or pass --force to lose them.")))
}
