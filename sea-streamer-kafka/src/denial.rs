//! Tells a group that is denied from one that is slow to answer.

use std::time::Duration;

use rdkafka::{consumer::Consumer, error::RDKafkaErrorCode as Code};
use sea_streamer_types::Result;

use crate::{Kafka, ffi};

const SUSPECT_DENIAL_AFTER: Duration = Duration::from_millis(500);

impl Kafka {
    /// Awaits a call about `group`. If an ACL denies the group, librdkafka looks for its coordinator
    /// until the call times out. So while a call is slow, a request that does fail asks why.
    pub(crate) async fn unless_denied<T>(
        &self,
        group: &str,
        call: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let denial = async {
            tokio::time::sleep(SUSPECT_DENIAL_AFTER.min(self.config.timeout / 4)).await;
            let (control, name) = (self.control.clone(), group.to_owned());
            let refusal = self.config.blocking(move || {
                // Any broker will do: it checks the ACL before whether it is the coordinator.
                let (client, timeout) = (&control.client, control.config.timeout);
                let broker = client.fetch_metadata(Some("sea-streamer"), timeout).ok();
                let broker = broker.and_then(|metadata| Some(metadata.brokers().first()?.id()));
                Ok(broker
                    .and_then(|id| ffi::members(client.client(), &name, Some(id), timeout).err()))
            });
            let code =
                refusal.await.ok()?.filter(|&code| code == Code::GroupAuthorizationFailed)?;
            Some(self.config.refusal(&format!("use group {group:?}"), code))
        };
        tokio::select! {
            result = call => result,
            Some(error) = denial => Err(error),
        }
    }
}
