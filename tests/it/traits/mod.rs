//! The four traits: each backend's own types, and sources and sinks that implement nothing else.

mod broker;
mod own_types;
mod sinks;
mod sources;

pub(crate) use broker::Broker;
