//! Host memory through which the program's own kernels learn of failures, and report theirs.
//!
//! `include/symm_mem_device.cuh` compiles this layout into programs, so it must never change.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crate::backend::SignalAction;
use crate::bootstrap::{Health, Presence, Team};
use crate::error::{Error, Status};

const ACTION_PUT: u8 = 1;
const ACTION_WAIT: u8 = 2;
/// Of `clock.abandoned` in the `Segment` of `kernels/layout.cuh`.
const ABANDONED_OFFSET: usize = 8;

#[repr(C)]
pub struct Watch {
    /// 0, or from a wait that gave up: its status, its action, 16 bits of peer and 32 of channel.
    /// One store writes it all, since atomic updates of host memory need not work from a GPU.
    report: AtomicU64,
    /// The status of the group.
    status: AtomicU32,
    _unused: u32,
    /// The GPU's address of the word in which all ones stop this rank's collectives and signals.
    stop_word: AtomicUsize,
    /// Whether each rank will signal no more. It is last, so that it can grow.
    has_left: [AtomicU8; crate::MAX_RANKS],
}

const _: () = assert!(std::mem::offset_of!(Watch, status) == 8);
const _: () = assert!(std::mem::offset_of!(Watch, stop_word) == 16);
const _: () = assert!(std::mem::offset_of!(Watch, has_left) == 24);

impl Watch {
    pub fn publish_segment(&self, address: usize) {
        self.stop_word.store(address + ABANDONED_OFFSET, Release);
    }

    pub fn publish(&self, health: &Health, group_size: usize) {
        self.status.store(health.check().err().map_or(0, |error| error.status as u32), Release);
        for (rank, has_left) in self.has_left[..group_size].iter().enumerate() {
            has_left.store((health.presence(rank) >= Presence::Left).into(), Release);
        }
    }

    /// Fails the group if a kernel has reported a failure.
    #[inline]
    pub fn collect_failure(&self, team: &Team) {
        let report = self.report.load(Acquire);
        if report != 0 && team.health.check().is_ok() {
            team.fail(explain(report, team));
        }
    }
}

#[cold]
fn explain(report: u64, team: &Team) -> Error {
    let (status, action) = (report as u8, (report >> 8) as u8);
    let peer = usize::from((report >> 16) as u16).min(team.size() - 1);
    let action = match action {
        ACTION_PUT => SignalAction::Put { to: peer },
        ACTION_WAIT => SignalAction::Wait { from: peer },
        _ => SignalAction::Barrier,
    };
    let operation = format!(
        "{} of the program's own kernel on rank {}",
        action.on_channel((report >> 32) as usize),
        team.rank
    );
    if status == Status::PeerLost as u8 {
        return team.peer_lost(operation, peer);
    }
    failure!(
        Timeout,
        "{operation} in group {:?}: rank {peer} did not arrive in time; the ranks' blocks must fit \
         on the GPU together; {}",
        team.name,
        team.advice_on_missing(&[peer], team.timeout())
    )
}
