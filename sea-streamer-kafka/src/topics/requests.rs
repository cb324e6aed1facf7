//! Blocking requests about a topic's settings. rdkafka's own calls drop the broker's reason for a
//! refusal, take a denied description for an empty one, and can only replace all settings at once.
#![allow(unsafe_code)]

use std::{
    ffi::{CString, c_char},
    ptr,
    time::Duration,
};

use rdkafka::{
    bindings as sys, consumer::Consumer, error::RDKafkaErrorCode as Code, types::RDKafkaRespErr,
};

use super::{Setting, settings::Entry};
use crate::{
    client::Fetcher,
    ffi::{NO_ERROR, lossy, request},
};

pub(super) struct Refusal {
    pub(super) code: Code,
    /// The broker's words; it may give none.
    pub(super) reason: String,
}

impl From<Code> for Refusal {
    fn from(code: Code) -> Self {
        Self { code, reason: String::new() }
    }
}

fn c_string(text: &str) -> Result<CString, Code> {
    CString::new(text).map_err(|_| Code::InvalidArgument)
}

/// # Safety
/// `reason` is null or a live C string.
unsafe fn outcome(code: RDKafkaRespErr, reason: *const c_char) -> Result<(), Refusal> {
    if code == NO_ERROR {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    Err(Refusal { code: code.into(), reason: unsafe { lossy(reason) } })
}

/// `None` leaves a number to the broker.
pub(super) fn create(
    control: &Fetcher,
    topic: &str,
    partitions: Option<u32>,
    replication: Option<u32>,
    settings: &[Setting],
    timeout: Duration,
) -> Result<(), Refusal> {
    let number = |number: Option<u32>| number.map_or(-1, |n| n.try_into().unwrap_or(i32::MAX));
    let pair = |setting: &Setting| Ok((c_string(setting.name)?, c_string(&setting.value)?));
    let settings = settings.iter().map(pair).collect::<Result<Vec<_>, Code>>()?;
    let topic = c_string(topic)?;
    let mut why: [c_char; 256] = [0; 256];
    // SAFETY: the name is copied, and a C string of at most the given size is written into `why`.
    let mut new = unsafe {
        let (partitions, replication) = (number(partitions), number(replication));
        let (buffer, size) = (why.as_mut_ptr(), why.len());
        sys::rd_kafka_NewTopic_new(topic.as_ptr(), partitions, replication, buffer, size)
    };
    if new.is_null() {
        // SAFETY: `why` holds a C string.
        return Err(Refusal { code: Code::InvalidConfig, reason: unsafe { lossy(why.as_ptr()) } });
    }
    // SAFETY: `new` is live until it is destroyed here, after the request has copied it. The strings
    // are copied too, and null asks for default options.
    let send = |client, queue| unsafe {
        for (name, value) in &settings {
            sys::rd_kafka_NewTopic_set_config(new, name.as_ptr(), value.as_ptr());
        }
        sys::rd_kafka_CreateTopics(client, &raw mut new, 1, ptr::null(), queue);
        sys::rd_kafka_NewTopic_destroy(new);
    };
    // SAFETY: the event answers that request, and owns all that is read here.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_CreateTopics_result(event), 0);
        let topics = sys::rd_kafka_CreateTopics_result_topics(result, &mut count);
        let topic = if count == 0 { return Err(Code::BadMessage) } else { *topics };
        let reason = sys::rd_kafka_topic_result_error_string(topic);
        Ok(outcome(sys::rd_kafka_topic_result_error(topic), reason))
    };
    request(control.client.client(), timeout, send, read)?
}

/// The name of a topic, and perhaps a change to it, in librdkafka's form.
struct Resource(*mut sys::rd_kafka_ConfigResource_t);

impl Resource {
    fn of(topic: &str) -> Result<Self, Code> {
        let kind = sys::rd_kafka_ResourceType_t::RD_KAFKA_RESOURCE_TOPIC;
        let topic = c_string(topic)?;
        // SAFETY: the name is copied.
        let resource = unsafe { sys::rd_kafka_ConfigResource_new(kind, topic.as_ptr()) };
        if resource.is_null() { Err(Code::InvalidTopic) } else { Ok(Self(resource)) }
    }
}

impl Drop for Resource {
    fn drop(&mut self) {
        // SAFETY: it is live, and requests keep copies of their own.
        unsafe { sys::rd_kafka_ConfigResource_destroy(self.0) }
    }
}

/// The settings in the answer about one topic.
///
/// # Safety
/// `resources` points to `count` live resources.
unsafe fn entries_of(
    resources: *mut *const sys::rd_kafka_ConfigResource_t,
    count: usize,
) -> Result<Vec<Entry>, Refusal> {
    let own = sys::rd_kafka_ConfigSource_t::RD_KAFKA_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG;
    // SAFETY: the caller's promise. Every index is below the count that librdkafka gives for it.
    unsafe {
        let resource = if count == 0 { return Err(Code::BadMessage.into()) } else { *resources };
        let reason = sys::rd_kafka_ConfigResource_error_string(resource);
        outcome(sys::rd_kafka_ConfigResource_error(resource), reason)?;
        let mut count = 0;
        let entries = sys::rd_kafka_ConfigResource_configs(resource, &mut count);
        let entries = (0..count).map(|index| *entries.add(index)).map(|entry| Entry {
            name: lossy(sys::rd_kafka_ConfigEntry_name(entry)),
            value: lossy(sys::rd_kafka_ConfigEntry_value(entry)),
            is_own: sys::rd_kafka_ConfigEntry_source(entry) == own,
        });
        Ok(entries.collect())
    }
}

pub(super) fn describe(
    control: &Fetcher,
    topic: &str,
    timeout: Duration,
) -> Result<Vec<Entry>, Refusal> {
    let resource = Resource::of(topic)?;
    // SAFETY: the list has the one live resource that it is said to have.
    let send = |client, queue| unsafe {
        sys::rd_kafka_DescribeConfigs(client, [resource.0].as_mut_ptr(), 1, ptr::null(), queue);
    };
    // SAFETY: the event answers that request, and owns all that is read here.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_DescribeConfigs_result(event), 0);
        let resources = sys::rd_kafka_DescribeConfigs_result_resources(result, &mut count);
        Ok(entries_of(resources, count))
    };
    request(control.client.client(), timeout, send, read)?
}

/// Changes one setting, and leaves the others as they are.
pub(super) fn set(
    control: &Fetcher,
    topic: &str,
    setting: &Setting,
    timeout: Duration,
) -> Result<(), Refusal> {
    let (resource, name, value) =
        (Resource::of(topic)?, c_string(setting.name)?, c_string(&setting.value)?);
    // SAFETY: the resource is live, and copies the strings. An error is ours to destroy.
    unsafe {
        let error = sys::rd_kafka_ConfigResource_add_incremental_config(
            resource.0,
            name.as_ptr(),
            sys::rd_kafka_AlterConfigOpType_t::RD_KAFKA_ALTER_CONFIG_OP_TYPE_SET,
            value.as_ptr(),
        );
        if !error.is_null() {
            sys::rd_kafka_error_destroy(error);
            return Err(Code::InvalidArgument.into());
        }
    }
    // SAFETY: as for `describe`.
    let send = |client, queue| unsafe {
        let mut list = [resource.0];
        sys::rd_kafka_IncrementalAlterConfigs(client, list.as_mut_ptr(), 1, ptr::null(), queue);
    };
    // SAFETY: as for `describe`.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_IncrementalAlterConfigs_result(event), 0);
        let resources = sys::rd_kafka_IncrementalAlterConfigs_result_resources(result, &mut count);
        Ok(entries_of(resources, count).map(drop))
    };
    request(control.client.client(), timeout, send, read)?
}
