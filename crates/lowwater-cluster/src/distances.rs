//! Spanning trees of distances that the caller has measured.

use crate::dendrogram::Components;
use crate::error::heed;
use crate::spanning::sort_edges;
use crate::{Coordinate, Device, Edge, Error, Options, Points, SpanningTree};

/// The share of an entry that may be rounding error, as in 1 less a cosine in `f32`.
const ROUNDING: f64 = 1e-5;

/// A symmetric matrix of distances. An infinite or absent entry is a pair with no edge.
///
/// ```
/// use lowwater_cluster::{Distances, Options};
///
/// let distances = Distances::dense(&[0.0, 2.0, 5.0, 2.0, 0.0, 4.0, 5.0, 4.0, 0.0], 3)?;
/// let tree = distances.spanning_tree(&Options::default())?;
/// assert_eq!(tree.edges.iter().map(|edge| edge.weight).sum::<f64>(), 6.0);
/// # Ok::<(), lowwater_cluster::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Distances<'a, T> {
    values: &'a [T],
    count: usize,
    /// Where each row starts among the values, and the column of each value.
    sparse: Option<(&'a [usize], &'a [usize])>,
}

/// An edge's weight, length and ends, which is the order of edges among points too.
type Rank = (f64, f64, [u32; 2]);

impl<'a, T: Coordinate> Distances<'a, T> {
    /// `values` are `count` rows of `count` distances.
    pub fn dense(values: &'a [T], count: usize) -> Result<Self, Error> {
        if count.checked_mul(count) != Some(values.len()) {
            return Err(Error::NotSquare { rows: values.len() / count.max(1), columns: count });
        }
        Self { values, count, sparse: None }.counted()
    }

    /// Compressed sparse rows: row `i` has the entries from `starts[i]` up to `starts[i + 1]`, by
    /// rising column. As in scikit-learn, a core distance is the row's `k`-th least *stored* entry,
    /// so a point counts itself only if the diagonal is stored.
    pub fn sparse(
        starts: &'a [usize],
        columns: &'a [usize],
        values: &'a [T],
    ) -> Result<Self, Error> {
        let count = starts.len().saturating_sub(1);
        let is_sound = |&row: &usize| {
            columns.get(starts[row]..starts[row + 1]).is_some_and(|own| {
                starts[row + 1] <= values.len()
                    && own.is_sorted_by(|a, b| a < b)
                    && own.last().is_none_or(|&last| last < count)
            })
        };
        match (0..count).find(|row| !is_sound(row)) {
            Some(row) => Err(Error::SparseRow(row)),
            None => Self { values, count, sparse: Some((starts, columns)) }.counted(),
        }
    }

    fn counted(self) -> Result<Self, Error> {
        match self.count {
            0 => Err(Error::Empty),
            count if count > Points::<T>::MOST => Err(Error::TooMany(count)),
            _ => Ok(self),
        }
    }

    /// Checks the entries, and finds the tree on one thread. Parts that no edge joins are joined at
    /// infinity. Of the options, the metric means nothing here.
    pub fn spanning_tree(&self, options: &Options) -> Result<SpanningTree, Error> {
        if options.device != Device::Cpu {
            return Err(Error::Gpu("precomputed distances are only spanned on the CPU".into()));
        }
        options.check_k(self.count)?;
        self.check(options)?;
        let core = |row| {
            heed(options.cancel)?;
            let mut lengths: Vec<f64> = self.lengths(row).map(|(_, length)| length).collect();
            lengths.resize(lengths.len().max(options.k), f64::INFINITY);
            Ok(*lengths.select_nth_unstable_by(options.k - 1, f64::total_cmp).1)
        };
        let cores: Vec<f64> = (0..self.count).map(core).collect::<Result<_, Error>>()?;
        let ranks = match self.sparse {
            None => self.by_prim(&cores, options)?,
            Some(_) => self.by_kruskal(&cores, options)?,
        };
        let mut edges: Vec<_> =
            ranks.iter().map(|&(weight, _, ends)| Edge { ends, weight }).collect();
        options.on_threads(edges.len(), || {
            sort_edges(&mut edges);
            Ok(())
        })?;
        Ok(SpanningTree { edges, core_distances: cores })
    }

    /// A row's stored entries, with their columns.
    fn entries(&self, row: usize) -> impl Iterator<Item = (usize, f64)> {
        let range = match self.sparse {
            None => row * self.count..(row + 1) * self.count,
            Some((starts, _)) => starts[row]..starts[row + 1],
        };
        let column =
            move |at: usize| self.sparse.map_or_else(|| at - row * self.count, |s| s.1[at]);
        range.map(move |at| (column(at), self.values[at].into()))
    }

    fn entry(&self, row: usize, column: usize) -> Option<f64> {
        let at = match self.sparse {
            None => row * self.count + column,
            Some((starts, columns)) => {
                starts[row] + columns[starts[row]..starts[row + 1]].binary_search(&column).ok()?
            }
        };
        Some(self.values[at].into())
    }

    /// An entry without its rounding errors, and the same whichever row comes first.
    fn length(&self, row: usize, column: usize, value: f64) -> f64 {
        let longer = value.max(self.entry(column, row).unwrap_or(0.0));
        if row != column && longer > 0.0 { longer } else { 0.0 }
    }

    fn lengths(&self, row: usize) -> impl Iterator<Item = (usize, f64)> {
        self.entries(row).map(move |(column, value)| (column, self.length(row, column, value)))
    }

    fn check(&self, options: &Options) -> Result<(), Error> {
        let finite = self.values.iter().map(|&value| value.into()).filter(|v: &f64| v.is_finite());
        let slack = ROUNDING * finite.fold(0.0, f64::max).min(1.0);
        for row in 0..self.count {
            heed(options.cancel)?;
            for (column, value) in self.entries(row) {
                if value.is_nan() || value < -slack || row == column && value > slack {
                    return Err(Error::NotDistance { row, column, value });
                }
                let mirrored = self.entry(column, row);
                let other = mirrored.unwrap_or(0.0);
                // A mirror that is no distance is named when its own row comes.
                if other >= -slack && (value - other).abs() > slack + ROUNDING * value.min(other) {
                    return Err(Error::Asymmetric { row, column, value, mirrored });
                }
            }
        }
        Ok(())
    }

    fn by_prim(&self, cores: &[f64], options: &Options) -> Result<Vec<Rank>, Error> {
        let unreached = |row| (row, rank(cores, 0, row, f64::INFINITY));
        let mut outside: Vec<(usize, Rank)> = (1..self.count).map(unreached).collect();
        let (mut last, mut ranks) = (0, Vec::with_capacity(outside.len()));
        while !outside.is_empty() {
            heed(options.cancel)?;
            let mut next = 0;
            for index in 0..outside.len() {
                let (row, least) = &mut outside[index];
                let value: f64 = self.values[last * self.count + *row].into();
                // The mirrored entry is far off in memory, and can only make the edge longer.
                if value <= least.0 {
                    let edge = rank(cores, last, *row, self.length(last, *row, value));
                    *least = if edge < *least { edge } else { *least };
                }
                next = if outside[index].1 < outside[next].1 { index } else { next };
            }
            let (row, least) = outside.remove(next);
            ranks.push(least);
            last = row;
        }
        Ok(ranks)
    }

    fn by_kruskal(&self, cores: &[f64], options: &Options) -> Result<Vec<Rank>, Error> {
        let mut ranks = Vec::new();
        for row in 0..self.count {
            heed(options.cancel)?;
            let is_first = |column| column > row || self.entry(column, row).is_none();
            let own = self.lengths(row).filter(|&(column, _)| is_first(column));
            ranks.extend(own.map(|(column, length)| rank(cores, row, column, length)));
        }
        ranks.extend((1..self.count).map(|row| rank(cores, 0, row, f64::INFINITY)));
        ranks.sort_unstable_by_key(|(weight, length, ends)| {
            (weight.to_bits(), length.to_bits(), *ends)
        });
        let mut components = Components::new(self.count as u32);
        ranks.retain(|(_, _, ends)| {
            let roots = ends.map(|end| components.root(end));
            (roots[0] != roots[1]).then(|| components.join(roots)).is_some()
        });
        Ok(ranks)
    }
}

fn rank(cores: &[f64], a: usize, b: usize, length: f64) -> Rank {
    (length.max(cores[a]).max(cores[b]), length, [a.min(b) as u32, a.max(b) as u32])
}
