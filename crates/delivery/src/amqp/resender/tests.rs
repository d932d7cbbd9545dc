use postrider_event::{FaultKind, HeaderValue};

use super::{
    crashes::{CRASHES_TO_ACCUSE, CRASHES_WITHOUT_WITNESS},
    *,
};
use crate::{
    settings::{Binding, QueueConfig, QueueType},
    test_messages::{plain, publish},
};

const NOW: Duration = Duration::ZERO;
const CONNECTION_FORCED: u16 = 320;

/// The config names the exchange `outbox` and binds a queue to it. It does not name `other`.
fn resender() -> Resender {
    let queue = QueueConfig {
        broker: Default::default(),
        name: "orders".into(),
        kind: QueueType::Quorum,
        declare: None,
        arguments: Default::default(),
        bindings: vec![Binding {
            exchange: "outbox".into(),
            routing_key: "#".into(),
            arguments: Default::default(),
        }],
    };
    Resender::new(Arc::new(Settings {
        exchanges: [("outbox".into(), Some("topic"))].into(),
        queues: vec![queue],
        ..Settings::default()
    }))
}

/// A resender whose probe to this exchange has been confirmed, under tag 1.
fn probed(exchange: &str) -> Resender {
    let mut resender = resender();
    push(&mut resender, exchange, 0..1);
    send(&mut resender);
    resender.handle_ack(FIRST, 1, false);
    resender.take_outcomes();
    resender
}

fn push(resender: &mut Resender, exchange: &str, tickets: std::ops::Range<usize>) {
    for ticket in tickets {
        let mut message = plain(exchange);
        message.properties.message_id = ticket.to_string().into();
        resender.push(publish(ticket, message));
    }
}

/// The tickets of all that can be sent.
fn send(resender: &mut Resender) -> Vec<usize> {
    std::iter::from_fn(|| resender.poll_send(NOW))
        .map(|(_, publish)| publish.ticket.0)
        .collect()
}

fn outcomes(resender: &mut Resender) -> Vec<String> {
    let describe = |(Ticket(ticket), outcome)| match outcome {
        Outcome::Failed(Failure { reason, .. }) => format!("{ticket} {reason:?}"),
        other => format!("{ticket} {other:?}"),
    };
    resender.take_outcomes().into_iter().map(describe).collect()
}

fn close(resender: &mut Resender, code: u16, text: &str) -> Result<()> {
    resender.handle_channel_closed(FIRST, code, text, NOW)
}

fn give_back(resender: &mut Resender, id: &str) -> bool {
    resender.handle_return(FIRST, |message| message.properties.message_id == id)
}

#[test]
fn the_first_message_to_an_exchange_goes_alone_and_the_rest_are_pipelined() {
    let mut resender = resender();
    push(&mut resender, "outbox", 0..3);
    assert_eq!(send(&mut resender), [0]);
    resender.handle_ack(FIRST, 1, false);
    assert_eq!(send(&mut resender), [1, 2]);
}

#[test]
fn a_larger_body_than_any_before_waits_and_goes_alone() {
    let mut resender = probed("outbox");
    let mut large = plain("outbox");
    large.body = vec![0; SAFE_BODY_BYTES + 1].into();
    push(&mut resender, "outbox", 1..2);
    resender.push(publish(2, large));
    push(&mut resender, "outbox", 3..4);
    assert_eq!(send(&mut resender), [1]);
    resender.handle_ack(FIRST, 2, false);
    assert_eq!(send(&mut resender), [2]);
}

#[test]
fn a_message_that_is_both_returned_and_nacked_is_nacked() {
    let mut resender = probed("other");
    push(&mut resender, "other", 1..2);
    send(&mut resender);
    assert!(give_back(&mut resender, "1"));
    resender.handle_nack(FIRST, 2, false);
    assert_eq!(outcomes(&mut resender), ["1 Nacked"]);
}

#[test]
fn answers_out_of_order_give_each_message_one_outcome() {
    let mut resender = probed("outbox");
    push(&mut resender, "outbox", 1..4);
    send(&mut resender);
    resender.handle_nack(FIRST, 3, false);
    resender.handle_ack(FIRST, 4, true);
    resender.handle_ack(FIRST, 4, false);
    let expected = ["2 Nacked", "1 Confirmed", "3 Confirmed"];
    assert_eq!(outcomes(&mut resender), expected);
}

#[test]
fn a_close_with_several_in_flight_blames_only_the_one_that_closes_it_alone() {
    let mut resender = probed("outbox");
    push(&mut resender, "outbox", 1..4);
    send(&mut resender);
    close(&mut resender, PRECONDITION_FAILED, "bad header").unwrap();
    assert_eq!(send(&mut resender), [1]);
    resender.handle_ack(FIRST, 1, false);
    assert_eq!(send(&mut resender), [2]);
    close(&mut resender, PRECONDITION_FAILED, "bad header").unwrap();
    assert_eq!(send(&mut resender), [3]);
    assert_eq!(outcomes(&mut resender), ["1 Confirmed", "2 Rejected"]);
}

#[test]
fn a_missing_exchange_fails_live_events_unsent_for_a_while_but_not_replays() {
    let mut resender = resender();
    push(&mut resender, "other", 0..2);
    send(&mut resender);
    close(&mut resender, NOT_FOUND, "no exchange").unwrap();
    resender.push(Publish {
        is_replay: true,
        ..publish(2, plain("other"))
    });
    assert_eq!(send(&mut resender), [2]);
    let expected = ["0 ExchangeMissing", "1 ExchangeMissing"];
    assert_eq!(outcomes(&mut resender), expected);

    close(&mut resender, NOT_FOUND, "no exchange").unwrap();
    push(&mut resender, "other", 3..4);
    assert!(resender.poll_send(MISSING_EXCHANGE_MEMORY).is_some());
}

#[test]
fn a_refused_exchange_that_the_config_names_ends_the_session_and_blames_nothing() {
    let mut resender = resender();
    push(&mut resender, "outbox", 0..1);
    send(&mut resender);
    let fault = close(&mut resender, ACCESS_REFUSED, "access to exchange").unwrap_err();
    assert_eq!(fault.kind, FaultKind::BrokerPermission);
    resender.handle_session_ended();
    assert_eq!(send(&mut resender), [0]);
    assert!(resender.take_outcomes().is_empty());
}

#[test]
fn a_refused_topic_blames_the_message_even_on_an_exchange_that_the_config_names() {
    let mut resender = resender();
    push(&mut resender, "outbox", 0..1);
    send(&mut resender);
    close(&mut resender, ACCESS_REFUSED, "access to topic").unwrap();
    assert_eq!(outcomes(&mut resender), ["0 Forbidden"]);
}

#[test]
fn a_return_fails_its_own_message_among_those_that_one_ack_covers() {
    let mut resender = probed("other");
    push(&mut resender, "other", 1..4);
    send(&mut resender);
    assert!(give_back(&mut resender, "2"));
    assert!(!give_back(&mut resender, "2"));
    resender.handle_ack(FIRST, 4, true);
    let expected = ["1 Confirmed", "2 Unroutable", "3 Confirmed"];
    assert_eq!(outcomes(&mut resender), expected);
}

#[test]
fn a_return_that_a_configured_queue_should_take_gets_one_more_try_after_a_declare() {
    let mut resender = probed("outbox");
    push(&mut resender, "outbox", 1..3);
    send(&mut resender);
    give_back(&mut resender, "1");
    resender.handle_ack(FIRST, 2, false);
    push(&mut resender, "outbox", 3..4);
    assert!(!resender.wants_declare());
    assert!(send(&mut resender).is_empty());

    resender.handle_ack(FIRST, 3, false);
    assert!(resender.wants_declare());
    resender.handle_declared();
    assert_eq!(send(&mut resender), [1, 3]);
    give_back(&mut resender, "1");
    resender.handle_ack(FIRST, 4, false);
    assert_eq!(outcomes(&mut resender), ["2 Confirmed", "1 Unroutable"]);
}

#[test]
fn a_new_session_sends_the_unanswered_again_in_their_first_order() {
    let mut resender = probed("outbox");
    push(&mut resender, "outbox", 1..5);
    send(&mut resender);
    resender.handle_ack(FIRST, 3, false);
    push(&mut resender, "outbox", 5..6);
    resender.handle_session_ended();
    assert_eq!(send(&mut resender), [1]);
    resender.handle_ack(FIRST, 1, false);
    assert_eq!(send(&mut resender), [3, 4, 5]);
}

/// Plays a broker that closes the connection with `code` on each message that `crashes_on` picks.
fn run_broker(resender: &mut Resender, code: u16, sessions: u32, crashes_on: fn(usize) -> bool) {
    for _ in 0..sessions {
        let mut tag = 0;
        while let Some((_, publish)) = resender.poll_send(NOW) {
            if crashes_on(publish.ticket.0) {
                resender.handle_connection_closed(FIRST, code);
                break;
            }
            tag += 1;
            resender.handle_ack(FIRST, tag, false);
        }
        resender.handle_session_ended();
    }
}

fn with_own_keys(count: usize) -> Resender {
    let mut resender = resender();
    for ticket in 0..count {
        resender.push(Publish {
            company: Company::None,
            ..publish(ticket, plain("outbox"))
        });
    }
    resender
}

#[test]
fn a_broker_that_crashes_on_everything_gets_no_message_blamed() {
    let mut resender = with_own_keys(5);
    run_broker(
        &mut resender,
        INTERNAL_ERROR,
        CRASHES_WITHOUT_WITNESS - 1,
        |_| true,
    );
    run_broker(&mut resender, INTERNAL_ERROR, 1, |_| false);
    let mut outcomes = outcomes(&mut resender);
    outcomes.sort();
    assert_eq!(outcomes, [0, 1, 2, 3, 4].map(|n| format!("{n} Confirmed")));
}

#[test]
fn a_message_is_blamed_for_crashes_once_the_broker_has_taken_another() {
    let mut resender = with_own_keys(2);
    run_broker(&mut resender, INTERNAL_ERROR, 2 * CRASHES_TO_ACCUSE, |n| {
        n == 0
    });
    assert_eq!(outcomes(&mut resender), ["1 Confirmed", "0 Rejected"]);
}

#[test]
fn without_a_witness_a_key_keeps_its_order_and_each_blame_takes_twice_as_long() {
    let mut resender = resender();
    for ticket in 0..3 {
        resender.push(Publish {
            company: Company::Any,
            ..publish(ticket, plain("outbox"))
        });
    }
    run_broker(
        &mut resender,
        CONNECTION_FORCED,
        CRASHES_WITHOUT_WITNESS,
        |_| true,
    );
    assert_eq!(outcomes(&mut resender), [""; 0]);
    run_broker(
        &mut resender,
        INTERNAL_ERROR,
        4 * CRASHES_WITHOUT_WITNESS - 1,
        |_| true,
    );
    assert_eq!(outcomes(&mut resender), ["0 Rejected", "1 Rejected"]);
}

#[test]
fn a_header_that_is_known_to_crash_the_broker_needs_no_witness() {
    let mut resender = resender();
    let mut message = plain("outbox");
    message.set_header("x-stream-filter-value".into(), HeaderValue::Integer(42));
    resender.push(publish(0, message));
    run_broker(&mut resender, INTERNAL_ERROR, CRASHES_TO_ACCUSE, |_| true);
    assert_eq!(outcomes(&mut resender), ["0 Rejected"]);
}

#[test]
fn a_backlog_spreads_over_connections_except_for_messages_that_share_a_key() {
    let mut resender = probed("outbox");
    push(&mut resender, "outbox", 1..2 * BUSY_MESSAGES);
    send(&mut resender);
    assert!(!resender.wants_more_connections());
    resender.handle_ack(FIRST, BUSY_MESSAGES as u64, true);
    assert!(resender.wants_more_connections());

    let second = resender.add_connection();
    for (company, expected) in [(Company::None, second), (Company::Any, FIRST)] {
        resender.push(Publish {
            company,
            ..publish(5000, plain("outbox"))
        });
        let (connection, _) = resender.poll_send(NOW).unwrap();
        assert_eq!(connection, expected);
    }
}

#[test]
fn an_unsendable_message_fails_and_leaves_its_tag_to_the_next() {
    let mut resender = resender();
    push(&mut resender, "outbox", 0..2);
    send(&mut resender);
    resender.handle_unsendable(FIRST, Failure::new(Reason::TooLarge, "headers"));
    assert_eq!(send(&mut resender), [1]);
    resender.handle_ack(FIRST, 1, false);
    assert_eq!(outcomes(&mut resender), ["0 TooLarge", "1 Confirmed"]);
}
