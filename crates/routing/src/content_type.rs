//! The content types that a payload or a body can have.

pub(crate) const JSON: &str = "application/json";
pub(crate) const TEXT: &str = "text/plain";
pub(crate) const BINARY: &str = "application/octet-stream";

/// The type of text that nothing declares to be JSON, and that may still be.
pub(crate) fn of_text(text: &[u8]) -> &'static str {
    if serde_json::from_slice::<serde::de::IgnoredAny>(text).is_ok() {
        JSON
    } else {
        TEXT
    }
}
