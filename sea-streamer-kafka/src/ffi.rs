//! What rdkafka's safe interface lacks, or does with a panic.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::{CStr, CString, c_char},
    ptr,
    time::Duration,
};

use rdkafka::{
    ClientContext, Offset, TopicPartitionList, bindings as sys, client::Client,
    error::RDKafkaErrorCode as Code, types::RDKafkaRespErr,
};
use sea_streamer_types::{Error, ErrorKind, MemberInfo, ShardId, StreamName};

use crate::OAuthToken;

pub(crate) const NO_ERROR: RDKafkaRespErr = RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR;

/// The longest timeout that librdkafka takes, for requests to a group's coordinator.
///
/// If librdkafka times such a request out while it waits for the coordinator, and the coordinator
/// then comes back, it frees the request twice and aborts the program. So we keep the time
/// ourselves, and drop the client when it is up.
pub(crate) const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(3600);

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

fn millis(timeout: Duration) -> i32 {
    timeout.as_millis().try_into().unwrap_or(i32::MAX)
}

/// Runs an admin request, and lends the event that answers it to `read`.
pub(crate) fn request<C: ClientContext, T>(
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
        let event = sys::rd_kafka_queue_poll(queue, millis(timeout));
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

/// Lends `send` the options of a request, which it must copy.
///
/// # Safety
/// `client` is alive.
unsafe fn with_options(
    client: *mut sys::rd_kafka_t,
    broker: Option<i32>,
    timeout: Duration,
    send: impl FnOnce(*const sys::rd_kafka_AdminOptions_t),
) {
    let mut why: [c_char; 256] = [0; 256];
    let (room, why) = (why.len(), why.as_mut_ptr());
    // SAFETY: `why` has the stated room, and the options are destroyed once, after their last use.
    unsafe {
        let any = sys::rd_kafka_admin_op_t::RD_KAFKA_ADMIN_OP_ANY;
        let options = sys::rd_kafka_AdminOptions_new(client, any);
        sys::rd_kafka_AdminOptions_set_request_timeout(options, millis(timeout), why, room);
        if let Some(broker) = broker {
            sys::rd_kafka_AdminOptions_set_broker(options, broker, why, room);
        }
        send(options);
        sys::rd_kafka_AdminOptions_destroy(options);
    }
}

/// A group's members. rdkafka's own call does not see groups on `group.protocol=consumer`.
///
/// With no `broker` the group's coordinator is asked. Then a request that times out is still in
/// the client, which must be dropped: see [`COORDINATOR_TIMEOUT`].
pub(crate) fn members<C: ClientContext>(
    client: &Client<C>,
    group: &str,
    broker: Option<i32>,
    timeout: Duration,
) -> Result<Vec<MemberInfo>, Code> {
    let group = CString::new(group).map_err(|_| Code::InvalidGroupId)?;
    let expiry = if broker.is_some() { timeout } else { COORDINATOR_TIMEOUT };
    // SAFETY: the client is alive, and the list has the one name that it is said to have.
    let send = |client, queue| unsafe {
        with_options(client, broker, expiry, |options| {
            let mut groups = [group.as_ptr()];
            sys::rd_kafka_DescribeConsumerGroups(client, groups.as_mut_ptr(), 1, options, queue);
        });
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

#[derive(Clone)]
pub(crate) struct Description {
    /// Tells a topic from an earlier one of the same name.
    pub(crate) id: String,
    pub(crate) partitions: u32,
}

/// Describes topics, each named once. rdkafka has no call that gives their IDs.
pub(crate) fn describe_topics<C: ClientContext>(
    client: &Client<C>,
    topics: &[&StreamName],
    broker: Option<i32>,
    timeout: Duration,
) -> Result<HashMap<String, Result<Description, Code>>, Code> {
    let names = topics.iter().map(|topic| CString::new(topic.as_str()));
    let names = names.collect::<Result<Vec<_>, _>>().map_err(|_| Code::InvalidTopic)?;
    let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
    // SAFETY: the client is alive, and the list has as many names as it is said to have. The request
    // copies the collection before it is destroyed.
    let send = |client, queue| unsafe {
        let topics =
            sys::rd_kafka_TopicCollection_of_topic_names(pointers.as_mut_ptr(), pointers.len());
        with_options(client, broker, timeout, |options| {
            sys::rd_kafka_DescribeTopics(client, topics, options, queue);
        });
        sys::rd_kafka_TopicCollection_destroy(topics);
    };
    // SAFETY: as for `members`.
    let read = |event| unsafe {
        let (result, mut count) = (sys::rd_kafka_event_DescribeTopics_result(event), 0);
        let topics = sys::rd_kafka_DescribeTopics_result_topics(result, &mut count);
        let entry = |index| {
            let (topic, mut partitions) = (*topics.add(index), 0);
            let error = sys::rd_kafka_error_code(sys::rd_kafka_TopicDescription_error(topic));
            let description = if error == NO_ERROR {
                sys::rd_kafka_TopicDescription_partitions(topic, &mut partitions);
                let id = sys::rd_kafka_TopicDescription_topic_id(topic);
                let id = lossy(sys::rd_kafka_Uuid_base64str(id));
                Ok(Description { id, partitions: partitions as u32 })
            } else {
                Err(error.into())
            };
            (lossy(sys::rd_kafka_TopicDescription_name(topic)), description)
        };
        Ok((0..count).map(entry).collect())
    };
    request(client, timeout, send, read)
}

/// Waits only if the client has never had metadata. rdkafka's own call leaks the text.
pub(crate) fn cluster_id<C: ClientContext>(
    client: &Client<C>,
    timeout: Duration,
) -> Option<String> {
    // SAFETY: the client is alive. The result is null or a C string of ours, which is copied and freed.
    unsafe {
        let id = sys::rd_kafka_clusterid(client.native_ptr(), millis(timeout));
        let copy = Some(lossy(id)).filter(|id| !id.is_empty() && !id.contains(' '));
        sys::rd_kafka_mem_free(client.native_ptr(), id.cast());
        copy
    }
}

/// The offset after the last message or marker that has been taken from the client in each shard.
/// rdkafka's own call first waits for another thread to list the assignment.
pub(crate) fn positions<C: ClientContext>(
    client: &Client<C>,
    shards: &[&ShardId],
) -> Vec<Option<i64>> {
    if shards.is_empty() {
        return Vec::new();
    }
    let list = list(shards.iter().map(|&shard| (shard, Offset::Invalid)));
    // SAFETY: both are alive, and the call only sets the entries' offsets and errors.
    unsafe { sys::rd_kafka_position(client.native_ptr(), list.ptr()) };
    let offsets = list.elements().into_iter().map(|entry| entry.offset().to_raw());
    offsets.map(|offset| offset.filter(|&offset| offset >= 0)).collect()
}

/// The commit metadata of the entries that have any. rdkafka's own accessor panics on metadata that is
/// not UTF-8, and makes a slice from a null pointer when there is none.
pub(crate) fn commit_metadata(list: &TopicPartitionList) -> HashMap<ShardId, String> {
    // SAFETY: the list is alive and has `cnt` entries, whose metadata is null or of the stated size.
    unsafe {
        let list = &*list.ptr();
        let entries = (0..list.cnt as usize).map(|index| &*list.elems.add(index));
        let pairs = entries.filter(|entry| !entry.metadata.is_null()).map(|entry| {
            let metadata = std::slice::from_raw_parts(entry.metadata.cast(), entry.metadata_size);
            let shard = ShardId::new(lossy(entry.topic), entry.partition.unsigned_abs());
            (shard, String::from_utf8_lossy(metadata).into_owned())
        });
        pairs.collect()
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

pub(crate) fn list<'a>(
    entries: impl IntoIterator<Item = (&'a ShardId, Offset)>,
) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    for (shard, offset) in entries {
        // Only a negative offset is refused, and none is made here.
        _ = list.add_partition(shard.stream(), shard.index() as i32).set_offset(offset);
    }
    list
}
