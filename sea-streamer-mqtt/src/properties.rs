//! A record's key, timestamp, headers and null payload, as the properties of an MQTT 5 message.

use bytes::Bytes;
use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, percent_encode};
use rumqttc_v5::PublishProperties;
use sea_streamer_types::{Error, ErrorKind, Header, Record, Result, Timestamp};

use crate::topic::{has_wildcard, is_forbidden};

const KEY: &str = "sea-key";
const TIMESTAMP: &str = "sea-timestamp";
const TOMBSTONE: &str = "sea-tombstone";
/// For a header that cannot be a user property as it is: `name=value`, or `name` alone if it is null.
const HEADER: &str = "sea-header";

/// The headers that stand for properties of MQTT's own. They come first, in this order.
const CONTENT_TYPE: &str = "mqtt-content-type";
const RESPONSE_TOPIC: &str = "mqtt-response-topic";
const CORRELATION_DATA: &str = "mqtt-correlation-data";

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b'=');
const LONGEST_STRING: usize = u16::MAX as usize;

fn escaped(bytes: &[u8]) -> String {
    percent_encode(bytes, ESCAPED).to_string()
}

fn unescaped(text: &str) -> Vec<u8> {
    percent_decode_str(text).collect()
}

fn as_string(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| !text.contains(is_forbidden))
}

fn user_property(header: &Header) -> (String, String) {
    let name = header.name();
    let is_plain_name =
        !name.contains(is_forbidden) && ![KEY, TIMESTAMP, TOMBSTONE, HEADER].contains(&name);
    match (header.value().and_then(as_string), header.value()) {
        (Some(text), _) if is_plain_name => (name.into(), text.into()),
        (_, Some(value)) => {
            (HEADER.into(), format!("{}={}", escaped(name.as_bytes()), escaped(value)))
        }
        (_, None) => (HEADER.into(), escaped(name.as_bytes())),
    }
}

/// Takes the first header off, if it has this name and its value can be such a property.
fn take_first<'a, T>(
    headers: &mut &'a [Header],
    name: &str,
    convert: impl FnOnce(&'a [u8]) -> Option<T>,
) -> Option<T> {
    let (first, rest) = headers.split_first().filter(|(first, _)| first.name() == name)?;
    let value = convert(first.value().filter(|value| value.len() <= LONGEST_STRING)?)?;
    *headers = rest;
    Some(value)
}

/// `None` for a record that is only a payload.
pub(crate) fn of(record: &Record) -> Result<Option<PublishProperties>> {
    let mut headers = record.headers();
    let text = |bytes| as_string(bytes).map(str::to_owned);
    let topic = |bytes| text(bytes).filter(|topic| !topic.is_empty() && !has_wildcard(topic));
    let mut properties = PublishProperties {
        content_type: take_first(&mut headers, CONTENT_TYPE, text),
        response_topic: take_first(&mut headers, RESPONSE_TOPIC, topic),
        correlation_data: take_first(&mut headers, CORRELATION_DATA, |bytes| {
            Some(Bytes::copy_from_slice(bytes))
        }),
        ..PublishProperties::default()
    };
    let user = &mut properties.user_properties;
    user.extend(record.key().map(|key| (KEY.into(), escaped(key))));
    user.extend(record.timestamp().map(|time| (TIMESTAMP.into(), time.as_millis().to_string())));
    user.extend(record.payload().is_none().then(|| (TOMBSTONE.into(), "true".into())));
    user.extend(headers.iter().map(user_property));
    if user.iter().any(|(name, value)| name.len().max(value.len()) > LONGEST_STRING) {
        let message = "over MQTT, a key or a header has at most 65,535 bytes, and a byte that is not \
                       text counts as three";
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    Ok((!user.is_empty() || !record.headers().is_empty()).then_some(properties))
}

/// A property that has one of our names but not our form stays a header, so nothing is dropped.
pub(crate) fn to_record(payload: Bytes, properties: Option<PublishProperties>) -> Record {
    let Some(properties) = properties else { return Record::new(payload) };
    let own = [
        (CONTENT_TYPE, properties.content_type.map(Bytes::from)),
        (RESPONSE_TOPIC, properties.response_topic.map(Bytes::from)),
        (CORRELATION_DATA, properties.correlation_data),
    ];
    let own = own.into_iter().filter(|(_, value)| value.is_some());
    let mut record =
        Record::tombstone().with_headers(own.map(|(name, value)| Header::new(name, value)));
    let mut is_tombstone = false;
    for (name, value) in properties.user_properties {
        if name == KEY && record.key().is_none() {
            record = record.with_key(unescaped(&value));
        } else if name == TIMESTAMP
            && record.timestamp().is_none()
            && let Ok(millis) = value.parse()
        {
            record = record.with_timestamp(Timestamp::from_millis(millis));
        } else if name == TOMBSTONE && value == "true" && payload.is_empty() {
            is_tombstone = true;
        } else if name == HEADER
            && let Some(header) = unescaped_header(&value)
        {
            record = record.with_headers([header]);
        } else {
            record = record.with_header(name, value);
        }
    }
    if is_tombstone { record } else { record.with_payload(payload) }
}

fn unescaped_header(text: &str) -> Option<Header> {
    let (name, value) =
        text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    let name = String::from_utf8(unescaped(name)).ok()?;
    Some(Header::new(name, value.map(|value| unescaped(value).into())))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*};

    use super::*;

    fn name() -> impl Strategy<Value = String> {
        let ours =
            [KEY, TIMESTAMP, TOMBSTONE, HEADER, CONTENT_TYPE, RESPONSE_TOPIC, CORRELATION_DATA];
        prop_oneof![prop::sample::select(ours.to_vec()).prop_map(String::from), "(?s).{0,4}"]
    }

    fn bytes() -> impl Strategy<Value = Vec<u8>> {
        prop_oneof![vec(any::<u8>(), 0..6), "[a#=%4\t\u{fffe}é]{0,5}".prop_map(String::into_bytes)]
    }

    #[test]
    fn the_wire_format_stays() {
        assert_eq!(of(&Record::new("plain")).unwrap(), None);
        let record = Record::tombstone()
            .with_key(b"a=\xff")
            .with_timestamp(Timestamp::from_millis(5))
            .with_header("unit", "°C")
            .with_header("raw", "\n")
            .with_headers([Header::new("null", None)]);
        let written = of(&record).unwrap().unwrap().user_properties;
        assert_eq!(
            Vec::from_iter(written.iter().map(|(name, value)| format!("{name}:{value}"))),
            [
                "sea-key:a%3D%FF",
                "sea-timestamp:5",
                "sea-tombstone:true",
                "unit:°C",
                "sea-header:raw=%0A",
                "sea-header:null"
            ]
        );
    }

    proptest! {
        #[test]
        fn any_record_survives_in_strings_that_a_broker_takes(
            (key, payload, time) in (option::of(bytes()), option::of(bytes()), option::of(0..1_i64 << 42)),
            headers in vec((name(), option::of(bytes())), 0..5),
        ) {
            let record = payload.clone().map_or_else(Record::tombstone, Record::new);
            let record = key.into_iter().fold(record, Record::with_key);
            let record = time.map(Timestamp::from_millis).into_iter().fold(record, Record::with_timestamp);
            let record = record.with_headers(headers.into_iter().map(|(name, value)| Header::new(name, value.map(Bytes::from))));
            let properties = of(&record).unwrap();
            for (name, value) in properties.iter().flat_map(|it| &it.user_properties) {
                prop_assert!(!name.contains(is_forbidden) && !value.contains(is_forbidden));
            }
            prop_assert_eq!(to_record(payload.unwrap_or_default().into(), properties), record);
        }

        #[test]
        fn a_foreign_payload_is_never_dropped(user_properties in vec((name(), "true|.{0,5}"), 0..5)) {
            let properties = PublishProperties { user_properties, ..Default::default() };
            let record = to_record("tea".into(), Some(properties));
            prop_assert_eq!(record.payload(), Some(&b"tea"[..]));
        }
    }
}
