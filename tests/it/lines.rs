//! Input as people save, type and pipe it, through the real command.

use std::io::{BufRead, BufReader, Write};

use rustix::process::Signal;

use crate::support::{Finished, Run, example, numbered_lines, sea};

fn consume(url: &str, input: impl AsRef<[u8]>) -> Finished {
    sea(&["consume", url]).output_for(input)
}

#[test]
fn saved_files_read_like_clean_input() {
    for (url, a, b) in [
        ("stdio:///s?format=raw", "a", "b"),
        ("stdio:///s", "[s] a", "b"),
        ("stdio:///s?format=json", r#"{"payload":"a"}"#, r#" {"payload": "b"} "#),
    ] {
        for input in [
            format!("{a}\n{b}\n"),
            format!("{a}\r\n{b}\r\n"),
            format!("\u{feff}{a}\n{b}"),
            format!("\n\r\n{a}\n\n{b}\n\n"),
        ] {
            assert_eq!(consume(url, &input).text(), "a\nb\n", "{input:?}");
        }
        assert_eq!(consume(url, "").text(), "");
    }
    assert_eq!(consume("stdio:///s?blank=keep", "a\n\r\nb\n").text(), "a\n\nb\n");
}

#[test]
fn spaces_and_other_bytes_arrive_unchanged() {
    let input =
        b"\xff\xfe caf\xe9\n  padded\t \n \n[1,2,3]\n[1]\n[Sun Dec 04 04:47:44 2005] [notice] ok\n";
    assert_eq!(consume("stdio:///s", input).bytes(), input);
    let as_log = sea(&["produce", "stdio:///s"]).output_for(input).bytes();
    assert_eq!(consume("stdio:///s", as_log).bytes(), input);
}

#[test]
fn carriage_returns_alone_are_warned_of() {
    let finished = consume("stdio:///s", "a\rb\r");
    assert!(finished.stderr.contains("carriage returns"));
    assert_eq!(finished.text(), "a\rb\n");
}

#[test]
fn utf16_is_refused_by_name() {
    let input: Vec<_> = "\u{feff}a\r\nb\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(consume("stdio:///s", input).failed_with("UTF-16").stdout, b"");
}

#[test]
fn a_line_for_another_stream_is_skipped_with_a_warning() {
    let finished = consume("stdio:///s", "[INFO] started\n[INFO] again\nfor all\n");
    assert_eq!(finished.stderr.matches("format=raw").count(), 1, "{}", finished.stderr);
    assert_eq!(finished.text(), "for all\n");
    assert_eq!(consume("stdio:///INFO", "[INFO] started\n").text(), "started\n");
}

#[test]
fn a_name_longer_than_any_streams_is_not_taken_for_one() {
    let long = "s".repeat(1025);
    let line = format!("[{long}] text\n");
    assert_eq!(consume("stdio:///s?any_stream=true", &line).text(), line);
    consume("stdio:///s?format=json", format!("{{\"stream\":\"{long}\",\"payload\":1}}\n"))
        .failed_with("\"stream\" must be a name");
}

#[test]
fn a_bad_line_is_an_error_with_its_number_after_the_lines_before() {
    let json =
        consume("stdio:///s?format=json", "{\"payload\":\"a\"}\n\n{oops\n{\"payload\":\"b\"}\n");
    assert_eq!(json.failed_with("line 3").stdout, b"a\n");
    let long = consume("stdio:///s?max_line=4", "1234\r\n12345\n");
    assert_eq!(long.failed_with("line 2").failed_with("max_line").stdout, b"1234\n");
}

#[test]
fn a_line_without_its_key_is_named_with_what_it_lacks() {
    let produce = |flags: &[&str], input: &str| {
        sea(&["produce", "stdio:///s?format=raw"]).args(flags).output_for(input)
    };
    for blank in ["skip", "keep"] {
        let refused = produce(&["-K", ":", "--blank", blank], "a:1\n\n \r\nb\n");
        assert_eq!(refused.failed_with("input line 4: it lacks the key separator").stdout, b"1\n");
    }
    let json = "\n{\"sequence\":70,\"payload\":{\"id\":1}}\n \n{\"payload\":{\"id\":null}}\n";
    let refused = produce(&["--format", "json", "--key-field", "id"], json);
    assert_eq!(refused.failed_with("line 4: the key field \"id\" is null").stdout, b"{\"id\":1}\n");
    for field in ["id", "user.name"] {
        produce(&["--key-field", field], "{\"user\":{\"id\":7}}\n")
            .failed_with(&format!("has no field {field:?}"));
    }
}

#[test]
fn pretty_printed_json_and_csv_are_told_that_one_record_a_line_is_wanted() {
    let typed = |input: &str| {
        let urls = ["--input", "stdio:///a", "--output", "stdio:///b"];
        let mut orders = example("dead_letters", &urls);
        orders.args(["--dead-letters", "stdio:///c?format=json"]).output_for(input).text()
    };
    for input in [
        "{\n  \"item\": \"tea\"\n}\n",
        "[\n  {\"item\": \"tea\"}\n]\n",
        "item,quantity\ntea,2\n",
        "2,tea\n",
    ] {
        for flags in [["--format", "json"], ["--key-field", "item"]] {
            let refused = sea(&["produce", "stdio:///s"]).args(flags).output_for(input);
            refused.failed_with("line 1").failed_with("one record a line").failed_with("jq -c");
        }
        assert!(typed(input).lines().next().unwrap().contains("one record a line"), "{input}");
    }
    let of_another_type = typed("{\"item\":7}\n");
    assert!(of_another_type.contains("does not decode") && !of_another_type.contains("a line"));
}

#[test]
fn an_endless_line_is_refused_without_being_buffered() {
    let mut process = sea(&["produce", "stdio:///s?format=raw"]).start();
    let mut stdin = process.take_stdin();
    stdin.write_all(b"first\n").unwrap();
    let accepted = (0..1000).take_while(|_| stdin.write_all(&[b'x'; 1 << 20]).is_ok()).count();
    assert!((16..1000).contains(&accepted));
    assert_eq!(process.finish().failed_with("line 2").stdout, b"first\n");
}

#[test]
fn a_lone_message_is_written_at_once() {
    let mut process = sea(&["relay", "stdio:///a", "stdio:///b"]).start();
    for number in 0..3 {
        process.write("hello\n");
        assert!(process.line().ends_with(&format!(" | b | {number} | 0] hello")));
    }
}

#[test]
fn a_closed_pipe_ends_the_command_quietly_whether_it_is_busy_or_idle() {
    let commands: [&[&str]; 3] = [
        &["consume", "stdio:///a"],
        &["produce", "stdio:///b"],
        &["relay", "stdio:///a", "stdio:///b"],
    ];
    for arguments in commands {
        for lines in [1, 10_000_000] {
            let mut process = sea(arguments).start();
            let mut stdin = process.take_stdin();
            let feeder = std::thread::spawn(move || {
                ((0..lines).try_for_each(|_| stdin.write_all(b"y\n")), stdin)
            });
            BufReader::new(process.take_stdout()).read_line(&mut String::new()).unwrap();
            let finished = process.finish();
            assert_eq!((finished.code, finished.stderr.as_str()), (Some(0), ""), "{arguments:?}");
            drop(feeder.join());
        }
    }
}

#[test]
fn a_signal_flushes_what_was_taken_from_stdin() {
    for signal in [Signal::INT, Signal::TERM] {
        let mut process = sea(&["produce", "stdio:///s?format=raw"]).start();
        let mut stdout = BufReader::new(process.take_stdout());
        // More than the output pipe holds, so that most of it is inside the command at the signal.
        let input = numbered_lines(0..100_000);
        process.write(&input);
        let stdin = process.take_stdin();
        crate::support::wait_until(|| rustix::io::ioctl_fionread(&stdin).unwrap() == 0);
        process.signal(signal);
        let mut output = String::new();
        std::io::Read::read_to_string(&mut stdout, &mut output).unwrap();
        assert_eq!(process.finish().code, Some(0));
        // Only a read that was under way at the signal may be left out.
        assert!(
            input.starts_with(&output) && output.len() + 65_536 + 8 >= input.len(),
            "{} bytes",
            output.len()
        );
    }
}

#[test]
fn from_and_until_filter_by_the_header() {
    let input = "[2022-01-01T00:00:00 | s | 1] a\n[2022-01-02T00:00:00 | s | 2] b\n[2022-01-03T00:00:00 | s | 3] c\n";
    assert_eq!(consume("stdio:///s?from=2&until=2022-01-03", input).text(), "b\n");
    assert_eq!(
        consume("stdio:///s?group=g&until=end&lease=5s&ack=auto", input).text(),
        "a\nb\nc\n"
    );
}
