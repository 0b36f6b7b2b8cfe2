//! The kernels of one group size, and which of them runs a plan.
//!
//! Loading code can wait for running kernels, so a group loads all that it may need as it connects.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::gpu::Gpu;
use super::program::{Kernel, Program, Sources, sources};
use crate::backend::Plan;
use crate::collective::{Algorithm, Combine, RmsNorm};
use crate::dtype::{Dtype, ReduceOp};
use crate::error::Result;

pub const SOURCES: Sources = sources![
    "module.cu",
    "access.cuh",
    "all_reduce_rms_norm.cuh",
    "at_once.cuh",
    "barrier.cuh",
    "batch.cuh",
    "channel.cuh",
    "cluster_norm.cuh",
    "delivery.cuh",
    "element.cuh",
    "epoch.cuh",
    "layout.cuh",
    "link.cuh",
    "move.cuh",
    "one_shot.cuh",
    "one_shot_inline.cuh",
    "packets.cuh",
    "reduce.cuh",
    "rms_norm.cuh",
    "signal.cuh",
    "stream.cuh",
    "threads.cuh",
    "transfer.cuh",
    "two_shot.cuh",
    "two_shot_inline.cuh",
    "uneven.cuh",
    "wait.cuh",
];

const OLDEST_WITH_CLUSTERS: u32 = 90;

/// One algorithm's kernels.
struct Variants {
    sum_f32: Kernel,
    sum_bf16: Kernel,
    sum_f16: Kernel,
    any: Kernel,
}

impl Variants {
    fn summing(&self, dtype: Dtype) -> &Kernel {
        match dtype {
            Dtype::Float32 => &self.sum_f32,
            Dtype::Bfloat16 => &self.sum_bf16,
            Dtype::Float16 => &self.sum_f16,
            _ => &self.any,
        }
    }
}

pub struct Module {
    one_shot_inline: Variants,
    two_shot_inline: Variants,
    one_shot_inline_ragged: Variants,
    two_shot_inline_ragged: Variants,
    one_shot: Variants,
    two_shot: Variants,
    /// For buffers that are aligned to 1, 2, 4 and 8 bytes.
    concatenate_inline: [Kernel; 4],
    concatenate: Kernel,
    one_shot_inline_norm: Variants,
    two_shot_inline_norm: Variants,
    two_shot_norm: Variants,
    cluster_norm: Option<Variants>,
    pub delivery: Kernel,
    pub share_factors: Kernel,
    pub uneven_all_to_all: Kernel,
    pub signal: Kernel,
    pub single_transfer: Kernel,
    pub lone_transfers: Kernel,
    pub crewed_transfers: Kernel,
    pub small_batch: Kernel,
    pub large_batch: Kernel,
}

/// A GPU's modules by group size.
#[derive(Default)]
pub struct Modules(Mutex<HashMap<usize, &'static Module>>);

impl Module {
    pub fn get(gpu: &Gpu, group_size: usize) -> Result<&'static Self> {
        let mut modules = gpu.modules.0.lock();
        if let Some(module) = modules.get(&group_size) {
            return Ok(module);
        }
        let has_clusters = gpu.properties.architecture >= OLDEST_WITH_CLUSTERS;
        let module = Self::load(&Program::load(gpu, SOURCES, group_size)?, has_clusters)?;
        let module = Box::leak(Box::new(module));
        modules.insert(group_size, module);
        Ok(module)
    }

    fn load(program: &Program<'_>, has_clusters: bool) -> Result<Self> {
        let kernel = |name: &str| program.kernel(name);
        let variants_with = |algorithm: &str, any: &str| -> Result<Variants> {
            let variant = |suffix: &str| kernel(&format!("{algorithm}_{suffix}"));
            Ok(Variants {
                sum_f32: variant("sum_f32")?,
                sum_bf16: variant("sum_bf16")?,
                sum_f16: variant("sum_f16")?,
                any: kernel(any)?,
            })
        };
        let variants = |algorithm: &str| variants_with(algorithm, &format!("{algorithm}_any"));
        Ok(Self {
            one_shot_inline: variants("one_shot_inline")?,
            two_shot_inline: variants("two_shot_inline")?,
            one_shot_inline_ragged: variants_with("one_shot_inline_ragged", "one_shot_inline_any")?,
            two_shot_inline_ragged: variants_with("two_shot_inline_ragged", "two_shot_inline_any")?,
            one_shot: variants("one_shot")?,
            two_shot: variants("two_shot")?,
            concatenate_inline: [
                kernel("one_shot_inline_concatenate_u8")?,
                kernel("one_shot_inline_concatenate_u16")?,
                kernel("one_shot_inline_concatenate_u32")?,
                kernel("one_shot_inline_concatenate_u64")?,
            ],
            concatenate: kernel("one_shot_concatenate")?,
            one_shot_inline_norm: variants("one_shot_inline_norm")?,
            two_shot_inline_norm: variants("two_shot_inline_norm")?,
            // It takes any alignment, and RMSNorm has no further types.
            two_shot_norm: variants_with("two_shot_norm", "two_shot_norm_sum_f32")?,
            cluster_norm: has_clusters
                .then(|| variants_with("cluster_norm", "cluster_norm_sum_f32"))
                .transpose()?,
            delivery: kernel("delivery")?,
            share_factors: kernel("share_factors")?,
            uneven_all_to_all: kernel("uneven_all_to_all")?,
            signal: kernel("signal_pads")?,
            single_transfer: kernel("single_transfer")?,
            lone_transfers: kernel("lone_transfers")?,
            crewed_transfers: kernel("crewed_transfers")?,
            small_batch: kernel("small_batch")?,
            large_batch: kernel("large_batch")?,
        })
    }

    pub fn kernel_for(&self, plan: &Plan<'_>) -> &Kernel {
        // The quickest inline kernels move only whole, aligned words, and the next aligned elements.
        let addresses =
            plan.input.address | plan.output.address | plan.prelude.preload().unwrap_or(0);
        let address_bits = addresses | plan.pattern.bytes;
        let is_ragged = !address_bits.is_multiple_of(8);
        let dtype = plan.call.dtype.real();
        let has_whole_elements = address_bits.is_multiple_of(dtype.size());
        let variants = match (plan.algorithm, plan.pattern.combine) {
            (Algorithm::OneShotInline, Combine::Concatenate) => {
                return &self.concatenate_inline[address_bits.trailing_zeros().min(3) as usize];
            }
            (_, Combine::Concatenate) => return &self.concatenate,
            (Algorithm::OneShotInline, _) if !has_whole_elements => {
                return &self.one_shot_inline.any;
            }
            (Algorithm::TwoShotInline, _) if !has_whole_elements => {
                return &self.two_shot_inline.any;
            }
            (Algorithm::OneShotInline, _) if is_ragged => &self.one_shot_inline_ragged,
            (Algorithm::TwoShotInline, _) if is_ragged => &self.two_shot_inline_ragged,
            (Algorithm::OneShotInline, _) => &self.one_shot_inline,
            (Algorithm::TwoShotInline, _) => &self.two_shot_inline,
            (Algorithm::OneShot, _) => &self.one_shot,
            (Algorithm::TwoShot, _) => &self.two_shot,
        };
        match plan.call.op {
            ReduceOp::Sum | ReduceOp::Avg => variants.summing(dtype),
            _ => &variants.any,
        }
    }

    pub fn kernel_for_norm(&self, algorithm: Algorithm, norm: &RmsNorm) -> &Kernel {
        let variants = match algorithm {
            Algorithm::OneShotInline => &self.one_shot_inline_norm,
            Algorithm::TwoShotInline => &self.two_shot_inline_norm,
            _ => return self.two_shot_norm.summing(norm.dtype),
        };
        if has_whole_words(norm) { variants.summing(norm.dtype) } else { &variants.any }
    }

    /// It sends the same packets as the other kernel, so each rank may choose for itself.
    pub fn cluster_kernel_for_norm(&self, algorithm: Algorithm, norm: &RmsNorm) -> Option<&Kernel> {
        let suits = algorithm == Algorithm::OneShotInline && has_whole_words(norm);
        self.cluster_norm.as_ref().filter(|_| suits).map(|it| it.summing(norm.dtype))
    }
}

fn has_whole_words(norm: &RmsNorm) -> bool {
    let addresses = norm.input | norm.residual | norm.weight | norm.new_residual | norm.output;
    (addresses | norm.row_bytes()).is_multiple_of(8)
}
