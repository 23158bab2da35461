//! A dump does not say which rank wrote it, so its path must.

use std::ffi::OsStr;
use std::path::Path;

use crate::Error;

/// The rank of each file, from its name or else its folder's. `None` if no name has a number.
pub fn ranks_of(paths: &[&Path]) -> Result<Option<Vec<usize>>, Error> {
    let mut numbers: Vec<_> = paths.iter().map(|path| number_in(path.file_name())).collect();
    let has_own_folders = paths.array_windows().all(|[a, b]| a.parent() != b.parent());
    if numbers.iter().all(Option::is_none) && paths.len() > 1 && has_own_folders {
        let folders = paths.iter().map(|path| path.parent().and_then(Path::file_name));
        numbers = folders.map(number_in).collect();
    }
    if numbers.iter().all(Option::is_none) {
        return Ok(None);
    }
    let cause = "has no rank in its name, but others do: name it as in trace_rank3.json";
    let ranks = numbers.into_iter().zip(paths);
    let ranks = ranks.map(|(rank, path)| rank.ok_or_else(|| Error::in_file(path, cause)));
    ranks.collect::<Result<_, _>>().map(Some)
}

/// The number that follows `rank`, or else the last one.
fn number_in(name: Option<&OsStr>) -> Option<usize> {
    let name = name?.to_string_lossy().to_lowercase();
    let is_other = |letter: char| !letter.is_ascii_digit();
    let labelled = name.split("rank").skip(1).map(|rest| rest.trim_start_matches(['_', '-', '=']));
    let labelled = labelled.filter_map(|rest| rest.split(is_other).next());
    let digits = labelled.chain(name.rsplit(is_other)).find(|digits| !digits.is_empty())?;
    digits.parse::<u32>().ok().map(|rank| rank as usize)
}
