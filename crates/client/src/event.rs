use postrider_event::Tuple;
use serde_json::{Map, Value};
use tokio_postgres::{
    Error, GenericClient,
    types::{Json, ToSql, Type},
};
use uuid::Uuid;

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

    /// Adds a header.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.headers
            .get_or_insert(Json(Map::new()))
            .0
            .insert(name.into(), value.into());
        self
    }

    /// Carries on the correlation id and the trace of `cause`, and names it as the causation id.
    pub fn caused_by(self, cause: &Incoming) -> Self {
        let event = Self {
            correlation_id: cause.correlation_id().unwrap_or(cause.id()).into(),
            causation_id: Some(cause.id().into()),
            traceparent: self.traceparent.or(cause.traceparent().map(Into::into)),
            ..self
        };
        cause
            .header("tracestate")
            .into_iter()
            .fold(event, |event, state| event.header("tracestate", state))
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
    pub(crate) fn tuple(&self) -> Tuple {
        let (version, headers) = (
            self.version.to_string(),
            self.headers
                .as_ref()
                .map(|headers| Value::Object(headers.0.clone()).to_string()),
        );
        let Self {
            id,
            aggregate,
            key,
            kind,
            payload,
            correlation_id,
            causation_id,
            traceparent,
            ..
        } = self;
        let (key, cause, trace) = (key.as_ref(), causation_id.as_ref(), traceparent.as_ref());
        Tuple::from_values(&[
            Some(id),
            Some(aggregate),
            key,
            Some(kind),
            Some(&version),
            Some(correlation_id),
            cause,
            trace,
            headers.as_ref(),
            Some(payload),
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
        transaction
            .query_typed(
                &format!("SELECT postrider.emit({ARGUMENTS}, slot => $11)"),
                &parameters,
            )
            .await
            .map(drop)
    }

    /// Inserts it into a table with the columns that `postrider setup` creates, as part of the caller's
    /// transaction. `table` is `name` or `schema.name`, spelt exactly.
    pub async fn insert(&self, transaction: &impl GenericClient, table: &str) -> Result<(), Error> {
        let table = table
            .splitn(2, '.')
            .map(postgres_protocol::escape::escape_identifier)
            .collect::<Vec<_>>()
            .join(".");
        let sql = format!(
            "INSERT INTO {table} (id, aggregate_type, aggregate_id, type, payload, version, correlation_id, causation_id, traceparent, headers)
            VALUES ($1::uuid, $2, $3, $4, $5::jsonb, $6, $7, $8, $9, $10)"
        );
        transaction
            .query_typed(&sql, &self.parameters())
            .await
            .map(drop)
    }
}
