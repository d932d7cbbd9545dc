use std::time::Duration;

use super::*;

const FULL: DestinationId = DestinationId(1);
const OTHER: DestinationId = DestinationId(2);
const ROUND_TRIP: Duration = Duration::from_millis(1);

fn nacked(destinations: impl Iterator<Item = DestinationId>) -> Refused {
    let mut refused = Refused::default();
    for (number, destination) in destinations.enumerate() {
        refused.handle_nack(Ticket(number), destination, Time::ZERO);
    }
    refused
}

/// Tries what is due once in each round trip, for this long. Returns how many tries failed.
fn run(
    refused: &mut Refused,
    duration: Duration,
    mut is_taken: impl FnMut(Ticket, Time) -> bool,
) -> usize {
    let mut nacks = 0;
    let mut now = Time::ZERO;
    while now < duration {
        let tried: Vec<_> = std::iter::from_fn(|| refused.pop(now)).collect();
        now += ROUND_TRIP;
        for ticket in tried {
            if is_taken(ticket, now) {
                refused.handle_answer(ticket, now);
            } else {
                let (destination, _) = refused.tries[&ticket];
                refused.handle_nack(ticket, destination, now);
                nacks += 1;
            }
        }
    }
    nacks
}

#[test]
fn a_queue_that_stays_full_is_tried_ten_times_a_second() {
    let mut refused = nacked((0..3000).map(DestinationId));
    let nacks = run(&mut refused, Duration::from_secs(10), |_, _| false);
    assert!((100..=104).contains(&nacks), "{nacks}");
}

#[test]
fn a_slow_consumer_is_kept_busy_for_a_nack_in_ten_messages() {
    let mut refused = nacked(std::iter::repeat_n(FULL, 4000));
    let mut taken = 0;
    let consumer_of_500_a_second = |_, now: Time| {
        let has_room = taken < now.as_millis() / 2;
        taken += u128::from(has_room);
        has_room
    };
    let duration = Duration::from_millis(8300);
    let nacks = run(&mut refused, duration, consumer_of_500_a_second);
    assert!(refused.waiting == 0 && refused.since().is_none());
    assert!(nacks <= 400, "{nacks}");
}

#[test]
fn a_destination_that_recovers_drains_at_once_beside_one_that_does_not() {
    let mut refused = nacked([FULL, OTHER].into_iter().cycle().take(4000));
    run(&mut refused, Duration::from_millis(300), |ticket, _| {
        ticket.0 % 2 == 1
    });
    assert_eq!(refused.waiting, 2000);
}

#[test]
fn many_routing_keys_of_one_queue_recover_together() {
    let mut refused = nacked((0..4000).map(DestinationId));
    run(&mut refused, Duration::from_millis(50), |_, _| true);
    assert_eq!(refused.waiting, 0);
}

#[test]
fn new_messages_that_other_queues_take_flow_past_those_that_are_nacked() {
    let mut refused = nacked(std::iter::repeat_n(FULL, 100));
    assert!(!refused.hold_back(Ticket(100), OTHER));
    for number in 100..4000 {
        assert!(refused.hold_back(Ticket(number), FULL));
    }
    run(&mut refused, Duration::from_millis(300), |ticket, _| {
        ticket.0 >= 100
    });
    assert_eq!((refused.waiting, refused.since()), (100, Some(Time::ZERO)));
}
