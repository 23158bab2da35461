//! Problems with a known answer.

use std::sync::atomic::AtomicBool;
use std::time::Duration;

use fastrand::Rng;

use super::oracle::tiling;
use crate::Limits;
use crate::arena::{Aim, Buffer, Gap, Options, PackError, Pool, Problem, Solution, Stop};
use crate::arena::{solve, validate};

fn pack(problem: &Problem) -> Result<Solution, PackError> {
    solve(problem, &Options::default())
}

fn pool(capacity: Option<u64>) -> Pool {
    Pool { capacity, ..Pool::default() }
}

#[test]
fn a_free_gap_below_the_first_buffer_is_used() {
    let pinned = Buffer { offset: Some(64), ..Buffer::new("pinned", 0..4, 32) };
    let problem = Problem::new(vec![pinned, Buffer::new("small", 1..3, 64)]);
    let hasty = Options::from(Limits::default().scaled(0.0));
    assert_eq!(solve(&problem, &hasty).unwrap().offsets, [64, 0]);
}

#[test]
fn the_fast_pool_is_filled_before_the_slow_one() {
    let buffers = vec![
        Buffer::new("huge", 0..4, 1000),
        Buffer::new("early", 0..2, 60),
        Buffer::new("late", 2..4, 60),
        Buffer { pool: Some(0), ..Buffer::new("tied fast", 0..4, 40) },
        Buffer { pool: Some(1), ..Buffer::new("tied slow", 5..6, 1) },
        Buffer::new("crowded out", 1..3, 30),
    ];
    let solution = pack(&Problem { buffers, pools: vec![pool(Some(100)), pool(None)] }).unwrap();
    assert_eq!(solution.pools, [1, 0, 0, 0, 1, 1]);
    assert_eq!([solution.usage[0].height, solution.usage[1].height], [100, 1030]);
}

#[test]
fn a_neighbour_lives_in_the_bytes_that_a_window_leaves() {
    // An input at 40..100 that becomes an output at 0..70.
    let window = |lifespan, bytes| Gap { lifespan, window: Some(bytes) };
    let gaps = vec![window(0..2, 40..100), window(3..5, 0..70)];
    let buffers = vec![
        Buffer { gaps, ..Buffer::new("overlapped", 0..5, 100) },
        Buffer::new("before", 0..2, 40),
        Buffer::new("after", 3..5, 30),
    ];
    assert_eq!(pack(&Problem::new(buffers)).unwrap().offsets, [0, 0, 70]);
}

#[test]
fn hints_that_fit_are_kept_and_bad_ones_do_no_harm() {
    let hinted = |hints: [u64; 2]| {
        let buffer = |hint| Buffer { hint: Some(hint), ..Buffer::new("b", 0..2, 8) };
        let options = Options { aim: Aim::Fit, ..Options::default() };
        solve(&Problem::with_capacity(hints.map(buffer).into(), 64), &options).unwrap()
    };
    assert_eq!((hinted([40, 16]).offsets, hinted([40, 16]).stop), (vec![40, 16], Stop::Fits));
    assert_eq!(hinted([0, 0]).height(), 16);
    assert_eq!(hinted([u64::MAX, 1 << 50]).height(), 16);
}

#[test]
fn a_witness_leaves_out_the_buffers_that_do_not_matter() {
    let witness = |mut buffers: Vec<Buffer>, capacity| {
        buffers.extend((0..40).map(|time| Buffer::new("bystander", time..time + 1, 1)));
        match pack(&Problem::with_capacity(buffers, capacity)) {
            Err(PackError::CannotFit(misfit)) => (misfit.witness.clone(), misfit.least_bytes()),
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(
        witness(vec![Buffer::new("a", 0..9, 60), Buffer::new("b", 8..20, 50)], 100),
        (vec![0, 1], 111)
    );
    let middle = Buffer { offset: Some(45), ..Buffer::new("middle", 0..9, 10) };
    assert_eq!(witness(vec![middle, Buffer::new("wide", 8..20, 50)], 100), (vec![0, 1], 105));
}

#[test]
fn buffers_that_occupy_nothing_still_get_offsets() {
    let solution = pack(&Problem::new(vec![Buffer::new("a", 3..3, 8), Buffer::new("b", 0..5, 0)]));
    assert_eq!(solution.unwrap().offsets, [0, 0]);
    assert_eq!(pack(&Problem::new(Vec::new())).unwrap().height(), 0);
}

#[test]
fn senseless_buffers_are_refused_by_name() {
    let plain = || Buffer::new("x", 0..10, 8);
    let gaps = |gaps: &[(i64, i64, u64)]| {
        let gap = |&(start, end, high)| Gap { lifespan: start..end, window: Some(0..high) };
        Buffer { gaps: gaps.iter().map(gap).collect(), ..plain() }
    };
    let cases = [
        (Buffer { alignment: 0, ..plain() }, "alignment is 0"),
        (Buffer { alignment: 4, offset: Some(6), ..plain() }, "not a multiple"),
        (Buffer { pool: Some(1), ..plain() }, "its pool"),
        (Buffer { size: u64::MAX, ..plain() }, "limit"),
        (Buffer { offset: Some(u64::MAX), ..plain() }, "limit"),
        (gaps(&[(4, 2, 1)]), "a gap ends at 2"),
        (gaps(&[(4, 11, 1)]), "not inside"),
        (gaps(&[(4, 6, 9)]), "window 0:9"),
        (gaps(&[(4, 6, 1), (2, 5, 1)]), "overlap at time 4"),
    ];
    for (buffer, cause) in cases {
        let message = pack(&Problem::new(vec![buffer])).unwrap_err().to_string();
        assert!(message.contains("\"x\"") && message.contains(cause), "{message}");
    }
}

#[test]
fn the_validator_names_what_is_wrong() {
    let first = Buffer { alignment: 2, pool: Some(0), ..Buffer::new("a", 0..2, 4) };
    let second = Buffer { offset: Some(4), pool: Some(0), ..Buffer::new("b", 1..3, 4) };
    let problem = Problem { buffers: vec![first, second], pools: vec![pool(Some(12)), pool(None)] };
    let cases = [
        ([2, 4], [0, 0], "buffers \"a\" and \"b\" both hold byte 4 at time 1"),
        ([10, 4], [0, 0], "buffer \"a\" at offset 10 ends beyond the capacity"),
        ([1, 4], [0, 0], "buffer \"a\" at offset 1 is not aligned"),
        ([0, 8], [0, 0], "buffer \"b\" at offset 8 is pinned elsewhere"),
        ([0, 4], [1, 0], "buffer \"a\" at offset 0 is in the wrong pool"),
    ];
    for (offsets, pools, message) in cases {
        assert_eq!(validate(&problem, &offsets, &pools).unwrap_err().to_string(), message);
    }
}

#[test]
fn a_search_without_a_work_limit_ends_when_told_to() {
    let problem = Problem::new(tiling(&mut Rng::with_seed(1), 60, 3000, 400));
    let endless = Limits::default().scaled(f64::INFINITY);
    let timed = solve(&problem, &endless.with_time_limit(Duration::ZERO).into());
    assert_eq!(timed.unwrap().stop, Stop::TimeLimit);
    let cancelled =
        solve(&problem, &Limits { cancel: Some(&AtomicBool::new(true)), ..endless }.into());
    assert!(matches!(cancelled, Err(PackError::Cancelled)));
}
