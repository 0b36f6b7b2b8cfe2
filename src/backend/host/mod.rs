//! The host back end: shared memory between the processes of one machine, and SIMD.

mod afar;
mod gemm;
mod memory;
#[cfg(test)]
mod model;
mod one_shot;
mod p2p;
mod reduce;
mod segment;
#[cfg_attr(test, path = "model/shared.rs")]
mod shared;
mod signal;
mod step;
mod two_shot;
mod uneven;
mod wait;
mod write_out;

use std::collections::BTreeSet;
use std::sync::Arc;

use rustix::thread::{CpuSet, sched_getaffinity};

use afar::MeshTransport;
pub use afar::check_one_host;
pub use gemm::multiply;
pub use memory::HostMemory;
pub use p2p::HostCourier;
pub use reduce::Simd;
use segment::Segment;
use shared::copy;
use step::Steps;
use write_out::write_out;
#[cfg(test)]
pub use {p2p::RING_SIZES, segment::SIZES as SEGMENT_SIZES};

use super::{Access, Plan, Prelude, Signal, Transport};
use crate::bootstrap::Team;
use crate::collective::{Algorithm, Factor, Limits, RmsNorm, Splits};
use crate::device::Stream;
use crate::error::Result;

pub struct HostTransport {
    team: Arc<Team>,
    segment: Segment,
    limits: Limits,
    simd: Simd,
    /// Whether each rank can have a CPU of its own. If not, spinning only delays the awaited rank.
    may_spin: bool,
}

/// Collective.
pub fn connect(team: &Arc<Team>) -> Result<Box<dyn Transport>> {
    Ok(match team.spans_hosts() {
        true => Box::new(MeshTransport::connect(team)?),
        false => Box::new(HostTransport::connect(team)?),
    })
}

impl HostTransport {
    fn connect(team: &Arc<Team>) -> Result<Self> {
        let settings = Simd::chosen().and_then(|simd| Ok((simd, default_limits(team.size())?)));
        let offer = settings.clone().map(|(_, limits)| (limits, allowed_cpus()));
        let offers = team.all_gather("connect", offer)?;
        let (simd, ours) = settings?;
        let limits = offers.iter().map(|(limits, _)| *limits).fold(ours, Limits::min);
        let cpus: BTreeSet<_> = offers.iter().flat_map(|(_, cpus)| cpus).collect();
        let (segment, may_spin) = (Segment::share(team)?, team.size() <= cpus.len());
        log::debug!("group {:?} is connected on the host: {simd}, {limits:?}", team.name);
        Ok(Self { team: Arc::clone(team), segment, limits, simd, may_spin })
    }
}

impl Transport for HostTransport {
    fn limits(&self) -> &Limits {
        &self.limits
    }

    unsafe fn collective(&self, plan: &Plan<'_>, _: Stream) -> Result<()> {
        let mut steps = Steps::begin(self, plan.call);
        if let Prelude::ShareFactor(Factor::Value(factor)) = plan.prelude {
            steps.step_with_factor(factor)?;
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            if let Some(source) = plan.prelude.preload() {
                copy(source, plan.input.address, plan.pattern.bytes);
            }
            match plan.algorithm {
                Algorithm::OneShotInline => one_shot::run_inline(&mut steps, plan, None),
                Algorithm::OneShot => one_shot::run(steps, plan, None),
                Algorithm::TwoShot | Algorithm::TwoShotInline => two_shot::run(steps, plan),
            }
        }
    }

    unsafe fn all_to_all_uneven(&self, plan: &Plan<'_>, splits: &Splits, _: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the buffers.
        unsafe { uneven::run(Steps::begin(self, plan.call), plan, splits) }
    }

    unsafe fn all_reduce_rms_norm(
        &self,
        plan: &Plan<'_>,
        norm: &RmsNorm,
        stream: Stream,
    ) -> Result<()> {
        let steps = || Steps::begin(self, plan.call);
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match plan.algorithm {
                Algorithm::OneShotInline => one_shot::run_inline(&mut steps(), plan, Some(norm)),
                Algorithm::OneShot if norm.row_bytes() <= segment::STAGE_BYTES => {
                    one_shot::run(steps(), plan, Some(norm))
                }
                _ => self.collective(plan, stream).map(|()| {
                    let (bytes, sources) = (0..plan.pattern.bytes, &[plan.output.address]);
                    reduce::Rows { norm, bytes, sources, when_read: &|| () }.normalise(self.simd);
                }),
            }
        }
    }

    unsafe fn signal(&self, signal: &Signal<'_>, _: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the pads.
        unsafe { signal::Pads::new(self, signal) }.run()
    }

    unsafe fn access(&self, access: &Access<'_>, stream: Stream) -> Result<()> {
        let (from, to) = access.addresses();
        // SAFETY: the caller vouches for both sides and the pads.
        unsafe {
            copy(from, to, access.bytes);
            access.signal.as_ref().map_or(Ok(()), |signal| self.signal(signal, stream))
        }
    }
}

/// One shot saves a barrier but reads `size` times the data, so its range shrinks with the group.
fn default_limits(size: usize) -> Result<Limits> {
    let defaults = Limits {
        one_shot_inline: if size <= 2 { 8192 } else { (8192 / size).max(32) },
        two_shot_inline: 0,
        inline_part: 0,
        inline_broadcast: 0,
        inline_reduction: 0,
        // Two ranks read no more of each other's memory that way than two shots read and write.
        normalises_in_one_shot: size <= 2,
    };
    Limits::configure(defaults, Limits { one_shot_inline: segment::STAGE_BYTES, ..defaults })
}

fn allowed_cpus() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect()
}
