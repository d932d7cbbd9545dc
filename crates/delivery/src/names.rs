//! Sets of exchange and queue names.

use std::fmt::Write;

/// The names that a setting can stand for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Names {
    /// This one.
    Exactly(String),
    /// The partitions of the super stream with this name.
    PartitionsOf(String),
    /// All that begin and end so.
    Between {
        /// Their start.
        prefix: String,
        /// Their end.
        suffix: String,
    },
}

impl Names {
    /// What a template can give, judged by the text before its first tag and after its last.
    pub fn of_template(template: &str) -> Self {
        let (prefix, rest) = template.split_once('{').unwrap_or((template, ""));
        let (_, suffix) = rest.rsplit_once('}').unwrap_or_default();
        // A tag can strip the blanks beside it.
        Self::Between {
            prefix: prefix.trim_end().into(),
            suffix: suffix.trim().into(),
        }
    }

    /// Whether a name is among them.
    pub fn contains(&self, name: &str) -> bool {
        match self {
            Self::Exactly(own) => own == name,
            Self::PartitionsOf(stream) => name
                .rsplit_once('-')
                .is_some_and(|(start, end)| start == stream && end.parse::<u16>().is_ok()),
            // No template may give the default exchange.
            Self::Between { .. } if name.is_empty() => false,
            Self::Between { prefix, suffix } => name
                .strip_prefix(prefix)
                .is_some_and(|rest| rest.ends_with(suffix)),
        }
    }

    /// A regular expression for them, without anchors.
    pub(crate) fn expression(&self) -> String {
        match self {
            Self::Exactly(name) => escaped(name),
            Self::PartitionsOf(stream) => format!("{}-[0-9]+", escaped(stream)),
            Self::Between { prefix, suffix } => format!("{}.*{}", escaped(prefix), escaped(suffix)),
        }
    }
}

/// All but letters, digits and plain punctuation is written as bytes, as the broker compares it.
fn escaped(name: &str) -> String {
    let mut text = String::new();
    for byte in name.bytes() {
        match byte {
            b'.' => text.push_str("\\."),
            b'-' | b'_' | b':' | b'/' => text.push(byte.into()),
            _ if byte.is_ascii_alphanumeric() => text.push(byte.into()),
            _ => write!(text, "\\x{byte:02x}").expect("a string takes any text"),
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_stands_for_the_names_between_its_fixed_ends() {
        let names = Names::of_template("events.{{ a }}.{% if b %}x{% endif %}.v1");
        assert_eq!(names.expression(), r"events\..*\.v1");
        assert!(names.contains("events.order.x.v1"));
        assert!(!names.contains("events.order") && !names.contains("events.v1"));
        assert!(!Names::of_template("{{ a }}").contains(""));
    }

    #[test]
    fn a_name_is_never_read_as_an_expression() {
        let name = Names::Exactly("a|.* 'é".into());
        assert_eq!(name.expression(), r"a\x7c\.\x2a\x20\x27\xc3\xa9");
    }
}
