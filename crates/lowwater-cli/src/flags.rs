//! The flags and values that several subcommands take.

use std::num::NonZeroUsize;
use std::time::Duration;

use lowwater::Limits;

#[derive(clap::Args)]
pub struct Threads {
    /// The most threads to use. By default, one for each core. The result is the same.
    #[arg(long = "threads", value_name = "N", value_parser = parse_count)]
    #[arg(allow_negative_numbers = true)]
    pub most: Option<NonZeroUsize>,
}

impl Threads {
    /// The default limits on these threads. A time limit starts now.
    pub fn limits(&self, time_limit: Option<Duration>) -> Limits<'static> {
        let limits = Limits { threads: self.most, ..Limits::default() };
        time_limit.map_or(limits, |limit| limits.with_time_limit(limit))
    }
}

pub fn parse_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse().map_err(|_| "write a whole number, 1 or more")
}

pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let limit = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    limit.ok_or("write a number of seconds, 0 or more, as in 2.5")
}
