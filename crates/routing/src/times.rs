//! Reads the times that Postgres sends.

use jiff::{Timestamp, fmt::temporal::Pieces, tz::Offset};

/// Reads an ISO date, which is what our sessions ask Postgres for. A time without a zone is in UTC.
pub(crate) fn microseconds_since_1970(text: &[u8]) -> Option<i64> {
    let pieces = Pieces::parse(text).ok()?;
    let civil = pieces.date().to_datetime(pieces.time().unwrap_or_default());
    let offset = pieces.to_numeric_offset().unwrap_or(Offset::UTC);
    let timestamp = offset.to_timestamp(civil).ok()?;
    Some(timestamp.as_microsecond())
}

/// Reads a `deliver_at`. What Postgres can hold and ISO can't is either long past, or `infinity` or a
/// date at the end of the year 9999 or later. In doubt, an event must not be early.
pub(crate) fn due_time(text: &[u8]) -> i64 {
    let is_long_past = text == b"-infinity" || text.ends_with(b" BC");
    match microseconds_since_1970(text) {
        Some(time) => time,
        None if is_long_past => i64::MIN,
        None => Timestamp::MAX.as_second() * 1_000_000,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_with_its_zone_or_as_utc_and_other_text_is_no_time() {
        assert_eq!(
            microseconds_since_1970(b"1970-01-01 02:00:01.5+02"),
            Some(1_500_000)
        );
        assert_eq!(
            microseconds_since_1970(b"1970-01-01 00:00:01"),
            Some(1_000_000)
        );
        assert_eq!(microseconds_since_1970(b"1970-01-02"), Some(86_400_000_000));
        assert_eq!(microseconds_since_1970(b"infinity"), None);
    }

    #[test]
    fn a_due_time_beyond_the_calendar_is_past_or_never() {
        let year_9000 = due_time(b"9000-01-01 00:00:00+00");
        for never in [
            "infinity",
            "9999-12-31 23:59:59+00",
            "20000-01-01 00:00:00+00",
        ] {
            assert!(due_time(never.as_bytes()) > year_9000, "{never}");
        }
        for past in ["-infinity", "2500-01-01 00:00:00+00 BC"] {
            assert!(due_time(past.as_bytes()) < 0, "{past}");
        }
    }
}
