//! Which policies apply to a queue or an exchange.
//!
//! The API's own `effective_policy_definition` is either stale or, for some types of queue and on
//! RabbitMQ 3.10, absent. So it is worked out here.

use std::collections::BTreeMap;

use regex::Regex;

use crate::answers::{Policy, Rules};

pub(crate) struct Policies<'a> {
    by_name: BTreeMap<&'a str, &'a Rules>,
    of_operators: Vec<OperatorPolicy<'a>>,
}

struct OperatorPolicy<'a> {
    policy: &'a Policy,
    /// The broker's regular expressions have features that ours lack. Such a pattern is absent.
    pattern: Option<Regex>,
}

/// An object names a policy that was deleted while the reading was made.
pub(crate) struct PolicyChanged;

impl<'a> Policies<'a> {
    pub(crate) fn new(policies: &'a [Policy], of_operators: &'a [Policy]) -> Self {
        let named = |policy: &'a Policy| (policy.name.as_str(), &policy.definition);
        let compiled = |policy: &'a Policy| OperatorPolicy {
            policy,
            pattern: Regex::new(&policy.pattern).ok(),
        };
        Self {
            by_name: policies.iter().map(named).collect(),
            of_operators: of_operators.iter().map(compiled).collect(),
        }
    }

    /// The policy that an object names. The empty name stands for none.
    pub(crate) fn named(&self, name: &str) -> Result<Option<&'a Rules>, PolicyChanged> {
        match self.by_name.get(name) {
            Some(rules) => Ok(Some(rules)),
            None if name.is_empty() => Ok(None),
            None => Err(PolicyChanged),
        }
    }

    /// Every operator policy that may apply to a queue. Not every version says which one does.
    pub(crate) fn of_operators(&self, queue: &str, kind: &str) -> Vec<&'a Rules> {
        let may_apply = |own: &&OperatorPolicy| {
            let fits_kind = match own.policy.apply_to.as_str() {
                "exchanges" => false,
                "classic_queues" => kind == "classic",
                "quorum_queues" => kind == "quorum",
                "streams" => kind == "stream",
                _ => true,
            };
            let pattern = own.pattern.as_ref();
            fits_kind && pattern.is_none_or(|pattern| pattern.is_match(queue))
        };
        let applying = self.of_operators.iter().filter(may_apply);
        applying.map(|own| &own.policy.definition).collect()
    }
}
