//! Fetches queues, one by one or as a list.

use std::collections::{BTreeMap, BTreeSet};

use postrider_event::Result;

use crate::{
    answers::Queue,
    api::{Batch, MAX_SINGLE_REQUESTS, encoded},
};

/// Without `disable_stats` the API answers from its statistics, in which a new limit can stay unseen
/// for seconds. With `enable_queue_totals` it asks each queue.
const CURRENT: &str = "disable_stats=true&enable_queue_totals=true\
    &columns=name,type,state,exclusive,arguments,policy,members,online,messages_ready";
/// This asks no queue, and so also lists those that can't answer.
const DECLARED: &str = "disable_stats=true&columns=name,type";
const STATISTICS: &str = "columns=name,state,messages_ready,message_bytes_ready,consumers";

pub(crate) enum Wanted<'a> {
    All,
    Named(BTreeSet<&'a str>),
}

/// The wanted queues that exist, as they are now.
pub(crate) fn current(batch: &Batch, wanted: &Wanted) -> Result<Vec<Queue>> {
    if let Some(queues) = one_by_one(batch, wanted, CURRENT) {
        return Ok(queues);
    }
    let mut queues = listed(batch, wanted, CURRENT)?;
    if matches!(wanted, Wanted::Named(names) if names.len() == queues.len()) {
        return Ok(queues);
    }
    // That list leaves out the queues whose node is down, without a word.
    let mut silent = listed(batch, wanted, DECLARED)?;
    let answered: BTreeSet<_> = queues.iter().map(|queue| &queue.name).collect();
    silent.retain(|queue| !answered.contains(&queue.name));
    for queue in silent {
        let state = "down".into();
        queues.push(Queue { state, ..queue });
    }
    Ok(queues)
}

pub(crate) fn add_statistics(batch: &Batch, queues: &mut [Queue]) -> Result<()> {
    let wanted = Wanted::Named(queues.iter().map(|queue| &*queue.name).collect());
    let statistics = match one_by_one(batch, &wanted, STATISTICS) {
        Some(statistics) => statistics,
        None => listed(batch, &wanted, STATISTICS)?,
    };
    let by_name: BTreeMap<_, _> = statistics.iter().map(|own| (&own.name, own)).collect();
    for queue in queues {
        if let Some(own) = by_name.get(&queue.name) {
            // Only the statistics have a stream's depth.
            queue.messages_ready = queue.messages_ready.or(own.messages_ready);
            queue.message_bytes_ready = own.message_bytes_ready;
            queue.consumers = own.consumers;
        }
    }
    Ok(())
}

/// Gives up if they are many, or at the first queue that the API does not describe in full.
fn one_by_one(batch: &Batch, wanted: &Wanted, query: &str) -> Option<Vec<Queue>> {
    let names = match wanted {
        Wanted::Named(names) if names.len() <= MAX_SINGLE_REQUESTS => names,
        _ => return None,
    };
    let vhost = encoded(batch.vhost());
    let mut queues = Vec::new();
    for name in names {
        let path = format!("queues/{vhost}/{}?{query}", encoded(name));
        let Some(queue) = batch.find::<Queue>(&path).ok()? else {
            continue;
        };
        // RabbitMQ 3.10 gives this state when it has not asked the queue, and omits the policy.
        if queue.name != *name || queue.state == "live" {
            return None;
        }
        queues.push(queue);
    }
    Some(queues)
}

fn listed(batch: &Batch, wanted: &Wanted, query: &str) -> Result<Vec<Queue>> {
    let path = format!("queues/{}?{query}", encoded(batch.vhost()));
    let mut queues: Vec<Queue> = batch.get(&path)?;
    if let Wanted::Named(names) = wanted {
        queues.retain(|queue| names.contains(&*queue.name));
    }
    Ok(queues)
}
