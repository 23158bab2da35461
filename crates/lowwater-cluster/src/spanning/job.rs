//! What every phase shares: the caller's hooks, and how to search.

use fearless_simd::Level;

use crate::Options;
use crate::error::{Error, heed};

/// How near points are found. Both ways give the same tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Search {
    Tree,
    Dense,
}

pub struct Job<'a> {
    pub options: &'a Options<'a>,
    pub level: Level,
    /// By default, each phase tries the tree on a sample and takes the cheaper way.
    pub search: Option<Search>,
}

impl<'a> Job<'a> {
    pub fn new(options: &'a Options<'a>) -> Self {
        Self { options, level: Level::new(), search: None }
    }

    pub fn go_on(&self) -> Result<(), Error> {
        heed(self.options.cancel)
    }

    pub fn report(&self, share: f64) -> Result<(), Error> {
        self.options.progress.inspect(|progress| progress(share));
        self.go_on()
    }
}
