//! Carries W3C Trace Context from a message to its output.

use sea_streamer_types::{Header, Message, Record};

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

fn is_called(header: &Header, name: &str) -> bool {
    header.name().eq_ignore_ascii_case(name)
}

/// The message's `traceparent`, if that is valid.
#[inline]
pub(crate) fn parent(message: &Message) -> Option<&str> {
    let header = message.headers().iter().rfind(|header| is_called(header, PARENT))?;
    str::from_utf8(header.value()?).ok().map(str::trim_ascii).filter(|text| is_valid(text))
}

fn is_valid(parent: &str) -> bool {
    let mut fields = parent.split('-');
    let mut hex = |length| {
        let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
        fields.next().filter(|field| field.len() == length && field.bytes().all(is_digit))
    };
    let is_set = |id: &str| id.bytes().any(|digit| digit != b'0');
    let (Some(version), Some(trace), Some(span), Some(_flags)) = (hex(2), hex(32), hex(16), hex(2))
    else {
        return false;
    };
    // A later version may add fields.
    version != "ff" && is_set(trace) && is_set(span) && (version != "00" || fields.next().is_none())
}

/// The headers that the message's output inherits.
#[inline]
pub(crate) fn context(message: &Message) -> Vec<Header> {
    let Some(parent) = parent(message) else { return Vec::new() };
    let states = message.headers().iter().filter(|header| is_called(header, STATE));
    [Header::new(PARENT, Some(parent.to_owned().into()))]
        .into_iter()
        .chain(states.cloned())
        .collect()
}

/// A record that has a parent of its own keeps it.
pub(crate) fn inherit(record: Record, context: &[Header]) -> Record {
    match record.headers().iter().any(|header| is_called(header, PARENT)) {
        true => record,
        false => record.with_headers(context.iter().cloned()),
    }
}

#[cfg(test)]
mod tests {
    use super::is_valid;

    #[test]
    fn only_a_well_formed_parent_counts() {
        let (trace, span) = ("4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7");
        for (parent, expected) in [
            (format!("00-{trace}-{span}-01"), true),
            (format!("01-{trace}-{span}-00-more"), true),
            (format!("00-{trace}-{span}-01-more"), false),
            (format!("ff-{trace}-{span}-01"), false),
            (format!("00-{}-{span}-01", trace.to_uppercase()), false),
            (format!("00-{:032}-{span}-01", 0), false),
            (format!("00-{trace}-{:016}-01", 0), false),
            (format!("00-{trace}-{span}"), false),
            (String::new(), false),
        ] {
            assert_eq!(is_valid(&parent), expected, "{parent}");
        }
    }
}
