//! Drives a ledger through random steps, beside a model of memory that knows nothing of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use lowwater::{Goal, Limits, Options, check};
use lowwater_record::{Call, Course, Keeper, Ledger, Lowered, Made, Others, ValueId, Work};

/// One call of a program. Operands are positions among the calls.
struct Instruction {
    reads: Vec<usize>,
    bytes: u64,
    is_in_place: bool,
    is_saved: bool,
    is_repeatable: bool,
}

fn program(rng: &mut fastrand::Rng) -> Vec<Instruction> {
    let mut program: Vec<Instruction> = Vec::new();
    for position in 0..rng.usize(10..60) {
        let is_in_place = program.last().is_some_and(|last| !last.is_saved) && rng.u8(..5) == 0;
        let mut reads = Vec::from_iter(position.checked_sub(1));
        let skip = position.checked_sub(rng.usize(2..6));
        reads.extend(skip.filter(|&skip| !program[skip + 1].is_in_place && rng.bool()));
        let bytes = if is_in_place { program[position - 1].bytes } else { rng.u64(1..=8) * 100 };
        let is_after_root = is_in_place && !program[position - 1].is_repeatable;
        let is_repeatable = rng.u8(..16) > 0 && !is_after_root;
        program.push(Instruction {
            reads,
            bytes,
            is_in_place,
            is_saved: rng.bool(),
            is_repeatable,
        });
    }
    program
}

struct Machine {
    ledger: Ledger,
    limit: u64,
    /// The bytes of each value that is really there.
    memory: BTreeMap<ValueId, u64>,
    peak: u64,
    repeats: usize,
}

impl Machine {
    fn new(limit: u64) -> Self {
        Self { ledger: Ledger::default(), limit, memory: BTreeMap::new(), peak: 0, repeats: 0 }
    }

    fn collect(&mut self) {
        for value in self.ledger.take_garbage().0 {
            if !self.ledger.is_resident(value) {
                self.memory.remove(&value);
            }
        }
    }

    fn allocate(&mut self, bytes: u64) {
        self.collect();
        while self.memory.values().sum::<u64>() + bytes > self.limit && self.ledger.evict() {
            self.collect();
        }
        self.peak = self.peak.max(self.memory.values().sum::<u64>() + bytes);
    }

    fn forward(&mut self, program: &[Instruction]) -> Vec<ValueId> {
        let mut named = BTreeSet::new();
        for (position, instruction) in program.iter().enumerate() {
            let Instruction { bytes, is_in_place, .. } = *instruction;
            let reads: Vec<_> = instruction.reads.iter().map(|&at| ValueId::new(at)).collect();
            assert!(reads.iter().all(|value| self.memory.contains_key(value)));
            let changes = Vec::from_iter(reads.first().copied().filter(|_| is_in_place));
            let kept = changes.first().copied().filter(|&old| {
                self.ledger.plan_keeps(old)
                    || self.ledger.is_root(old) && self.ledger.has_readers(old)
            });
            self.allocate(if is_in_place && kept.is_none() { 0 } else { bytes });
            changes.iter().for_each(|old| _ = self.memory.remove(old));
            let work = Work { cost: 1 + bytes * (position as u64 % 3), ..Work::default() };
            let repeatable = instruction.is_repeatable;
            let call = Call { reads, changes, work, repeatable, ..Call::default() };
            self.ledger.record(Made {
                call,
                operator: 1,
                bytes: vec![bytes],
                others: Others::default(),
            });
            if let Some(old) = kept {
                self.memory.insert(old, bytes);
                self.ledger.supply(old);
                self.ledger.release(old);
            }
            self.memory.insert(ValueId::new(position), bytes);
            if instruction.is_saved {
                self.ledger.keep(ValueId::new(position), Keeper::Autograd);
            }
            named.insert(position);
            let is_read_later =
                |at: &usize| program[position + 1..].iter().any(|it| it.reads.contains(at));
            for done in named.extract_if(.., |at| !is_read_later(at)) {
                self.ledger.release(ValueId::new(done));
            }
        }
        (0..program.len()).filter(|&at| program[at].is_saved).map(ValueId::new).collect()
    }

    fn make(&mut self, targets: &[ValueId]) {
        let chain = self.ledger.chain(targets, self.limit, |_| true);
        self.ledger.chain_chosen();
        for id in chain {
            let call = self.ledger.call(id).clone();
            assert!(call.repeatable);
            let destroyed = Vec::from_iter(
                call.changes.iter().copied().filter(|&old| self.ledger.may_destroy(old)),
            );
            let bytes = self.ledger.bytes(call.writes[0]);
            self.allocate(if destroyed.is_empty() { bytes } else { 0 });
            assert!(call.reads.iter().all(|value| self.memory.contains_key(value)));
            destroyed.iter().for_each(|old| _ = self.memory.remove(old));
            self.memory.insert(call.writes[0], bytes);
            self.ledger.repeated(id, &destroyed);
            self.repeats += 1;
        }
    }

    fn step(mut self, program: &[Instruction]) -> (Course, u64, usize) {
        let saved = self.forward(program);
        self.ledger.end_forward();
        for value in saved.into_iter().rev() {
            self.ledger.begin_unpack(Some(value), 0);
            while let Some(targets) = self.ledger.next_targets() {
                self.make(&targets);
            }
            self.ledger.pin(value);
            self.make(&[value]);
            self.ledger.end_unpack(Some(value));
            self.ledger.unpin(value);
            self.collect();
            assert!(self.memory.contains_key(&value));
            self.ledger.release(value);
            self.ledger.let_go(value, Keeper::Autograd);
        }
        self.collect();
        assert!(self.memory.is_empty() && self.ledger.resident_bytes() == 0);
        (self.ledger.course().clone(), self.peak, self.repeats)
    }
}

#[test]
fn the_online_rule_keeps_any_limit_that_its_course_says_it_can() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let program = program(&mut rng);
        let (course, _, repeats) = Machine::new(u64::MAX).step(&program);
        assert_eq!(repeats, 0);
        let needs = course.needs();
        let limit = rng.u64(needs.online..=needs.online.max(needs.plain));
        let (again, peak, _) = Machine::new(limit).step(&program);
        assert!(peak <= limit, "seed {seed}: {peak} in {limit}");
        assert_eq!(again.identity(), course.identity());
    }
}

#[test]
fn a_step_that_follows_a_guide_holds_no_more_than_the_checker_says() {
    let mut repeated = 0;
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let program = program(&mut rng);
        let course = Arc::new(Machine::new(u64::MAX).step(&program).0);
        let lowered = Lowered::new(course, 0).unwrap();
        let limits = Limits { effort: 0.01, ..Limits::default() };
        let options = Options::new(Goal::LeastPeak).with_limits(limits);
        let guide = lowered.guide(&lowwater::plan(lowered.graph(), &options).unwrap().schedule);
        let proof = check::replay(lowered.graph(), &lowered.schedule(&guide)).unwrap();

        // With no limit, only the guide can keep the peak down.
        let mut machine = Machine::new(u64::MAX);
        machine.ledger.follow(vec![Arc::new(guide)], false);
        let (_, peak, repeats) = machine.step(&program);
        assert!(peak <= proof.peak_bytes, "seed {seed}: {peak} for {}", proof.peak_bytes);
        assert!(repeats <= proof.repeats);
        repeated += repeats;
    }
    assert!(repeated > 0);
}
