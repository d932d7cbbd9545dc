//! An event as an application writes it.

use std::time::SystemTime;

use serde_json::{Map, Value};
use tokio_postgres::{
    Error, GenericClient,
    types::{Json, ToSql, Type},
};
use uuid::Uuid;

#[cfg(feature = "consumer")]
use crate::Incoming;

/// An event, ready to be written.
#[derive(Clone, Debug)]
pub struct Event {
    id: String,
    aggregate: String,
    key: Option<String>,
    kind: String,
    payload: String,
    version: i32,
    correlation_id: String,
    causation_id: Option<String>,
    traceparent: Option<String>,
    headers: Option<Json<Map<String, Value>>>,
    deliver_at: Option<SystemTime>,
}

/// The SQL functions' arguments, for [`Event::parameters`].
pub(crate) const ARGUMENTS: &str =
    "id => $1, aggregate => $2, key => $3, type => $4, payload => $5, version => $6,
    correlation_id => $7, causation_id => $8, traceparent => $9, headers => $10";

impl Event {
    /// Version 1, with a time-ordered id that also starts a new correlation. The payload is a
    /// `serde_json::Value`, or anything else that prints as JSON.
    pub fn new(
        aggregate: impl Into<String>,
        kind: impl Into<String>,
        payload: impl ToString,
    ) -> Self {
        let id = Uuid::now_v7().to_string();
        Self {
            correlation_id: id.clone(),
            id,
            aggregate: aggregate.into(),
            key: None,
            kind: kind.into(),
            payload: payload.to_string(),
            version: 1,
            causation_id: None,
            traceparent: None,
            headers: None,
            deliver_at: None,
        }
    }

    /// The id, which becomes the message id.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Events with the same aggregate and key are delivered in commit order.
    pub fn key(self, key: impl ToString) -> Self {
        Self {
            key: Some(key.to_string()),
            ..self
        }
    }

    /// The version of the payload's schema.
    pub fn version(self, version: u16) -> Self {
        Self {
            version: version.into(),
            ..self
        }
    }

    /// Joins a conversation that began elsewhere, such as in an HTTP request.
    pub fn correlation_id(self, id: impl Into<String>) -> Self {
        Self {
            correlation_id: id.into(),
            ..self
        }
    }

    /// The W3C trace context of the current span.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        Self {
            traceparent: Some(traceparent.into()),
            ..self
        }
    }

    /// Has the relay keep the event until this time. It does not delay later events of its key.
    pub fn deliver_at(self, time: SystemTime) -> Self {
        Self {
            deliver_at: Some(time),
            ..self
        }
    }

    #[cfg(feature = "half-outbox")]
    pub(crate) fn is_scheduled(&self) -> bool {
        self.deliver_at.is_some()
    }

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.headers
            .get_or_insert(Json(Map::new()))
            .0
            .insert(name.into(), value.into());
        self
    }

    /// Carries on the correlation id and the trace of `cause`, and names it as the causation id.
    #[cfg(feature = "consumer")]
    pub fn caused_by(mut self, cause: &Incoming) -> Self {
        self.correlation_id = cause.correlation_id().unwrap_or(cause.id()).into();
        self.causation_id = Some(cause.id().into());
        if self.traceparent.is_none() {
            self.traceparent = cause.traceparent().map(Into::into);
        }
        match cause.header("tracestate") {
            Some(state) => self.header("tracestate", state),
            None => self,
        }
    }

    pub(crate) fn parameters(&self) -> Vec<(&(dyn ToSql + Sync), Type)> {
        vec![
            (&self.id, Type::TEXT),
            (&self.aggregate, Type::TEXT),
            (&self.key, Type::TEXT),
            (&self.kind, Type::TEXT),
            (&self.payload, Type::TEXT),
            (&self.version, Type::INT4),
            (&self.correlation_id, Type::TEXT),
            (&self.causation_id, Type::TEXT),
            (&self.traceparent, Type::TEXT),
            (&self.headers, Type::JSONB),
        ]
    }

    /// Its values, in the order of [`postrider_event::Relation::emitted`].
    #[cfg(feature = "half-outbox")]
    pub(crate) fn tuple(&self) -> postrider_event::Tuple {
        let version = self.version.to_string();
        let headers = self
            .headers
            .as_ref()
            .map(|Json(headers)| Value::Object(headers.clone()).to_string());
        postrider_event::Tuple::from_values(&[
            Some(&self.id),
            Some(&self.aggregate),
            self.key.as_ref(),
            Some(&self.kind),
            Some(&version),
            Some(&self.correlation_id),
            self.causation_id.as_ref(),
            self.traceparent.as_ref(),
            headers.as_ref(),
            Some(&self.payload),
        ])
    }

    /// Writes it to the WAL only, as part of the caller's transaction.
    pub async fn emit(&self, transaction: &impl GenericClient) -> Result<(), Error> {
        self.emit_to(transaction, None).await
    }

    /// As [`Self::emit`], naming the relay's slot in a database that has several.
    pub async fn emit_to(
        &self,
        transaction: &impl GenericClient,
        slot: Option<&str>,
    ) -> Result<(), Error> {
        let mut parameters = self.parameters();
        parameters.push((&slot, Type::TEXT));
        let mut arguments = format!("{ARGUMENTS}, slot => $11");
        if let Some(time) = &self.deliver_at {
            parameters.push((time, Type::TIMESTAMPTZ));
            arguments += ", deliver_at => $12";
        }
        let sql = format!("SELECT postrider.emit({arguments})");
        transaction.query_typed(&sql, &parameters).await?;
        Ok(())
    }

    /// Inserts it into a table with the columns that `postrider setup` creates, as part of the caller's
    /// transaction. `table` is `name` or `schema.name`, spelt exactly.
    ///
    /// An event with a [`Self::deliver_at`] needs a further column, `deliver_at`, which the relay's config names.
    pub async fn insert(&self, transaction: &impl GenericClient, table: &str) -> Result<(), Error> {
        let table = quote_table(table);
        let mut parameters = self.parameters();
        let mut columns = String::from(
            "id, aggregate_type, aggregate_id, type, payload, version,
            correlation_id, causation_id, traceparent, headers",
        );
        let mut values = String::from("$1::uuid, $2, $3, $4, $5::jsonb, $6, $7, $8, $9, $10");
        if let Some(time) = &self.deliver_at {
            parameters.push((time, Type::TIMESTAMPTZ));
            columns += ", deliver_at";
            values += ", $11";
        }
        let sql = format!("INSERT INTO {table} ({columns}) VALUES ({values})");
        transaction.query_typed(&sql, &parameters).await?;
        Ok(())
    }
}

fn quote_table(table: &str) -> String {
    let parts: Vec<String> = table
        .splitn(2, '.')
        .map(postgres_protocol::escape::escape_identifier)
        .collect();
    parts.join(".")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_event_starts_a_correlation_of_its_own() {
        let first = Event::new("order", "Placed", "{}");
        let second = Event::new("order", "Placed", "{}");
        assert_eq!(first.correlation_id, first.id);
        assert_ne!(first.id, second.id);
    }

    #[test]
    fn only_the_first_dot_of_a_table_name_ends_the_schema() {
        assert_eq!(quote_table("Outbox"), r#""Outbox""#);
        assert_eq!(quote_table(r#"shop.a."b"#), r#""shop"."a.""b""#);
    }
}
