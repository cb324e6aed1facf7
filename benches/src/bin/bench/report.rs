//! Medians, tables and the chart.

use std::fmt::Write;

use anyhow::{Context, Result};

use crate::{
    measure::Measured,
    plan::{Suite, Work},
};

pub(crate) const RUNS_HEADER: &str = "| Work | Payload | Program | Median | Spread | CPU per message | Peak memory |\n|---|---|---|--:|--:|--:|--:|";

pub(crate) struct Ratio {
    suite: String,
    payload: String,
    programs: [&'static str; 2],
    value: f64,
    target: f64,
    is_lower_better: bool,
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values
}

/// Prints a row for each program that ran.
pub(crate) fn summarise(
    suite: &Suite,
    payload: &str,
    count: usize,
    runs: &[Vec<Measured>],
) -> Result<Vec<Ratio>> {
    let mut medians = Vec::new();
    for ((program, _), runs) in suite.programs.iter().zip(runs) {
        let figure = |run: &Measured| match suite.work {
            Work::Figure(_) => run.printed.trim().parse().context("the program printed no figure"),
            _ => Ok(count as f64 / run.seconds),
        };
        let figures = sorted(runs.iter().map(figure).collect::<Result<Vec<_>>>()?.into_iter());
        medians.push(figures.get(runs.len() / 2).copied());
        let Some(&median) = figures.get(runs.len() / 2) else { continue };
        let middle = |of: fn(&Measured) -> f64| sorted(runs.iter().map(of))[runs.len() / 2];
        let (shown, cpu) = match suite.work {
            Work::Figure(unit) => {
                (format!("{median:.*} {unit}", if median < 10.0 { 2 } else { 0 }), String::new())
            }
            _ => (
                match runs[0].with_start_up {
                    Some(_) => {
                        let whole =
                            count as f64 / middle(|run| run.with_start_up.unwrap_or(run.seconds));
                        format!("{:.0}k/s ({:.0}k/s with start-up)", median / 1e3, whole / 1e3)
                    }
                    None => format!("{:.0}k/s", median / 1e3),
                },
                format!("{:.2} µs", middle(|run| run.cpu_seconds) * 1e6 / count as f64),
            ),
        };
        let (spread, peak) = (
            50.0 * (figures[runs.len() - 1] - figures[0]) / median,
            middle(|run| run.peak_mebibytes),
        );
        println!(
            "| {} | {payload} | {program} | {shown} | ±{spread:.0}% | {cpu} | {peak:.0} MiB |",
            suite.name
        );
    }
    let ratio = |&(ours, baseline, target): &(usize, usize, f64)| {
        Some(Ratio {
            suite: suite.name.clone(),
            payload: payload.to_owned(),
            programs: [ours, baseline].map(|place| suite.programs[place].0),
            value: medians[ours]? / medians[baseline]?,
            target,
            is_lower_better: matches!(suite.work, Work::Figure(_)),
        })
    };
    Ok(suite.ratios.iter().filter_map(ratio).collect())
}

impl Ratio {
    fn is_met(&self) -> bool {
        if self.is_lower_better { self.value <= self.target } else { self.value >= self.target }
    }

    fn is_like(&self, other: &Self) -> bool {
        (&self.suite, self.programs) == (&other.suite, other.programs)
    }
}

/// The first ratio of each kind, which is that of the first payload.
fn kinds(ratios: &[Ratio]) -> impl Iterator<Item = &Ratio> {
    let is_first = |&(place, ratio): &(usize, &Ratio)| {
        !ratios[..place].iter().any(|other| other.is_like(ratio))
    };
    ratios.iter().enumerate().filter(is_first).map(|(_, ratio)| ratio)
}

pub(crate) fn print_ratios(ratios: &[Ratio], payloads: &[String]) {
    println!(
        "\n| Work | Program | Baseline | Target | {} |\n|---|---|---|--:|{}",
        payloads.join(" | "),
        "--:|".repeat(payloads.len())
    );
    for kind in kinds(ratios) {
        let cell = |payload: &String| {
            let ratio =
                ratios.iter().find(|ratio| ratio.is_like(kind) && ratio.payload == *payload);
            ratio.map_or(String::new(), |ratio| format!("{:.2}×", ratio.value))
        };
        let (cells, bound) = (
            payloads.iter().map(cell).collect::<Vec<_>>(),
            if kind.is_lower_better { "≤ " } else { "" },
        );
        println!(
            "| {} | {} | {bound}{}× | {} |",
            kind.suite,
            kind.programs.join(" | "),
            kind.target,
            cells.join(" | ")
        );
    }
    let logarithms: Vec<_> =
        ratios.iter().filter(|it| it.suite.contains("nexmark")).map(|it| it.value.ln()).collect();
    if !logarithms.is_empty() {
        let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
        println!("\nThe geometric mean over {} Nexmark queries is {mean:.2}×.", logarithms.len());
    }
}

/// A bar for each ratio of throughputs, with a tick at its target.
pub(crate) fn chart(ratios: &[Ratio]) -> Result<String> {
    const LEFT: f64 = 340.0;
    let bars: Vec<_> = kinds(ratios).filter(|ratio| !ratio.is_lower_better).collect();
    let (height, longest) =
        (60 + 24 * bars.len(), bars.iter().map(|bar| bar.value).fold(1.5, f64::max));
    let x = |ratio: f64| (LEFT + 380.0 * ratio / longest).round();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="22" font-weight="bold">Throughput as a multiple of the baseline's. The tick is the target, and the dotted line is 1×.</text>
"##
    );
    for (bar, y) in bars.iter().zip((40..).step_by(24)) {
        let ([ours, baseline], colour) =
            (bar.programs, if bar.is_met() { "#3b7dbd" } else { "#d9893b" });
        writeln!(
            svg,
            r#"<text x="{}" y="{}" text-anchor="end">{}: {ours} / {baseline}</text>"#,
            LEFT - 8.0,
            y + 13,
            bar.suite
        )?;
        writeln!(
            svg,
            r#"<rect x="{LEFT}" y="{y}" width="{}" height="17" fill="{colour}"/>"#,
            x(bar.value) - LEFT
        )?;
        writeln!(
            svg,
            r#"<path d="M{} {}v21" stroke="black" stroke-width="2"/>"#,
            x(bar.target),
            y - 2
        )?;
        writeln!(
            svg,
            r#"<text x="770" y="{}" text-anchor="end">{:.2}×</text>"#,
            y + 13,
            bar.value
        )?;
    }
    writeln!(
        svg,
        r#"<path d="M{} 34V{}" stroke="gray" stroke-dasharray="2"/></svg>"#,
        x(1.0),
        height - 16
    )?;
    Ok(svg)
}
