//! Whom a backfill is for.

use serde::{Deserialize, Serialize};

use crate::{BrokerName, RouteId};

/// The default is everyone. Dead letters store it, so that a replay reaches nobody else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Audience {
    /// Only these routes, unless it is empty.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub routes: Vec<RouteId>,
    /// Only this queue.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub queue: Option<String>,
    /// The broker of that queue.
    #[serde(skip_serializing_if = "BrokerName::is_default")]
    pub broker: BrokerName,
}
