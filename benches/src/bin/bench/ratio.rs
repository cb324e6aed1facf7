//! The ratio of two programs' figures, from runs that are paired in time.

/// A geometric mean, and the factor either way that gives its 95% confidence interval.
#[derive(Clone, Copy)]
pub(crate) struct Estimate {
    pub(crate) value: f64,
    /// Infinite for a single pair.
    pub(crate) margin: f64,
    pub(crate) pairs: usize,
}

impl Estimate {
    /// The machine's speed drifts, and the drift cancels within a pair.
    pub(crate) fn of(ours: &[f64], baseline: &[f64]) -> Option<Self> {
        let logarithms = Vec::from_iter(ours.iter().zip(baseline).map(|(a, b)| (a / b).ln()));
        let (pairs, count) = (logarithms.len(), logarithms.len() as f64);
        let mean = logarithms.iter().sum::<f64>() / count;
        let variance = logarithms.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
        let margin = match pairs {
            0 => return None,
            1 => f64::INFINITY,
            _ => (student(pairs - 1) * (variance / count).sqrt()).exp(),
        };
        Some(Self { value: mean.exp(), margin, pairs })
    }

    pub(crate) fn interval(self) -> (f64, f64) {
        (self.value / self.margin, self.value * self.margin)
    }
}

/// The 97.5th percentile of Student's t: from a table, and then by its series, to within 0.1%.
fn student(freedom: usize) -> f64 {
    let inverse = 1.0 / freedom as f64;
    let series =
        [1.59, 2.556, 2.822, 2.372, 1.96].iter().fold(0.0, |sum, term| sum * inverse + term);
    [12.706, 4.303, 3.182].get(freedom - 1).copied().unwrap_or(series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_interval_is_student_s_on_the_logarithms() {
        let estimate =
            Estimate::of(&[2.0, 8.0, 12.0, 16.0, 80.0], &[2.0, 4.0, 3.0, 2.0, 5.0]).unwrap();
        // The ratios are 2 to the powers 0 to 4, whose standard error is the root of a half.
        let (low, high) = estimate.interval();
        assert!((estimate.value - 4.0).abs() < 1e-9);
        assert!((low.log2() - 0.037).abs() < 0.002 && (high.log2() - 3.963).abs() < 0.002);
    }
}
