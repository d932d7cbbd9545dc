//! Which partition of a super stream a message goes to, and under which publisher's name.

use postrider_event::{KEY_HEADER, Message};
use xxhash_rust::xxh3::xxh3_64;

/// The seed with which RabbitMQ's own clients hash a routing key to a partition.
const SEED: u32 = 104_729;

/// The message's partition among `count`. A message without a key goes by its id.
pub(super) fn partition_of(message: &Message, count: usize) -> usize {
    if count == 1 {
        return 0;
    }
    let key = message.header(KEY_HEADER);
    let mut bytes = key.unwrap_or(&message.properties.message_id).as_bytes();
    let hash = murmur3::murmur3_32(&mut bytes, SEED).expect("reading from memory does not fail");
    hash as usize % count
}

/// The name under which streams remember a route's publishing ids.
///
/// It changes with the partitions. A key then goes to another one, where its id could look like a
/// repeat under the old name.
pub(super) fn publisher_name(producer: &str, route: usize, partitions: &[String]) -> String {
    let hash = xxh3_64(partitions.join("\0").as_bytes()) as u32;
    format!("{producer}/{route}/{hash:08x}")
}

#[cfg(test)]
mod tests {
    use postrider_event::HeaderValue;

    use super::*;
    use crate::test_messages::plain;

    fn keyed(key: &str) -> Message {
        let mut message = plain("");
        message.set_header(KEY_HEADER.into(), HeaderValue::Text(key.into()));
        message
    }

    #[test]
    fn keys_go_to_the_partitions_that_murmur3_with_rabbitmqs_seed_gives() {
        let keys = ["hello1", "hello2", "hello3", "hello4", "hello5"];
        assert_eq!(
            keys.map(|key| partition_of(&keyed(key), 3)),
            [1, 0, 1, 2, 0]
        );
    }

    #[test]
    fn a_message_without_a_key_is_partitioned_by_its_id() {
        for id in ["1", "2", "3", "4"] {
            let mut message = plain("");
            message.properties.message_id = id.into();
            assert_eq!(partition_of(&message, 100), partition_of(&keyed(id), 100));
        }
    }

    #[test]
    fn a_publishers_name_changes_with_its_route_and_its_partitions() {
        let partitions = ["orders-0".to_owned(), "orders-1".to_owned()];
        let name = publisher_name("shop", 0, &partitions);
        assert!(name.starts_with("shop/0/"));
        assert_ne!(name, publisher_name("shop", 1, &partitions));
        assert_ne!(name, publisher_name("shop", 0, &partitions[..1]));
    }
}
