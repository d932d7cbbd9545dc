//! A length of time in the config file.

use std::time::Duration;

use serde::Deserialize;

/// A duration such as `7d`.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Span(pub Duration);

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let duration = humantime::parse_duration(&text)
            .ok()
            .filter(|duration| duration.as_secs() < 100 * 365 * 86_400);
        duration.map(Self).ok_or_else(|| {
            format!(
                "{text:?} is not a duration under 100 years, such as \"500ms\", \"12h\" or \"7d\""
            )
        })
    }
}
