//! What the command does for a person at a terminal, which `script` provides.

use std::process::Command;

use rustix::process::Signal;

use crate::support::*;

/// What a shell line shows on its terminal. `sea` in it is the command.
fn on_screen(line: &str) -> String {
    let line = line.replace("sea ", &format!("'{}' ", sea(&[]).get_program().display()));
    let mut script = Command::new("script");
    script
        .args(["-qec", &format!("stty cols 100 rows 30; {line}"), "/dev/null"])
        .env("TERM", "xterm");
    let mut session = script.start();
    // Closing its stdin would type Ctrl-D.
    let _keyboard = session.take_stdin();
    session.finish().text()
}

#[test]
fn control_characters_are_escaped_on_a_terminal_and_nowhere_else() {
    let url = fresh_url(&sqlite_url());
    sea(&["produce", &url]).output_for("a\x1b[2Jb\u{9b}\n").text();
    for command in [
        format!("consume {url}"),
        format!("consume {url} --format log"),
        format!("relay {url} stdio:///out"),
    ] {
        let shown = on_screen(&format!("sea {command} --until end 2> /dev/null"));
        assert!(shown.ends_with("a\\x1b[2Jb\\u{9b}\r\n"), "{shown:?}");
    }
    assert_eq!(
        sea(&["consume", &url, "--until", "end"]).output_for("").text(),
        "a\x1b[2Jb\u{9b}\n"
    );
}

#[test]
fn finite_work_shows_its_progress_on_a_terminal_and_nowhere_else() {
    let (url, file) = (fresh_url(&redis_url()), sqlite_path());
    std::fs::write(&file, numbered_lines(1000..3048)).unwrap();
    for (command, total) in [
        (format!("produce {url} < {file}"), "/10.00 KiB, "),
        (format!("consume {url} --group g --count 48 > /dev/null"), "/48 messages, "),
        (format!("consume {url} -g g -e > /dev/null"), "/2,000 messages, "),
        (format!("relay {url} {} --until end", fresh_url(&sqlite_url())), "/2,048 messages, "),
    ] {
        let shown = on_screen(&format!("sea {command}"));
        assert!(
            shown.contains(total) && shown.contains("/s, ") && shown.contains(" left"),
            "{shown:?}"
        );
    }
    assert!(!on_screen(&format!("sea consume {url} --until end")).contains("left"));
    assert_eq!(sea(&["consume", &url, "--until", "end"]).output_for("").stderr, "");
}

#[test]
fn a_watched_group_shows_its_lag_as_it_changes() {
    let url = fresh_url(&sqlite_url());
    sea(&["produce", &url]).output_for(numbered_lines(0..5)).text();
    sea(&["group", "reset", &url, "g", "--to", "earliest"]).output_for("").text();
    let mut watcher = sea(&["group", "describe", &url, "g", "--watch", "--json"]).start();
    assert!(watcher.line().contains(r#""lag":5"#));
    sea(&["consume", &url, "-g", "g", "-n", "2"]).output_for("").text();
    wait_until(|| watcher.line().contains(r#""lag":3"#));
    watcher.signal(Signal::INT);
    assert_eq!(watcher.finish().code, Some(0));
}

#[test]
fn bash_completes_commands_and_flags() {
    let script = sea(&["completions", "bash"]).output_for("").text();
    let ask = r#"
        COMP_WORDS=(sea-streamer consume --un) COMP_CWORD=2
        $(complete -p sea-streamer | grep -o '_sea[a-z_-]*') sea-streamer --un consume
        echo "${COMPREPLY[@]}""#;
    assert_eq!(Command::new("bash").output_for(script + ask).text(), "--until\n");
}

#[test]
fn a_key_may_stand_before_a_separator() {
    let mut produce = sea(&["produce", "stdio:///s", "--key-separator", "::"]);
    let finished =
        produce.output_for("table-7::tea::hot\n  \nwater\n").failed_with("lacks the key separator");
    assert!(finished.stdout.ends_with(b" | key=table-7] tea::hot\n"));
}
