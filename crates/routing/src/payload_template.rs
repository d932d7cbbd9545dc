//! A template that gives an event a new payload, for the repair of dead letters.

use std::sync::Arc;

use minijinja::Environment;
use postrider_event::{Failure, Record, Text};

use crate::{
    Binding,
    context::Context,
    template::{self, Compiler, Template},
};

/// It sees the same names as a route's templates, and has the same budget.
pub struct PayloadTemplate {
    environment: Environment<'static>,
    template: Template,
}

impl PayloadTemplate {
    /// Compiles `source`. Errors call it `name`.
    pub fn new(name: &str, source: &str) -> Result<Self, String> {
        let environment = template::environment();
        let mut compiler = Compiler {
            environment: &environment,
            route: "",
            columns: Vec::new(),
        };
        let template = compiler.template(name, source)?.called(name);
        Ok(Self {
            environment,
            template,
        })
    }

    /// The new payload for this record.
    pub fn render(&self, binding: &Binding, record: &Arc<Record>) -> Result<Text, Failure> {
        let position = Text::from(record.position.to_sortable());
        let event = binding.event(record, &binding.values(record), &position)?;
        let context = Context::value(&event, record, &binding.source);
        self.template.render(&self.environment, || &context)
    }
}
