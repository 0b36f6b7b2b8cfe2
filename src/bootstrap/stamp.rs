//! What ranks of all versions can read of one another, and so find out that they differ.

#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use crate::error::Result;

/// Raise it whenever a message between ranks or a layout in shared memory changes.
const FORMAT_VERSION: u32 = 9;

/// The start of a rank's card. Its encoding never changes, and nor does that of a failed outcome.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    version: u32,
    pub id: u128,
    /// The id that the rank has found on rank 0's card.
    pub leader_id: Option<u128>,
}

impl Stamp {
    pub fn new(id: u128) -> Self {
        Self { version: FORMAT_VERSION, id, leader_id: None }
    }

    /// Whether the rest of the card can be read.
    pub fn has_our_version(&self) -> bool {
        self.version == FORMAT_VERSION
    }

    /// Compares rank 0's stamp with that of `rank`.
    pub fn check_agrees(&self, rank: usize, stamp: &Self) -> Result<()> {
        ensure!(
            stamp.version == self.version,
            Mismatch,
            "the ranks' libraries differ in the format of messages and shared memory: rank 0 has \
             version {} and rank {rank} has version {}; give all ranks the same libsymm_mem.so",
            self.version,
            stamp.version
        );
        Ok(())
    }
}
