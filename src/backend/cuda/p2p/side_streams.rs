//! The streams that batches run on, so that they block neither the program's nor one another.
//!
//! Streams beyond the GPU's few hardware queues share them, and then wait for one another. So a
//! stream is reused whenever that adds no dependency.

use std::ptr::null_mut;
use std::sync::Arc;

use parking_lot::Mutex;

use super::frontier::Frontier;
use super::lanes::Lane;
use crate::backend::cuda::gpu::{Gpu, STREAM_NON_BLOCKING, raw};
use crate::backend::cuda::timeline::Event;
use crate::device::{CudaStream, Stream};
use crate::error::Result;

/// The driver rounds this to its highest. A peer waits for a batch, so it goes ahead of compute.
const PRIORITY: i32 = -100;

/// One group's, so that no rank's full queue holds up another rank of the process.
pub struct SideStreams {
    gpu: &'static Gpu,
    streams: Mutex<Vec<SideStream>>,
}

struct SideStream {
    stream: CudaStream,
    /// A stream that is in a capture cannot run ordinary work, so the two kinds are kept apart.
    capture: Option<u64>,
    start: Arc<Event>,
    /// The end of its last batch.
    end: Arc<Event>,
    /// That batch's lane, if it had only one.
    lane: Option<Lane>,
    /// A stream of the program that has waited for that batch.
    joined_by: Option<u64>,
}

/// A batch on a side stream.
pub struct Forked {
    pool: Arc<SideStreams>,
    index: usize,
    capture: Option<u64>,
    end: Arc<Event>,
    /// In a capture, the nodes that the batch directly follows.
    followed: Option<Frontier>,
}

impl SideStreams {
    pub fn new(gpu: &'static Gpu) -> Self {
        Self { gpu, streams: Mutex::default() }
    }

    /// Calls `launch` with a stream that follows the work so far on `origin`. The context must have
    /// been entered.
    pub fn fork(
        self: &Arc<Self>,
        origin: CudaStream,
        capture: Option<u64>,
        lane: Option<Lane>,
        launch: impl FnOnce(CudaStream) -> Result<()>,
    ) -> Result<Forked> {
        let origin_id = self.gpu.identify(origin, capture)?;
        let mut streams = self.streams.lock();
        let follows_anyway = |side: &SideStream| {
            side.capture == capture
                && (side.joined_by == Some(origin_id) || (lane.is_some() && side.lane == lane))
        };
        let index = match streams.iter().position(follows_anyway) {
            Some(index) => index,
            None => self.find_or_add_free(&mut streams, capture)?,
        };
        let side = &mut streams[index];
        if Arc::strong_count(&side.end) > 1 {
            side.end = Event::new(self.gpu.driver)?;
        }
        side.start.record(origin)?;
        side.start.hold_back(side.stream)?;
        (side.capture, side.lane, side.joined_by) = (capture, lane, None);
        let frontier = || capture.and_then(|_| Frontier::of(self.gpu, side.stream));
        let before = frontier();
        // Even after a failed launch, the stream must be marked as following `origin`.
        let launched = launch(side.stream);
        let followed = before.zip(frontier()).map(|(before, after)| before.without(&after));
        side.end.record(side.stream)?;
        launched.map(|()| Forked {
            pool: Arc::clone(self),
            index,
            capture,
            end: Arc::clone(&side.end),
            followed,
        })
    }

    /// As [`fork`](Self::fork), on the stream that all such work shares. The inner result is that
    /// of `work`: a capture cannot end before it has joined the stream either way.
    pub fn fork_in_line(
        self: &Arc<Self>,
        origin: CudaStream,
        work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<(Forked, Result<()>)> {
        let (_entered, mut outcome) = (self.gpu.enter()?, Ok(()));
        let forked =
            self.fork(origin, self.gpu.capture_of(origin)?, Some(Lane::default()), |side| {
                outcome = work(Stream::Cuda(side));
                Ok(())
            })?;
        Ok((forked, outcome))
    }

    /// Likewise, and makes `origin` wait for the work.
    pub fn run_beside(
        self: &Arc<Self>,
        origin: CudaStream,
        work: impl FnOnce(Stream) -> Result<()>,
    ) -> Result<()> {
        let (forked, outcome) = self.fork_in_line(origin, work)?;
        outcome.and(forked.join(origin))
    }

    fn find_or_add_free(
        &self,
        streams: &mut Vec<SideStream>,
        capture: Option<u64>,
    ) -> Result<usize> {
        let _entered = self.gpu.enter_for_setup()?;
        let is_free = |side: &SideStream| match (side.capture, capture) {
            (None, None) => side.end.is_done(),
            (Some(_), Some(_)) => self.gpu.capture_of(side.stream) == Ok(None),
            _ => false,
        };
        if let Some(index) = streams.iter().position(is_free) {
            return Ok(index);
        }
        let (start, end, mut stream) =
            (Event::new(self.gpu.driver)?, Event::new(self.gpu.driver)?, null_mut());
        // SAFETY: the pointer is valid.
        unsafe {
            self.gpu.driver.cuStreamCreateWithPriority(&mut stream, STREAM_NON_BLOCKING, PRIORITY)
        }
        .or_could_not("create a stream")?;
        let stream = CudaStream(stream as usize);
        streams.push(SideStream { stream, capture, start, end, lane: None, joined_by: None });
        Ok(streams.len() - 1)
    }
}

impl Drop for SideStreams {
    fn drop(&mut self) {
        for side in self.streams.get_mut() {
            // SAFETY: the stream is ours. The driver keeps it until its work is done.
            _ = unsafe { self.gpu.driver.cuStreamDestroy_v2(raw(side.stream)) };
        }
    }
}

impl Forked {
    /// Makes `stream` wait for the batch.
    pub fn join(&self, stream: CudaStream) -> Result<()> {
        let _entered = self.pool.gpu.enter()?;
        let capture = self.pool.gpu.capture_of(stream)?;
        // Finished work can be waited for anywhere, since that needs nothing.
        if capture != self.capture && self.capture.is_none() && self.has_finished()? {
            return Ok(());
        }
        ensure!(
            capture == self.capture,
            InvalidArgument,
            "the work was posted {} a graph capture that this stream is {}; wait for work where it was posted",
            if self.capture.is_some() { "in" } else { "outside" },
            if self.capture.is_some() { "not in" } else { "in" }
        );
        self.end.hold_back(stream)?;
        if let Some(followed) = &self.followed {
            followed.remove_from(self.pool.gpu, stream)?;
        }
        let id = self.pool.gpu.identify(stream, capture)?;
        let side = &mut self.pool.streams.lock()[self.index];
        if Arc::ptr_eq(&side.end, &self.end) {
            side.joined_by = Some(id);
        }
        Ok(())
    }

    pub fn has_finished(&self) -> Result<bool> {
        ensure!(
            self.capture.is_none(),
            InvalidArgument,
            "the work was captured in a graph, so the host cannot wait for it; pass the capturing stream"
        );
        let _entered = self.pool.gpu.enter_for_setup()?;
        self.end.query()
    }
}
