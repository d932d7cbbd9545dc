//! Compares two spellings of a table's name, without asking the database.

/// Whether two names differ only in quotes, in letter case outside quotes, or by the schema `public`.
pub(super) fn is_same_table(one: &str, other: &str) -> bool {
    parts(one) == parts(other)
}

/// The schema and the table, as SQL reads them.
fn parts(name: &str) -> Vec<String> {
    let mut parts = Vec::new();
    let mut part = String::new();
    let mut is_quoted = false;
    for letter in name.trim().chars() {
        match letter {
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => part.push(letter),
            '.' => parts.push(std::mem::take(&mut part)),
            _ => part.push(letter.to_ascii_lowercase()),
        }
    }
    if parts.is_empty() {
        parts.push("public".into());
    }
    parts.push(part);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_table_match_and_other_tables_do_not() {
        for same in ["outbox", "Outbox", "PUBLIC.outbox", r#""public"."outbox""#] {
            assert!(is_same_table(same, "public.outbox"), "{same}");
        }
        for other in ["shop.outbox", r#""Outbox""#, r#""public.outbox""#] {
            assert!(!is_same_table(other, "public.outbox"), "{other}");
        }
    }
}
