//! One of a topic's settings.

use std::fmt;

#[derive(Clone, PartialEq)]
pub(crate) struct Setting {
    pub(super) name: &'static str,
    pub(super) value: String,
}

impl Setting {
    pub(crate) fn new(name: &'static str, value: impl fmt::Display) -> Self {
        Self { name, value: value.to_string() }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.value)
    }
}
