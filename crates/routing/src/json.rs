//! Reads JSON text one level at a time, so that neither its depth nor the size of its numbers matters.

pub(crate) mod decimal;

use std::{borrow::Cow, fmt};

use serde::de::{self, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::budget;

/// The type of a JSON value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Kind {
    /// `text` is valid JSON without white space in front. Empty text, which NULL gives, counts as null.
    pub(crate) fn of(text: &str) -> Self {
        match text.as_bytes().first() {
            Some(b'{') => Self::Object,
            Some(b'[') => Self::Array,
            Some(b'"') => Self::String,
            Some(b't' | b'f') => Self::Boolean,
            Some(b'n') | None => Self::Null,
            Some(_) => Self::Number,
        }
    }
}

/// The text without the white space around it, if it is one valid JSON value.
pub(crate) fn valid(text: &str) -> Option<&str> {
    serde_json::from_str::<IgnoredAny>(text).ok()?;
    Some(text.trim())
}

/// The text as a JSON string.
pub(crate) fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("a string always serializes")
}

/// The text that a JSON string stands for. Half a surrogate pair, which JSON allows and UTF-8 can't
/// hold, becomes U+FFFD.
pub(crate) fn unquoted(string: &str) -> Cow<'_, str> {
    if !string.contains('\\') {
        return Cow::Borrowed(string.trim_matches('"'));
    }
    Cow::Owned(
        serde_json::Deserializer::from_str(string)
            .deserialize_bytes(Unescaped)
            .unwrap_or_default(),
    )
}

/// What `make` makes of the text of each item of an array. None if the budget runs out.
pub(crate) fn items<'a, T>(array: &'a str, make: impl FnMut(&'a str) -> T) -> Option<Vec<T>> {
    budget::scan(array.len())?;
    serde_json::Deserializer::from_str(array)
        .deserialize_seq(Items(make))
        .ok()
}

/// The same for the members of an object, sorted by name. Of two with one name the last counts, as in `jsonb`.
pub(crate) fn members<'a, T>(
    object: &'a str,
    make: impl FnMut(&'a str) -> T,
) -> Option<Vec<(Cow<'a, str>, T)>> {
    budget::scan(object.len())?;
    let mut members = serde_json::Deserializer::from_str(object)
        .deserialize_map(Members(make))
        .ok()?;
    members.reverse();
    members.sort_by(|(one, _), (other, _)| one.cmp(other));
    members.dedup_by(|(one, _), (other, _)| one == other);
    Some(members)
}

fn push_within_budget<T, E: de::Error>(list: &mut Vec<T>, entry: T) -> Result<(), E> {
    let paid = budget::spend(1).and(budget::allocate(size_of::<T>()));
    paid.ok_or_else(|| E::custom("past a limit"))?;
    list.push(entry);
    Ok(())
}

struct Items<F>(F);

impl<'a, T, F: FnMut(&'a str) -> T> Visitor<'a> for Items<F> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<A: SeqAccess<'a>>(mut self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = array.next_element::<&RawValue>()? {
            push_within_budget(&mut items, self.0(item.get()))?;
        }
        Ok(items)
    }
}

struct Members<F>(F);

impl<'a, T, F: FnMut(&'a str) -> T> Visitor<'a> for Members<F> {
    type Value = Vec<(Cow<'a, str>, T)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::new();
        while let Some((name, value)) = object.next_entry::<&RawValue, &RawValue>()? {
            push_within_budget(&mut members, (unquoted(name.get()), self.0(value.get())))?;
        }
        Ok(members)
    }
}

/// Reads a string as bytes, since only then does serde_json accept half a surrogate pair.
struct Unescaped;

impl Visitor<'_> for Unescaped {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_bytes<E>(self, bytes: &[u8]) -> Result<String, E> {
        const SURROGATE_START: u8 = 0xED;
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            // A surrogate comes as three invalid bytes, and stands for one character.
            if chunk.invalid().first() == Some(&SURROGATE_START) {
                text.push(char::REPLACEMENT_CHARACTER);
            }
        }
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_read_and_half_a_surrogate_pair_is_replaced() {
        assert_eq!(unquoted(r#""plain""#), "plain");
        assert_eq!(unquoted(r#""\"a\n\ud83d\ude00\"""#), "\"a\n😀\"");
        assert_eq!(
            unquoted(r#""a\ud83db\ude00\ud83d""#),
            "a\u{fffd}b\u{fffd}\u{fffd}"
        );
    }

    #[test]
    fn members_are_sorted_and_the_last_of_a_name_counts() {
        let read = budget::run(100, || {
            members(r#"{"b": 1, "a": [ 1e999 ], "\u0062": 2}"#, |text| text)
        });
        assert_eq!(
            read,
            Ok(Some(vec![("a".into(), "[ 1e999 ]"), ("b".into(), "2")]))
        );
    }

    #[test]
    fn only_one_whole_value_is_valid() {
        assert_eq!(
            valid(" [1e999, \"\\ud800\"]\n"),
            Some("[1e999, \"\\ud800\"]")
        );
        for text in ["", "[1,]", "1 2", "NaN", "01"] {
            assert_eq!(valid(text), None, "{text}");
        }
    }
}
