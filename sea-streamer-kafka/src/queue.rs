//! A queue of our own in librdkafka, which wakes a task when it stops being empty.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr, sync::Arc};

use rdkafka::{bindings as sys, consumer::Consumer};
use tokio::sync::Notify;

use crate::client::Fetcher;

pub(crate) struct Queue {
    native: *mut sys::rd_kafka_queue_t,
    pub(crate) fetcher: Arc<Fetcher>,
    pub(crate) filled: Arc<Notify>,
}

// SAFETY: librdkafka's queues have their own locks.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

unsafe extern "C" fn notify(_: *mut sys::rd_kafka_t, filled: *mut c_void) {
    // SAFETY: the queue keeps it until it has turned this call off.
    unsafe { &*filled.cast::<Notify>() }.notify_one();
}

impl Queue {
    pub(crate) fn new(fetcher: Arc<Fetcher>, filled: Arc<Notify>) -> Self {
        // SAFETY: the client outlives the queue, which is destroyed when this is dropped.
        unsafe {
            let native = sys::rd_kafka_queue_new(fetcher.client.client().native_ptr());
            let argument = Arc::as_ptr(&filled).cast_mut().cast();
            sys::rd_kafka_queue_cb_event_enable(native, Some(notify), argument);
            Self { native, fetcher, filled }
        }
    }

    pub(crate) fn native(&self) -> *mut sys::rd_kafka_queue_t {
        self.native
    }

    pub(crate) fn native_client(&self) -> *mut sys::rd_kafka_t {
        self.fetcher.client.client().native_ptr()
    }

    pub(crate) fn is_empty(&self) -> bool {
        // SAFETY: the queue is alive.
        unsafe { sys::rd_kafka_queue_length(self.native) == 0 }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: the queue is ours, and its client is still alive.
        unsafe {
            sys::rd_kafka_queue_cb_event_enable(self.native, None, ptr::null_mut());
            sys::rd_kafka_queue_destroy(self.native);
        }
    }
}
