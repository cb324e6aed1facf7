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
        | Code::RebalanceInProgress => ErrorKind::Unavailable,
        _ => ErrorKind::Backend,
    }
}

impl Config {
    pub(crate) fn refusal(&self, doing: &str, code: Code) -> Error {
        self.address.error(kind(code), format!("cannot {doing}")).with_source(code.to_string())
    }

    pub(crate) fn failure(&self, doing: &str, error: KafkaError) -> Error {
        let message = format!("cannot {doing}");
        match (error.rdkafka_error_code(), error) {
            (_, KafkaError::ClientCreation(why) | KafkaError::ClientConfig(_, why, ..)) => {
                self.address.error(ErrorKind::Config, message).with_source(why)
            }
            (_, KafkaError::Transaction(why)) => {
                self.address.error(kind(why.code()), message).with_source(why.string())
            }
            (Some(code), _) | (_, KafkaError::AdminOp(code)) => self.refusal(doing, code),
            (None, error) => {
                self.address.error(ErrorKind::Backend, message).with_source(error.to_string())
            }
        }
    }
}
