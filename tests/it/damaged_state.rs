//! The `word_count` example, after its local copy of the state has been damaged.

use std::{fs, path::Path};

use crate::support::*;

const PAGE: usize = 4096;

/// Counts a word twice, applies `damage` to each page that holds it, and counts it once more.
fn counts_on_after(damage: impl Fn(&mut [u8], usize)) {
    let (server, disk) = (sqlite_url(), tempfile::tempdir().unwrap());
    let (lines, counts) = (format!("{server}/lines"), format!("{server}/counts"));
    let input = format!("{lines}?group=words&until=end&state_dir={}", disk.path().display());
    let count = |text: &str| {
        sea(&["produce", &lines]).output_for(text).text();
        let run = example("word_count", &["--input", &input, "--output", &counts]).output_for("");
        assert_eq!(run.code, Some(0), "{}", run.stderr);
        let output = sea(&["consume", &counts, "--until", "end"]).output_for("").text();
        (output.lines().last().unwrap().to_owned(), run.stderr)
    };
    assert_eq!(count("oolong oolong\n"), ("oolong 2".into(), String::new()));

    let only_entry = |path: &Path| fs::read_dir(path).unwrap().next().unwrap().unwrap().path();
    let file = only_entry(&only_entry(disk.path()));
    let mut bytes = fs::read(&file).unwrap();
    for page in bytes.chunks_mut(PAGE) {
        if let Some(place) = page.windows(6).position(|word| word == b"oolong") {
            damage(page, place);
        }
    }
    fs::write(&file, bytes).unwrap();

    let (last, log) = count("oolong\n");
    assert_eq!(last, "oolong 3");
    assert!(log.contains("is rebuilt, because it is damaged") && !log.contains("panic"), "{log}");
    assert_eq!(count("oolong\n"), ("oolong 4".into(), String::new()));
}

#[test]
fn a_flipped_bit_in_a_key_has_the_copy_rebuilt() {
    counts_on_after(|page, place| page[place] ^= 1);
}

#[test]
fn a_zeroed_page_has_the_copy_rebuilt() {
    counts_on_after(|page, _| page.fill(0));
}
