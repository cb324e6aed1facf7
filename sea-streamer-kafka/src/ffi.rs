//! What rdkafka's safe interface lacks, or does with a panic.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, CString, c_char},
    ptr,
    time::Duration,
};

use rdkafka::{
    ClientContext, bindings as sys, client::Client, error::RDKafkaErrorCode as Code,
    types::RDKafkaRespErr,
};
use sea_streamer_types::{Error, ErrorKind, MemberInfo, ShardId};

use crate::OAuthToken;

pub(crate) const NO_ERROR: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// # Safety
/// `text` is null or a live C string.
pub(crate) unsafe fn lossy(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into()
}

pub(crate) fn set_token<C: ClientContext>(
    client: &Client<C>,
    token: &OAuthToken,
) -> Result<(), Error> {
    let unusable = |why: &str| {
        Error::new(ErrorKind::Unauthorized, format!("the OAuth token is unusable: {why}"))
    };
    let pairs = token.extensions.iter().flat_map(|(name, value)| [name, value]);
    let texts = [&token.value].into_iter().chain(pairs).map(|text| CString::new(text.as_str()));
    let texts =
        texts.collect::<Result<Vec<_>, _>>().map_err(|_| unusable("it has a NUL character"))?;
    let mut extensions: Vec<_> = texts[1..].iter().map(|text| text.as_ptr()).collect();
    let expiry = token.expires.duration_since(std::time::UNIX_EPOCH).unwrap_or_default();
    let mut why: [c_char; 256] = [0; 256];
    // SAFETY: the client and all the strings outlive the call, which copies them. It writes a C
    // string of at most the given size into `why`.
    unsafe {
        let code = sys::rd_kafka_oauthbearer_set_token(
            client.native_ptr(),
            texts[0].as_ptr(),
            expiry.as_millis() as i64,
            c"sea-streamer".as_ptr(),
            extensions.as_mut_ptr(),
            extensions.len(),
            why.as_mut_ptr(),
            why.len(),
        );
        if code == NO_ERROR { Ok(()) } else { Err(unusable(&lossy(why.as_ptr()))) }
    }
}

/// Runs an admin request, and lends the event that answers it to `read`.
fn request<C: ClientContext, T>(
    client: &Client<C>,
    timeout: Duration,
    send: impl FnOnce(*mut sys::rd_kafka_t, *mut sys::rd_kafka_queue_t),
    read: impl FnOnce(*mut sys::rd_kafka_event_t) -> Result<T, Code>,
) -> Result<T, Code> {
    // SAFETY: the client outlives this call. The queue and the event are made here, and destroyed
    // once, after their last use; librdkafka keeps its own reference for a late answer.
    unsafe {
        let queue = sys::rd_kafka_queue_new(client.native_ptr());
        send(client.native_ptr(), queue);
        let event =
            sys::rd_kafka_queue_poll(queue, timeout.as_millis().try_into().unwrap_or(i32::MAX));
        let result = match (!event.is_null()).then(|| sys::rd_kafka_event_error(event)) {
            None => Err(Code::OperationTimedOut),
            Some(NO_ERROR) => read(event),
            Some(code) => Err(code.into()),
        };
        sys::rd_kafka_event_destroy(event);
        sys::rd_kafka_queue_destroy(queue);
        result
    }
}

/// A group's members. rdkafka's own call does not see groups on `group.protocol=consumer`.
pub(crate) fn members<C: ClientContext>(
    client: &Client<C>,
    group: &str,
    timeout: Duration,
) -> Result<Vec<MemberInfo>, Code> {
    let group = CString::new(group).map_err(|_| Code::InvalidGroupId)?;
    // SAFETY: the list has the one name that it is said to have, and null asks for default options.
    let send = |client, queue| unsafe {
        sys::rd_kafka_DescribeConsumerGroups(
            client,
            [group.as_ptr()].as_mut_ptr(),
            1,
            ptr::null(),
            queue,
        );
    };
    // SAFETY: the event answers that request, and owns all that is read here. Every index is below
    // the count that librdkafka gives for it.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_DescribeConsumerGroups_result(event), 0);
        let groups = sys::rd_kafka_DescribeConsumerGroups_result_groups(result, &mut count);
        let group = if count == 0 { return Err(Code::GroupIdNotFound) } else { *groups };
        let error = sys::rd_kafka_ConsumerGroupDescription_error(group);
        if !error.is_null() {
            return Err(sys::rd_kafka_error_code(error).into());
        }
        let member = |index| {
            let member = sys::rd_kafka_ConsumerGroupDescription_member(group, index);
            let assignment = sys::rd_kafka_MemberDescription_assignment(member);
            let list = sys::rd_kafka_MemberAssignment_partitions(assignment).as_ref();
            let entries = list
                .into_iter()
                .flat_map(|list| (0..list.cnt as usize).map(|i| &*list.elems.add(i)));
            let shards = entries
                .map(|entry| ShardId::new(lossy(entry.topic), entry.partition.unsigned_abs()));
            let client = lossy(sys::rd_kafka_MemberDescription_client_id(member));
            let id = lossy(sys::rd_kafka_MemberDescription_consumer_id(member));
            // The classic protocol puts the client's name into the ID, and the newer one does not.
            let name = if id.starts_with(&client) { id } else { format!("{client}-{id}") };
            MemberInfo::new(name, shards.collect())
        };
        Ok((0..sys::rd_kafka_ConsumerGroupDescription_member_count(group)).map(member).collect())
    };
    request(client, timeout, send, read)
}

/// The names of all groups. rdkafka's own call makes a slice from a null pointer when there are none.
pub(crate) fn group_names<C: ClientContext>(
    client: &Client<C>,
    timeout: Duration,
) -> Result<Vec<String>, Code> {
    // SAFETY: null asks for default options.
    let send =
        |client, queue| unsafe { sys::rd_kafka_ListConsumerGroups(client, ptr::null(), queue) };
    // SAFETY: as for `members`.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_ListConsumerGroups_result(event), 0);
        let errors = sys::rd_kafka_ListConsumerGroups_result_errors(result, &mut count);
        if count > 0 {
            return Err(sys::rd_kafka_error_code(*errors).into());
        }
        let groups = sys::rd_kafka_ListConsumerGroups_result_valid(result, &mut count);
        Ok((0..count)
            .map(|i| lossy(sys::rd_kafka_ConsumerGroupListing_group_id(*groups.add(i))))
            .collect())
    };
    request(client, timeout, send, read)
}

/// The ID that tells a topic from an earlier one of the same name. rdkafka has no call for it.
pub(crate) fn topic_id<C: ClientContext>(
    client: &Client<C>,
    topic: &str,
    timeout: Duration,
) -> Result<String, Code> {
    let topic = CString::new(topic).map_err(|_| Code::InvalidTopic)?;
    // SAFETY: the list has one name, and the request copies the collection before it is destroyed.
    let send = |client, queue| unsafe {
        let topics = sys::rd_kafka_TopicCollection_of_topic_names([topic.as_ptr()].as_mut_ptr(), 1);
        sys::rd_kafka_DescribeTopics(client, topics, ptr::null(), queue);
        sys::rd_kafka_TopicCollection_destroy(topics);
    };
    // SAFETY: as for `members`.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let topic = if count == 0 { return Err(Code::UnknownTopic) } else { *topics };
        match sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic)) {
            NO_ERROR => Ok(lossy(sys::rd_kafka_Uuid_base64str(
                sys::rd_kafka_TopicDescription_topic_id(topic),
            ))),
            code => Err(code.into()),
        }
    };
    request(client, timeout, send, read)
}

/// The entries of `list` that have this commit metadata. rdkafka's own accessor panics on metadata
/// that is not UTF-8, and makes a slice from a null pointer when there is none.
pub(crate) fn with_metadata(list: &rdkafka::TopicPartitionList, wanted: &str) -> Vec<ShardId> {
    // SAFETY: the list is alive and has `cnt` entries, whose metadata is null or of the stated size.
    unsafe {
        let list = &*list.ptr();
        let entries = (0..list.cnt as usize).map(|index| &*list.elems.add(index));
        let matching = entries.filter(|entry| {
            !entry.metadata.is_null()
                && std::slice::from_raw_parts(entry.metadata.cast::<u8>(), entry.metadata_size)
                    == wanted.as_bytes()
        });
        matching
            .map(|entry| ShardId::new(lossy(entry.topic), entry.partition.unsigned_abs()))
            .collect()
    }
}

/// Whether a consumer's queue has more. rdkafka's poll returns nothing for an event that it has
/// handled itself, such as a log line, just as it does for an empty queue.
pub(crate) fn has_events<C: ClientContext>(client: &Client<C>) -> bool {
    // SAFETY: the client is alive, and the queue's handle, if there is one, is destroyed after use.
    unsafe {
        let queue = sys::rd_kafka_queue_get_consumer(client.native_ptr());
        !queue.is_null()
            && (sys::rd_kafka_queue_length(queue) > 0, sys::rd_kafka_queue_destroy(queue)).0
    }
}
