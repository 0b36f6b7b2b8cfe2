//! Matrix products that are fused with the all-gather before them or the reduce-scatter after them.

use std::sync::Arc;

use super::Group;
use super::collectives::Operand;
use super::pipeline::{Pipeline, Shards};
use super::sequence::Sequence;
use crate::backend::cuda::Multiplier;
use crate::backend::{Gemm, host};
use crate::collective::{Call, Kind, overlap};
use crate::device::Stream;
use crate::dtype::{Dtype, ReduceOp};
use crate::error::Result;

/// A GPU's product of fewer rows takes about as long as reading B, so one for each shard would
/// cost more than the transfers that it hides.
const FEWEST_ROWS_TO_OVERLAP: usize = 128;

/// The left-hand side: shards of `m` rows of `k`.
#[derive(Clone, Copy)]
pub struct Activations {
    pub address: usize,
    pub m: usize,
    pub k: usize,
    pub dtype: Dtype,
}

/// A right-hand side of `n` columns, and where its result goes.
#[derive(Clone, Copy)]
pub struct Product {
    pub b: usize,
    pub c: usize,
    pub n: usize,
    /// 0 for a dense B.
    pub b_stride: usize,
    pub b_is_transposed: bool,
}

impl Group {
    /// A `gathered` of 0 is not written.
    ///
    /// # Safety
    /// Matrices outside symmetric memory must be valid until the operation is done.
    pub unsafe fn all_gather_matmul(
        self: &Arc<Self>,
        a: Activations,
        gathered: usize,
        products: &[Product],
        stream: Stream,
    ) -> Result<()> {
        let call = Call::of_matrix(Kind::AllGatherMatmul, a.m, a.k, check_type(a.dtype)?)?;
        let names = ["`a`", "`gathered_a`"];
        let [input, output] = self.gather_operands(call, names, [a.address, gathered], stream)?;
        let rows = a.m.saturating_mul(self.size());
        let checked = products.iter().map(|it| self.check_product(a, it, rows, stream));
        let (gemms, matrices): (Vec<_>, Vec<_>) = checked.collect::<Result<_>>()?;
        let operands: Vec<_> = matrices.iter().flatten().chain([&input, &output]).collect();
        check_layout(a.dtype, &operands, matrices.iter().map(|[_, c]| c))?;
        // It is written while the B matrices are read.
        matrices.iter().try_for_each(|[b, _]| check_apart(&output, b))?;

        let (pipeline, multiplier) = self.admit_matmul(call, a.m, &operands, stream)?;
        let consume = |Shards { ranks, address }| {
            gemms.iter().try_for_each(|gemm| {
                let c = gemm.c + ranks.start * a.m * gemm.n * a.dtype.size();
                let gemm = Gemm { m: a.m.saturating_mul(ranks.len()), a: address, c, ..*gemm };
                // SAFETY: the rows lie in the shards and in C.
                unsafe { multiply(multiplier, &gemm, stream) }
            })
        };
        // SAFETY: symmetric matrices were checked above, and the caller vouches for the others.
        unsafe { pipeline.all_gather(&input, &output, &consume) }
    }

    /// `a` has a shard for each rank.
    ///
    /// # Safety
    /// Matrices outside symmetric memory must be valid until the operation is done.
    pub unsafe fn matmul_reduce_scatter(
        self: &Arc<Self>,
        a: Activations,
        product: &Product,
        op: ReduceOp,
        stream: Stream,
    ) -> Result<()> {
        ensure!(
            matches!(op, ReduceOp::Sum | ReduceOp::Avg),
            Unsupported,
            "partial products cannot be combined by {op}; use SYMM_MEM_SUM or SYMM_MEM_AVG"
        );
        let call =
            Call::of_matrix(Kind::MatmulReduceScatter, a.m, product.n, check_type(a.dtype)?)?;
        let bytes = a.dtype.bytes(a.m.saturating_mul(a.k).saturating_mul(self.size()))?;
        let input = self.operand_at("`a`", a.address, bytes, stream)?;
        let (gemm, [b, c]) = self.check_product(a, product, a.m, stream)?;
        let operands = [&input, &b, &c];
        check_layout(a.dtype, &operands, [&c])?;

        let (pipeline, multiplier) =
            self.admit_matmul(Call { op, ..call }, a.m, &operands, stream)?;
        let produce = |Shards { ranks, address }| {
            let rows = a.address + ranks.start * (bytes / self.size());
            let gemm = Gemm { m: a.m.saturating_mul(ranks.len()), a: rows, c: address, ..gemm };
            // SAFETY: the rows lie in A and in the shards.
            unsafe { multiply(multiplier, &gemm, stream) }
        };
        // SAFETY: symmetric matrices were checked above, and the caller vouches for the others.
        unsafe { pipeline.reduce_scatter(&c, &produce) }
    }

    /// Gives B and C too, where C has `rows`.
    fn check_product(
        &self,
        Activations { address: a, m, k, dtype }: Activations,
        &Product { b, c, n, b_stride, b_is_transposed }: &Product,
        rows: usize,
        stream: Stream,
    ) -> Result<(Gemm, [Operand; 2])> {
        let (b_rows, b_columns) = if b_is_transposed { (n, k) } else { (k, n) };
        let b_stride = if b_stride == 0 { b_columns } else { b_stride };
        ensure!(
            b_stride >= b_columns,
            InvalidArgument,
            "b_stride is {b_stride}, but a row of `b` has {b_columns} elements; give that many or \
             more, or 0"
        );
        let b_span = match b_rows.min(b_columns) {
            0 => 0,
            _ => (b_rows - 1).saturating_mul(b_stride).saturating_add(b_columns),
        };
        let operands = [
            self.operand_at("`b`", b, dtype.bytes(b_span)?, stream)?,
            self.operand_at("`c`", c, dtype.bytes(rows.saturating_mul(n))?, stream)?,
        ];
        // A single row has no stride, and the caller's may be of any size.
        let b_stride = if b_rows > 1 && b_span > 0 { b_stride } else { b_columns };
        Ok((Gemm { dtype, m, n, k, a, b, c, b_is_transposed, b_stride }, operands))
    }

    /// The host has no multiplier.
    fn admit_matmul<'a>(
        self: &'a Arc<Self>,
        call: Call,
        shard_rows: usize,
        operands: &[&Operand],
        stream: Stream,
    ) -> Result<(Pipeline<'a>, Option<&'a Multiplier>)> {
        let mut pipeline = Pipeline::new(Sequence::admit(self, call, operands, stream)?);
        let Some(gpu) = pipeline.sequence.gpu() else { return Ok((pipeline, None)) };
        if self.multiplier.get().is_none() {
            _ = self.multiplier.set(Multiplier::new(gpu.gpu)?);
        }
        // cuBLAS loads each kernel at its first use, and does not tell when that is.
        pipeline.computes_in_step = gpu.has_shared_gpu;
        pipeline.is_at_once |= shard_rows < FEWEST_ROWS_TO_OVERLAP;
        Ok((pipeline, self.multiplier.get()))
    }
}

/// # Safety
/// The matrices must be valid until the product is done, and C apart from the others.
unsafe fn multiply(multiplier: Option<&Multiplier>, gemm: &Gemm, stream: Stream) -> Result<()> {
    // SAFETY: the caller vouches for the matrices.
    unsafe {
        match multiplier {
            _ if gemm.m == 0 || gemm.n == 0 => {}
            Some(multiplier) => multiplier.multiply(gemm, stream)?,
            None => host::multiply(gemm),
        }
    }
    Ok(())
}

fn check_type(dtype: Dtype) -> Result<Dtype> {
    ensure!(
        matches!(dtype, Dtype::Float32 | Dtype::Float16 | Dtype::Bfloat16),
        Unsupported,
        "there is no matrix product for {dtype}; use float32, float16 or bfloat16, or give a GEMM \
         of your own to the pipelined form"
    );
    Ok(dtype)
}

/// `results` are among the `operands`.
fn check_layout<'a>(
    dtype: Dtype,
    operands: &[&Operand],
    results: impl IntoIterator<Item = &'a Operand>,
) -> Result<()> {
    for Operand { range, .. } in operands {
        ensure!(
            range.start.is_multiple_of(dtype.size()),
            InvalidArgument,
            "the matrix at {:#x} is not aligned to its {dtype} elements; check the offset",
            range.start
        );
    }
    results.into_iter().try_for_each(|result| {
        let mut others = operands.iter().filter(|other| !std::ptr::eq(**other, result));
        others.try_for_each(|other| check_apart(result, other))
    })
}

fn check_apart(result: &Operand, other: &Operand) -> Result<()> {
    ensure!(
        !overlap(&result.range, &other.range),
        InvalidArgument,
        "the result at {:#x?} overlaps the matrix at {:#x?}; give it memory of its own",
        result.range,
        other.range
    );
    Ok(())
}
