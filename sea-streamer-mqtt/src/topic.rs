//! Topics and topic filters.

use sea_streamer_types::{Result, StreamName};

use crate::{TopicKey, wrong};

/// Whether a broker may close the connection over a character in a string: MQTT 5.0, section 1.5.4.
pub(crate) fn is_forbidden(character: char) -> bool {
    let code = u32::from(character);
    character.is_control() || (0xfdd0..=0xfdef).contains(&code) || code & 0xfffe == 0xfffe
}

pub(crate) fn has_wildcard(filter: &str) -> bool {
    filter.contains(['+', '#'])
}

pub(crate) fn covers(filter: &str, topic: &str) -> bool {
    filter == topic || rumqttc_v5::matches(topic, filter)
}

pub(crate) fn check_filter(filter: &StreamName) -> Result<()> {
    let problem = if filter.contains(is_forbidden) {
        "the topic has a character that MQTT forbids"
    } else if has_wildcard(filter) && !rumqttc_v5::valid_filter(filter) {
        "+ stands for one whole level and # for all the rest, as in site/+/temp and site/#"
    } else if filter.starts_with("$share/") {
        "for a shared subscription, name the filter alone and add group=NAME&shared=true"
    } else {
        return Ok(());
    };
    Err(wrong(problem).with_stream(filter))
}

pub(crate) fn check_topic(topic: &StreamName) -> Result<()> {
    if has_wildcard(topic) {
        return Err(wrong("+ and # are for consumers; send to one topic").with_stream(topic));
    }
    Ok(())
}

impl TopicKey {
    pub(crate) fn of(self, topic: &str) -> Option<&str> {
        match self {
            Self::Topic => Some(topic),
            Self::Level(level) => topic.split('/').nth(level.checked_sub(1)? as usize),
        }
    }
}
