//! The kernels of `kernels/wired.cu`, for one group size.

use std::collections::HashMap;

use parking_lot::Mutex;

use crate::backend::Plan;
use crate::backend::cuda::layout::{CollectiveArguments, MAX_THREADS};
use crate::backend::cuda::program::{Kernel, Program, Sources, sources};
use crate::backend::cuda::transport::{collective_arguments, norm_arguments};
use crate::backend::cuda::tuning::{DEFAULT_BLOCKS, Grid};
use crate::backend::cuda::{Gpu, Station};
use crate::collective::RmsNorm;
use crate::device::Stream;
use crate::dtype::{Dtype, ReduceOp};
use crate::error::Result;
use crate::process::PerProcess;

pub const SOURCES: Sources = sources![
    "wired.cu",
    "access.cuh",
    "element.cuh",
    "layout.cuh",
    "reduce.cuh",
    "rms_norm.cuh",
    "signal.cuh",
    "stream.cuh",
    "terms.cuh",
    "threads.cuh",
    "wait.cuh",
];

pub struct Kernels {
    pub write_terms: Kernel,
    pub compare_terms: Kernel,
    pub end_operation: Kernel,
    pub write_factor: Kernel,
    pub signal: Kernel,
    sum_f32: Kernel,
    sum_bf16: Kernel,
    sum_f16: Kernel,
    any_reduction: Kernel,
    normalise: Kernel,
}

/// By GPU and group size.
type Loaded = HashMap<(usize, usize), &'static Kernels>;

impl Kernels {
    pub fn get(gpu: &Gpu, group_size: usize) -> Result<&'static Self> {
        static LOADED: PerProcess<Mutex<Loaded>> = PerProcess::new();
        let mut loaded = LOADED.get().lock();
        if let Some(kernels) = loaded.get(&(gpu.index, group_size)) {
            return Ok(kernels);
        }
        let program = Program::load(gpu, SOURCES, group_size)?;
        let kernels = Box::leak(Box::new(Self {
            write_terms: program.kernel("write_terms_to_memory")?,
            compare_terms: program.kernel("compare_swapped_terms")?,
            end_operation: program.kernel("await_matches_and_end")?,
            write_factor: program.kernel("write_factor")?,
            signal: program.kernel("signal_pads")?,
            sum_f32: program.kernel("reduce_sum_f32")?,
            sum_bf16: program.kernel("reduce_sum_bf16")?,
            sum_f16: program.kernel("reduce_sum_f16")?,
            any_reduction: program.kernel("reduce_any")?,
            normalise: program.kernel("normalise_rows")?,
        }));
        loaded.insert((gpu.index, group_size), kernels);
        Ok(kernels)
    }

    /// Reduces the plan's input and the peers' parts, which lie `stride` apart by rank from
    /// `parts` on, into its output. A pre-multiplied sum finds the ranks' factors at `factors`.
    ///
    /// # Safety
    /// All these must hold the pattern's bytes until the kernel is done.
    pub unsafe fn reduce(
        &self,
        station: &Station,
        plan: &Plan<'_>,
        (parts, stride): (usize, usize),
        factors: usize,
        stream: Stream,
    ) -> Result<()> {
        let kernel = match (plan.call.op, plan.call.dtype.real()) {
            (ReduceOp::Sum | ReduceOp::Avg, Dtype::Float32) => &self.sum_f32,
            (ReduceOp::Sum | ReduceOp::Avg, Dtype::Bfloat16) => &self.sum_bf16,
            (ReduceOp::Sum | ReduceOp::Avg, Dtype::Float16) => &self.sum_f16,
            _ => &self.any_reduction,
        };
        let arguments = CollectiveArguments {
            preload: parts,
            input_stride: stride,
            factors,
            ..collective_arguments(plan)
        };
        let blocks = plan.pattern.bytes.div_ceil(16 * MAX_THREADS).clamp(1, DEFAULT_BLOCKS);
        // SAFETY: the caller vouches for the memory.
        unsafe { station.launch(kernel, Grid::new(blocks, MAX_THREADS), &arguments, stream) }
    }

    /// # Safety
    /// The buffers must be valid until the kernel is done, and the plan's output hold the sum.
    pub unsafe fn normalise(
        &self,
        station: &Station,
        plan: &Plan<'_>,
        norm: &RmsNorm,
        stream: Stream,
    ) -> Result<()> {
        let arguments = norm_arguments(plan, norm);
        let blocks = arguments.rows.clamp(1, station.gpu.properties.multiprocessors);
        let grid = Grid::new(blocks, MAX_THREADS);
        // SAFETY: the caller vouches for the buffers.
        unsafe { station.launch(&self.normalise, grid, &arguments, stream) }
    }
}
