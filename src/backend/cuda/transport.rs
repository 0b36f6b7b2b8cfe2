//! Collectives by our own kernels: connects the ranks' segments, and launches the kernels.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::gate::Gate;
use super::gpu::Gpu;
use super::layout::{
    self, BufferArguments, CollectiveArguments, DeliveryArguments, FactorArguments, NormArguments,
    UnevenArguments,
};
use super::module::Module;
use super::multimem::{Multimem, Proposal};
use super::program::Kernel;
use super::station::{Site, Station};
use super::tuning::{Grid, Tuning};
use crate::MAX_RANKS;
use crate::backend::{
    self, Access, Backend, Buffer, Memory, Plan, Prelude, Region, Sharing, Signal, Transport,
};
use crate::collective::{Algorithm, Arithmetic, Combine, Factor, Limits, Part, RmsNorm, Splits};
use crate::device::{Device, Stream};
use crate::error::{Error, Result};
use crate::settings;

pub struct CudaTransport {
    pub station: Arc<Station>,
    pub(super) tuning: Tuning,
    pub(super) multimem: Multimem,
    module: &'static Module,
    /// Where our segment has the ranks' factors.
    factors: usize,
    gate: Option<Gate>,
}

#[derive(Serialize, Deserialize)]
struct Introduction {
    tuning: Tuning,
    multicast: Proposal,
    first_epoch: u64,
}

impl CudaTransport {
    /// Collective. `sharing` gives every rank a pointer to all memory from `allocator`.
    pub fn connect(site: &Site, allocator: Backend, sharing: &dyn Sharing) -> Result<Self> {
        let (team, gpu, size, sharers) = (&site.team, site.gpu, site.team.size(), site.sharing());
        // Other groups of the world run at the same time, and probably crowd their GPUs as we do.
        let neighbours = if sharers > 1 { (sharers * team.mesh.size()).div_ceil(size) } else { 1 };

        let gate = Gate::where_needed(site)?;
        let module = Module::get(gpu, size);
        let introduction = module.clone().and_then(|_| {
            Ok(Introduction {
                tuning: Tuning::propose(
                    size,
                    gpu.properties.multiprocessors,
                    neighbours,
                    gate.is_some(),
                )?,
                multicast: Proposal::new(gpu, allocator, size, sharers)?,
                first_epoch: settings::first_epoch()?,
            })
        });
        let introductions = team.all_gather("prepare the GPU", introduction)?;
        let (module, first) = (module?, &introductions[0]);

        let segment = backend::allocate(Device::Cuda(gpu.index), allocator, layout::SEGMENT_BYTES);
        let station = sharing.share(segment, layout::SEGMENT_BYTES).and_then(|segments| {
            initialise(gpu, segments[team.rank].as_ref(), first.first_epoch)?;
            let factors = segments[team.rank].address() + layout::FACTORS_OFFSET;
            let segments = segments.into_iter().map(Some).collect();
            Ok((Station::new(site, module.signal, segments)?, factors))
        });
        let (station, factors) = team.agree("map the peers' GPUs", station)?;

        let tuning = introductions.iter().map(|it| it.tuning).fold(first.tuning, Tuning::min);
        log::debug!(
            "group {:?} is connected on cuda:{}, shared by {sharers}{}: {tuning:?}",
            team.name,
            gpu.index,
            if gate.is_some() { " in turns" } else { "" }
        );
        let multimem = Multimem::new(introductions.iter().map(|it| &it.multicast));
        Ok(Self { station, tuning, multimem, module, factors, gate })
    }

    /// Launches the group's next collective.
    ///
    /// # Safety
    /// `arguments` must be the kernel's second parameter, and what it points to must be valid.
    #[inline]
    pub(super) unsafe fn launch<T>(
        &self,
        kernel: &Kernel,
        grid: Grid,
        arguments: &T,
        stream: Stream,
    ) -> Result<()> {
        let station = &*self.station;
        // SAFETY: the caller vouches for the arguments.
        let launch = || unsafe { station.launch(kernel, grid, arguments, stream) };
        station.enqueue(&station.collectives, stream, launch)
    }

    /// The same for a kernel that sends the packets of `plan`, which go ahead if there is a gate.
    #[inline]
    unsafe fn launch_plan<T>(
        &self,
        plan: &Plan<'_>,
        kernel: &Kernel,
        grid: Grid,
        arguments: &T,
        stream: Stream,
    ) -> Result<()> {
        let is_one_shot = plan.algorithm == Algorithm::OneShotInline;
        let Some(gate) =
            self.gate.as_ref().filter(|_| is_one_shot && plan.call.padding_bytes() == 0)
        else {
            // SAFETY: the caller vouches for the arguments.
            return unsafe { self.launch(kernel, grid, arguments, stream) };
        };
        let station = &*self.station;
        let delivery = DeliveryArguments { call: collective_arguments(plan), gates: gate.address };
        let for_delivery = self.tuning.grid(plan, station.team.size());
        // SAFETY: as above.
        station.enqueue(&station.collectives, stream, || unsafe {
            station.launch(&self.module.delivery, for_delivery, &delivery, stream)?;
            gate.hold_back(super::expect_cuda(stream)?)
                .and_then(|()| station.launch(kernel, grid, arguments, stream))
                .map_err(Error::beyond_refusal)
        })
    }
}

/// Makes the segment look as if `first_epoch` had just ended.
fn initialise(gpu: &Gpu, segment: &dyn Region, first_epoch: u64) -> Result<()> {
    let mut head = [0; layout::FLAGS_OFFSET];
    head[..8].copy_from_slice(&(first_epoch << layout::TICKET_SHIFT).to_ne_bytes());
    let flags = segment.address() + layout::FLAGS_OFFSET;
    let words = (layout::STAGE_OFFSET - layout::FLAGS_OFFSET) / 4;
    // SAFETY: the flags and the head lie in the segment.
    unsafe {
        gpu.fill_now(flags, first_epoch as u32, words)?;
        gpu.upload(segment.address(), &head)
    }
}

#[inline]
pub(in crate::backend) fn collective_arguments(plan: &Plan<'_>) -> CollectiveArguments {
    let (pattern, or_all) = (&plan.pattern, |rank: Option<usize>| rank.map_or(-1, |it| it as i16));
    // Without a reduction, the type only goes into reports.
    let Arithmetic { dtype, op } = match pattern.combine {
        Combine::Reduce => plan.call.arithmetic(),
        Combine::Concatenate => Arithmetic { dtype: plan.call.dtype, op: plan.call.op },
    };
    CollectiveArguments {
        fingerprint: plan.call.fingerprint(),
        input: buffer_arguments(&plan.input),
        output: buffer_arguments(&plan.output),
        preload: plan.prelude.preload().unwrap_or(0),
        fetched_from: if let Prelude::Fetched(place) = plan.prelude { place } else { 0 },
        bytes: pattern.bytes,
        input_stride: pattern.input_offset(1),
        output_stride: pattern.output_offset(1),
        sender: or_all(pattern.sender),
        receiver: or_all(pattern.receiver),
        dtype: dtype as u16,
        op: op as u16,
        factors: 0,
    }
}

/// `factors` is where the kernel writes.
pub(in crate::backend) fn factor_arguments(
    plan: &Plan<'_>,
    factor: Factor,
    factors: usize,
) -> FactorArguments {
    let (value, address) = match factor {
        Factor::Value(value) => (value, 0),
        Factor::OnGpu(address) => ([0; 8], address),
    };
    let call = CollectiveArguments { factors, ..collective_arguments(plan) };
    FactorArguments { call, value, address, bytes: plan.call.dtype.real().size() }
}

pub(in crate::backend) fn norm_arguments(plan: &Plan<'_>, norm: &RmsNorm) -> NormArguments {
    let RmsNorm { residual, weight, new_residual, output, epsilon, .. } = *norm;
    let (rows, row_bytes) = (if norm.columns == 0 { 0 } else { norm.rows }, norm.row_bytes());
    NormArguments {
        call: collective_arguments(plan),
        residual,
        weight,
        new_residual,
        output,
        rows,
        row_bytes,
        row_words: row_bytes.div_ceil(8) as u32,
        per_column: (norm.columns as f32).recip(),
        epsilon,
    }
}

fn buffer_arguments(buffer: &Buffer<'_>) -> BufferArguments {
    let (table, offset) =
        buffer.at_peers.map_or((0, 0), |(table, offset)| (table.on_device, offset));
    BufferArguments { address: buffer.address, table, offset }
}

impl Transport for CudaTransport {
    fn limits(&self) -> &Limits {
        &self.tuning.limits
    }

    fn check_buffer(&self, what: &str, range: &Range<usize>, stream: Stream) -> Result<()> {
        self.station.gpu.check_buffer(what, range, super::expect_cuda(stream)?)
    }

    unsafe fn collective(&self, plan: &Plan<'_>, stream: Stream) -> Result<()> {
        let team = &self.station.team;
        let (kernel, grid) = (self.module.kernel_for(plan), self.tuning.grid(plan, team.size()));
        let Prelude::ShareFactor(factor) = plan.prelude else {
            // SAFETY: the caller vouches for the buffers.
            return unsafe {
                self.launch_plan(plan, kernel, grid, &collective_arguments(plan), stream)
            };
        };
        let arguments = factor_arguments(plan, factor, self.factors);
        // SAFETY: the caller vouches for the buffers and the factor.
        unsafe {
            self.launch(&self.module.share_factors, Grid::FOR_HEADERS, &arguments, stream)?;
            self.launch(kernel, grid, &arguments.call, stream)
                .map_err(|error| team.fail(error.beyond_refusal()))
        }
    }

    unsafe fn all_to_all_uneven(
        &self,
        plan: &Plan<'_>,
        splits: &Splits,
        stream: Stream,
    ) -> Result<()> {
        let mut arguments = UnevenArguments {
            call: collective_arguments(plan),
            small_bytes: self.tuning.limits.one_shot_inline,
            longest: splits.longest_to_a_peer(self.station.team.rank),
            balance: splits.balance(self.station.team.rank),
            parts: [Part::default(); MAX_RANKS],
        };
        arguments.parts[..splits.parts.len()].copy_from_slice(&splits.parts);
        let (kernel, grid) = (&self.module.uneven_all_to_all, self.tuning.largest_grid());
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.launch(kernel, grid, &arguments, stream) }
    }

    unsafe fn all_reduce_rms_norm(
        &self,
        plan: &Plan<'_>,
        norm: &RmsNorm,
        stream: Stream,
    ) -> Result<()> {
        let arguments = norm_arguments(plan, norm);
        let (Self { module, tuning, .. }, rows) = (self, arguments.rows);
        let clusters = tuning.clusters_for_rows(rows, arguments.row_words as usize);
        let (kernel, grid) = module
            .cluster_kernel_for_norm(plan.algorithm, norm)
            .zip(clusters)
            .unwrap_or_else(|| {
                let grid = tuning.grid_for_rows(plan, self.station.team.size(), rows);
                (module.kernel_for_norm(plan.algorithm, norm), grid)
            });
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.launch_plan(plan, kernel, grid, &arguments, stream) }
    }

    unsafe fn signal(&self, signal: &Signal<'_>, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the pads.
        unsafe { self.station.signal(signal, stream) }
    }

    unsafe fn access(&self, access: &Access<'_>, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for both sides and the pads.
        unsafe { self.station.access(access, stream) }
    }
}
