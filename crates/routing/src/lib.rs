//! From a record to its messages, or to the reason that it can't be sent. There are no sockets or
//! clocks here: the same record and config always give the same result.

mod binding;
mod budget;
mod cloudevents;
mod columns;
mod config;
mod content_type;
mod context;
pub mod contract;
mod fields;
pub mod guess;
mod headers;
pub mod imported;
mod joined_key;
mod json;
mod payload_template;
mod reading;
mod recognition;
mod route;
mod router;
mod table_config;
mod template;
mod times;

pub use binding::Binding;
pub use columns::Columns;
pub use config::{ExchangeType, Format, HeaderConfig, PropertiesConfig, RouteConfig, Target};
pub use fields::Field;
pub use payload_template::PayloadTemplate;
pub use reading::{Mapping, Reading};
pub use router::Router;
pub use table_config::{TableConfig, place_of};
