//! Checks the manual against the code.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use sea_streamer::Capability;

use crate::support::*;

fn pages() -> impl Iterator<Item = PathBuf> {
    let docs =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    docs.filter(|path| path.extension().unwrap() == "md").chain([repository().join("README.md")])
}

#[test]
fn the_capability_tables_are_true() {
    let broker = sea_streamer_testkit::servers::Mosquitto::start("");
    for (page, url) in [
        ("mqtt", broker.url()),
        ("stdio", "stdio://".into()),
        ("sqlite", sqlite_url()),
        ("postgres", postgres_url()),
        ("redis", redis_url()),
        ("kafka", kafka_url()),
    ] {
        let text = std::fs::read_to_string(repository().join(format!("docs/{page}.md"))).unwrap();
        with(&url, async |fixture| {
            for &capability in Capability::ALL {
                let row =
                    text.lines().find(|row| row.starts_with(&format!("| `{capability:?}` |")));
                let expected =
                    if fixture.capabilities().has(capability) { "| yes |" } else { "| no |" };
                assert!(row.is_some_and(|row| row.ends_with(expected)), "{capability:?} in {page}");
            }
        });
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, section) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_section = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == section)
            };
            assert!(target.exists() && (section.is_empty() || has_section()), "{link} in {page:?}");
        }
    }
}

/// Runs each `console` block in an empty directory, and the tutorial's one after the other.
#[test]
fn the_shell_examples_print_what_they_show() {
    let command = sea(&[]);
    let programs = Path::new(command.get_program()).parent().unwrap();
    let path = format!("{0}:{0}/examples:{1}", programs.display(), std::env::var("PATH").unwrap());

    let mut blocks = 0;
    for page in pages() {
        let text = std::fs::read_to_string(&page).unwrap();
        let lines_of = |block| Vec::from_iter(str::lines(block).take_while(|line| *line != "```"));
        let mut sessions = Vec::from_iter(text.split("```console\n").skip(1).map(lines_of));
        if page.ends_with("tutorial.md") {
            sessions = vec![sessions.concat()];
        }
        for lines in sessions {
            let (commands, shown): (Vec<_>, Vec<_>) =
                lines.into_iter().partition(|line| line.starts_with("$ "));
            let script = Vec::from_iter(commands.iter().map(|line| &line[2..])).join("\n");
            // The tests share one Kafka.
            let script = match script.contains("$KAFKA_URL") {
                true => ["orders", "/tabs", "cafe"]
                    .iter()
                    .fold(script, |it, name| it.replace(name, &unique_name(name))),
                false => script,
            };
            let (directory, mut shell) = (tempfile::tempdir().unwrap(), Command::new("bash"));
            shell
                .args(["-eo", "pipefail", "-c", &script])
                .env("PATH", &path)
                .current_dir(&directory);
            assert_eq!(
                shell.output_for("").text().lines().collect::<Vec<_>>(),
                shown,
                "{}",
                page.display()
            );
            blocks += 1;
        }
    }
    assert!(blocks >= 3);
}
