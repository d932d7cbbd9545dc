//! `setup`, `reset` and `teardown`.

use std::collections::BTreeMap;

use postrider_admin::{
    setup::{self, TableCensus},
    teardown::{self, Removal},
};
use postrider_checkpoint::Checkpoint;
use postrider_delivery::{Node, Settings};
use postrider_event::Result;
use postrider_store::existing::ExistingRows;
use serde_json::json;

use crate::{
    config::Config,
    output::{self, Format},
    shell,
};

pub(super) async fn setup(config: &Config, existing_rows: Option<ExistingRows>) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    for table in TableCensus::take(&connection, &source).await?.missing {
        setup::create_table(&connection, &table).await?;
        output::line(format!("Created table {table}."));
    }
    let rows = setup::make_ready(&connection, &source, existing_rows).await?;
    if rows > 0 {
        output::line(format!(
            "{rows} existing rows will be sent before any new event."
        ));
    }
    output::line(format!(
        "Slot {} and publication {} are ready. The slot retains WAL until `postrider run` reads it.",
        source.slot, source.publication
    ));
    Ok(())
}

pub(super) async fn print_setup_sql(
    config: &Config,
    existing_rows: Option<ExistingRows>,
    role: Option<&str>,
) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let sql = setup::administrator_sql(&connection, &source, existing_rows, role).await?;
    output::raw(&sql);
    Ok(())
}

pub(super) fn print_permissions(config: &Config, format: Format) {
    let brokers: Vec<_> = config.delivery.in_use().collect();
    match (format, &brokers[..]) {
        (Format::Json, [only]) if !only.is_one_of_several => output::json(&only.permissions()),
        (Format::Json, _) => {
            let named = brokers
                .iter()
                .map(|settings| (settings.name.as_str(), settings.permissions()));
            output::json(&named.collect::<BTreeMap<_, _>>());
        }
        (Format::Text, _) => brokers
            .iter()
            .for_each(|settings| print_permissions_of(settings)),
    }
}

fn print_permissions_of(settings: &Settings) {
    if let Some(name) = settings.label() {
        output::line(format!("# On broker {name:?}:"));
    }
    let permissions = settings.permissions();
    let node = settings.nodes.first().or(settings.stream_nodes.first());
    let vhost = shell::word(node.map_or("/", Node::vhost));
    let login = node.and_then(|node| node.credentials().ok());
    let user = shell::word(login.as_ref().map_or("USER", |login| &login.user));
    let expressions = [
        &permissions.configure,
        &permissions.write,
        &permissions.read,
    ];
    let expressions = expressions.map(|text| shell::word(text)).join(" ");
    output::line(format!(
        "rabbitmqctl set_permissions -p {vhost} {user} {expressions}"
    ));
    if settings.management_url.is_some() {
        output::line("# The management API needs a tag. This replaces any tags that the user has:");
        output::line(format!("# rabbitmqctl set_user_tags {user} management"));
    }
}

pub(super) async fn setup_inbox(config: &Config) -> Result<()> {
    let connection = config.source()?.postgres.connect().await?;
    setup::schema_only(&connection).await?;
    output::line(
        "The inbox is ready. \
        Other roles need: GRANT EXECUTE ON FUNCTION postrider.inbox_claim TO <role>;",
    );
    Ok(())
}

pub(super) async fn reset(config: &Config, format: Format) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let plan = source.plan(&connection).await?;
    let reset = postrider_admin::reset(&connection, &plan).await?;
    if format == Format::Json {
        output::json(&json!({
            "kept_slot": reset.kept_slot,
            "resumes_at": reset.resumes_at,
            "gap_until": reset.gap_until,
        }));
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
        "`postrider status` shows any gap until `postrider recover` fills or dismisses it.",
    );
    Ok(())
}

/// What a teardown does about events that are not delivered yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Undelivered {
    Refuse,
    Lose,
}

pub(super) async fn teardown(config: &Config, undelivered: Undelivered) -> Result<()> {
    let source = config.source()?;
    let connection = source.postgres.connect().await?;
    let Some(checkpoint) = Checkpoint::load(&connection, &source.slot).await? else {
        output::line(format!("Nothing is set up for slot {}.", source.slot));
        return Ok(());
    };
    if undelivered == Undelivered::Refuse {
        teardown::require_all_delivered(&connection, &source, &checkpoint).await?;
    }
    let Checkpoint {
        slot, publication, ..
    } = &checkpoint;
    for removal in teardown::remove(&connection, &checkpoint).await? {
        output::line(match removal {
            Removal::DroppedSlot => format!("Dropped slot {slot}."),
            Removal::KeptSlot => format!(
                "Kept slot {slot}, which Postrider did not create. \
                It retains WAL until it is dropped."
            ),
            Removal::DroppedPublication => format!("Dropped publication {publication}."),
            Removal::KeptPublication => format!("Kept publication {publication}."),
            Removal::DroppedSchema => "Dropped schema postrider.".into(),
            Removal::KeptSchemaInUse => "Kept schema postrider, which is still in use.".into(),
            Removal::KeptSchemaRefused(why) => format!("Kept schema postrider. {why}."),
        });
    }
    Ok(())
}
