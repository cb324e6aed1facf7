//! `--registry`, where it is not compiled in.

use sea_streamer::{Error, ErrorKind, Message, Record, Result, StreamName};

use crate::{
    args::{SchemaFiles, UseOfRegistry},
    shutdown::Shutdown,
};

pub(crate) enum Schemas {}

impl Schemas {
    pub(crate) async fn open(args: &UseOfRegistry, _: &SchemaFiles) -> Result<Option<Self>> {
        let absent = "--registry is not compiled in; enable the cargo feature \"schema-registry\"";
        args.registry.as_ref().map_or(Ok(None), |_| Err(Error::new(ErrorKind::Unsupported, absent)))
    }

    pub(crate) fn has_keys(&self) -> bool {
        match *self {}
    }

    pub(crate) async fn decode(&self, _: &Message, _: &Shutdown) -> Result<Message> {
        match *self {}
    }

    pub(crate) async fn encode(&self, _: Record, _: &StreamName, _: &Shutdown) -> Result<Record> {
        match *self {}
    }
}
