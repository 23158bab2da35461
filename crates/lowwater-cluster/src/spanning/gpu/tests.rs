//! The kernels against the CPU, on a card if there is one and in software if not.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use fastrand::Rng;
use wgpu::{DeviceType, Features};

use super::card::{Offer, choose};
use super::*;
use crate::spanning::job::Search;
use crate::spanning::span_on_cpu;
use crate::spanning::tests::{SHAPES, coordinates, with_k};
use crate::{Metric, Options};

fn card() -> Option<&'static Card> {
    static CARD: LazyLock<Result<Card, Error>> =
        LazyLock::new(|| Card::open(None).or_else(|_| Card::open(Some("llvmpipe".into()))));
    let skip = |error: &&Error| {
        assert!(std::env::var_os("CI").is_none(), "{error}");
        eprintln!("skipped: {error}");
    };
    CARD.as_ref().inspect_err(skip).ok()
}

fn assert_same<T: Coordinate>(
    all: &[T],
    dimensions: usize,
    options: &Options,
    search: Option<Search>,
    case: &str,
) {
    let Some(card) = card() else { return };
    let points = Points::new(all, dimensions).unwrap();
    let (expected, _) = span_on_cpu(points, &Job::new(options)).unwrap();
    let found = span(card, points, &Job { search, ..Job::new(options) });
    let (found, _) = found.unwrap_or_else(|error| panic!("{case}: {error}"));
    let case = format!("{case}: {} x {dimensions}, k = {}, {search:?}", points.count(), options.k);
    assert!(found.core_distances == expected.core_distances, "{case}");
    let difference = found.edges.iter().zip(&expected.edges).find(|(a, b)| a != b);
    assert_eq!((found.edges.len(), difference), (expected.edges.len(), None), "{case}");
}

#[test]
fn the_card_gives_the_edges_of_the_cpu() {
    let seeds = std::env::var("LOWWATER_SEEDS").map_or(144, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut random = Rng::with_seed(seed);
        let count =
            [random.usize(1..20), random.usize(20..200), random.usize(300..600)][random.usize(..3)];
        let dimensions = [1, 2, 2, 3, 3, 4, 5, 8, 17, 32, 33, 384][random.usize(..12)];
        let k = [1, 1, 2, 3, 5, 7, 8, 17, 18, 64, random.usize(1..=count), count]
            [random.usize(..12)]
        .min(count);
        let all = coordinates(&mut random, seed as usize % SHAPES, count, dimensions);
        let (search, case) =
            ([Search::Tree, Search::Dense][random.usize(..2)], format!("seed {seed}"));
        // Each type and metric is compiled anew, so they get two sizes only.
        match if [3, 17].contains(&dimensions) { random.u8(..3) } else { 0 } {
            0 => assert_same(&all, dimensions, &with_k(k), Some(search), &case),
            1 => {
                let single: Vec<f32> = all.iter().map(|&value| value.min(1e38) as f32).collect();
                assert_same(&single, dimensions, &with_k(k), Some(search), &case);
            }
            _ => {
                let options = Options { metric: Metric::Manhattan, ..with_k(k) };
                assert_same(&all, dimensions, &options, Some(search), &case);
            }
        }
    }
}

#[test]
fn work_goes_on_across_batches_and_launches() {
    let cases = [
        (0, 20_000, 3, 1),
        (1, 20_000, 2, 10),
        (3, 20_000, 3, 5),
        (10, 9000, 3, 2),
        (1, 5000, 5, 4),
        (0, 2600, 2, 2600),
    ];
    for (shape, count, dimensions, k) in cases {
        let all = coordinates(&mut Rng::with_seed(1), shape, count, dimensions);
        assert_same(&all, dimensions, &with_k(k), None, &format!("shape {shape}"));
    }
    // Each point hooks on to the one before it.
    let chain: Vec<f64> = (0..9000).map(|row| f64::from(row * row)).collect();
    assert_same(&chain, 1, &with_k(1), None, "a chain");
}

#[test]
fn no_size_of_coordinate_changes_a_bit() {
    let line = [0.0, 1.0, 3.0, 7.0, -15.0, 31.0, 3.0, -0.0, 2.0];
    for unit in [2_f64.powi(1000), 2_f64.powi(-1000), f64::from_bits(1)] {
        assert_same(&line.map(|value| value * unit), 3, &with_k(2), None, "f64");
    }
    for unit in [1e37, f32::from_bits(1)] {
        assert_same(&line.map(|value| value as f32 * unit), 3, &with_k(2), None, "f32");
    }
    let error = Frame::new(Points::new(&[0.0, 1e-300, 1e10], 1).unwrap()).err().unwrap();
    assert!(error.to_string().contains("row 2 has 1e10"), "{error}");
}

#[test]
fn a_driver_that_cuts_loops_short_never_gives_a_wrong_tree() {
    let Some(card) = card() else { return };
    for (dimensions, must_work) in [(4096, true), (40_000, false)] {
        let all = coordinates(&mut Rng::with_seed(5), 0, 33, dimensions);
        let (points, options) = (Points::new(&all, dimensions).unwrap(), with_k(2));
        let job = Job::new(&options);
        match span(card, points, &job) {
            Ok((tree, _)) => assert_eq!(tree, span_on_cpu(points, &job).unwrap().0),
            Err(error) => {
                assert!(!must_work && error.to_string().contains("too many columns"), "{error}")
            }
        }
    }
}

#[test]
fn a_flag_cancels() {
    let Some(card) = card() else { return };
    let all = coordinates(&mut Rng::with_seed(4), 0, 10_000, 2);
    let cancel = AtomicBool::new(false);
    let stop = |_| cancel.store(true, Relaxed);
    let options = Options { progress: Some(&stop), cancel: Some(&cancel), ..with_k(1) };
    let found = span(card, Points::new(&all, 2).unwrap(), &Job::new(&options));
    assert_eq!(found.err(), Some(Error::Cancelled));
}

#[test]
fn points_that_do_not_fit_are_refused_with_their_bytes() {
    let Some(card) = card() else { return };
    let (options, layout) = (with_k(1), Layout::new(1_000_000_000, 3, 1, 8, false));
    let error = Launcher::new(card, &Job::new(&options), &layout).err().unwrap().to_string();
    let bytes: usize = layout.buffers().iter().map(|buffer| buffer.1).sum();
    assert!(error.contains(&format!("1000000000 points in 3-D need {bytes} bytes")), "{error}");
}

#[test]
fn an_adapter_is_chosen_or_each_is_explained() {
    let offer = |name: &str, kind, features| Offer { name: name.into(), kind, features };
    let offers = [
        offer("llvmpipe", DeviceType::Cpu, Features::all()),
        offer("Old", DeviceType::DiscreteGpu, Features::all() - Features::SHADER_F64),
        offer("Small", DeviceType::IntegratedGpu, Features::all()),
        offer("Large", DeviceType::DiscreteGpu, Features::all()),
    ];
    assert_eq!(
        [None, Some("small"), Some("LLVM")].map(|wish| choose(&offers, wish)),
        [Ok(3), Ok(2), Ok(0)]
    );
    let error = choose(&offers[..2], None).unwrap_err();
    assert!(
        error.contains("llvmpipe runs on the CPU") && error.contains("Old has no 64-bit floats")
    );
    assert!(choose(&[], None).unwrap_err().contains("no Vulkan adapter"));
}
