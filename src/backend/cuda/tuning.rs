//! How much of a GPU a collective takes, and what the ranks agree on for that.

use serde::{Deserialize, Serialize};

use super::layout::{MAX_BLOCKS, MAX_CLUSTER, MAX_THREADS};
use super::limits;
use crate::backend::{Plan, Prelude};
use crate::collective::{Algorithm, Limits};
use crate::error::Result;
use crate::settings;

/// What a rank with a GPU of its own takes, leaving the other SMs to compute.
pub const DEFAULT_BLOCKS: usize = 32;
/// Small blocks spread a small message over more SMs.
const FEWEST_INLINE_THREADS: usize = 128;
/// A smaller cluster costs more than it saves.
const FEWEST_IN_A_CLUSTER: usize = 4;
/// They have work to do only if the ranks' inputs lie in different places.
const BLOCKS_AFTER_A_FETCH: usize = 4;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Tuning {
    pub limits: Limits,
    max_blocks: usize,
}

pub struct Grid {
    pub blocks: usize,
    /// In each of a block's `crews`.
    pub threads: usize,
    pub crews: usize,
    /// How many blocks run together, and reach each other's shared memory.
    pub cluster: usize,
}

impl Grid {
    pub const FOR_HEADERS: Self = Self::new(1, FEWEST_INLINE_THREADS);

    pub const fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks, threads, crews: 1, cluster: 1 }
    }
}

impl Tuning {
    /// `sharing` ranks, this one included, run on a GPU with `multiprocessors`.
    pub fn propose(
        size: usize,
        multiprocessors: usize,
        sharing: usize,
        is_gated: bool,
    ) -> Result<Self> {
        // Blocks that wait for one another must all be resident at once.
        let share = (multiprocessors / sharing).clamp(1, MAX_BLOCKS);
        let positive = |text: &str| text.parse().ok().filter(|&blocks| blocks > 0);
        let wanted =
            settings::parsed("SYMM_MEM_MAX_BLOCKS", "a whole number, 1 or above", positive)?;
        let default = if sharing > 1 { share } else { DEFAULT_BLOCKS };
        Ok(Self {
            limits: limits::propose(size, sharing > 1, is_gated)?,
            max_blocks: wanted.unwrap_or(default).min(share),
        })
    }

    pub fn min(self, other: Self) -> Self {
        Self {
            limits: self.limits.min(other.limits),
            max_blocks: self.max_blocks.min(other.max_blocks),
        }
    }

    /// For a call whose size only some ranks know.
    pub fn largest_grid(&self) -> Grid {
        Grid::new(self.max_blocks, MAX_THREADS)
    }

    /// A block takes a row at a time.
    #[inline]
    pub fn grid_for_rows(&self, plan: &Plan<'_>, size: usize, rows: usize) -> Grid {
        let for_rows = rows.min(self.max_blocks);
        let blocks = if plan.algorithm.is_inline() {
            for_rows + 1
        } else {
            for_rows.max(self.grid(plan, size).blocks)
        };
        Grid::new(blocks, MAX_THREADS)
    }

    /// A cluster for each row and one for the headers, if that gives each word a thread.
    #[inline]
    pub fn clusters_for_rows(&self, rows: usize, row_words: usize) -> Option<Grid> {
        let wanted = row_words.div_ceil(FEWEST_INLINE_THREADS).min(MAX_CLUSTER);
        let cluster = 1 << self.max_blocks.checked_div(rows)?.min(wanted).checked_ilog2()?;
        let threads = row_words.div_ceil(cluster).next_multiple_of(32);
        let grid = Grid { cluster, ..Grid::new((rows + 1) * cluster, threads) };
        (cluster >= FEWEST_IN_A_CLUSTER && threads <= MAX_THREADS).then_some(grid)
    }

    /// All ranks arrive at the same grid, since blocks of one index work together.
    #[inline]
    pub fn grid(&self, plan: &Plan<'_>, size: usize) -> Grid {
        let bytes = plan.pattern.bytes;
        let bulk = |bytes: usize| {
            let blocks = bytes.div_ceil(16 * MAX_THREADS).min(self.max_blocks);
            Grid::new(blocks, MAX_THREADS)
        };
        // One more block deals with the headers.
        let inline = |bytes: usize| {
            let words = bytes.div_ceil(8);
            let threads = words.div_ceil(self.max_blocks).next_multiple_of(32);
            let threads = threads.clamp(FEWEST_INLINE_THREADS, MAX_THREADS);
            Grid::new(words.div_ceil(threads).min(self.max_blocks) + 1, threads)
        };
        match plan.algorithm {
            Algorithm::OneShotInline => inline(bytes),
            Algorithm::TwoShotInline => inline(bytes.div_ceil(size)),
            Algorithm::OneShot if matches!(plan.prelude, Prelude::Fetched(_)) => {
                bulk(bytes.min(16 * MAX_THREADS * BLOCKS_AFTER_A_FETCH))
            }
            Algorithm::OneShot => bulk(bytes),
            Algorithm::TwoShot => bulk(bytes.div_ceil(size)),
        }
    }
}
