//! What a subcommand returns, and how that becomes text, JSON and an exit status.

use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;

use serde_json::{Value, json};

/// The longest list in a summary. The JSON has everything.
const MOST_LISTED: usize = 12;

/// The result of a subcommand that understood its input.
#[derive(Clone, Default)]
pub struct Answer {
    /// The summary for people.
    pub lines: Vec<String>,
    /// The fields of the `--json` object, besides `ok` and `error`.
    pub fields: serde_json::Map<String, Value>,
    /// The reasons for a sound "no". With none, the answer is a success.
    pub refusals: Vec<String>,
}

impl Answer {
    /// Adds an indented line of the summary, aligned with its neighbours.
    pub fn row(&mut self, label: &str, value: impl Display) {
        self.lines.push(format!("  {label:<12}{value}"));
    }

    /// Adds the first few of `items`, beneath the last row.
    pub fn list(&mut self, items: impl IntoIterator<Item = impl Display>) {
        self.lines.extend(first_few(items).iter().map(|item| format!("    {item}")));
    }

    /// Sets a field of the JSON object.
    pub fn field(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }
}

/// Input or usage that allows no answer.
pub struct BadInput(pub String);

impl BadInput {
    /// A fault in the file at `path`.
    pub fn in_file(path: &Path, cause: impl Display) -> Self {
        Self(format!("{}: {cause}", path.display()))
    }

    /// A fault in a plan that Lowwater itself made.
    pub fn unproved(fault: impl Display) -> Self {
        Self(format!("internal error: the checker refused the plan: {fault}"))
    }
}

/// The fields of a struct, or of a JSON object.
pub fn fields_of(value: impl serde::Serialize) -> serde_json::Map<String, Value> {
    if let Value::Object(fields) = json!(value) { fields } else { serde_json::Map::new() }
}

/// One object with the fields of both.
pub fn merged(value: impl serde::Serialize, more: Value) -> Value {
    fields_of(value).into_iter().chain(fields_of(more)).collect()
}

/// The start of a list, and then how many more there are.
pub fn first_few(items: impl IntoIterator<Item = impl Display>) -> Vec<String> {
    let mut items = items.into_iter();
    let mut shown = Vec::from_iter(items.by_ref().take(MOST_LISTED).map(|item| item.to_string()));
    shown.extend(Some(items.count()).filter(|&more| more > 0).map(|it| format!("and {it} more")));
    shown
}

/// The same on one line, with long names cut short.
pub fn in_a_line(names: impl IntoIterator<Item = impl Display>) -> String {
    first_few(names.into_iter().map(|name| format!("{name:.40}"))).join(", ")
}

/// Writes a share such as 0.125 as `12.50%`.
pub fn percent(share: f64) -> String {
    format!("{:.2}%", share * 100.0)
}

/// Writes a number with its noun, as in `1 point` and `2 points`.
pub fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Writes a size both rounded and exactly, since only the exact one is safe to use as a budget.
pub fn bytes(count: u64) -> String {
    let rounded = lowwater::size::show(count);
    if count < 1024 { rounded } else { format!("{rounded} ({count} bytes)") }
}

/// Prints the result on standard output and any complaint on standard error. Returns the status.
pub fn print(result: Result<Answer, BadInput>, as_json: bool) -> i32 {
    let (mut answer, status) = match result {
        Ok(answer) if answer.refusals.is_empty() => (answer, 0),
        Ok(answer) => (answer, 1),
        Err(BadInput(cause)) => (Answer { refusals: vec![cause], ..Answer::default() }, 2),
    };
    if as_json {
        answer.field("ok", status == 0);
        answer.field("error", json!((status != 0).then(|| answer.refusals.join("\n"))));
        answer.lines = vec![Value::Object(answer.fields).to_string()];
    }
    let mut stdout = io::stdout().lock();
    let written = answer.lines.iter().try_for_each(|line| writeln!(stdout, "{}", printable(line)));
    answer.refusals.iter().for_each(|refusal| complain(refusal));
    match written.and_then(|()| stdout.flush()) {
        // A reader that left early, as `head` does, has what it wanted.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            complain(&format!("cannot write to standard output: {error}"));
            2
        }
        _ => status,
    }
}

fn complain(message: &str) {
    // There is nowhere left to report a failure to print.
    let _ = writeln!(io::stderr(), "lowwater: {}", printable(message));
}

/// Names come from files, and must not steer the terminal. The escapes are also valid JSON.
fn printable(line: &str) -> String {
    let show = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    if line.contains(char::is_control) { line.chars().map(show).collect() } else { line.into() }
}
