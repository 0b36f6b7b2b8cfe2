//! The nodes of a graph on which a capturing stream's next work will depend.
//!
//! Waiting for an event only ever adds to them. A stream that did nothing but post batches and wait
//! for them would make each batch depend on all earlier ones, and a graph with such branches is
//! slower to replay than a chain.

use std::ffi::c_uint;
use std::ptr::{null, null_mut};

use smallvec::SmallVec;

use crate::backend::cuda::driver::CUresult;
use crate::backend::cuda::gpu::{Gpu, raw};
use crate::device::CudaStream;
use crate::error::Result;

const SET_DEPENDENCIES: c_uint = 1;

/// The nodes are kept as numbers, so that any thread may hold them.
pub struct Frontier(SmallVec<[usize; 2]>);

impl Frontier {
    /// `None` if an edge is of a special kind, which we could not put back as it was. The
    /// context must have been entered.
    pub fn of(gpu: &Gpu, stream: CudaStream) -> Option<Self> {
        let (mut status, mut id, mut nodes, mut count) = (0, 0, null(), 0);
        // SAFETY: the pointers are valid or optional. The list lives until the stream's next call.
        unsafe {
            let outcome = gpu.driver.cuStreamGetCaptureInfo_v2(
                raw(stream),
                &mut status,
                &mut id,
                null_mut(),
                &mut nodes,
                &mut count,
            );
            outcome
                .is(CUresult::CUDA_SUCCESS)
                .then(|| Self((0..count).map(|index| *nodes.add(index) as usize).collect()))
        }
    }

    pub fn without(mut self, other: &Self) -> Self {
        self.0.retain(|node| !other.0.contains(node));
        self
    }

    /// For a `stream` that already waits for work which follows all of these nodes.
    pub fn remove_from(&self, gpu: &Gpu, stream: CudaStream) -> Result<()> {
        let Some(all) = Self::of(gpu, stream) else { return Ok(()) };
        let (count, Self(rest)) = (all.0.len(), all.without(self));
        if rest.len() == count {
            return Ok(());
        }
        // SAFETY: the nodes are those of the stream's graph, and none can be removed during capture.
        unsafe {
            let nodes = rest.as_ptr().cast();
            gpu.driver.cuStreamUpdateCaptureDependencies(
                raw(stream),
                nodes,
                rest.len(),
                SET_DEPENDENCIES,
            )
        }
        .or_could_not("join a batch in a graph")
    }
}
