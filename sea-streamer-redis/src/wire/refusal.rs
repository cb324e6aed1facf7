//! What the server's error replies mean. Where one has only the general code `ERR`, its words are read here
//! and nowhere else.

use sea_streamer_types::{Error, ErrorKind};

/// An error reply of the server: the [cause](Error::cause_as) of an error.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{code} {text}")]
pub struct Refusal {
    code: String,
    text: String,
}

impl Refusal {
    pub(crate) fn new(code: &str, text: &str) -> Self {
        match (code, text.strip_prefix("Transaction discarded because of: ")) {
            ("EXECABORT", Some(reason)) => Self::parse(reason),
            _ => {
                // A server that does not know AUTH quotes its arguments back.
                let text = text.split(", with args").next().unwrap_or_default();
                Self { code: code.to_owned(), text: text.to_owned() }
            }
        }
    }

    pub(crate) fn parse(line: &str) -> Self {
        let (code, text) = line.split_once(' ').unwrap_or((line, ""));
        Self::new(code, text)
    }

    /// The first word, such as `OOM`, `NOPERM` or `ERR`.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// The words after the code.
    pub fn text(&self) -> &str {
        &self.text
    }

    pub(crate) fn is_missing_key(&self) -> bool {
        self.text.contains("no such key")
    }

    pub(crate) fn is_missing_group(&self) -> bool {
        self.code == "NOGROUP"
    }

    pub(crate) fn is_unknown_command(&self) -> bool {
        self.text.contains("unknown command")
    }

    pub(crate) fn is_unknown_primary(&self) -> bool {
        self.text.contains("No such master")
    }

    /// The host and port that a `MOVED` or an `ASK` points to.
    pub(crate) fn redirection(&self) -> Option<(&str, u16)> {
        let (_slot, target) =
            self.text.split_once(' ').filter(|_| matches!(self.code(), "MOVED" | "ASK"))?;
        let (host, port) = target.rsplit_once(':')?;
        Some((host.trim_matches(['[', ']']), port.parse().ok()?))
    }

    pub(crate) fn into_error(self) -> Error {
        let (kind, message) = self.meaning();
        Error::new(kind, message).with_source(self.to_string().trim_end()).with_typed_cause(self)
    }

    fn meaning(&self) -> (ErrorKind, &'static str) {
        match self.code() {
            "NOAUTH" => {
                (ErrorKind::Unauthorized, "Redis needs a password, as in redis://:PASSWORD@host")
            }
            "WRONGPASS" => (ErrorKind::Unauthorized, "Redis refused the credentials"),
            "ERR" if self.text.contains("AUTH") => {
                (ErrorKind::Unauthorized, "Redis refused the credentials")
            }
            "NOPERM" => (ErrorKind::Unauthorized, "this Redis user is not allowed to"),
            "ERR"
                if self.text.contains("ACL failure")
                    || self.text.contains("executing the script can't") =>
            {
                (ErrorKind::Unauthorized, "this Redis user is not allowed to")
            }
            "OOM" => (ErrorKind::Unavailable, "Redis is full; raise maxmemory, or trim streams"),
            "MISCONF" => {
                (ErrorKind::Unavailable, "Redis takes no writes while it cannot save to its disk")
            }
            "CROSSSLOT" => (
                ErrorKind::Config,
                "this endpoint keeps each command to one slot, so set proxy=true",
            ),
            "WRONGTYPE" => (ErrorKind::Backend, "the key is not a stream"),
            "LOADING" | "BUSY" | "READONLY" | "MASTERDOWN" | "TRYAGAIN" | "CLUSTERDOWN"
            | "MOVED" | "ASK" | "REDIRECT" | "NOREPLICAS" | "UNBLOCKED" => {
                (ErrorKind::Unavailable, "Redis cannot serve this now")
            }
            "ERR" if PASSING.iter().any(|sign| self.text.contains(sign)) => {
                (ErrorKind::Unavailable, "Redis cannot serve this now")
            }
            _ => (ErrorKind::Backend, "Redis refused"),
        }
    }
}

/// Passing troubles that have no code of their own: a full server, a primary that has been demoted,
/// and a script that meets a cluster in motion.
const PASSING: &[&str] = &[
    "max number of clients",
    "with replica instances",
    "non local key",
    "cluster is down",
    "slot that is being migrated",
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_discarded_transaction_is_its_reason() {
        let error = Refusal::parse("EXECABORT Transaction discarded because of: OOM no room");
        let error = error.into_error();
        assert_eq!(error.cause_as(), Some(&Refusal::new("OOM", "no room")));
        assert_eq!((error.is_retryable(), error.detail()), (true, Some("OOM no room")));
    }

    #[test]
    fn a_password_that_is_quoted_back_is_dropped() {
        let refusal = Refusal::parse("ERR unknown command 'AUTH', with args beginning with: 'pw'");
        assert_eq!(refusal.text(), "unknown command 'AUTH'");
    }

    #[test]
    fn only_a_redirection_points_somewhere() {
        assert_eq!(Refusal::parse("MOVED 3999 ::1:6381").redirection(), Some(("::1", 6381)));
        assert_eq!(Refusal::parse("ASK 3999 :6381").redirection(), Some(("", 6381)));
        assert_eq!(Refusal::parse("ERR 3999 host:6381").redirection(), None);
    }
}
