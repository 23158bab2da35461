//! Seeded random problems, judged by the oracle or by how they were built.

use std::num::NonZeroUsize;

use fastrand::Rng;

use super::oracle::{Features, bits_at, fits, random_buffers, tiling, tiling_with_windows};
use crate::Limits;
use crate::arena::exact::{self, Conflicts, Guide, Verdict};
use crate::arena::instance::Instance;
use crate::arena::{Aim, Buffer, Options, PackError, Pool, Problem, Stop, solve, validate};
use crate::work::meter::Watch;

fn options() -> Options<'static> {
    at_effort(1.0)
}

fn at_effort(effort: f64) -> Options<'static> {
    Limits { effort, threads: Some(NonZeroUsize::MIN), ..Limits::default() }.into()
}

#[test]
fn the_height_is_the_oracles_and_is_proved() {
    let mut above_the_load = 0;
    for seed in 0..1600 {
        let mut rng = Rng::with_seed(seed);
        let buffers = random_buffers(&mut rng, 3 + seed as usize % 5, Features::from_bits(seed));
        let solution = match solve(&Problem::new(buffers.clone()), &options()) {
            Err(PackError::PinsCollide(_)) => continue,
            result => result.unwrap_or_else(|error| panic!("seed {seed}: {error}")),
        };
        assert_eq!(solution.stop, Stop::Optimal, "seed {seed}");
        assert!(!fits(&Problem::with_capacity(buffers, solution.height() - 1)), "seed {seed}");
        above_the_load += usize::from(solution.height() > solution.load());
    }
    assert!(above_the_load > 300, "only {above_the_load} needed a proof");
}

/// The heuristics settle most small problems, which would hide pruning that cuts too much.
#[test]
fn the_exact_search_alone_never_refutes_a_packing_that_exists() {
    let watch = Watch::new(&Limits::default());
    for seed in 0..3000 {
        let mut rng = Rng::with_seed(seed);
        let (buffers, height) = if seed % 3 == 0 {
            let mut buffers = [tiling, tiling_with_windows][seed as usize % 2](&mut rng, 9, 14, 5);
            buffers.retain(|_| rng.usize(0..12) > 0);
            (buffers, 14)
        } else {
            let buffers = random_buffers(&mut rng, 9, Features::from_bits(seed));
            let hasty = at_effort(0.002);
            let Ok(known) = solve(&Problem::new(buffers.clone()), &hasty) else { continue };
            (buffers, known.height())
        };
        let instance = Instance::new(buffers.iter());
        let (conflicts, mut guide) =
            (Conflicts::new(&instance).unwrap(), Guide::new(&instance, seed));
        let mut meter = watch.meter(1 << 30);
        let verdict = exact::search(&instance, &conflicts, height as i64, &mut guide, &mut meter);
        let Verdict::Fits(found) = verdict else { panic!("seed {seed}") };
        let mut offsets: Vec<_> = buffers.iter().map(|buffer| buffer.offset.unwrap_or(0)).collect();
        instance.sources.iter().zip(found).for_each(|(&source, at)| offsets[source] = at as u64);
        let pools = vec![0; buffers.len()];
        assert_eq!(validate(&Problem::with_capacity(buffers, height), &offsets, &pools), Ok(()));
    }
}

#[test]
fn pools_fit_when_the_oracle_says_so_and_a_witness_cannot() {
    let (mut fitted, mut refuted) = (0, 0);
    for seed in 0..800 {
        let mut rng = Rng::with_seed(seed);
        let mut buffers = random_buffers(&mut rng, 6, Features::from_bits(seed));
        let count = rng.usize(1..=3);
        let pool =
            |_| Pool { capacity: Some(rng.u64(4..=4 + 9 / count as u64)), ..Pool::default() };
        let pools: Vec<_> = (0..count).map(pool).collect();
        for buffer in &mut buffers {
            let is_tied = buffer.offset.is_some() || rng.usize(0..4) == 0;
            buffer.pool = is_tied.then(|| rng.usize(0..count));
        }
        let problem = Problem { buffers, pools };
        let aim = if seed % 16 < 8 { Aim::Fit } else { Aim::Lowest };
        match solve(&problem, &Options { aim, ..options() }) {
            Ok(solution) => {
                assert_eq!(validate(&problem, &solution.offsets, &solution.pools), Ok(()));
                fitted += 1;
            }
            Err(PackError::CannotFit(misfit)) => {
                let buffers = misfit.witness.iter().map(|&i| problem.buffers[i].clone()).collect();
                assert!(!fits(&Problem { buffers, pools: problem.pools }), "seed {seed}");
                assert!(misfit.least_bytes() > misfit.capacity, "seed {seed}");
                refuted += 1;
            }
            Err(PackError::PinsCollide(_)) => assert!(!fits(&problem), "seed {seed}"),
            Err(error) => panic!("seed {seed}: {error}"),
        }
    }
    assert!(fitted > 150 && refuted > 150, "{fitted} fitted, {refuted} refuted");
}

#[test]
fn the_validator_agrees_with_a_comparison_of_every_pair() {
    let mut overlaps = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let buffers = random_buffers(&mut rng, 5, Features { gaps: true, ..Features::default() });
        let offsets: Vec<_> = buffers.iter().map(|_| rng.u64(0..14)).collect();
        let bits = |index: usize, time| bits_at(&buffers[index], time) << offsets[index];
        let meet = |a, b| (0..10).any(|time| bits(a, time) & bits(b, time) != 0);
        let overlap = (0..5).any(|a| (0..a).any(|b| meet(a, b)));
        assert_eq!(
            validate(&Problem::new(buffers), &offsets, &[0; 5]).is_err(),
            overlap,
            "seed {seed}"
        );
        overlaps += usize::from(overlap);
    }
    assert!((400..1600).contains(&overlaps), "{overlaps}");
}

#[test]
fn perfect_tilings_are_found_again() {
    for seed in 0..10 {
        let buffers = tiling(&mut Rng::with_seed(seed), 24, 200, 60);
        assert_eq!(solve(&Problem::new(buffers), &options()).unwrap().height(), 200, "seed {seed}");
    }
}

#[test]
fn tilings_with_windows_are_found_without_trying_every_offset() {
    for seed in 0..20 {
        let buffers = tiling_with_windows(&mut Rng::with_seed(seed), 10, 1_000_000, 400_000);
        let solution = solve(&Problem::new(buffers), &at_effort(0.2));
        assert_eq!(solution.unwrap().height(), 1_000_000, "seed {seed}");
    }
}

fn scattered(rng: &mut Rng, count: usize) -> Vec<Buffer> {
    let buffer = |index| {
        let (start, longest) =
            (rng.i64(0..count as i64), if rng.usize(0..8) == 0 { count / 4 } else { 30 });
        let lifespan = start..start + rng.i64(1..longest as i64);
        Buffer::new(format!("b{index}"), lifespan, rng.u64(1..100_000))
    };
    (0..count).map(buffer).collect()
}

#[test]
fn threads_row_order_and_the_direction_of_time_change_nothing() {
    let mut rng = Rng::with_seed(1);
    let mut buffers = tiling(&mut rng, 60, 3000, 400);
    let run = |buffers: &[Buffer], threads| {
        let options = Options::from(Limits {
            effort: 0.01,
            threads: NonZeroUsize::new(threads),
            ..Limits::default()
        });
        let solution = solve(&Problem::new(buffers.to_vec()), &options).unwrap();
        let mut placed: Vec<_> = buffers.iter().map(|b| b.size).zip(solution.offsets).collect();
        placed.sort_unstable();
        (placed, solution.stop)
    };
    let expected = run(&buffers, 1);
    assert_eq!(expected.1, Stop::WorkLimit, "the problem must be hard enough to need both lanes");
    assert_eq!(run(&buffers, 3), expected);
    rng.shuffle(&mut buffers);
    buffers.iter_mut().for_each(|b| b.lifespan = -b.lifespan.end..-b.lifespan.start);
    assert_eq!(run(&buffers, 2), expected);
}

#[test]
fn more_effort_lowers_a_problem_too_large_for_the_exact_search() {
    let problem = Problem::new(scattered(&mut Rng::with_seed(2), 10_000));
    assert!(Conflicts::new(&Instance::new(problem.buffers.iter())).is_none());
    let height = |effort| solve(&problem, &at_effort(effort)).unwrap().height();
    assert!(height(0.05) < height(0.0));
}
