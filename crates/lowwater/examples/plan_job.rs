//! Plans two ranks with a back end, as `lowwater plan A B --backends FILE --budget 300` does.

use lowwater::job::{self, Rank};
use lowwater::{Goal, Options, format};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures");
    let graphs = [
        format::graph_from_json(&std::fs::read_to_string(folder.join("rank0.json"))?)?,
        format::graph_from_json(&std::fs::read_to_string(folder.join("rank1.json"))?)?,
    ];
    let backends = format::backends_from_toml("[[backend]]\nname = 'npu'\nsupported = ['conv']")?;

    let ranks = graphs.each_ref().map(Rank::new);
    let plan = job::plan(&ranks, &backends, &Options::new(Goal::Budget(300)))?.plan()?;
    println!("{}", format::plan_to_json(&plan));

    assert!(job::check(&graphs.each_ref(), &plan)?.is_valid());
    assert!(plan.ranks.iter().all(|rank| rank.segments[0].backend == "npu"));
    Ok(())
}
