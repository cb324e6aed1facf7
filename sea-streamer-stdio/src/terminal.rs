//! Keeps messages from driving a terminal.

use std::io::{self, IsTerminal, Write};

/// Spells out control characters, other than line feeds and tabs, and bytes that are not UTF-8.
pub fn escape_for_terminal(lines: &[u8]) -> Vec<u8> {
    let mut shown = Vec::with_capacity(lines.len());
    // Writing to a vector cannot fail.
    for chunk in lines.utf8_chunks() {
        for c in chunk.valid().chars() {
            _ = match c {
                '\u{80}'..='\u{9f}' => write!(shown, "{}", c.escape_unicode()),
                _ if c.is_control() && c != '\n' && c != '\t' => {
                    write!(shown, "{}", (c as u8).escape_ascii())
                }
                _ => shown.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
            };
        }
        _ = write!(shown, "{}", chunk.invalid().escape_ascii());
    }
    shown
}

struct Terminal;

/// Each write is of whole lines.
impl Write for Terminal {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        io::stdout().write_all(&escape_for_terminal(lines)).map(|()| lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush()
    }
}

pub(crate) fn stdout() -> Box<dyn Write + Send> {
    if io::stdout().is_terminal() { Box::new(Terminal) } else { Box::new(io::stdout()) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_stays_and_controls_are_spelt_out() {
        let shown = escape_for_terminal(b"caf\xc3\xa9\t\x1b[2J\r\x7f\xc2\x9b\xff\n");
        assert_eq!(str::from_utf8(&shown), Ok("café\t\\x1b[2J\\r\\x7f\\u{9b}\\xff\n"));
    }

    proptest! {
        #[test]
        fn nothing_gets_through(bytes in any::<Vec<u8>>()) {
            let shown = String::from_utf8(escape_for_terminal(&bytes)).unwrap();
            prop_assert!(shown.chars().all(|c| !c.is_control() || c == '\n' || c == '\t'));
        }
    }
}
