//! From a record to its messages, or to the reason that it can't be sent. There are no sockets or
//! clocks here: the same record and config always give the same result.

mod binding;
mod budget;
mod cloudevents;
mod config;
mod content_type;
mod context;
pub mod contract;
mod fields;
mod headers;
pub mod imported;
mod json;
mod payload_template;
mod recognition;
mod route;
mod router;
mod table_config;
mod template;
mod times;

pub use binding::Binding;
pub use config::{ExchangeType, Format, HeaderConfig, PropertiesConfig, RouteConfig, Target};
pub use fields::Field;
pub use payload_template::PayloadTemplate;
pub use router::Router;
pub use table_config::TableConfig;
