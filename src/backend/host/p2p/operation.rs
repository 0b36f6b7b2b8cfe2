//! A posted transfer, and the batch that it reports to.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use smallvec::SmallVec;

use crate::p2p::Transfer;

const NOT_DONE: usize = usize::MAX;

pub struct Batch {
    remaining: AtomicUsize,
    /// The peer of each operation that is done.
    peers: SmallVec<[AtomicUsize; 2]>,
}

impl Batch {
    #[inline]
    pub fn new(operations: usize) -> Arc<Self> {
        let peers = (0..operations).map(|_| AtomicUsize::new(NOT_DONE)).collect();
        Arc::new(Self { remaining: AtomicUsize::new(operations), peers })
    }

    #[inline]
    pub fn is_done(&self) -> bool {
        self.remaining.load(Ordering::Acquire) == 0
    }

    pub fn peer_of(&self, index: usize) -> Option<usize> {
        Some(self.peers[index].load(Ordering::Acquire)).filter(|&peer| peer != NOT_DONE)
    }
}

pub struct Operation {
    pub transfer: Transfer,
    pub batch: Arc<Batch>,
    pub index: usize,
}

impl Operation {
    #[inline(always)]
    pub fn finish(self, peer: usize) {
        self.batch.peers[self.index].store(peer, Ordering::Release);
        // Operations finish only under the engine's lock, so this needs no atomic update.
        let remaining = &self.batch.remaining;
        remaining.store(remaining.load(Ordering::Relaxed) - 1, Ordering::Release);
    }
}
