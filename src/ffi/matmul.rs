//! Matrix products that are fused with a collective.

use std::ffi::c_void;

use super::arguments::Options;
use super::operators::to_operator;
use super::registry::Opaque;
use super::status::{boundary, symm_mem_status_t};
use super::types::{
    symm_mem_dtype_t, symm_mem_group_t, symm_mem_reduce_op_t, symm_mem_stream_t, to_stream,
};
use crate::error::Result;
use crate::group::{Activations, Product};

const MAX_PRODUCTS: usize = 1024;

/// The right-hand side of a product C = A B, and its result. Matrices are row-major.
#[repr(C)]
pub struct symm_mem_product_t {
    /// `sizeof` this struct.
    pub struct_size: usize,
    /// B, of k rows and `n` columns.
    pub b: *const c_void,
    /// C, of `n` columns. It is dense, and overlaps no other matrix of the call.
    pub c: *mut c_void,
    /// The columns of B and C.
    pub n: usize,
    /// Whether `b` holds `n` rows of k instead, as the weights of a linear layer do.
    pub b_transposed: bool,
    /// Elements from one row in `b` to the next. By default the rows follow one another.
    pub b_stride: usize,
}

// SAFETY: apart from the listed field, all are integers and raw pointers.
unsafe impl Options for symm_mem_product_t {
    const OLDEST_BYTES: usize = 48;
    const BOOLEANS: &[usize] = &[std::mem::offset_of!(Self, b_transposed)];
}

/// # Safety
/// `first` must be null, or start `count` structs that are each as large as they say.
unsafe fn read_products(first: *const symm_mem_product_t, count: usize) -> Result<Vec<Product>> {
    ensure!(
        count <= MAX_PRODUCTS,
        InvalidArgument,
        "{count} products exceed the limit of {MAX_PRODUCTS}"
    );
    ensure!(
        count == 0 || !first.is_null(),
        InvalidArgument,
        "the product is NULL; describe B and C"
    );
    let mut next = first;
    let read = |_| {
        // SAFETY: the caller vouches for the structs.
        let given = unsafe { symm_mem_product_t::read(next)? };
        next = next.wrapping_byte_add(given.struct_size);
        let symm_mem_product_t { b, c, n, b_stride, b_transposed, .. } = given;
        Ok(Product { b: b as _, c: c as _, n, b_stride, b_is_transposed: b_transposed })
    };
    (0..count).map(read).collect()
}

/// Gathers the ranks' `a`, each of `m` rows and `k` columns, and multiplies all those rows by each
/// product's B. So each C has `m` rows for each rank. Collective.
///
/// `gathered_a` is as the output of `symm_mem_all_gather`, or NULL on any rank. The ranks must agree
/// on `m`, `k` and the type, and may differ in their products. The type is float32, float16 or
/// bfloat16, sums are kept in float32, and matrices are aligned to their elements.
/// Large shards are pipelined as by `symm_mem_pipelined_all_gather`. A GPU's GEMM is that of cuBLAS.
/// Each rank needs a thread of its own for the first product of a shape. Where ranks share a GPU it
/// always does, since the call waits on the host for all ranks, during capture too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_all_gather_matmul(
    a: *const c_void,
    gathered_a: *mut c_void,
    m: usize,
    k: usize,
    products: *const symm_mem_product_t,
    product_count: usize,
    dtype: symm_mem_dtype_t,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
) -> symm_mem_status_t {
    boundary(|| {
        let a = Activations { address: a as _, m, k, dtype: dtype.try_into()? };
        // SAFETY: the header's contract.
        unsafe {
            let (group, products) = (Opaque::get(group)?, read_products(products, product_count)?);
            group.all_gather_matmul(a, gathered_a as _, &products, to_stream(stream))
        }
    })
}

/// Multiplies `a`, which has `m` rows of `k` columns for each rank, by the product's B, and gives
/// rank r the sum or average of all ranks' r-th `m` rows. So C has `m` rows. Collective.
///
/// The ranks must agree on `m`, `n`, the type and the operator, and may differ in `k`. Types and
/// alignment are as for `symm_mem_all_gather_matmul`. Each rank's product is rounded to the type,
/// and then reduced as by `symm_mem_pipelined_reduce_scatter`.
/// It blocks as `symm_mem_all_gather_matmul` does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_matmul_reduce_scatter(
    a: *const c_void,
    m: usize,
    k: usize,
    product: *const symm_mem_product_t,
    dtype: symm_mem_dtype_t,
    op: symm_mem_reduce_op_t,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
) -> symm_mem_status_t {
    boundary(|| {
        let a = Activations { address: a as _, m, k, dtype: dtype.try_into()? };
        // SAFETY: the header's contract.
        unsafe {
            let (group, products) = (Opaque::get(group)?, read_products(product, 1)?);
            group.matmul_reduce_scatter(a, &products[0], to_operator(op)?, to_stream(stream))
        }
    })
}
