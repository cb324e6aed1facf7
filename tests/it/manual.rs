//! Runs the manual's `console` blocks, each in an empty directory.

use std::{path::Path, process::Command};

use crate::support::*;

#[test]
fn the_shell_examples_print_what_they_show() {
    let command = sea(&[]);
    let programs = Path::new(command.get_program()).parent().unwrap();
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let pages =
        std::fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());

    let mut blocks = 0;
    for page in pages.chain([repository().join("README.md")]) {
        for block in std::fs::read_to_string(&page).unwrap().split("```console\n").skip(1) {
            let lines = block.lines().take_while(|line| *line != "```");
            let (commands, shown): (Vec<_>, Vec<_>) =
                lines.partition(|line| line.starts_with("$ "));
            let script: Vec<_> = commands.iter().map(|line| &line[2..]).collect();
            let (directory, mut shell) = (tempfile::tempdir().unwrap(), Command::new("bash"));
            shell
                .args(["-eo", "pipefail", "-c", &script.join("\n")])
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
