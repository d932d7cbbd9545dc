//! The text of a key of several columns, such as `7:42`.
//!
//! The values are joined by `:`. Within one, `%` and `:` are percent-encoded, and NULL is `%00`. So
//! different values never give the same text. Stored key hashes depend on this form.

const SEPARATOR: u8 = b':';
const NULL: &str = "%00";
const ENCODED_PERCENT: &str = "%25";
const ENCODED_SEPARATOR: &str = "%3A";

/// None if every value is NULL.
pub(crate) fn join<'a>(values: impl Iterator<Item = Option<&'a [u8]>>) -> Option<Vec<u8>> {
    let mut key = Vec::new();
    let mut has_value = false;
    for (place, value) in values.enumerate() {
        if place > 0 {
            key.push(SEPARATOR);
        }
        let Some(value) = value else {
            key.extend(NULL.as_bytes());
            continue;
        };
        has_value = true;
        for &byte in value {
            match byte {
                b'%' => key.extend(ENCODED_PERCENT.as_bytes()),
                SEPARATOR => key.extend(ENCODED_SEPARATOR.as_bytes()),
                _ => key.push(byte),
            }
        }
    }
    has_value.then_some(key)
}

/// The values that were joined into `key`. None is NULL.
pub(crate) fn split(key: &str) -> Vec<Option<String>> {
    let decoded = |part: &str| {
        part.replace(ENCODED_SEPARATOR, ":")
            .replace(ENCODED_PERCENT, "%")
    };
    key.split(char::from(SEPARATOR))
        .map(|part| (part != NULL).then(|| decoded(part)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(values: [Option<&str>; 2]) -> Option<String> {
        let key = join(values.into_iter().map(|value| value.map(str::as_bytes)))?;
        Some(String::from_utf8(key).unwrap())
    }

    #[test]
    fn the_stored_form_stays() {
        assert_eq!(joined([Some("7"), Some("42")]).unwrap(), "7:42");
        assert_eq!(joined([None, Some("a:5%")]).unwrap(), "%00:a%3A5%25");
        assert_eq!(joined([None, None]), None);
    }

    #[test]
    fn every_key_gives_its_values_back_so_no_two_are_the_same() {
        let pieces = ["", ":", "%", "00", "25", "3A", "é"];
        let mut values = vec![None];
        for first in pieces {
            for second in pieces {
                values.extend(pieces.map(|third| Some([first, second, third].concat())));
            }
        }
        for one in &values {
            for other in &values {
                if let Some(key) = joined([one.as_deref(), other.as_deref()]) {
                    assert_eq!(split(&key), [one.clone(), other.clone()]);
                }
            }
        }
    }
}
