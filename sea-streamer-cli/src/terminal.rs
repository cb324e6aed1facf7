//! Reports, tables and questions.

use std::io::{self, IsTerminal, Write};

use comfy_table::{Table, presets};
use sea_streamer::{Error, ErrorKind, Result};

use crate::{args::Consent, progress::Stderr};

/// Names come from servers, and must not be able to drive the terminal.
fn printable(text: &str) -> String {
    let escape =
        |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

pub(crate) fn report(error: &Error) {
    _ = Stderr.write_all(format!("error: {}\n", printable(&format!("{error:#}"))).as_bytes());
}

/// Says why nothing seems to happen, if a person is there to read it.
pub(crate) fn hint(words: &str) {
    if io::stderr().is_terminal() {
        _ = Stderr.write_all(format!("{words}\n").as_bytes());
    }
}

pub(crate) fn stdout_failed(cause: io::Error) -> Error {
    let is_closed = cause.kind() == io::ErrorKind::BrokenPipe;
    let kind = if is_closed { ErrorKind::BrokenPipe } else { ErrorKind::Backend };
    Error::new(kind, "cannot write to stdout").with_source(cause.to_string())
}

pub(crate) fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(io::stdout(), "{text}").map_err(stdout_failed)
}

pub(crate) fn print_names(names: &[&str], json: bool) -> Result<()> {
    match json {
        true => print(serde_json::json!(names)),
        false => names.iter().try_for_each(|name| print(printable(name))),
    }
}

pub(crate) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Result<()> {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    print(table.trim_fmt())
}

pub(crate) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".to_owned(), |value| value.to_string())
}

impl Consent {
    /// `action` completes "about to …".
    pub(crate) fn ask(&self, action: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        if !io::stdin().is_terminal() {
            return Err(Error::new(
                ErrorKind::Config,
                format!("this would {action}; add --yes to go ahead"),
            ));
        }
        eprint!("About to {action}. This cannot be undone. Go ahead? [y/N] ");
        let mut answer = String::new();
        match io::stdin().read_line(&mut answer).map(|_| answer.trim().to_lowercase()).as_deref() {
            Ok("y" | "yes") => Ok(()),
            _ => Err(Error::new(ErrorKind::Closed, "nothing was done")),
        }
    }
}
