//! The config's contracts, and the schema files that they name.

use std::path::Path;

use postrider_event::{Fault, FaultKind, Result};
use postrider_routing::contract::Contract;

use super::file::{ContractSection, invalid};

/// A JSON Schema file.
pub(crate) struct Schema {
    /// As written, which keeps the digits of long numbers.
    text: String,
    pub value: serde_json::Value,
}

pub(crate) fn read_schema(path: &Path) -> Result<Schema> {
    let unusable = |error: String| {
        let what = format!("can't use the schema {}: {error}", path.display());
        Fault::new(FaultKind::Config, what).with_fix("Give a JSON Schema, saved as UTF-8.")
    };
    let text = std::fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
    let text = text.trim_start_matches('\u{feff}').to_owned();
    let value = serde_json::from_str(&text).map_err(|error| unusable(error.to_string()))?;
    Contract::new(String::new(), 1, false, &text).map_err(unusable)?;
    Ok(Schema { text, value })
}

/// Every `[[contract]]`.
#[derive(Default)]
pub(super) struct Contracts {
    pub compiled: Vec<Contract>,
    /// Their schemas, which count towards the config's hash.
    pub schemas: Vec<serde_json::Value>,
}

impl Contracts {
    /// Reads the schemas, whose paths are relative to `folder`.
    pub(super) fn load(sections: &[ContractSection], folder: &Path) -> Result<Self> {
        let mut all = Self::default();
        for section in sections {
            let kind = &section.kind;
            let version = section.version.unwrap_or(1);
            let schema = read_schema(&folder.join(&section.schema))?;
            let is_same = |other: &Contract| other.kind == *kind && other.version == version;
            if all.compiled.iter().any(is_same) {
                return Err(invalid(format!(
                    "{kind} version {version} has two contracts"
                )));
            }
            let contract = Contract::new(kind.clone(), version, section.deprecated, &schema.text);
            all.compiled.push(contract.map_err(invalid)?);
            all.schemas.push(schema.value);
        }
        Ok(all)
    }
}
