//! The multimem kernels of one group size, and which of them runs a call.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::support::{Mode, OLDEST_ARCHITECTURE};
use crate::backend::cuda::gpu::Gpu;
use crate::backend::cuda::layout::CollectiveArguments;
use crate::backend::cuda::program::{Kernel, Program, Sources, sources};
use crate::collective::{Call, Kind};
use crate::dtype::{Dtype, ReduceOp};
use crate::error::Result;

/// The emulation's main file only includes the real one, which comes next.
const EMULATED_SOURCES: Sources = sources![
    "multimem_emulated.cu",
    "multimem.cu",
    "access.cuh",
    "barrier.cuh",
    "element.cuh",
    "epoch.cuh",
    "layout.cuh",
    "mirror.cuh",
    "multimem.cuh",
    "reduce.cuh",
    "stream.cuh",
    "threads.cuh",
    "wait.cuh",
];
const SOURCES: Sources = EMULATED_SOURCES.split_at(1).1;

/// The types whose sums the switch does 16 bytes at a time, and their names in the kernels'.
pub const SUMMED: [(Dtype, &str); 3] =
    [(Dtype::Float32, "f32"), (Dtype::Bfloat16, "bf16"), (Dtype::Float16, "f16")];

/// `Multimem` of `kernels/multimem.cuh`.
#[repr(C)]
pub struct Arguments {
    pub collective: CollectiveArguments,
    pub multicast: usize,
    pub buffers: usize,
}

#[derive(Clone)]
pub struct Kernels {
    /// These two have a kernel for each of [`SUMMED`].
    all_reduce: Vec<Kernel>,
    reduce: Vec<Kernel>,
    concatenate: Kernel,
    pub self_test: Kernel,
}

/// What a GPU has loaded, by mode and group size.
#[derive(Default)]
pub struct Programs(Mutex<HashMap<(Mode, usize), Kernels>>);

/// The program that a group may load on a GPU of `architecture`, under the present setting.
pub fn sources_for(architecture: u32) -> Result<Option<Sources>> {
    let can_run = |&mode: &Mode| mode == Mode::Emulated || architecture >= OLDEST_ARCHITECTURE;
    Ok(Mode::wanted()?.filter(can_run).map(sources_of))
}

fn sources_of(mode: Mode) -> Sources {
    if mode == Mode::Emulated { EMULATED_SOURCES } else { SOURCES }
}

/// Whether these kernels can run a multimem call. If not, an ordinary algorithm does.
#[inline]
pub fn has_multimem_kernel(call: &Call) -> bool {
    call.count > 0 && (call.kind == Kind::MultimemAllGather || sum_variant(call).is_some())
}

#[inline]
fn sum_variant(call: &Call) -> Option<usize> {
    SUMMED.iter().position(|&(dtype, _)| (call.dtype, call.op) == (dtype, ReduceOp::Sum))
}

impl Kernels {
    pub fn get(gpu: &Gpu, mode: Mode, group_size: usize) -> Result<Self> {
        let mut loaded = gpu.multimem_programs.0.lock();
        if let Some(kernels) = loaded.get(&(mode, group_size)) {
            return Ok(kernels.clone());
        }
        let program = Program::load(gpu, sources_of(mode), group_size)?;
        let sums = |algorithm: &str| -> Result<_> {
            SUMMED.iter().map(|(_, name)| program.kernel(&format!("{algorithm}_{name}"))).collect()
        };
        let kernels = Self {
            all_reduce: sums("multimem_all_reduce")?,
            reduce: sums("multimem_reduce")?,
            concatenate: program.kernel("multimem_concatenate")?,
            self_test: program.kernel("multimem_self_test")?,
        };
        loaded.insert((mode, group_size), kernels.clone());
        Ok(kernels)
    }

    #[inline]
    pub fn of(&self, call: &Call) -> &Kernel {
        let sums = match call.kind {
            Kind::MultimemAllGather => return &self.concatenate,
            Kind::MultimemAllReduce => &self.all_reduce,
            _ => &self.reduce,
        };
        &sums[sum_variant(call).expect("the call has a multimem kernel")]
    }
}
