//! Verdicts on real dumps, and on ones made up in their form.

#[path = "../../lowwater/tests/shared/mod.rs"]
mod shared;

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use lowwater_flight::{Dump, Error, Finding, explain};
use serde_json::{Value, json};
use shared::shared_data;

/// Makes a dump from calls such as `0 all_reduce 4 Float done`: group, name, elements, type, state.
///
/// Group 0 has every rank, and any other is named by its members' digits and a letter. A transfer
/// is written `send_0->1`, and one that starts with `+` joins the batch before it.
fn dump(backend: &str, rank_count: usize, calls: &[&str]) -> Value {
    let (mut config, mut counts) = (json!({}), HashMap::<&str, [u64; 2]>::new());
    config["0"] = json!({"ranks": format!("{:?}", Vec::from_iter(0..rank_count))});
    let mut entries = Vec::new();
    for (record, call) in calls.iter().enumerate() {
        let words: Vec<_> = call.split(' ').collect();
        let [group, name, elements, dtype, state] = words[..] else { panic!("{call}") };
        if group != "0" {
            let members: Vec<_> = group.chars().filter_map(|digit| digit.to_digit(10)).collect();
            config[group] = json!({"ranks": format!("{members:?}")});
        }
        let is_p2p = name.contains('-') || name == "+coalesced";
        let count = counts.entry(group).or_default();
        count[usize::from(is_p2p)] += u64::from(!name.starts_with('+'));
        let name = name.trim_start_matches('+').replace("send_", "send ").replace("recv_", "recv ");
        let sizes = [[elements.parse::<u64>().unwrap()]];
        entries.push(json!({
            "record_id": record, "process_group": [group, "undefined"], "is_p2p": is_p2p,
            "collective_seq_id": count[0], "p2p_seq_id": count[1],
            "profiling_name": format!("{backend}:{name}"),
            "input_sizes": sizes, "output_sizes": sizes, "input_dtypes": [dtype],
            "state": if state == "done" { "completed" } else { "scheduled" },
            "retired": state != "open", "thread_id": "a made-up thread",
            "time_created_ns": 1000 + record, "time_discovered_completed_ns": 2000,
        }));
    }
    json!({"version": "2.10", "entries": entries, "pg_config": config, "pg_status": {"0": {}}})
}

fn job(backend: &str, ranks: &[&[&str]]) -> Vec<Value> {
    ranks.iter().map(|calls| dump(backend, ranks.len(), &[&[BARRIER], *calls].concat())).collect()
}

/// Dumps with stack frames are read as pickles, and the others as JSON.
fn judge(dumps: &[Value], clock_skew: f64) -> Result<Finding, Error> {
    let mut files = Vec::new();
    // Backwards, since names and not positions give the ranks.
    for (rank, dump) in dumps.iter().enumerate().rev() {
        // Made-up ranks share their times, so their threads tell them apart.
        let text = dump.to_string().replace("a made-up thread", &rank.to_string());
        let read = match text.contains("frames") {
            true => Dump::from_pickle(&pickle(&serde_json::from_str(&text).unwrap())),
            false => Dump::from_json(&text),
        };
        files.push((format!("rank{rank}_step9.json").into(), read?));
    }
    explain(&files, Duration::from_secs_f64(clock_skew))
}

fn pickle(dump: &Value) -> Vec<u8> {
    pickled::to_vec(dump, pickled::SerOptions::new().proto_v2()).unwrap()
}

#[track_caller]
fn finding(dumps: &[Value]) -> Finding {
    judge(dumps, 0.25).unwrap()
}

/// Returns the notes.
#[track_caller]
fn assert_sound(dumps: &[Value]) -> Vec<String> {
    let found = finding(dumps);
    assert_eq!((found.hang, found.causes), (false, Vec::new()));
    found.notes
}

#[track_caller]
fn assert_cause(dumps: &[Value], kind: &str, ranks: &[usize], words: &str) {
    let causes = finding(dumps).causes;
    let found: Vec<_> = causes.iter().map(|it| (it.kind, &it.ranks[..])).collect();
    assert_eq!(found, [(kind, ranks)], "{causes:?}");
    assert!(causes[0].message.contains(words), "{causes:?}");
}

#[track_caller]
fn assert_refused(dumps: &[Value], words: &str) {
    let message = judge(dumps, 0.25).unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

fn overwrite(dump: &mut Value, records: usize) {
    dump["entries"].as_array_mut().unwrap().drain(..records);
}

const BARRIER: &str = "0 barrier 1 Float done";
const SUMMED: &str = "0 all_reduce 4 Float done";
const SUMMING: &str = "0 all_reduce 4 Float open";

#[test]
fn real_dumps_give_their_causes_and_cannot_be_mixed() {
    let Some(shared) = shared_data("hangs") else { return };
    let read = |name: &str, rank: usize| -> Value {
        let text = std::fs::read(shared.join(format!("{name}_{rank}.json"))).unwrap();
        serde_json::from_slice(&text).unwrap()
    };
    let both = |name| [read(name, 0), read(name, 1)];
    let cycle = "rank 1 waits for rank 0 in all_reduce #1 of group 2";
    assert_cause(&both("groups"), "wait_cycle", &[0, 1], cycle);
    assert_cause(&both("kind"), "mismatch", &[0, 1], "rank 1 called broadcast");
    assert_cause(&both("skip"), "missing_participant", &[1], "rank 0 in all_reduce #3");
    for name in ["groups_async", "swap"] {
        assert!(assert_sound(&both(name)).is_empty());
    }
    let names = ["groups", "groups_async", "kind", "skip", "swap"];
    for first in names {
        for second in names.into_iter().filter(|&second| second != first) {
            assert_refused(&[read(first, 0), read(second, 1)], "different jobs");
        }
    }
}

#[test]
fn only_the_end_of_a_chain_of_waits_is_blamed() {
    let dumps = job("gloo", &[&[SUMMING], &["12a broadcast 4 Float open"], &[SUMMING]]);
    assert_cause(&dumps, "wait_cycle", &[1, 2], "rank 2 waits for rank 1");
    let dumps = job("gloo", &[&["01a reduce 4 Float open"], &["12a reduce 4 Float open"], &[]]);
    assert_cause(&dumps, "missing_participant", &[2], "The last call of rank 2 was barrier #1");
    assert_eq!(finding(&dumps).waits[0].waits_for, [1]);
}

#[test]
fn a_device_runs_its_queue_in_order_but_gloo_does_not() {
    let (a, b) = ("01a all_reduce 4 Float open", "01b all_reduce 4 Float open");
    assert_cause(&job("nccl", &[&[a, b], &[b, a]]), "wait_cycle", &[0, 1], "group 01b");
    for dumps in [job("gloo", &[&[a, b], &[b, a]]), job("nccl", &[&[a, b], &[a, b]])] {
        assert!(assert_sound(&dumps)[0].contains("every rank has joined"));
    }
}

#[test]
fn a_mismatch_names_each_side() {
    let dumps = job("nccl", &[&[SUMMING], &["0 all_reduce 8 Float open"], &[SUMMING]]);
    assert_cause(&dumps, "mismatch", &[0, 1, 2], "ranks 0, 2 called all_reduce on 4 elements");
    let dumps = job("nccl", &[&[SUMMING], &["0 all_reduce 4 Int open"]]);
    assert_cause(&dumps, "mismatch", &[0, 1], "mismatch of type");
    let dumps = job("gloo", &[&[SUMMED], &["0 all_reduce 4 Int done"]]);
    assert_cause(&dumps, "mismatch", &[0, 1], "finished with wrong data");
    assert!(!finding(&dumps).hang);
    let marked_late = job("gloo", &[&[SUMMING, SUMMED], &["0 all_reduce 4 Int done", SUMMING]]);
    assert_cause(&marked_late, "mismatch", &[0, 1], "finished with wrong data");
    assert!(!finding(&marked_late).hang);
    assert_sound(&job("nccl", &[&["0 all_to_all 4 Int open"], &["0 all_to_all 8 Int open"]]));
}

#[test]
fn a_state_alone_proves_nothing() {
    assert_sound(&job("gloo", &[&[SUMMING, SUMMED], &[SUMMED, SUMMING]]));
    let timed_out = job("gloo", &[&["0 all_reduce 4 Float retired"], &[]]);
    assert_cause(&timed_out, "missing_participant", &[1], "all_reduce #2");
}

#[test]
fn a_time_out_hides_no_hang() {
    let [a, b] = ["01a", "01b"].map(|group| format!("{group} all_reduce 4 Float"));
    let queue = |first: &str, second: &str| [format!("{first} retired"), format!("{second} open")];
    let ([a0, b0], [b1, a1]) = (queue(&a, &b), queue(&b, &a));
    assert_cause(&job("nccl", &[&[&a0, &b0], &[&b1, &a1]]), "wait_cycle", &[0, 1], "group 01b");

    let receives = ["0 recv_0<-1 4 Float retired", "0 recv_1<-0 4 Float retired"];
    let mut dumps = job("gloo", &[&[BARRIER, receives[0]], &[BARRIER, receives[1]]]);
    dumps.iter_mut().for_each(|dump| overwrite(dump, 1));
    assert_cause(&dumps, "wait_cycle", &[0, 1], "recv from rank 1");
    let dumps = job("gloo", &[&["0 recv_0<-? 4 Float retired"], &[]]);
    assert_cause(&dumps, "missing_sender", &[1], "any rank");
}

#[test]
fn a_send_that_still_reads_scheduled_blames_no_receiver() {
    let send = "0 send_0->1 4 Float open";
    assert_sound(&job("gloo", &[&[send], &["0 recv_1<-? 4 Float done"]]));
    let mut dumps = job("gloo", &[&[BARRIER, send], &[BARRIER, "0 recv_1<-0 4 Float done"]]);
    dumps.iter_mut().for_each(|dump| overwrite(dump, 1));
    assert_refused(&dumps, "unknown whether rank 1 joined");
}

#[test]
fn dumps_a_day_apart_are_different_jobs_even_without_a_barrier() {
    let mut dumps = [(); 2].map(|()| dump("gloo", 2, &["0 broadcast 4 Float done"]));
    for time in ["time_created_ns", "time_discovered_completed_ns"] {
        dumps[1]["entries"][0][time] = 86_400_000_000_000_u64.into();
    }
    assert_refused(&dumps, "different jobs");
}

#[test]
fn transfers_pair_up_in_order() {
    let (send, recv) = ("12a send_0->1 4 Float", "12a recv_1<-0 4 Float");
    let [sent, sending, got, getting] =
        [(send, "done"), (send, "open"), (recv, "done"), (recv, "open")]
            .map(|(a, b)| [a, b].join(" "));
    assert_sound(&job("nccl", &[&[], &[&sent, &sending], &[&got, &got]]));
    assert_sound(&job("nccl", &[&[], &[&sent], &[&getting]]));
    let dumps = job("nccl", &[&[], &[&sent], &[&got, &getting]]);
    assert_cause(&dumps, "missing_participant", &[1], "recv from rank 1");
    let dumps = job("gloo", &[&[], &[&sending], &["12a recv_1<-0 2 Float open"]]);
    assert_cause(&dumps, "mismatch", &[1, 2], "mismatch of size");

    let from_any = "0 recv_0<-? 4 Float open";
    assert_sound(&job("gloo", &[&[from_any], &["0 send_1->0 4 Float open"]]));
    assert_cause(&job("gloo", &[&[from_any], &[SUMMING]]), "missing_sender", &[1], "any rank");
}

#[test]
fn an_exchange_deadlocks_unless_it_is_one_batch() {
    let (send0, send1) = ("0 send_0->1 4 Float open", "0 send_1->0 4 Float open");
    let apart =
        job("nccl", &[&[send0, "0 recv_0<-1 4 Float open"], &[send1, "0 recv_1<-0 4 Float open"]]);
    assert_cause(&apart, "wait_cycle", &[0, 1], "send to rank 0");
    for (end, notes) in [("0 +coalesced 0 Float open", 1), ("0 +coalesced 0 Float done", 0)] {
        let first = [send0, "0 +recv_0<-1 4 Float open", end];
        let batched = job("nccl", &[&first, &[send1, "0 +recv_1<-0 4 Float open", end]]);
        assert_eq!(assert_sound(&batched).len(), notes);
    }
}

/// A job of a release that counts each batch of transfers as a collective.
fn miscounting(ranks: &[&[&str]]) -> Vec<Value> {
    let mut dumps = job("nccl", ranks);
    for entries in dumps.iter_mut().map(|dump| dump["entries"].as_array_mut().unwrap()) {
        for entry in entries {
            let [calls, batches] = ["collective_seq_id", "p2p_seq_id"].map(|it| entry[it].as_u64());
            entry["collective_seq_id"] = (calls.unwrap() + batches.unwrap()).into();
        }
    }
    dumps
}

const BATCHED: &str = "0 +coalesced 0 Float done";
const SENT: [&str; 3] = ["0 send_0->1 4 Float open", BATCHED, SUMMED];
const RECEIVED: [&str; 3] = ["0 recv_1<-0 4 Float open", BATCHED, SUMMED];

#[test]
fn a_batch_that_was_counted_as_a_collective_shifts_nothing() {
    let whole = miscounting(&[&SENT.repeat(3), &RECEIVED.repeat(3), &[SUMMED; 3]]);
    for lost in [[0, 0, 0], [4, 0, 0], [0, 5, 0], [3, 6, 0], [0, 0, 2], [4, 1, 1]] {
        let mut dumps = whole.clone();
        dumps.iter_mut().zip(lost).for_each(|(dump, records)| overwrite(dump, records));
        assert_sound(&dumps);
    }
}

#[test]
fn lost_batches_hide_a_hang_only_if_the_ranks_made_unequal_numbers() {
    let stuck = [&SENT.repeat(3)[..], &[SUMMING]].concat();
    let mut dumps = miscounting(&[&stuck, &RECEIVED.repeat(3)]);
    overwrite(&mut dumps[0], 4);
    assert_cause(&dumps, "missing_participant", &[1], "never joined rank 0 in all_reduce");
    let mut dumps = miscounting(&[&stuck, &RECEIVED.repeat(3), &[SUMMED; 3]]);
    overwrite(&mut dumps[0], 4);
    assert_refused(&dumps, "batches of transfers count as collectives");
}

#[test]
fn a_copy_another_back_end_and_a_recorder_that_was_off_are_named() {
    let mut dumps = job("gloo", &[&[SUMMING], &[]]);
    dumps[0]["entries"]
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .for_each(|it| it["thread_id"] = "7".into());
    assert_refused(&[dumps[0].clone(), dumps[0].clone()], "is a copy of rank0_step9.json");

    let mixed = ["gloo", "nccl"].map(|backend| dump(backend, 2, &[SUMMING]));
    assert_refused(&mixed, "runs on gloo in one, and on nccl in the other");

    // The first is what torch writes with TORCH_FR_BUFFER_SIZE=0.
    for config in [json!({}), dumps[1]["pg_config"].clone()] {
        dumps[1] = json!({"version": "2.10", "pg_config": config, "pg_status": {}});
        assert_refused(&dumps, "rank1_step9.json: it has no record, as when the recorder is off");
    }
    dumps[0] = dump("gloo", 2, &[SUMMING]);
    assert_cause(&dumps, "missing_participant", &[1], "The last call of rank 1 was none");
    dumps[1]["pg_config"] = json!({});
    assert_refused(&dumps, "as when the recorder is off");
}

/// Runs blocking ranks to a standstill, and returns what each recorded and which are stuck.
fn run_blocking(programs: &[Vec<&str>]) -> (Vec<Vec<String>>, Vec<usize>) {
    let mut done = vec![0; programs.len()];
    let members =
        |group: &str| Vec::from_iter(group.bytes().take(2).map(|it| usize::from(it - b'0')));
    let is_in = |done: &[usize], rank: usize, group| programs[rank].get(done[rank]) == Some(group);
    while let Some(group) =
        programs.iter().flatten().find(|it| members(it).iter().all(|&rank| is_in(&done, rank, it)))
    {
        members(group).into_iter().for_each(|rank| done[rank] += 1);
    }
    let record = |(program, &done): (&Vec<&str>, &usize)| {
        let states = std::iter::repeat_n("done", done).chain(std::iter::repeat("open"));
        program
            .iter()
            .zip(states)
            .map(|(it, state)| format!("{it} all_reduce 4 Float {state}"))
            .collect()
    };
    let stuck = (0..programs.len()).filter(|&rank| done[rank] < programs[rank].len()).collect();
    (programs.iter().zip(&done).map(record).collect(), stuck)
}

#[test]
fn the_stuck_ranks_are_those_of_a_simulation() {
    let mut hangs = 0;
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let groups = ["01a", "01b", "12a", "02a", "23a"];
        let calls: Vec<_> = (0..6).filter_map(|_| rng.choice(groups)).collect();
        let of_rank = |rank: char| calls.iter().copied().filter(|it| it.contains(rank)).collect();
        let mut programs: Vec<Vec<_>> = "0123".chars().map(of_rank).collect();
        rng.shuffle(&mut programs[seed as usize % 4]);
        if seed % 5 == 0 {
            programs[1].pop();
        }
        let (records, stuck) = run_blocking(&programs);
        let records: Vec<Vec<_>> =
            records.iter().map(|it| it.iter().map(String::as_str).collect()).collect();
        let dumps = job("nccl", &records.iter().map(Vec::as_slice).collect::<Vec<_>>());
        let found = finding(&dumps);
        assert_eq!(found.hang, !stuck.is_empty());
        let mut waiting: Vec<_> = found.waits.iter().map(|wait| wait.ranks[0]).collect();
        waiting.sort_unstable();
        assert_eq!(waiting, stuck, "seed {seed}");
        hangs += usize::from(!stuck.is_empty());
    }
    assert!((15..45).contains(&hangs), "{hangs}");
}

#[test]
fn a_wrapped_buffer_is_named_and_never_guessed_over() {
    let mut dumps = job("gloo", &[&[SUMMED, SUMMED, SUMMING], &[SUMMED, SUMMED]]);
    overwrite(&mut dumps[0], 1);
    overwrite(&mut dumps[1], 2);
    assert_cause(&dumps, "missing_participant", &[1], "all_reduce #4");
    assert!(finding(&dumps).notes[0].contains("has wrapped on ranks 0, 1"));

    let mut dumps = job("nccl", &[&[SUMMING], &[SUMMING, "12a reduce 4 Int done"], &[SUMMING]]);
    overwrite(&mut dumps[1], 2);
    assert_refused(&dumps, "unknown whether rank 1 joined rank 0");
    let mut dumps = job("nccl", &[&[SUMMING, SUMMING], &[SUMMING, SUMMING]]);
    dumps.iter_mut().for_each(|dump| overwrite(dump, 2));
    assert_refused(&dumps, "has wrapped");
}

#[test]
fn dumps_of_different_jobs_are_named() {
    type Damage = fn(&mut Value);
    let cases: [(Damage, &str); 4] = [
        (|it| it["version"] = "2.4".into(), "versions are"),
        (|it| it["pg_config"]["0"]["ranks"] = "[0, 1, 2]".into(), "group 0 has"),
        (|it| it["entries"][0]["time_created_ns"] = 3_000_000_000u64.into(), "--clock-skew"),
        (|it| _ = it["entries"].as_array_mut().unwrap().pop(), "which rank 1 never began"),
    ];
    for (damage, expected) in cases {
        let mut dumps = job("gloo", &[&[SUMMED], &[SUMMED]]);
        damage(&mut dumps[1]);
        assert_refused(&dumps, "are from different jobs");
        assert_refused(&dumps, expected);
        assert_eq!(judge(&dumps, 3.0).is_ok(), expected == "--clock-skew");
    }
}

#[test]
fn a_transfer_must_name_its_own_rank_and_a_member() {
    assert_refused(&job("gloo", &[&[], &["0 send_0->1 4 Float open"]]), "rank 0 wrote this");
    assert_refused(&job("gloo", &[&["0 send_0->7 4 Float open"], &[]]), "no member 7");
}

#[test]
fn the_splits_of_an_all_to_all_must_add_up() {
    for name in ["all_to_all", "all_to_all_single"] {
        for state in ["open", "done"] {
            let call = format!("0 {name} 4 Float {state}");
            let mut dumps = job("nccl", &[&[&call], &[&call]]);
            dumps[0]["entries"][1]["output_sizes"] = json!([[2], [4]]);
            assert_cause(&dumps, "mismatch", &[0, 1], "8 elements are sent in all, but 10");
            dumps[1]["entries"][1]["output_sizes"] = json!([[2]]);
            assert_sound(&dumps);
        }
    }
    let mut dumps = job("nccl", &[&["0 all_to_all 4 Float open"], &[]]);
    dumps[0]["entries"][1]["output_sizes"] = json!([[6]]);
    assert_cause(&dumps, "missing_participant", &[1], "all_to_all");
}

#[test]
fn transfers_name_their_peers_by_position_in_an_unsorted_group() {
    let sent = ["201a send_0->1 4 Float done"];
    assert_sound(&job("nccl", &[&["201a recv_1<-0 4 Float done"], &[], &sent]));
    let dumps = job("nccl", &[&["201a recv_1<-0 4 Float open"], &[], &[]]);
    assert_cause(&dumps, "missing_participant", &[2], "recv from rank 2");
}

/// Three ranks that send to the next and then receive, as PyTorch's hook records them.
fn hooked_ring(caller: Option<&str>) -> Vec<Value> {
    let rank = |own: usize| {
        let send = format!("0 send_{own}->{} 4 Float open", (own + 1) % 3);
        let receive = format!("0 recv_{own}<-{} 4 Float open", (own + 2) % 3);
        let mut dump = dump("nccl2", 3, &[BARRIER, &send, &receive]);
        dump["comm_lib_version"] = "".into();
        for entry in dump["entries"].as_array_mut().unwrap() {
            caller.inspect(|name| entry["frames"] = json!([{"name": name}, {"name": "main"}]));
        }
        dump
    };
    (0..3).map(rank).collect()
}

#[test]
fn only_stack_frames_tell_a_hooked_batch_from_a_cycle() {
    assert!(assert_sound(&hooked_ring(None))[0].contains("cannot tell a batch"));
    assert!(finding(&hooked_ring(None)).undecided);
    let batched = finding(&hooked_ring(Some("batch_isend_irecv")));
    assert!(batched.causes.is_empty() && !batched.undecided);
    assert_cause(&hooked_ring(Some("send")), "wait_cycle", &[0, 1, 2], "send to rank 0");
}

#[test]
fn a_pickle_is_only_data_and_damage_is_an_error() {
    let Err(refusal) = Dump::from_pickle(b"\x80\x02cos\nmkdir\n(X\x01\0\0\0xtR.") else { panic!() };
    assert!(refusal.to_string().contains("plain data"), "{refusal}");
    // A dump whose unknown field is a list that holds itself.
    assert!(Dump::from_pickle(b"\x80\x02}X\x01\0\0\0x]q\0h\0as.").is_err());
    let (sound, mut rng) = (pickle(&hooked_ring(Some("send"))[0]), Rng::with_seed(0));
    let is_refused = |_: &usize| {
        let mut damaged = sound.clone();
        (0..3).for_each(|_| damaged[rng.usize(..sound.len())] = rng.u8(..));
        Dump::from_pickle(&damaged).is_err()
    };
    assert!((0..3000).filter(is_refused).count() > 2000);
}
