//! Keeps track of enqueued work with events, to order collectives across streams and to know when
//! memory may go. The program may destroy a stream at any time, so each launch records its event
//! at once.

use std::ffi::c_uint;
use std::ptr::null_mut;
use std::sync::{Arc, Weak};

use cudarc::driver::sys::CUevent_st;
use parking_lot::Mutex;

use super::driver::{CUresult, Driver, Shared};
use super::gpu::{Gpu, raw};
use crate::backend::Deferred;
use crate::device::CudaStream;
use crate::error::{Error, Result, Status};

const EVENT_DISABLE_TIMING: c_uint = 2;
/// With more marks than this, a timeline looks for some to drop.
const TIDY_ABOVE_MARKS: usize = 16;

pub struct Event(&'static Driver, Shared<CUevent_st>);

impl Event {
    pub fn new(driver: &'static Driver) -> Result<Arc<Self>> {
        let mut event = null_mut();
        // SAFETY: the pointer is valid.
        unsafe { driver.cuEventCreate(&mut event, EVENT_DISABLE_TIMING) }
            .or_could_not("create an event")?;
        Ok(Arc::new(Self(driver, Shared(event))))
    }

    #[inline]
    pub fn record(&self, stream: CudaStream) -> Result<()> {
        // SAFETY: the event is alive, and the program vouches for its stream.
        unsafe { self.0.cuEventRecord(self.1.0, raw(stream)) }.or_could_not("record an event")
    }

    /// Makes later work on `stream` wait for the last record.
    #[inline]
    pub fn hold_back(&self, stream: CudaStream) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.0.cuStreamWaitEvent(raw(stream), self.1.0, 0) }
            .or_could_not("make a stream wait")
    }

    /// The context must have been entered for set-up.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { self.0.cuEventQuery(self.1.0) } {
            outcome if outcome.is(CUresult::CUDA_ERROR_NOT_READY) => Ok(false),
            outcome => outcome.or_could_not("finish the enqueued work").map(|()| true),
        }
    }

    /// After an error nothing runs any more, so that counts as done.
    pub fn is_done(&self) -> bool {
        self.query() != Ok(false)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. The driver keeps it for as long as enqueued work needs it.
        _ = unsafe { self.0.cuEventDestroy_v2(self.1.0) };
    }
}

/// The end of the work on one stream.
struct Mark {
    /// No other mark of the timeline has had it.
    number: u64,
    /// The capture that the work belongs to; `None` for work that really runs.
    capture: Option<u64>,
    /// The stream's id, or during capture its address.
    stream: u64,
    event: Arc<Event>,
}

/// Whether each piece of a timeline's work waits for the one before.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Order {
    /// The caller enqueues one piece at a time. There is one mark, and one for each capture.
    Sequential,
    /// For signals, fills and transfers, which must not wait for other streams.
    #[default]
    Independent,
}

#[derive(Default)]
pub struct Timeline {
    order: Order,
    /// Never held while enqueuing, which blocks when a stream's queue is full.
    marks: Mutex<Marks>,
}

#[derive(Default)]
struct Marks {
    standing: Vec<Mark>,
    made: u64,
    /// An event that no mark or task refers to.
    spare: Option<Arc<Event>>,
}

impl Marks {
    /// Another thread may have replaced the `previous` mark meanwhile, with one that must stay.
    #[inline]
    fn add(&mut self, previous: Option<u64>, capture: Option<u64>, stream: u64, event: Arc<Event>) {
        self.made += 1;
        let mark = Mark { number: self.made, capture, stream, event };
        match self.standing.iter_mut().find(|it| Some(it.number) == previous) {
            Some(place) => {
                let event = std::mem::replace(place, mark).event;
                self.spare = (Arc::strong_count(&event) == 1).then_some(event);
            }
            None => self.standing.push(mark),
        }
    }
}

impl Timeline {
    /// Events that complete once all work so far has. They are not recorded again.
    pub fn snapshot(&self) -> Vec<Arc<Event>> {
        let marks = self.marks.lock();
        let running = marks.standing.iter().filter(|it| it.capture.is_none());
        running.map(|it| Arc::clone(&it.event)).collect()
    }
}

/// All timelines of one GPU.
#[derive(Default)]
pub struct Timelines {
    /// For work that belongs to no group.
    pub fills: Timeline,
    of_groups: Mutex<Vec<Weak<Timeline>>>,
}

impl Timelines {
    pub fn add(&self, order: Order) -> Arc<Timeline> {
        let timeline = Arc::new(Timeline { order, ..Default::default() });
        let mut of_groups = self.of_groups.lock();
        of_groups.retain(|timeline| timeline.strong_count() > 0);
        of_groups.push(Arc::downgrade(&timeline));
        timeline
    }

    pub fn snapshot(&self) -> Vec<Arc<Event>> {
        let of_groups: Vec<_> = self.of_groups.lock().iter().filter_map(Weak::upgrade).collect();
        of_groups
            .iter()
            .map(Arc::as_ref)
            .chain([&self.fills])
            .flat_map(Timeline::snapshot)
            .collect()
    }
}

/// Work that was enqueued up to some moment.
pub struct Pending {
    pub(super) gpu: &'static Gpu,
    pub(super) events: Vec<Arc<Event>>,
}

impl Pending {
    pub fn and(mut self, other: Self) -> Self {
        self.events.extend(other.events);
        self
    }

    /// Blocks until the work is done.
    pub fn wait(self) {
        let (done, is_done) = std::sync::mpsc::channel();
        self.then(Box::new(move || _ = done.send(())));
        _ = is_done.recv();
    }

    pub fn is_done(&self) -> bool {
        let _entered = self.gpu.enter_for_setup();
        self.events.iter().all(|event| event.is_done())
    }

    /// Runs `task` once the work is done: now, or later on the reaper's thread.
    pub fn then(self, task: Deferred) {
        if self.is_done() { task() } else { self.gpu.reaper.defer(self.gpu, self.events, task) }
    }
}

impl Gpu {
    /// Runs `task` on the reaper's thread, once all that the library has enqueued so far is done.
    /// That is for calls which may wait for the GPU, as unmapping does.
    pub(in crate::backend) fn in_background(&'static self, task: Deferred) {
        self.reaper.defer(self, self.timelines.snapshot(), task);
    }

    /// Whether all the library's work so far is done.
    pub(in crate::backend) fn is_idle(&'static self) -> bool {
        Pending { gpu: self, events: self.timelines.snapshot() }.is_done()
    }

    /// Calls `launch`, which puts work on `stream`, with the context entered.
    pub(in crate::backend) fn enqueue(
        &self,
        timeline: &Timeline,
        stream: CudaStream,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let _entered = self.enter()?;
        let (capture, is_sequential) =
            (self.capture_of(stream)?, timeline.order == Order::Sequential);
        if capture.is_some() && !is_sequential {
            return launch();
        }
        let id = self.identify(stream, capture)?;
        let continues =
            |mark: &&Mark| mark.capture == capture && (is_sequential || mark.stream == id);
        let mut marks = timeline.marks.lock();
        let previous = marks.standing.iter().find(continues);
        let elsewhere = previous.filter(|it| it.stream != id).map(|it| Arc::clone(&it.event));
        let (previous, spare) = (previous.map(|it| it.number), marks.spare.take());
        drop(marks);
        if let Some(event) = elsewhere {
            event.hold_back(stream)?;
        }
        let event = spare.map_or_else(|| Event::new(self.driver), Ok)?;
        launch()?;
        // The work is enqueued, so this is no longer a call that can be refused.
        event.record(stream).map_err(|error| Error { status: Status::Backend, ..error })?;

        let mut marks = timeline.marks.lock();
        marks.add(previous, capture, id, event);
        self.tidy(&mut marks.standing);
        Ok(())
    }

    /// A number for the stream. Addresses are reused, but ids cannot be asked for during capture.
    #[inline]
    pub(in crate::backend) fn identify(
        &self,
        stream: CudaStream,
        capture: Option<u64>,
    ) -> Result<u64> {
        let mut id = stream.0 as u64;
        if capture.is_none() {
            // SAFETY: the pointer is valid, and the program vouches for its stream.
            unsafe { self.driver.cuStreamGetId(raw(stream), &mut id) }
                .or_could_not("examine the stream")?;
        }
        Ok(id)
    }

    /// Drops finished work, and the oldest capture: nothing tells us when one has ended.
    fn tidy(&self, marks: &mut Vec<Mark>) {
        if marks.len() > TIDY_ABOVE_MARKS {
            let _entered = self.enter_for_setup();
            let oldest = marks.iter().filter_map(|mark| mark.capture).min();
            marks.retain(|mark| match mark.capture {
                Some(_) => mark.capture != oldest,
                None => !mark.event.is_done(),
            });
        }
    }
}
