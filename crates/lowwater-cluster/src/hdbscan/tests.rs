//! Points on a line, with results worked out by hand.

use super::*;

fn fit(line: &[f64], k: usize, settings: Settings) -> Result<Clustering, Error> {
    hdbscan(line, 1, &settings, &Options { k, ..Options::default() })
}

fn of_three() -> Settings {
    Settings { min_cluster_size: 3, ..Settings::default() }
}

#[test]
fn equal_edges_make_one_split() {
    let found = fit(&[0.0, 1.0, 2.0, 6.0, 7.0, 8.0, 12.0, 13.0, 14.0], 1, of_three()).unwrap();
    let third =
        Cluster { parent: Some(0), birth: 4.0, death: 1.0, size: 3, last_size: 3, stability: 2.25 };
    assert_eq!(found.condensed.clusters[1..], [third; 3]);
    assert_eq!(found.labels, [0, 0, 0, 1, 1, 1, 2, 2, 2]);
}

#[test]
fn settings_choose_a_level() {
    // A gap of 1.25 is too narrow for the parts to be more stable than their whole.
    let line = [0.0, 1.0, 2.0, 3.25, 4.25, 5.25, 100.0, 101.0, 102.0];
    let sizes = |settings| fit(&line, 2, settings).unwrap().sizes();
    let leaves = Settings { selection: Selection::Leaf, ..of_three() };
    assert_eq!(sizes(of_three()), [6, 3]);
    assert_eq!(sizes(Settings { max_cluster_size: Some(5), ..of_three() }), [3, 3, 3]);
    assert_eq!(sizes(leaves), [3, 3, 3]);
    assert_eq!(sizes(Settings { epsilon: 2.0, ..leaves }), [6, 3]);
    assert_eq!(sizes(Settings { epsilon: 200.0, allow_single_cluster: true, ..leaves }), [9]);
}

#[test]
fn scores_and_centres_follow_density() {
    let line = [0.0, 1.0, 2.0, 6.0, f64::INFINITY, 100.0, 101.0, 102.0];
    let found = fit(&line, 1, of_three()).unwrap();
    assert_eq!(found.labels, [0, 0, 0, 0, INFINITE, 1, 1, 1]);
    assert_eq!(found.probabilities, [1.0, 1.0, 1.0, 0.25, 0.0, 1.0, 1.0, 1.0]);
    assert_eq!(found.outlier_scores, [0.0, 0.0, 0.0, 0.75, 1.0, 0.0, 0.0, 0.0]);
    let members = Members::new(&line, 1, &found);
    assert!((members.centroids()[0] - 4.5 / 3.25).abs() < 1e-15);
    assert_eq!(members.medoids(None).unwrap(), [1.0, 101.0]);
}

#[test]
fn errors_count_the_rows_that_are_not_finite() {
    let error = |line: &[f64], k| fit(line, k, of_three()).unwrap_err();
    assert_eq!(error(&[f64::NAN, f64::MIN, f64::MAX], 1), Error::TooFar([1, 2]));
    assert_eq!(error(&[f64::NAN, 0.0, 1.0, 1e308], 1), Error::TooLarge { row: 3, value: 1e308 });
    assert_eq!(error(&[f64::NAN, 0.0, 1.0], 3), Error::FewFinite { k: 3, points: 2 });
}
