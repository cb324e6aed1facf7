//! From librdkafka's codes to our kinds.

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use sea_streamer_types::{Error, ErrorKind};

use crate::config::Config;

pub(crate) fn is_unknown_topic(code: Code) -> bool {
    matches!(
        code,
        Code::UnknownTopicOrPartition
            | Code::UnknownTopic
            | Code::UnknownPartition
            | Code::UnknownTopicId
    )
}

pub(crate) fn kind(code: Code) -> ErrorKind {
    match code {
        _ if is_unknown_topic(code) => ErrorKind::NotFound,
        Code::GroupIdNotFound => ErrorKind::NotFound,
        Code::TopicAlreadyExists => ErrorKind::AlreadyExists,
        Code::NonEmptyGroup => ErrorKind::GroupInUse,
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => ErrorKind::TooLarge,
        Code::InvalidTimestamp | Code::InvalidRecord | Code::BadMessage | Code::BadCompression => {
            ErrorKind::InvalidData
        }
        Code::Authentication
        | Code::SaslAuthenticationFailed
        | Code::UnsupportedSASLMechanism
        | Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed
        | Code::TransactionalIdAuthorizationFailed => ErrorKind::Unauthorized,
        Code::InvalidTopic
        | Code::InvalidConfig
        | Code::InvalidPartitions
        | Code::InvalidReplicationFactor
        | Code::InvalidGroupId
        | Code::InvalidSessionTimeout
        | Code::InvalidTransactionTimeout
        | Code::PolicyViolation
        | Code::InconsistentGroupProtocol => ErrorKind::Config,
        Code::Fenced
        | Code::ProducerFenced
        | Code::InvalidProducerEpoch
        | Code::FencedInstanceId => ErrorKind::Fenced,
        Code::NotImplemented | Code::UnsupportedFeature | Code::UnsupportedVersion => {
            ErrorKind::Unsupported
        }
        Code::BrokerTransportFailure
        | Code::AllBrokersDown
        | Code::Resolve
        | Code::SSL
        | Code::BrokerDestroy
        | Code::DestroyBroker
        | Code::OperationTimedOut
        | Code::TimedOutQueue
        | Code::RequestTimedOut
        | Code::NetworkException
        | Code::BrokerNotAvailable
        | Code::LeaderNotAvailable
        | Code::NotLeaderForPartition
        | Code::ReplicaNotAvailable
        | Code::OffsetNotAvailable
        | Code::FencedLeaderEpoch
        | Code::UnknownLeaderEpoch
        | Code::KafkaStorageError
        | Code::NotController
        | Code::NotEnoughReplicas
        | Code::WaitingForCoordinator
        | Code::WaitCache
        | Code::CoordinatorLoadInProgress
        | Code::CoordinatorNotAvailable
        | Code::NotCoordinator
        | Code::UnstableOffsetCommit
        | Code::RebalanceInProgress
        | Code::NotEnoughReplicasAfterAppend
        | Code::ISRInsufficient
        | Code::ThrottlingQuotaExceeded
        | Code::ConcurrentTransactions
        | Code::TransactionCoordinatorFenced
        | Code::ReassignmentInProgress
        | Code::PreferredLeaderNotAvailable
        | Code::EligibleLeadersNotAvailable
        | Code::StaleControllerEpoch
        | Code::StaleBrokerEpoch
        | Code::ListenerNotFound
        | Code::UnknownBroker
        | Code::NodeUpdate
        | Code::RebootstrapRequired
        | Code::InconsistentTopicId
        | Code::FetchSessionIdNotFound
        | Code::InvalidFetchSessionEpoch
        | Code::Outdated
        | Code::Retry => ErrorKind::Unavailable,
        _ => ErrorKind::Backend,
    }
}

/// What to do about a refusal, where librdkafka's words leave that open.
fn advice(code: Code) -> &'static str {
    match code {
        Code::TopicAuthorizationFailed => ", for lack of an ACL on the topic",
        Code::GroupAuthorizationFailed => ", for lack of an ACL on the group",
        Code::TransactionalIdAuthorizationFailed => ", for lack of an ACL on the transactional ID",
        Code::ClusterAuthorizationFailed => ", for lack of an ACL on the cluster",
        Code::MessageSizeTooLarge => {
            " more than the topic's max.message.bytes, or the URL's message.max.bytes, at once"
        }
        Code::InvalidTimestamp => {
            " a message that is dated outside the topic's message.timestamp.before.max.ms and .after.max.ms"
        }
        _ => "",
    }
}

impl Config {
    pub(crate) fn refusal(&self, doing: &str, code: Code) -> Error {
        let message = format!("cannot {doing}{}", advice(code));
        let error = self.address.error(kind(code), message).with_source(code.to_string());
        error.with_bad_record(matches!(
            code,
            Code::MessageSizeTooLarge | Code::InvalidTimestamp | Code::InvalidRecord
        ))
    }

    pub(crate) fn failure(&self, doing: &str, error: KafkaError) -> Error {
        let message = format!("cannot {doing}");
        match (error.rdkafka_error_code(), error) {
            (_, KafkaError::ClientCreation(why) | KafkaError::ClientConfig(_, why, ..)) => {
                self.address.error(ErrorKind::Config, message).with_source(why)
            }
            (_, KafkaError::Transaction(why)) => {
                self.refusal(doing, why.code()).with_source(why.string())
            }
            (Some(code), _) | (_, KafkaError::AdminOp(code)) => self.refusal(doing, code),
            (None, error) => {
                self.address.error(ErrorKind::Backend, message).with_source(error.to_string())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_an_operator_or_time_can_lift_is_retried() {
        for code in [
            Code::NotEnoughReplicas,
            Code::NotEnoughReplicasAfterAppend,
            Code::KafkaStorageError,
            Code::ThrottlingQuotaExceeded,
            Code::NotCoordinator,
            Code::CoordinatorLoadInProgress,
            Code::TransactionCoordinatorFenced,
            Code::ConcurrentTransactions,
            Code::ListenerNotFound,
            Code::FetchSessionIdNotFound,
        ] {
            assert!(Error::new(kind(code), "").is_retryable(), "{code}");
        }
    }
}
