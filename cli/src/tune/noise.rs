//! Tells a gain from noise.

/// No smaller gain is worth leaving a default for, however steady the runs were.
const LEAST_GAIN: f64 = 0.01;

/// One figure from each of several runs. More is better, and there is at least one.
#[derive(Clone, Debug)]
pub struct Runs(Vec<f64>);

impl FromIterator<f64> for Runs {
    fn from_iter<I: IntoIterator<Item = f64>>(figures: I) -> Self {
        let mut figures = Vec::from_iter(figures);
        figures.sort_unstable_by(f64::total_cmp);
        Self(figures)
    }
}

impl Runs {
    pub fn median(&self) -> f64 {
        self.0[(self.0.len() - 1) / 2].midpoint(self.0[self.0.len() / 2])
    }

    /// The range as a share of the median. Of five runs or more, the two extremes are left out.
    pub fn spread(&self) -> f64 {
        let skipped = usize::from(self.0.len() >= 5);
        (self.0[self.0.len() - 1 - skipped] - self.0[skipped]) / self.median()
    }
}

/// The best challenger whose gain over `incumbent` is larger than the spread of either.
pub fn winner<T>(incumbent: &Runs, challengers: impl Iterator<Item = (T, Runs)>) -> Option<T> {
    let clear = challengers.filter(|(_, runs)| {
        runs.median() / incumbent.median() - 1.0
            > runs.spread().max(incumbent.spread()).max(LEAST_GAIN)
    });
    clear.max_by(|a, b| a.1.median().total_cmp(&b.1.median())).map(|(it, _)| it)
}

pub fn geometric_mean(figures: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = figures.len() as f64;
    (figures.map(f64::ln).sum::<f64>() / count).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pick(incumbent: &[f64], challengers: &[&[f64]]) -> Option<usize> {
        let runs = |figures: &[f64]| Runs::from_iter(figures.iter().copied());
        winner(&runs(incumbent), challengers.iter().map(|it| runs(it)).enumerate())
    }

    #[test]
    fn a_gain_within_the_spread_leaves_the_default() {
        assert_eq!(pick(&[9.0, 10.0, 11.0], &[&[11.5, 11.5, 11.5]]), None);
        assert_eq!(pick(&[10.0, 10.0, 10.0], &[&[9.0, 12.0, 15.0], &[10.05, 10.05]]), None);
    }

    #[test]
    fn the_largest_clear_gain_wins() {
        assert_eq!(pick(&[10.0, 10.1], &[&[11.0, 11.1], &[12.0, 12.1], &[5.0, 25.0]]), Some(1));
    }

    #[test]
    fn one_outlier_in_five_hides_no_gain() {
        assert_eq!(pick(&[2.0, 10.0, 10.0, 10.1, 10.1], &[&[11.0; 5]]), Some(0));
    }
}
