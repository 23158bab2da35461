//! Every way of searching, with every instruction set at hand, against Prim's algorithm.

use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use fearless_simd::{Level, dispatch};

use super::job::Search;
use super::*;
use crate::Distances;

pub const SHAPES: usize = 12;

pub fn coordinates(random: &mut Rng, shape: usize, count: usize, dimensions: usize) -> Vec<f64> {
    let table: Vec<f64> = (0..8 * dimensions).map(|_| random.f64()).collect();
    let mut all = Vec::new();
    for row in 0..count {
        let (group, along) = (random.usize(..8), random.f64());
        for axis in 0..dimensions {
            let centre = table[group * dimensions + axis];
            all.push(match shape {
                0 => random.f64(),
                1 => centre + random.f64() * 0.1_f64.powi(1 + group as i32),
                2 => centre,
                3 => f64::from(random.u8(..4)),
                4 => (row / 7_usize.pow(axis.min(8) as u32) % 7) as f64 * 0.1,
                5 => along * (axis + 1) as f64,
                6 => 5.4e9 + random.f64(),
                7 => (random.f64() * 200.0 - 100.0).exp(),
                8 if group < 4 => 0.5,
                8 => random.f64(),
                10 => {
                    if row % 97 == 3 {
                        1e30
                    } else {
                        random.f64()
                    }
                }
                9 => [0.3, 0.1 + 0.2][random.usize(..2)],
                _ => f64::from(u8::from(row % dimensions == axis)) + 1e-9 * random.f64(),
            });
        }
    }
    all
}

fn distance(points: Points<f64>, a: usize, b: usize) -> f64 {
    points.row(a).iter().zip(points.row(b)).map(|(x, y)| (x - y) * (x - y)).sum::<f64>().sqrt()
}

/// The core distances, and the tree's weights in rising order.
fn brute_force(points: Points<f64>, k: usize) -> (Vec<f64>, Vec<f64>) {
    let count = points.count();
    let row = |a| (0..count).map(|b| distance(points, a, b)).collect::<Vec<_>>();
    let table: Vec<_> = (0..count).map(row).collect();
    let core = |row: &Vec<f64>| *row.clone().select_nth_unstable_by(k - 1, f64::total_cmp).1;
    let cores: Vec<f64> = table.iter().map(core).collect();
    let mut outside: Vec<_> = (1..count).map(|row| (f64::INFINITY, row)).collect();
    let (mut last, mut weights) = (0, Vec::new());
    while !outside.is_empty() {
        for (least, row) in &mut outside {
            *least = least.min(table[last][*row].max(cores[last]).max(cores[*row]));
        }
        let next = (0..outside.len()).min_by(|&a, &b| outside[a].0.total_cmp(&outside[b].0));
        let (weight, row) = outside.swap_remove(next.unwrap());
        weights.push(weight);
        last = row;
    }
    weights.sort_by(f64::total_cmp);
    (cores, weights)
}

fn weights(tree: &SpanningTree) -> Vec<f64> {
    tree.edges.iter().map(|edge| edge.weight).collect()
}

fn assert_spans(points: Points<f64>, tree: &SpanningTree) {
    let mut parents: Vec<usize> = (0..points.count()).collect();
    for edge in &tree.edges {
        let [a, b] = edge.ends.map(|row| row as usize);
        let cores = tree.core_distances[a].max(tree.core_distances[b]);
        assert!(a < b);
        assert_eq!(edge.weight, distance(points, a, b).max(cores));
        let [a, b] = [a, b].map(|mut row| {
            while parents[row] != row {
                parents[row] = parents[parents[row]];
                row = parents[row];
            }
            row
        });
        assert_ne!(a, b, "a cycle");
        parents[a] = b;
    }
    assert_eq!(tree.edges.len() + 1, points.count());
}

fn levels() -> Vec<Level> {
    let mut levels = vec![Level::new(), Level::baseline()];
    #[cfg(target_arch = "x86_64")]
    levels.extend(Level::new().as_avx2().map(Level::Avx2));
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}

pub fn with_k(k: usize) -> Options<'static> {
    Options { k, ..Options::default() }
}

#[test]
fn every_search_equals_brute_force() {
    for seed in 0..240 {
        let mut random = Rng::with_seed(seed);
        let count = [random.usize(1..20), random.usize(20..200), random.usize(500..800)];
        let count = count[[0, 0, 1, 1, 1, 2][random.usize(..6)]];
        let dimensions = [1, 2, 2, 3, 3, 5, 8, 17, 40][random.usize(..9)];
        let k = [1, 1, 2, 3, 5, 10, 15, 20, 64, 160, 161, count][random.usize(..12)].min(count);
        let coordinates = coordinates(&mut random, seed as usize % SHAPES, count, dimensions);
        let points = Points::new(&coordinates, dimensions).unwrap();
        let options = with_k(k);

        let tree = spanning_tree(points, &options).unwrap();
        let found = (tree.core_distances.clone(), weights(&tree));
        assert_eq!(found, brute_force(points, k), "seed {seed}");
        assert_spans(points, &tree);
        for level in levels() {
            for search in [Search::Tree, Search::Dense] {
                let other = span(points, &Job { options: &options, level, search: Some(search) });
                assert_eq!(other.unwrap(), tree, "seed {seed}, {search:?}, {level:?}");
            }
        }
    }
}

/// Whole numbers make every sum exact, so the matrix has the same ties as the points.
#[test]
fn ties_go_by_rows_as_in_a_matrix() {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let (count, dimensions, k) = (random.usize(5..700), random.usize(1..7), random.usize(1..6));
        let coordinates: Vec<f64> =
            (0..count * dimensions).map(|_| random.u8(..5).into()).collect();
        let points = Points::new(&coordinates, dimensions).unwrap();
        let metric = [Metric::Euclidean, Metric::Manhattan][seed as usize % 2];
        let entry = |at: usize| match (at / count, at % count, metric) {
            (a, b, Metric::Euclidean) => distance(points, a, b),
            (a, b, _) => points.row(a).iter().zip(points.row(b)).map(|(x, y)| (x - y).abs()).sum(),
        };
        let matrix: Vec<f64> = (0..count * count).map(entry).collect();
        let options = Options { metric, ..with_k(k) };
        let expected = Distances::dense(&matrix, count).unwrap().spanning_tree(&options);
        for search in [Search::Tree, Search::Dense] {
            let job = Job { search: Some(search), ..Job::new(&options) };
            assert!(span(points, &job) == expected, "seed {seed}, {search:?}");
        }
        let starts: Vec<usize> = (0..=count).map(|row| row * count).collect();
        let columns: Vec<usize> = (0..count * count).map(|at| at % count).collect();
        let sparse = Distances::sparse(&starts, &columns, &matrix).unwrap();
        assert!(sparse.spanning_tree(&options) == expected, "seed {seed}");
    }
}

#[test]
fn an_index_finds_the_nearest_to_any_point() {
    for seed in 0..72 {
        let mut random = Rng::with_seed(seed);
        let (count, dimensions) = (random.usize(1..900), [1, 2, 3, 9, 40, 120][random.usize(..6)]);
        let wanted = [1, 2, 9, 33, 200][random.usize(..5)].min(count);
        let all = coordinates(&mut random, seed as usize % SHAPES, count + 203, dimensions);
        let (fitted, new) = all.split_at(count * dimensions);
        let index = Index::new(Points::new(fitted, dimensions).unwrap(), Metric::Euclidean);
        let distances = |near: &[Near]| Some(near.iter().map(|near| near.distance).collect());
        let queries = index.scaled(new.to_vec());
        let found: Vec<Vec<f64>> = index.nearest(&queries, wanted, &with_k(1), distances).unwrap();
        let points = Points::new(&all, dimensions).unwrap();
        let largest = Points::new(fitted, dimensions).unwrap().largest().1.abs();
        // Further points are clamped.
        let is_exact = |row: usize| points.row(row).iter().all(|value| value.abs() < 1e7 * largest);
        for (row, found) in (count..).zip(found).filter(|&(row, _)| is_exact(row)) {
            let mut expected: Vec<f64> = (0..count).map(|own| distance(points, row, own)).collect();
            expected.sort_by(f64::total_cmp);
            assert_eq!(found, expected[..wanted], "seed {seed}");
        }
    }
}

#[test]
fn a_walk_alone_sieves_out_no_near_point() {
    for seed in 0..4 * SHAPES {
        let mut random = Rng::with_seed(seed as u64);
        let (count, dimensions) = (random.usize(1..400), random.usize(33..200));
        let wanted = random.usize(1..40).min(count);
        let all = coordinates(&mut random, seed % SHAPES, count, dimensions);
        let bvh = Bvh::new(Points::new(&all, dimensions).unwrap(), Metric::Euclidean);
        let Some(sketch) = bvh::Sketch::new(&bvh, 0..=dimensions) else { continue };
        let mut query = bvh.point(random.usize(..count)).to_vec();
        query[random.usize(..dimensions)] *= [1.0, -3.0, 1e6][random.usize(..3)];
        let mut expected: Vec<f64> =
            (0..count).map(|at| bvh.between(&query, bvh.point(at))).collect();
        expected.sort_by(f64::total_cmp);
        for level in levels() {
            let mut exact = neighbours::NearestToEach::new(&bvh, &query, wanted);
            exact.start(0..1, |_| f64::INFINITY);
            dispatch!(level, simd => solo::Solo::new(simd, &bvh, &sketch).walk(&query, &mut exact));
            let mut found: Vec<f64> = exact.found(0).map(|near| near.1).collect();
            found.sort_by(f64::total_cmp);
            assert_eq!(found, expected[..wanted], "seed {seed}");
        }
    }
}

#[test]
fn threads_do_not_change_the_edges() {
    for shape in 0..SHAPES {
        let coordinates = coordinates(&mut Rng::with_seed(1), shape, 12_000, 3);
        let points = Points::new(&coordinates, 3).unwrap();
        let [one, five] = [1, 5].map(|threads| {
            let options = Options { threads: NonZeroUsize::new(threads), ..with_k(1 + shape) };
            spanning_tree(points, &options).unwrap()
        });
        assert!(one == five, "shape {shape}");
        assert_spans(points, &one);
    }
}

/// Only in up to three dimensions are whole cells bounded, and columns of zeros change no distance.
#[test]
fn bounds_on_the_cells_of_large_components_do_not_change_the_edges() {
    for seed in 0..2 * SHAPES {
        let (dimensions, k) = (1 + seed % 5 % 3, [1, 4][seed / SHAPES]);
        let narrow = coordinates(&mut Rng::with_seed(seed as u64), seed % SHAPES, 9000, dimensions);
        let widen = |point: &[f64]| [point, &[0.0; 3][dimensions - 1..]].concat();
        let wide: Vec<f64> = narrow.chunks(dimensions).flat_map(widen).collect();
        let metric = if seed % 7 < 2 { Metric::Manhattan } else { Metric::Euclidean };
        let tree = |coordinates, dimensions| {
            let points = Points::new(coordinates, dimensions).unwrap();
            spanning_tree(points, &Options { metric, ..with_k(k) }).unwrap()
        };
        assert!(tree(&narrow, dimensions) == tree(&wide, 4), "seed {seed}");
    }
}

#[test]
fn row_order_does_not_change_the_edges_where_lengths_differ() {
    let coordinates = coordinates(&mut Rng::with_seed(2), 1, 3000, 2);
    let reversed: Vec<f64> = coordinates.chunks(2).rev().flatten().copied().collect();
    let ends = |coordinates: &[f64], row: fn(u32) -> u32| {
        let tree = spanning_tree(Points::new(coordinates, 2).unwrap(), &with_k(10)).unwrap();
        let ends = tree.edges.iter().map(|edge| edge.ends.map(row));
        ends.map(|[a, b]| [a.min(b), a.max(b)]).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(ends(&coordinates, |row| row), ends(&reversed, |row| 2999 - row));
}

#[test]
fn single_precision_gives_the_tree_of_the_same_numbers() {
    let mut random = Rng::with_seed(3);
    let narrow: Vec<f32> = (0..3000).map(|_| 1e5 + random.f32()).collect();
    let wide: Vec<f64> = narrow.iter().map(|&value| value.into()).collect();
    for dimensions in [3, 30] {
        let narrow = spanning_tree(Points::new(&narrow, dimensions).unwrap(), &with_k(4));
        assert_eq!(narrow, spanning_tree(Points::new(&wide, dimensions).unwrap(), &with_k(4)));
    }
}

#[test]
fn no_size_of_coordinate_overflows_or_underflows() {
    for unit in [1.0, 2_f64.powi(1000), 2_f64.powi(-1000), f64::from_bits(1)] {
        let line = [0.0, 1.0, 3.0, 7.0, 15.0, 31.0].map(|value| value * unit);
        let tree = spanning_tree(Points::new(&line, 1).unwrap(), &with_k(3)).unwrap();
        assert_eq!(weights(&tree).iter().sum::<f64>(), 48.0 * unit);
    }
    let apart = Points::new(&[f64::MAX, f64::MIN], 1).unwrap();
    assert_eq!(spanning_tree(apart, &with_k(1)), Err(Error::TooFar([0, 1])));
}

#[test]
fn a_coordinate_that_drowns_the_others_is_named() {
    let tree = |line: &[f64], k| spanning_tree(Points::new(line, 1).unwrap(), &with_k(k));
    for (value, k) in [(f64::MAX, 1), (f64::MIN, 3), (1e300, 2)] {
        assert_eq!(tree(&[0.0, 0.1, value, 0.3], k), Err(Error::TooLarge { row: 2, value }));
    }
    assert_eq!(weights(&tree(&[0.0, 0.1, 1e250, 0.1], 1).unwrap()), [0.0, 0.1, 1e250]);
    assert_eq!(weights(&tree(&[0.0, -0.0, f64::MAX], 1).unwrap()), [0.0, f64::MAX]);
    assert_eq!(weights(&tree(&[0.0, 1e-320, 1.0], 1).unwrap()), [0.0, 1.0]);
}

#[test]
fn equal_rows_make_a_tree() {
    for (dimensions, count, k) in [(2, 300_000, 1), (2, 100_000, 5), (64, 20_000, 5)] {
        let coordinates = vec![0.3; count * dimensions];
        let points = Points::new(&coordinates, dimensions).unwrap();
        assert_spans(points, &spanning_tree(points, &with_k(k)).unwrap());
    }
}

#[test]
fn progress_ends_at_one_and_a_flag_cancels() {
    let coordinates = coordinates(&mut Rng::with_seed(4), 0, 10_000, 2);
    let points = Points::new(&coordinates, 2).unwrap();
    let shares = Mutex::new(Vec::new());
    let record = |share| shares.lock().unwrap().push(share);
    let options = Options { progress: Some(&record), threads: NonZeroUsize::new(1), ..with_k(1) };
    spanning_tree(points, &options).unwrap();
    let shares = shares.lock().unwrap();
    assert!(shares.len() > 4 && shares.is_sorted() && shares.last() == Some(&1.0), "{shares:?}");

    let cancel = AtomicBool::new(false);
    let stop = |_| cancel.store(true, Relaxed);
    let options = Options { progress: Some(&stop), cancel: Some(&cancel), ..with_k(1) };
    assert_eq!(spanning_tree(points, &options), Err(Error::Cancelled));
}

#[test]
fn bad_input_is_named() {
    let error = |coordinates: &[f64], dimensions, k| {
        let tree = Points::new(coordinates, dimensions).and_then(|p| spanning_tree(p, &with_k(k)));
        tree.unwrap_err().to_string()
    };
    assert_eq!(error(&[], 2, 1), "there are no points");
    assert_eq!(error(&[1.0; 3], 2, 1), "3 coordinates do not make whole rows of 2");
    assert_eq!(error(&[0.0, 0.0, 0.0, f64::NAN], 2, 1), "row 1 has NaN in column 1");
    assert_eq!(error(&[1.0; 4], 2, 3), "k is 3, but must be from 1 to the number of points, 2");
}
