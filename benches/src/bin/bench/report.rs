//! Medians, tables and the chart.

use std::fmt::Write;

use anyhow::{Context, Result};

use crate::{
    measure::Measured,
    plan::{Suite, Work},
    ratio::Estimate,
};

pub(crate) const RUNS_HEADER: &str = "| Work | Payload | Program | Median | Spread | CPU per message | Peak memory |\n|---|---|---|--:|--:|--:|--:|";

pub(crate) struct Ratio {
    suite: String,
    payload: String,
    programs: [&'static str; 2],
    estimate: Estimate,
    /// Of each program, in microseconds for a message.
    cpu: [f64; 2],
    target: f64,
    is_lower_better: bool,
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn units(suite: &Suite) -> &'static [&'static str] {
    if let Work::Figure(units) = suite.work { units } else { &["/s"] }
}

/// Each run's figure in the unit that has this place.
fn figures(suite: &Suite, count: usize, runs: &[Measured], unit: usize) -> Result<Vec<f64>> {
    let figure = |run: &Measured| match suite.work {
        Work::Figure(_) => {
            let printed = run.printed.split_whitespace().nth(unit);
            printed.and_then(|it| it.parse().ok()).context("the program printed no figure")
        }
        _ => Ok(count as f64 / run.seconds),
    };
    runs.iter().map(figure).collect()
}

fn cpu(runs: &[Measured], count: usize) -> f64 {
    median(runs.iter().map(|run| run.cpu_seconds)) * 1e6 / count as f64
}

fn ratios(
    suite: &Suite,
    payload: &str,
    count: usize,
    runs: &[Vec<Measured>],
) -> Result<Vec<Ratio>> {
    let mut ratios = Vec::new();
    for (place, unit) in units(suite).iter().enumerate() {
        for &(ours, baseline, target) in &suite.ratios {
            let of = |program: usize| figures(suite, count, &runs[program], place);
            ratios.extend(Estimate::of(&of(ours)?, &of(baseline)?).map(|estimate| Ratio {
                suite: match units(suite).len() {
                    1 => suite.name.clone(),
                    _ => format!("{}, {unit}", suite.name),
                },
                payload: payload.to_owned(),
                programs: [ours, baseline].map(|it| suite.programs[it].0),
                estimate,
                cpu: [ours, baseline].map(|it| cpu(&runs[it], count)),
                target,
                is_lower_better: matches!(suite.work, Work::Figure(_)),
            }));
        }
    }
    Ok(ratios)
}

pub(crate) fn estimates(
    suite: &Suite,
    count: usize,
    runs: &[Vec<Measured>],
) -> Result<Vec<Estimate>> {
    Ok(ratios(suite, "", count, runs)?.iter().map(|ratio| ratio.estimate).collect())
}

/// Prints a row for each program that ran.
pub(crate) fn summarise(
    suite: &Suite,
    payload: &str,
    count: usize,
    all_runs: &[Vec<Measured>],
) -> Result<Vec<Ratio>> {
    for ((program, _), runs) in
        suite.programs.iter().zip(all_runs).filter(|(_, runs)| !runs.is_empty())
    {
        for (place, unit) in units(suite).iter().enumerate() {
            let figures = figures(suite, count, runs, place)?;
            let middle = median(figures.iter().copied());
            let (mut shown, cpu) = match suite.work {
                Work::Figure(_) => (
                    format!("{middle:.*} {unit}", if middle < 10.0 { 2 } else { 0 }),
                    String::new(),
                ),
                _ => (format!("{:.0}k/s", middle / 1e3), format!("{:.2} µs", cpu(runs, count))),
            };
            if runs[0].with_start_up.is_some() {
                let seconds = median(runs.iter().filter_map(|run| run.with_start_up));
                write!(shown, " ({:.0}k/s with start-up)", count as f64 / seconds / 1e3)?;
            }
            let range = figures.iter().fold(middle, |a, b| a.max(*b))
                - figures.iter().fold(middle, |a, b| a.min(*b));
            println!(
                "| {} | {payload} | {program} | {shown} | ±{:.0}% | {cpu} | {:.0} MiB |",
                suite.name,
                50.0 * range / middle,
                median(runs.iter().map(|run| run.peak_mebibytes))
            );
        }
    }
    ratios(suite, payload, count, all_runs)
}

impl Ratio {
    fn verdict(&self) -> &'static str {
        let (low, high) = self.estimate.interval();
        match (low >= self.target, high <= self.target, self.is_lower_better) {
            (true, _, false) | (_, true, true) => "met",
            (false, false, _) => "undecided",
            _ => "missed",
        }
    }
}

pub(crate) fn print_ratios(ratios: &[Ratio]) {
    println!(
        "\n| Work | Payload | Program | Baseline | Ratio | 95% interval | Pairs | CPU per message | The baseline's | Target | Verdict |"
    );
    println!("|---|---|---|---|--:|--:|--:|--:|--:|--:|---|");
    for ratio in ratios {
        let Ratio { suite, payload, programs: [ours, baseline], estimate, target, .. } = ratio;
        let (Estimate { value, pairs, .. }, (low, high)) = (estimate, estimate.interval());
        let (bound, cpu) = match ratio.is_lower_better {
            true => ("≤ ", " | ".into()),
            false => ("", format!("{:.2} µs | {:.2} µs", ratio.cpu[0], ratio.cpu[1])),
        };
        println!(
            "| {suite} | {payload} | {ours} | {baseline} | {value:.2}× | {low:.2} to {high:.2} | {pairs} | {cpu} | {bound}{target}× | {} |",
            ratio.verdict()
        );
    }
    let logarithms: Vec<_> = ratios
        .iter()
        .filter(|it| it.suite.contains("nexmark"))
        .map(|it| it.estimate.value.ln())
        .collect();
    if !logarithms.is_empty() {
        let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
        println!("\nThe geometric mean over {} Nexmark queries is {mean:.2}×.", logarithms.len());
    }
}

/// A bar for each ratio of throughputs, with a tick at its target.
pub(crate) fn chart(ratios: &[Ratio]) -> Result<String> {
    const LEFT: f64 = 340.0;
    let bars: Vec<_> =
        ratios.iter().filter(|it| !it.is_lower_better && it.payload == ratios[0].payload).collect();
    let (height, longest) =
        (60 + 24 * bars.len(), bars.iter().map(|bar| bar.estimate.value).fold(1.5, f64::max));
    let x = |ratio: f64| (LEFT + 380.0 * ratio / longest).round();
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="#fff"/>
<text x="10" y="22" font-weight="bold">Throughput as a multiple of the baseline's. The tick is the target, and the dotted line is 1×.</text>
"##
    );
    for (bar, y) in bars.iter().zip((40..).step_by(24)) {
        let ([ours, baseline], colour) =
            (bar.programs, if bar.estimate.value >= bar.target { "#3b7dbd" } else { "#d9893b" });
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
            x(bar.estimate.value) - LEFT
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
            bar.estimate.value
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
