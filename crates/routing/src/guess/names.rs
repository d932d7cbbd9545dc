//! The names that frameworks and applications give to an outbox's columns.
//!
//! Every name here is in lower case and without underscores, as [`letters`] makes it.

use crate::fields::{Field, letters};

/// The names of a field's column, in ranks. A column of an earlier rank wins over one of a later rank.
fn ranks(field: Field) -> &'static [&'static str] {
    match field {
        Field::Id => &[
            "id eventid messageid",
            "uuid guid ulid identifier eventuuid messageuuid eventidentifier",
        ],
        Field::Aggregate => &["aggregatetype", "aggregatename aggregateroottype"],
        Field::Key => &[
            "aggregateid",
            "aggregateidentifier aggregaterootid aggregateuuid aggregatekey",
            "partitionkey orderingkey messagegroupid",
            "key messagekey msgkey eventkey kafkakey",
            "streamid entityid",
        ],
        Field::Type => &[
            "type eventtype messagetype",
            "eventname messagename eventtypename typename msgtype eventclass eventkind",
            "event name kind",
            "routingkey",
            "topic topicname",
        ],
        Field::Payload => &[
            "payload",
            "eventpayload messagepayload payloadjson jsonpayload serializedpayload eventdata \
            messagedata eventbody messagebody messagecontent serializedevent eventjson",
            "body content data",
            "message event value envelope",
        ],
        Field::Version => &[
            "schemaversion payloadversion",
            "eventversion messageversion",
            "version",
        ],
        Field::CorrelationId => &["correlationid"],
        Field::CausationId => &["causationid"],
        Field::Traceparent => &["traceparent tracingspancontext"],
        Field::Tracestate => &["tracestate"],
        Field::Headers => &[
            "headers",
            "metadata",
            "messageheaders eventheaders customheaders headersjson eventmetadata messagemetadata",
        ],
        Field::CreatedAt => &[
            "createdat",
            "created createdon createddate createdtime createtime creationdate creationtime \
            datecreated insertedat added",
            "occurredat occurredon occuredat occuredon timestamp senttime publicationdate",
        ],
        Field::PublishedAt => &[
            "publishedat",
            "publishedon processedat processedon processeddate sentat dispatchedat deliveredat \
            completiondate",
        ],
        Field::DeliverAt => &[],
    }
}

/// Names that mean a payload only if the type or the values say so too.
const VAGUE_PAYLOADS: &str = "message event value envelope";
/// A key with the first name has its aggregate in a column with the second.
const KEYS_WITH_AGGREGATES: [(&str, &str); 2] =
    [("entityid", "entitytype"), ("streamid", "streamtype")];

/// Parts of the names of ids that belong to a message or its delivery, and not to what it is about.
const PLUMBING: &str = "correlation causation conversation initiator request trace span transaction \
    idempoten dedup unique lock lease claim worker instance listener consumer handler inbox outbox \
    message event job batch routing";
const PLUMBING_NAMES: &str = "id txid xid appid nodeid ownerid";
const TENANTS: &str =
    "tenantid tenant organizationid organisationid orgid workspaceid companyid shopid";
const LIKELY_TYPES: &str = "destination subject queue queuename channel exchange action operation";
/// Parts of the names that end like a type's, and describe something else.
const OTHER_TYPES: &str = "content media mime status error exception aggregate entity host user";
const DUE_TIMES: &str = "availableat availablefrom deliverat deliverafter scheduledat scheduledfor \
    scheduledtime sendat sendafter publishat publishafter processat processafter runat runafter \
    executeat dueat notbefore visibleat delayuntil delayeduntil enqueuetime";
const STATES: &str = "status state publish process sent deliver dispatch complet archiv updated";

fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(|listed| listed == name)
}

fn has_part(list: &str, name: &str) -> bool {
    list.split(' ').any(|part| name.contains(part))
}

/// .NET projects end the names of times with `Utc`.
fn plain(column: &str) -> String {
    let name: String = letters(column).collect();
    name.strip_suffix("utc").unwrap_or(&name).into()
}

/// None if the name does not stand for the field.
pub(super) fn rank(field: Field, column: &str) -> Option<usize> {
    let name = plain(column);
    ranks(field).iter().position(|rank| is_listed(rank, &name))
}

pub(super) fn is_known(column: &str) -> bool {
    Field::ALL
        .into_iter()
        .any(|field| rank(field, column).is_some())
}

pub(super) fn is_vague_payload(column: &str) -> bool {
    is_listed(VAGUE_PAYLOADS, &plain(column))
}

pub(super) fn is_aggregate_of(key: &str, column: &str) -> bool {
    KEYS_WITH_AGGREGATES.contains(&(&plain(key), &plain(column)))
}

pub(super) fn is_likely_key(column: &str) -> bool {
    let name = plain(column);
    let mut endings = ["id", "key", "identifier"].into_iter();
    endings.any(|ending| name.ends_with(ending))
        && !has_part(PLUMBING, &name)
        && !is_listed(PLUMBING_NAMES, &name)
}

pub(super) fn is_likely_type(column: &str) -> bool {
    let name = plain(column);
    let mut endings = ["type", "name", "topic", "class"].into_iter();
    is_listed(LIKELY_TYPES, &name)
        || (endings.any(|ending| name.ends_with(ending)) && !has_part(OTHER_TYPES, &name))
}

/// Whether a column with this name usually says whose row it is.
pub fn names_a_tenant(column: &str) -> bool {
    is_listed(TENANTS, &plain(column))
}

/// Whether a column with this name usually says when a row is due.
pub fn names_a_due_time(column: &str) -> bool {
    is_listed(DUE_TIMES, &plain(column))
}

/// Whether a column with this name usually changes after the row is inserted.
pub fn names_a_state(column: &str) -> bool {
    has_part(STATES, &plain(column))
}
