//! Measurements of one thing, and how figures are written.

use std::time::Duration;

/// Kept in rising order.
#[derive(Clone, Debug, Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn push(&mut self, value: f64) {
        let place = self.0.partition_point(|&other| other < value);
        self.0.insert(place, value);
    }

    /// Adds a time, in milliseconds.
    pub fn push_time(&mut self, time: Duration) {
        self.push(time.as_secs_f64() * 1000.0);
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn median(&self) -> f64 {
        self.0[(self.len() - 1) / 2].midpoint(self.0[self.len() / 2])
    }

    /// By nearest rank, so of fewer than 100 samples it is the largest.
    pub fn p99(&self) -> f64 {
        self.0[(self.len() * 99).div_ceil(100) - 1]
    }

    /// The median, then the 99th percentile in brackets.
    pub fn summary(&self) -> String {
        match self.0[..] {
            [] => "none".to_owned(),
            [only] => figure(only),
            _ => format!("{} ({})", figure(self.median()), figure(self.p99())),
        }
    }
}

/// At least three significant digits, and commas between thousands.
pub fn figure(value: f64) -> String {
    match value {
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        _ => grouped(value.round() as u64),
    }
}

pub fn grouped(count: impl Into<u64>) -> String {
    match count.into() {
        count @ ..1000 => count.to_string(),
        count => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn falling_from(top: u16) -> Samples {
        let mut samples = Samples::default();
        (1..=top).rev().for_each(|n| samples.push(n.into()));
        samples
    }

    #[test]
    fn a_summary_has_the_median_and_the_nearest_rank() {
        assert_eq!(falling_from(1).summary(), "1.00");
        assert_eq!(falling_from(5).summary(), "3.00 (5.00)");
        assert_eq!(falling_from(100).summary(), "50.5 (99.0)");
        assert_eq!(falling_from(2021).summary(), "1,011 (2,001)");
    }
}
