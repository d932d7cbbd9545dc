mod identity;

use std::{cell::OnceCell, sync::Arc};

use minijinja::Environment;
use postrider_event::{
    Dispatch, Failure, Fault, KeyId, Message, Reason, Record, Relation, Result, RouteId,
    RoutePolicy, Sink, Text,
};

use crate::{
    Binding, Field, RouteConfig, Target,
    contract::Contract,
    imported::{self, IMPORTED},
    route::{Route, Subject},
    template,
};

/// The compiled routes.
pub struct Router {
    routes: Vec<Route>,
    /// The same routes as written, to compare their conditions.
    conditions: Vec<Option<String>>,
    unmatched: Arc<RoutePolicy>,
    imported: Arc<RoutePolicy>,
    contracts: Vec<Contract>,
    environment: Environment<'static>,
}

impl Router {
    /// Compiles the routes. With none, there is the default one.
    pub fn new(configs: &[RouteConfig]) -> Result<Self> {
        let default = [RouteConfig {
            name: Some("default".into()),
            ..RouteConfig::default()
        }];
        let configs = if configs.is_empty() {
            &default
        } else {
            configs
        };
        let (mut environment, mut routes) = (template::environment(), Vec::<Route>::new());
        for (index, config) in configs.iter().enumerate() {
            let name = config
                .name
                .clone()
                .unwrap_or_else(|| format!("route-{}", index + 1));
            let streams = routes
                .iter()
                .filter(|route| route.policy.sink == Sink::Stream)
                .count();
            let compiled =
                if name.is_empty() || routes.iter().any(|route| route.policy.name == name) {
                    Err("its name is empty or is used twice".into())
                } else {
                    Route::compile(config, &name, index, streams, &mut environment)
                };
            let mut route = compiled.map_err(|problem| {
                Fault::setup(
                    format!("route {name:?}: {problem}"),
                    "Correct it in the config file.",
                )
            })?;
            let id = RouteId::new(&name, identity::traits(configs, index, route.policy.sink));
            Arc::make_mut(&mut route.policy).id = id;
            routes.push(route);
        }
        let unmatched = RoutePolicy {
            name: String::new(),
            id: RouteId::default(),
            index: routes.len(),
            sink: routes[0].policy.sink,
            ordering: Default::default(),
            unroutable: Default::default(),
        };
        let imported = Arc::new(RoutePolicy {
            name: IMPORTED.into(),
            id: IMPORTED.into(),
            sink: Sink::Amqp,
            ..unmatched.clone()
        });
        let conditions = configs.iter().map(|config| config.when.clone()).collect();
        Ok(Self {
            routes,
            conditions,
            unmatched: Arc::new(unmatched),
            imported,
            contracts: Vec::new(),
            environment,
        })
    }

    /// Checks payloads against these.
    pub fn with_contracts(self, contracts: Vec<Contract>) -> Self {
        Self { contracts, ..self }
    }

    /// The contracts.
    pub fn contracts(&self) -> &[Contract] {
        &self.contracts
    }

    /// Each route, with what it publishes to.
    pub fn routes(&self) -> impl Iterator<Item = (&RoutePolicy, &Target)> {
        self.routes
            .iter()
            .map(|route| (&*route.policy, &route.target))
    }

    fn policies(&self) -> impl Iterator<Item = &RoutePolicy> + Clone {
        self.routes.iter().map(|route| &*route.policy)
    }

    /// Today's id of a stored route, if it still makes the same messages.
    pub fn unchanged_route(&self, stored: &RouteId) -> Option<RouteId> {
        identity::unchanged(self.policies(), stored).map(|route| route.id.clone())
    }

    /// The routes that no event can reach, each with the earlier route that takes its events.
    pub fn shadowed(&self) -> impl Iterator<Item = (&str, &str)> {
        self.routes.iter().enumerate().filter_map(|(index, route)| {
            let takes_all = |earlier: &&Route| {
                let same = self.conditions[earlier.policy.index] == self.conditions[index];
                !earlier.continues && (!earlier.is_conditional() || same)
            };
            Some((
                &*route.policy.name,
                &*self.routes[..index].iter().find(takes_all)?.policy.name,
            ))
        })
    }

    /// Fails if a template reads a column that none of the tables has.
    pub fn check_columns(&self, tables: &[&Relation]) -> Result<()> {
        for route in &self.routes {
            if let Some(column) = route
                .columns
                .iter()
                .find(|name| tables.iter().all(|table| table.column(name).is_none()))
            {
                let names = tables
                    .iter()
                    .flat_map(|table| &table.columns)
                    .map(|column| &*column.name);
                return Err(Fault::setup(
                    format!(
                        "route {:?} reads the column {column:?}, which no outbox table has",
                        route.policy.name
                    ),
                    format!(
                        "Correct it in the config file. The columns are: {}.",
                        names.collect::<Vec<_>>().join(", ")
                    ),
                ));
            }
        }
        Ok(())
    }

    /// Appends what each matching route makes of the record: always at least one dispatch. Returns the
    /// event's contract, if it has one.
    pub fn route(
        &self,
        binding: &Binding,
        record: &Arc<Record>,
        dispatches: &mut Vec<Dispatch>,
    ) -> Option<&Contract> {
        let values = binding.values(record);
        let mut dispatch = |route: &Arc<RoutePolicy>, message| {
            let aggregate = values.get(Field::Aggregate).unwrap_or_default();
            let lane = values
                .get(Field::Key)
                .map(|key| KeyId::of(route.sink, aggregate, key));
            dispatches.push(Dispatch {
                route: route.clone(),
                lane,
                message,
            });
        };
        if record.relation.table == IMPORTED {
            dispatch(
                &self.imported,
                imported::message(binding, record).map(Arc::new),
            );
            return None;
        }
        let position = &Text::from(record.position.to_sortable());
        let event = match binding.event(record, &values, position) {
            Ok(event) => event,
            Err(failure) => {
                fail_everywhere(&self.routes, &failure, dispatch);
                return None;
            }
        };
        let contract = self
            .contracts
            .iter()
            .find(|contract| contract.applies_to(&event));
        let kept = contract.map_or(Ok(()), |contract| contract.check(&event));
        let subject = Subject {
            event: &event,
            record,
            source: &binding.source,
            position,
            context: OnceCell::new(),
        };
        let mut matched = false;
        for route in &self.routes {
            let message = match route.matches(&subject) {
                Ok(false) => continue,
                Ok(true) => kept
                    .clone()
                    .and_then(|()| route.message(&subject, &self.environment))
                    .map(Arc::new),
                Err(failure) if route.continues => Err(failure),
                Err(failure) => {
                    fail_everywhere(
                        &self.routes[route.policy.index..],
                        &kept.err().unwrap_or(failure),
                        dispatch,
                    );
                    return contract;
                }
            };
            dispatch(&route.policy, message);
            matched = true;
            if !route.continues {
                return contract;
            }
        }
        if !matched {
            dispatch(
                &self.unmatched,
                Err(Failure::new(Reason::NoRoute, "no route's `when` matched")),
            );
        }
        contract
    }

    /// A record that can't be routed at all.
    pub fn reject(&self, failure: Failure) -> Dispatch {
        Dispatch {
            route: self.unmatched.clone(),
            lane: None,
            message: Err(failure),
        }
    }

    /// What a dead letter becomes today: the messages of every route but those that already have its
    /// event, or have a letter of their own for it. Like [`Self::route`], it gives at least one dispatch.
    pub fn replay(
        &self,
        binding: &Binding,
        record: &Arc<Record>,
        route: &RouteId,
        other_routes: &[RouteId],
    ) -> Vec<Dispatch> {
        let mut dispatches = Vec::new();
        self.route(binding, record, &mut dispatches);
        let today = |stored: &RouteId| identity::successor(self.policies(), stored);
        let still_owed =
            identity::unchanged(self.policies(), route).filter(|_| route.traits().is_some());
        let served: Vec<_> = other_routes
            .iter()
            .filter_map(today)
            .filter(|&other| Some(other) != still_owed)
            .collect();
        // Where the event also took the other sink, that sink has its own message or letter.
        let sink = |stored: &RouteId| match stored.traits() {
            Some(traits) => Some(traits.sink),
            None => today(stored).map(|route| route.sink),
        };
        let only = sink(route).filter(|&own| {
            other_routes
                .iter()
                .filter_map(sink)
                .any(|other| other != own)
        });
        let is_its_own = |policy: &RoutePolicy| {
            policy.name.is_empty() || only.is_none_or(|own| policy.sink == own)
        };
        let (own, others): (Vec<_>, Vec<_>) = dispatches.into_iter().partition(|dispatch| {
            !served.contains(&&*dispatch.route) && is_its_own(&dispatch.route)
        });
        if !own.is_empty() {
            return own;
        }
        // With nothing to send, the letter would count as delivered.
        let failure = others
            .into_iter()
            .find_map(|dispatch| dispatch.message.err());
        vec![self.reject(failure.unwrap_or(Failure::new(
            Reason::NoRoute,
            "only routes that already have it match",
        )))]
    }
}

/// An event that might have taken any of these routes holds its key in each of their sinks. The first
/// route of a sink stands for all of them.
fn fail_everywhere(
    routes: &[Route],
    failure: &Failure,
    mut dispatch: impl FnMut(&Arc<RoutePolicy>, Result<Arc<Message>, Failure>),
) {
    for sink in [Sink::Amqp, Sink::Stream] {
        if let Some(route) = routes.iter().find(|route| route.policy.sink == sink) {
            dispatch(&route.policy, Err(failure.clone()));
        }
    }
}
