//! The columns that one field is read from.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The names of a field's columns: none, one, or for a key several.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "Written")]
pub struct Columns(Vec<String>);

/// One name stays a plain string, because checkpoints and the routing hash have it in that form.
#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a column's name, or a list of names")]
enum Written {
    One(String),
    Several(Vec<String>),
}

impl Columns {
    /// Says that events have no such field.
    pub const NONE: Self = Self(Vec::new());

    /// The names, in the order in which their values are joined.
    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// Whether there is no column.
    pub fn is_none(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<&str> for Columns {
    fn from(name: &str) -> Self {
        [name].into_iter().filter(|name| !name.is_empty()).collect()
    }
}

impl<'a> FromIterator<&'a str> for Columns {
    fn from_iter<I: IntoIterator<Item = &'a str>>(names: I) -> Self {
        Self(names.into_iter().map(String::from).collect())
    }
}

impl TryFrom<Written> for Columns {
    type Error = &'static str;

    fn try_from(written: Written) -> Result<Self, Self::Error> {
        match written {
            Written::One(name) => Ok(Self::from(&*name)),
            Written::Several(names) if names.is_empty() || names.iter().any(String::is_empty) => {
                Err("a list of columns needs names; \"\" in its place says that there is none")
            }
            Written::Several(names) => Ok(Self(names)),
        }
    }
}

impl From<Columns> for Written {
    fn from(Columns(mut names): Columns) -> Self {
        if names.len() > 1 {
            return Self::Several(names);
        }
        Self::One(names.pop().unwrap_or_default())
    }
}

/// Writes them as a config does.
impl fmt::Display for Columns {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        // TOML reads JSON's strings.
        let quoted = |name: &str| serde_json::json!(name.replace("${", "$${")).to_string();
        match self.names() {
            [] => formatter.write_str("\"\""),
            [name] => formatter.write_str(&quoted(name)),
            names => {
                let names: Vec<String> = names.iter().map(|name| quoted(name)).collect();
                write!(formatter, "[{}]", names.join(", "))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored_again(json: &str) -> serde_json::Result<String> {
        serde_json::to_string(&serde_json::from_str::<Columns>(json)?)
    }

    #[test]
    fn one_name_and_none_are_stored_as_plain_strings() {
        assert_eq!(stored_again(r#""""#).unwrap(), r#""""#);
        assert_eq!(stored_again(r#""a""#).unwrap(), r#""a""#);
        assert_eq!(stored_again(r#"["a"]"#).unwrap(), r#""a""#);
        assert_eq!(stored_again(r#"["a","b"]"#).unwrap(), r#"["a","b"]"#);
    }

    #[test]
    fn a_list_without_names_is_refused() {
        assert!(stored_again("[]").is_err());
        assert!(stored_again(r#"["a",""]"#).is_err());
    }

    #[test]
    fn odd_names_are_printed_so_that_a_config_reads_them_back() {
        let columns = Columns::from_iter(["a\"b\\", "\u{1b}[0m"]);
        let line: toml::Table = toml::from_str(&format!("key = {columns}")).unwrap();
        assert_eq!(line["key"].clone().try_into(), Ok(columns));
    }
}
