//! Five real models, against the cheapest schedules known for them.

use std::fs::read_to_string;

use lowwater::format::graph_from_json;
use lowwater::job::{self, Quality, Rank};
use lowwater::{Goal, Options};

use crate::shared::shared_data;

#[test]
fn real_models_cost_no_more_than_the_best_known() {
    let Some(folder) = shared_data("graphs") else { return };
    let best = read_to_string(folder.join("best.json")).unwrap();
    let best: serde_json::Value = serde_json::from_str(&best).unwrap();
    let mut ratios = Vec::new();
    for (name, rows) in best["graphs"].as_object().unwrap() {
        let text = read_to_string(folder.join(format!("{name}.json"))).unwrap();
        let graph = graph_from_json(&text).unwrap();
        for row in rows.as_array().unwrap() {
            let budget = row["budget_bytes"].as_u64().unwrap();
            let planned = job::plan(&[Rank::new(&graph)], &[], &Options::new(Goal::Budget(budget)));
            let outcome = planned.unwrap().ranks.remove(0).verdict.unwrap();
            assert!(
                outcome.arena_bytes.unwrap() as f64 <= 1.03 * outcome.peak_bytes as f64,
                "{name}"
            );
            let Quality::Peak { added_cost_bound, .. } = outcome.quality else { panic!("{name}") };
            let ratio = outcome.added_cost / row["added_cost"].as_f64().unwrap();
            assert!(ratio <= 1.02, "{name} at {budget} bytes costs {ratio} times the best known");
            let share = added_cost_bound / outcome.added_cost;
            assert!((0.5..=1.0).contains(&share), "{name} at {budget}: the bound is {share} of it");
            ratios.push(ratio);
        }
    }
    assert!(ratios.iter().sum::<f64>() <= 0.97 * ratios.len() as f64, "{ratios:?}");
}
