//! Reads CSV as lines of JSON objects, each on the line that its row began on.
//!
//! The parser makes something of any input, so what it makes is checked against the bytes that it had.

use std::{
    collections::{HashSet, VecDeque},
    io::{self, Read},
};

use csv::{ByteRecord, ReaderBuilder};

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const DELIMITERS: &[u8] = b",;\t|";
/// A fault this early may mean that the header is none, so the rows before it are not sent either.
const TRIAL_LINES: u64 = 20;
const PIECE_BYTES: usize = 64 << 10;

pub(crate) fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"TAB" | br"\t" => Ok(b'\t'),
        [byte] if !b"\"\r\n".contains(byte) => Ok(*byte),
        _ => Err("give one ASCII character, or the word tab"),
    }
}

/// Keeps what has been read, until its row has been checked.
struct Recording<R> {
    input: R,
    unchecked: VecDeque<u8>,
    longest_row: usize,
}

impl<R: Read> Read for Recording<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unchecked.len() > self.longest_row {
            let limit = self.longest_row;
            return Err(io::Error::other(format!(
                "a row is longer than {limit} bytes; close its quote, or raise --max-line"
            )));
        }
        self.input.read(buffer).inspect(|&count| self.unchecked.extend(&buffer[..count]))
    }
}

pub(crate) struct CsvRows<R> {
    reader: csv::Reader<Recording<R>>,
    delimiter: u8,
    is_chosen: bool,
    row: ByteRecord,
    /// The row as it was written, and its first line's number.
    written: Vec<u8>,
    line: u64,
    next_line: u64,
    header: Option<(Vec<String>, Vec<u8>)>,
    has_rows: bool,
    has_given: bool,
    json: VecDeque<u8>,
    json_lines: u64,
    /// It is returned after the rows before it.
    failure: Option<io::Error>,
}

impl<R: Read> CsvRows<R> {
    pub(crate) fn new(input: R, delimiter: Option<u8>, longest_row: usize) -> Self {
        let recording = Recording { input, unchecked: VecDeque::new(), longest_row };
        let (delimiter, is_chosen) = (delimiter.unwrap_or(b','), delimiter.is_some());
        Self {
            reader: ReaderBuilder::new()
                .has_headers(false)
                .flexible(true)
                .delimiter(delimiter)
                .buffer_capacity(PIECE_BYTES)
                .from_reader(recording),
            delimiter,
            is_chosen,
            row: ByteRecord::new(),
            written: Vec::new(),
            line: 1,
            next_line: 1,
            header: None,
            has_rows: false,
            has_given: false,
            json: VecDeque::new(),
            json_lines: 0,
            failure: None,
        }
    }

    /// Returns false at the end.
    fn convert_row(&mut self) -> Result<bool, String> {
        let start = self.reader.position().byte();
        self.line = self.next_line;
        if !self.reader.read_byte_record(&mut self.row).map_err(|cause| cause.to_string())? {
            return Ok(false);
        }
        let length = (self.reader.position().byte() - start) as usize;
        self.written.clear();
        self.written.extend(self.reader.get_mut().unchecked.drain(..length));
        self.next_line += self.written.iter().filter(|byte| **byte == b'\n').count() as u64;
        if start == 0 && self.written.starts_with(BYTE_ORDER_MARK) {
            self.written.drain(..3);
        }
        let blank = self.written.iter().take_while(|byte| b"\r\n".contains(byte)).count();
        self.line += self.written.drain(..blank).filter(|byte| *byte == b'\n').count() as u64;
        // Spreadsheets save their unused rows as delimiters alone.
        let is_unused = |byte: &u8| *byte == self.delimiter || byte.is_ascii_whitespace();
        if !self.written.iter().all(is_unused) {
            self.take_row()?;
        }
        Ok(true)
    }

    fn take_row(&mut self) -> Result<(), String> {
        let cells =
            self.row.iter().map(|cell| str::from_utf8(cell).ok().filter(|it| !it.contains('\0')));
        let cells: Vec<_> = cells.collect::<Option<_>>().ok_or(
            "it is not UTF-8; convert the file, as with `iconv -f UTF-16 -t UTF-8` or `-f WINDOWS-1252`",
        )?;
        let Some((names, written)) = &self.header else {
            self.check_delimiter(&self.written, None)?;
            self.check_quotes()?;
            let (names, mut seen): (Vec<_>, _) =
                (cells.iter().map(|it| it.trim().to_owned()).collect(), HashSet::new());
            if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
                return Err(format!(
                    "two columns are called {name:?}; the first line must name each once"
                ));
            }
            self.header = Some((names, self.written.clone()));
            return Ok(());
        };
        let line = self.written.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.written);
        if names.len() > 1 && line.trim_ascii_end() == written.trim_ascii_end() {
            tracing::warn!("line {} of the CSV repeats the header, and is skipped", self.line);
            return Ok(());
        }
        if !self.has_rows {
            self.check_delimiter(written, Some(&self.written))?;
        }
        // As people type it. The parser takes a quote after the space for text.
        let mut later_names = written.split(|byte| *byte == self.delimiter).skip(1);
        let is_spaced = names.len() > 1 && later_names.all(|name| name.starts_with(b" "));
        if is_spaced && cells.iter().any(|cell| cell.starts_with(" \"")) {
            return Err("a space stands before a quote; remove it".into());
        }
        let advice = match self.line <= TRIAL_LINES {
            true => ". If a title stands above the header, remove it, as with `tail -n +2`",
            false => "",
        };
        self.check_quotes()?;
        if cells.len() != names.len() {
            return Err(format!(
                "it has {} fields, and the header has {}{advice}",
                cells.len(),
                names.len()
            ));
        }
        let mut members = Vec::new();
        for (column, (name, cell)) in (1..).zip(names.iter().zip(cells)) {
            let cell = cell.strip_prefix(' ').filter(|_| is_spaced && column > 1).unwrap_or(cell);
            match (name.is_empty(), cell.is_empty()) {
                (true, true) => {}
                (true, false) => {
                    return Err(format!(
                        "column {column} has a value, and no name in the header; name it{advice}"
                    ));
                }
                (false, _) => {
                    members.push(format!("{}:{}", serde_json::json!(name), serde_json::json!(cell)))
                }
            }
        }
        let skipped = self.line.saturating_sub(self.json_lines + 1);
        self.json.extend(std::iter::repeat_n(b'\n', skipped as usize));
        self.json.extend(format!("{{{}}}\n", members.join(",")).as_bytes());
        (self.json_lines, self.has_rows) = (self.json_lines + skipped + 1, true);
        Ok(())
    }

    /// Another delimiter is likely if the header has none of ours, or if it fits the first row too.
    fn check_delimiter(&self, header: &[u8], first_row: Option<&[u8]>) -> Result<(), String> {
        // Between quotes a delimiter is text, whichever one the file has.
        let count = |line: &[u8], delimiter: u8| {
            line.split(|byte| *byte == b'"')
                .step_by(2)
                .flatten()
                .filter(|byte| **byte == delimiter)
                .count()
        };
        if header.len() <= 7 && header.starts_with(b"sep=") {
            return Err("it names the delimiter for a spreadsheet; remove it, as with `tail -n +2`, and give --delimiter".into());
        }
        let is_likely = |&&other: &&u8| {
            let found = count(header, other);
            let fits =
                || !self.is_chosen && first_row.is_some_and(|row| count(row, other) == found);
            other != self.delimiter && found > 0 && (count(header, self.delimiter) == 0 || fits())
        };
        let Some(&other) = DELIMITERS.iter().find(is_likely) else { return Ok(()) };
        let other = if other == b'\t' { "tab".to_owned() } else { format!("'{}'", other as char) };
        Err(format!(
            "the file seems to have another delimiter; add --delimiter {other}. If the first line is a title, \
             remove it, and if that is part of a column's name, quote the name"
        ))
    }

    fn check_quotes(&self) -> Result<(), &'static str> {
        let rest = self.row.iter().try_fold(&self.written[..], |rest, cell| {
            let rest = match rest.strip_prefix(b"\"") {
                None => rest.strip_prefix(cell)?,
                Some(rest) => {
                    let escaped =
                        cell.split(|byte| *byte == b'"').collect::<Vec<_>>().join(&b"\"\""[..]);
                    rest.strip_prefix(&*escaped)?.strip_prefix(b"\"")?
                }
            };
            Some(rest.get(1..).unwrap_or_default())
        });
        rest.map(drop)
            .ok_or("a quote is not closed, or text follows it; within quotes, write a quote as two")
    }
}

impl<R: Read> Read for CsvRows<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // It waits for the input only while it has nothing to give.
        while self.failure.is_none()
            && (self.json.is_empty()
                || self.json.len() < PIECE_BYTES
                    && self.reader.get_ref().unchecked.iter().skip(1).any(|byte| *byte == b'\n'))
        {
            match self.convert_row() {
                Ok(true) => {}
                Ok(false) => break,
                Err(problem) => {
                    let mut words = format!("line {} of the CSV: {problem}", self.line);
                    if !self.has_given && self.line <= TRIAL_LINES {
                        self.json.clear();
                        words += ". No row has been sent";
                    }
                    self.failure = Some(io::Error::other(words));
                }
            }
        }
        self.has_given = true;
        match self.failure.take_if(|_| self.json.is_empty()) {
            Some(failure) => Err(failure),
            None => self.json.read(buffer),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn convert(csv: impl AsRef<[u8]>, delimiter: Option<u8>) -> (String, String) {
        let mut json = Vec::new();
        let error = CsvRows::new(csv.as_ref(), delimiter, 1000).read_to_end(&mut json).err();
        (String::from_utf8(json).unwrap(), error.map(|it| it.to_string()).unwrap_or_default())
    }

    #[test]
    fn a_row_keeps_its_line() {
        let (json, error) =
            convert("\u{feff}\"id\", note,\r\n007,\"a\r\nb\",\r\n\r\n,,\r\n8,5\" pipe,", None);
        let expected =
            ["", r#"{"id":"007","note":"a\r\nb"}"#, "", "", "", r#"{"id":"8","note":"5\" pipe"}"#];
        assert_eq!((json.lines().collect::<Vec<_>>(), &*error), (expected.to_vec(), ""));
    }

    #[test]
    fn what_could_be_misread_gets_a_message_and_no_row() {
        let endless = format!("a,b\n1,\"{}", "x\n".repeat(100_000));
        for (csv, words) in [
            (&b"a;b\n1;2\n"[..], "--delimiter ';'"),
            (b"\"a\";\"b\"\n\"1\";\"2\"\n", "--delimiter ';'"),
            (b"a\tb\n1\t2\n", "--delimiter tab"),
            (b"item;price, net\ntea;1,5\n", "--delimiter ';'"),
            (b"sep=;\na;b\n1;2\n", "give --delimiter"),
            (
                b"Sales\n\na,b\n1,2\n",
                "line 3 of the CSV: it has 2 fields, and the header has 1. If a title",
            ),
            (b"Sales,,\na,b,c\n1,2,3\n", "name it. If a title"),
            (b"From,us\nOn,Monday\n\na,b,c\n1,2,3\n", "No row has been sent"),
            (b"a, b\n1, \"x\"\n", "a space stands before a quote"),
            (b"a,a\n1,2\n", "two columns"),
            (b"a,b\n1,\"2\n3,4\n", "line 2 of the CSV: a quote is not closed"),
            (b"a,b\n1,\"big\" one\n", "text follows it"),
            (b"a,b\n1,th\xe9\n", "not UTF-8"),
            (b"\xff\xfea\0,\0b\0", "UTF-16"),
            (endless.as_bytes(), "longer than 1000 bytes"),
        ] {
            let (json, error) = convert(csv, None);
            assert!(json.is_empty() && error.contains(words), "{words}: {json}{error}");
        }
        let (joined, _) = convert("a, b\n1, 2\n\u{feff}a, b\n3,4", None);
        assert_eq!(joined.replace('\n', ""), r#"{"a":"1","b":"2"}{"a":"3","b":"4"}"#);
        assert!(convert("a,b\n1,2\n", Some(b';')).1.contains("--delimiter ','"));
        assert_eq!(convert("a;x,b\n1;2,3\n", Some(b',')).0.trim(), r#"{"a;x":"1;2","b":"3"}"#);
    }

    proptest! {
        #[test]
        fn any_cells_come_through(rows in vec(vec("x[a,;\"\r\né ]{0,4}", 2), 0..5), is_crlf in any::<bool>()) {
            let end = if is_crlf { csv::Terminator::CRLF } else { csv::Terminator::Any(b'\n') };
            let mut writer = csv::WriterBuilder::new().terminator(end).from_writer(Vec::new());
            writer.write_record(["a", "b"]).unwrap();
            rows.iter().for_each(|row| writer.write_record(row).unwrap());
            let (json, error) = convert(writer.into_inner().unwrap(), None);
            let read = serde_json::Deserializer::from_str(&json).into_iter::<serde_json::Value>();
            let expected = rows.iter().map(|row| serde_json::json!({"a": row[0], "b": row[1]}));
            prop_assert_eq!((read.map(Result::unwrap).collect::<Vec<_>>(), error), (expected.collect(), String::new()));
        }
    }
}
