//! `postrider route` and `postrider check --offline`.

use postrider_testkit::{Finished, Result, Scratch};
use serde_json::{Value, json};

use crate::BINARY;

async fn offline(arguments: &[&str], config: &str, input: &str) -> Result<Finished> {
    let scratch = Scratch::new()?;
    let mut command = std::process::Command::new(BINARY);
    scratch.write("secret", "from a file\r\n")?;
    command
        .env_clear()
        .env("WORD", "a \"word\"")
        .args(arguments)
        .arg("--config")
        .arg(scratch.write("config.toml", config)?);
    Finished::run(command, input).await
}

async fn routed(config: &str, row: &str) -> Result<Value> {
    Ok(serde_json::from_str(
        &offline(&["route", "--json"], config, row).await?.stdout,
    )?)
}

#[tokio::test]
async fn route_reads_a_row_with_its_types_and_a_config_with_its_variables() -> Result<()> {
    let row =
        r#"{"id": 5, "Tenant": null, "ok": true, "price": 2.50, "payload": {"total": 10.50}}"#;
    let cases = [
        (
            r#"{{ {"sum": payload.total, "price": row.price, "who": row["Tenant"], "ok": row.ok} | tojson }}"#,
            r#"{"ok":true,"price":2.50,"sum":10.50,"who":null}"#,
        ),
        (
            "${WORD} ${file:secret} $${kept} ${{ id }}",
            "a \"word\" from a file ${kept} $5",
        ),
    ];
    for (template, wanted) in cases {
        assert_eq!(
            routed(&format!("[[route]]\nbody = '''{template}'''"), row).await?[0]["body"],
            wanted
        );
    }
    Ok(())
}

#[tokio::test]
async fn files_saved_with_crlf_or_a_byte_order_mark_work() -> Result<()> {
    let config = "[[route]]\nbody = '''\n{{ id }}\nsecond line'''\n";
    let rows = "{\"id\": 1, \"payload\": 1}\n\n{\"id\": 2, \"payload\": 1}\n";
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let clean = routed(config, rows).await?;
    assert_eq!(&clean[1]["body"], &json!("2\nsecond line"));
    assert_eq!(&routed(&windows(config), &windows(rows)).await?, &clean);
    Ok(())
}

#[tokio::test]
async fn a_mistake_in_a_route_fails_before_any_event() -> Result<()> {
    let mistakes = [
        ("routing_key = '{{ agregate }}'", "unknown name `agregate`"),
        (
            "properties = { user_id = '{{ key }}' }",
            "unknown field `user_id`",
        ),
        (
            "unroutable = 'Drop'",
            "expected one of `park`, `drop`, `hold`",
        ),
    ];
    for (line, phrase) in mistakes {
        offline(&["check", "--offline"], &format!("[[route]]\n{line}"), "")
            .await?
            .expect(78, &[phrase])?;
    }
    offline(&["check", "--offline"], "[route]\nname = 'a'", "")
        .await?
        .expect(78, &["[[double brackets]]"])?;
    Ok(())
}

#[tokio::test]
async fn an_unknown_flag_is_a_usage_error() -> Result<()> {
    offline(&["run", "--nonsense"], "", "")
        .await?
        .expect(2, &["unexpected argument"])
}
