//! The address in a group member's name. Every backend with groups can list its members, so the name tells
//! the others where a shard's owner is, for just as long as it lives.

use crate::{Error, Result};

const LONGEST: usize = 200;

/// # Errors
/// [`Config`](crate::ErrorKind::Config) if a name cannot carry it.
pub fn check_advertised(address: &str) -> Result<()> {
    let is_legal = |byte: u8| byte.is_ascii_graphic() && !b"<>@".contains(&byte);
    if (1..=LONGEST).contains(&address.len()) && address.bytes().all(is_legal) {
        return Ok(());
    }
    Err(Error::config(
        "advertise= takes 1 to 200 ASCII characters, without spaces, '<', '>' or credentials",
    ))
}

/// A member's name with its address.
pub fn advertising(member: &str, address: &str) -> String {
    format!("{member}<{address}>")
}

/// A server may have added to the name's end.
pub fn advertised_by(member: &str) -> Option<&str> {
    Some(member.split_once('<')?.1.split_once('>')?.0)
}
