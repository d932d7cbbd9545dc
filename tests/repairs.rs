//! Many dead letters are repaired with one command.

use postrider_testkit::{QUEUE, Result, Stack};
use serde_json::{Value, json};

use crate::{CLEAN, drained_ids, stack};

const COPIES: &str = "copies";

/// Every event goes on two routes, and must have a whole number as its `n`.
async fn stack_with_contract() -> Result<Stack> {
    let stack = stack().await?;
    let schema = json!({ "required": ["n"], "properties": { "n": { "type": "integer" } } });
    stack.files.write("placed.json", schema.to_string())?;
    stack.amqp.declare_queue(COPIES, &[]).await?;
    stack.amqp.bind(COPIES, "copies", "#").await?;
    stack.configure(
        "[[route]]\nname = 'copy'\nexchange = 'copies'\ncontinue = true\n[[route]]\nname = 'main'\n\
         [[contract]]\ntype = 'Placed'\nschema = 'placed.json'",
    )?;
    stack.setup().await?;
    Ok(stack)
}

/// Parks events over seven keys, each with its number as text.
async fn park(stack: &Stack, events: usize) -> Result<()> {
    let insert = format!(
        r#"INSERT INTO outbox (aggregate_id, payload)
        SELECT n % 7, format('{{"n":"%s"}}', n) FROM generate_series(1, {events}) n"#
    );
    stack.sql.run(&insert).await?;
    stack.once().await
}

const MEND_ROWS: &str = r#"UPDATE outbox SET payload = format('{"n":%s}', id)"#;

/// The words of `command`, and then `more` as they are.
async fn dlq(stack: &Stack, command: &str, more: &[&str]) -> Result<postrider_testkit::Finished> {
    let words: Vec<&str> = command.split(' ').collect();
    stack.cli(&[&["dlq"], &words[..], more].concat()).await
}

async fn edited_letters(stack: &Stack) -> Result<i64> {
    stack
        .sql
        .number("SELECT count(edited_tuple) FROM postrider.dead_letters")
        .await
}

async fn assert_both_queues_have_the_table(stack: &Stack) -> Result<()> {
    stack
        .sql
        .until("SELECT count(*) = 0 FROM postrider.dead_letters")
        .await?;
    assert_eq!(stack.audit().await?, CLEAN);
    let copies = stack.amqp.drain(COPIES).await?;
    assert_eq!(stack.expected("true").await?.audit(&copies), CLEAN);
    Ok(())
}

fn outcomes(report: &Value) -> Vec<String> {
    let describe = |outcome: &Value| {
        let text = |name: &str| outcome[name].as_str().unwrap().to_owned();
        format!(
            "{} {}: {}",
            outcome["count"],
            text("route"),
            text("outcome")
        )
    };
    report["outcomes"]
        .as_array()
        .unwrap()
        .iter()
        .map(describe)
        .collect()
}

#[tokio::test]
async fn one_update_and_one_replay_repair_the_dead_letters_and_all_that_they_hold() -> Result<()> {
    let stack = stack_with_contract().await?;
    park(&stack, 1200).await?;
    dlq(&stack, "summary", &[])
        .await?
        .expect(0, &["2400 dead letters of 1200 events"])?;
    stack.sql.run(MEND_ROWS).await?;
    let forecast = dlq(
        &stack,
        "replay --state dead --from-table --dry-run --json",
        &[],
    )
    .await?;
    assert_eq!(
        outcomes(&forecast.json()?),
        [
            "1200 copy: would be published",
            "1200 main: would be published"
        ]
    );
    assert_eq!(edited_letters(&stack).await?, 0);

    let _relay = stack.relay().await?;
    dlq(&stack, "replay --state dead --from-table", &[])
        .await?
        .ok()?;
    assert_both_queues_have_the_table(&stack).await
}

#[tokio::test]
async fn a_template_edits_each_event_once_on_all_its_routes_or_edits_none() -> Result<()> {
    let stack = stack_with_contract().await?;
    park(&stack, 1200).await?;
    let edit = "edit --route main --type Placed";
    let fails_late = [
        "--payload-template",
        "{{ payload.absent if id == '1199' else 1 }}",
    ];
    dlq(&stack, edit, &fails_late)
        .await?
        .expect(1, &["`--payload-template` failed", "Nothing was changed"])?;
    assert_eq!(edited_letters(&stack).await?, 0);

    let template = "{{ dict(payload, n=payload.n | int) }}";
    let dry_run = dlq(
        &stack,
        edit,
        &["--payload-template", template, "--dry-run", "--json"],
    )
    .await?
    .json()?;
    assert_eq!(dry_run["events"], 1200);
    assert_eq!(dry_run["examples"][0]["after"], r#"{"n":1}"#);
    assert_eq!(
        outcomes(&dry_run),
        [
            "1200 copy: would be published",
            "1200 main: would be published"
        ]
    );
    assert_eq!(edited_letters(&stack).await?, 0);

    // The two edits cancel out only if each reaches every letter exactly once.
    let _relay = stack.relay().await?;
    for template in [
        r#"{"n":{{ (payload.n | int) * 10 }}}"#,
        r#"{"n":{{ payload.n - 9 * (id | int) }}}"#,
    ] {
        dlq(&stack, edit, &["--payload-template", template])
            .await?
            .expect(0, &["Edited 1200 events, in 2400 dead letters"])?;
    }
    dlq(&stack, "replay --type Placed", &[]).await?.ok()?;
    stack.sql.run(MEND_ROWS).await?;
    assert_both_queues_have_the_table(&stack).await
}

#[tokio::test]
async fn an_edit_adds_a_column_that_the_table_has_gained_and_a_revert_removes_it() -> Result<()> {
    let stack = stack_with_contract().await?;
    park(&stack, 2).await?;
    stack.sql.run("ALTER TABLE outbox ADD tenant int").await?;
    stack.configure("[[route]]\nheaders = { tenant = '{{ row.tenant + 1 }}' }")?;
    dlq(&stack, "edit --set tenant=6", &[])
        .await?
        .expect(2, &["--event-id"])?;
    dlq(&stack, "edit --all", &[])
        .await?
        .expect(2, &["only one id"])?;
    dlq(&stack, "edit --all --set tennant=6", &[])
        .await?
        .expect(1, &["no column \"tennant\""])?;
    let shown = async || dlq(&stack, "show --event-id 2 --json", &[]).await?.json();
    let before = shown().await?;
    dlq(&stack, "edit --all --set tenant=6", &[]).await?.ok()?;
    assert_eq!(shown().await?[0]["original_row"], before[0]["row"]);
    dlq(&stack, "edit --event-id 2 --revert", &[])
        .await?
        .expect(0, &["1 events, in 2 dead letters"])?;
    assert_eq!(shown().await?, before);

    dlq(&stack, "replay --all", &[]).await?.ok()?;
    stack.once().await?;
    let messages = stack.amqp.drain(QUEUE).await?;
    assert!(!messages.is_empty());
    for message in messages {
        assert_eq!(message.id(), "1");
        assert_eq!(message.header("tenant").as_deref(), Some("7"));
    }
    Ok(())
}

#[tokio::test]
async fn letters_without_a_row_are_named_and_left_and_the_others_follow_the_tables_new_shape()
-> Result<()> {
    let stack = stack_with_contract().await?;
    stack
        .sql
        .run("SELECT postrider.emit('order', 'e', 'Placed', '{}', 'emitted')")
        .await?;
    park(&stack, 3).await?;
    let change = "DELETE FROM outbox WHERE id = 2; ALTER TABLE outbox DROP headers";
    stack.sql.run(&format!("{change}; {MEND_ROWS}")).await?;
    dlq(&stack, "replay --all --from-table", &[])
        .await?
        .expect(
            1,
            &[
                "2 can't be read from the table, because they come from no table",
                "no longer in the table",
                "The request for 4",
            ],
        )?;
    let requested =
        "SELECT DISTINCT event_id FROM postrider.dead_letters WHERE request IS NOT NULL ORDER BY 1";
    assert_eq!(stack.sql.column(requested).await?, ["1", "3"]);
    stack.once().await?;
    assert_eq!(stack.audit().await?, CLEAN);
    Ok(())
}

#[tokio::test]
async fn rows_are_found_by_a_key_of_awkward_text_or_by_their_id_but_never_in_a_new_table()
-> Result<()> {
    let stack = stack().await?;
    let create =
        "CREATE TABLE keyed (\"Shop\" text, id text, aggregate_type text, type text, payload text,
            PRIMARY KEY (\"Shop\", id));
        CREATE TABLE loose (LIKE keyed)";
    stack.sql.run(create).await?;
    stack.configure("outbox = [{ table = 'keyed' }, { table = 'loose' }]")?;
    stack.setup().await?;
    let insert = r"INSERT INTO keyed VALUES ('o''; --\', '1', 'stray', 'A', ''), ('other', '1', 'stray', 'A', '');
        INSERT INTO loose SELECT '', id, 'stray', 'A', '' FROM unnest('{2,twice,twice}'::text[]) id";
    stack.sql.run(insert).await?;
    stack.once().await?;
    let mend = "UPDATE keyed SET aggregate_type = 'order' WHERE \"Shop\" <> 'other';
        UPDATE loose SET aggregate_type = 'order'";
    stack.sql.run(mend).await?;
    dlq(&stack, "replay --all --from-table", &[])
        .await?
        .expect(1, &["2 can't be read", "no key or id tells"])?;
    stack.once().await?;
    let mut delivered = drained_ids(&stack).await?;
    delivered.sort();
    assert_eq!(delivered, ["1", "2"]);

    let remake =
        "ALTER TABLE keyed RENAME TO former; CREATE TABLE keyed (LIKE former INCLUDING ALL);
        INSERT INTO keyed VALUES ('other', '1', 'order', 'A', 'another event')";
    stack.sql.run(remake).await?;
    dlq(&stack, "replay --event-id 1 --from-table", &[])
        .await?
        .expect(1, &["their table was made anew"])
}
