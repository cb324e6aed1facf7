//! `match=`: the names of streams, now or later.

use std::fmt;

use crate::{Error, Result, backend::OptionValue};

const LONGEST_PATTERN: usize = 4096;
/// Matching backtracks at each.
const MOST_STARS: usize = 16;

/// Globs with commas between them, any of which a name may match.
#[derive(Clone, Debug)]
pub struct Pattern(Vec<glob::Pattern>);

impl Pattern {
    /// Whether the whole of `stream` matches.
    pub fn matches(&self, stream: &str) -> bool {
        self.0.iter().any(|glob| glob.matches(stream))
    }
}

impl OptionValue for Pattern {
    fn parse(text: &str) -> Result<Self> {
        let wrong = |problem: &str| {
            Error::config(format!("{problem}; a pattern has *, ? and [a-z], as in sales.*,refunds"))
        };
        if text.len() > LONGEST_PATTERN {
            return Err(wrong("it is longer than 4,096 bytes"));
        } else if text.starts_with('^') || text.ends_with('$') || text.contains(['\\', '|']) {
            return Err(wrong("it looks like a regular expression"));
        }
        let glob = |part: &str| {
            // For files, two stars would cross folders, as one does here.
            let mut chars: Vec<_> = part.trim().replace("[^", "[!").chars().collect();
            chars.dedup_by(|a, b| *a == '*' && *b == '*');
            match chars.iter().filter(|c| **c == '*').count() {
                _ if chars.is_empty() => Err(wrong("it is empty")),
                0..=MOST_STARS => {
                    glob::Pattern::new(&String::from_iter(chars)).map_err(|cause| wrong(cause.msg))
                }
                _ => Err(wrong("it has more than 16 stars")),
            }
        };
        text.split(',').map(glob).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(glob::Pattern::as_str)).join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_a_glob_and_no_regular_expression() {
        let pattern = Pattern::parse("sales.**, log-[^a-z]?").unwrap();
        let names = ["sales.", "sales.eu/west", "log-1x", "salesman", "Sales.eu", "log-ax"];
        assert_eq!(
            names.map(|name| pattern.matches(name)),
            [true, true, true, false, false, false]
        );
        for wrong in ["", "a,", "^sales", r"sales\..*", "a|b", "[a", &"*a".repeat(17)] {
            assert!(Pattern::parse(wrong).unwrap_err().to_string().contains("as in sales.*"));
        }
    }
}
