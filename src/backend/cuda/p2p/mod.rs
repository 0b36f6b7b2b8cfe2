//! Point-to-point transfers on the GPU: one kernel for each batch, on a stream of ours.

mod frontier;
mod lanes;
mod links;
pub mod side_streams;
mod work;

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;

use lanes::Lanes;
use links::{Connected, Links};
use side_streams::SideStreams;
pub use work::CudaWork;

use super::gpu::Gpu;
use super::layout::{self, GroupArguments, LARGE_BATCH, MAX_THREADS, SMALL_BATCH};
use super::mailbox::Mailbox;
use super::module::Module;
use super::program::Kernel;
use super::timeline::{Order, Pending, Timeline};
use super::tuning::{DEFAULT_BLOCKS, Grid};
use super::{CudaTransport, expect_cuda, refuse_or_fail};
use crate::backend::{Courier, Memory, Region, Work};
use crate::bootstrap::{Listener, Parcel, Team};
use crate::device::{CudaStream, Device, Stream};
use crate::error::Result;
use crate::p2p::Transfer;
use crate::process::spawn_background;

/// A group's courier, which exists once the group's GPU is known. Peers may offer links earlier.
pub struct LazyCourier {
    links: Arc<Links>,
    courier: OnceLock<CudaCourier>,
    opening: Mutex<()>,
    this: Weak<Self>,
}

pub struct CudaCourier {
    links: Arc<Links>,
    gpu: &'static Gpu,
    module: &'static Module,
    mailbox: Arc<Mailbox>,
    arguments: GroupArguments,
    timeline: Arc<Timeline>,
    side_streams: Arc<SideStreams>,
    /// Held from numbering a batch until it is launched.
    lanes: Mutex<Lanes>,
    /// The head of a segment, for the kernels' failure state.
    _state: Arc<dyn Region>,
}

impl LazyCourier {
    pub fn new(team: &Arc<Team>) -> Arc<Self> {
        let links = Arc::new(Links::new(team));
        let (courier, opening) = (OnceLock::new(), Mutex::new(()));
        let lazy = Arc::new_cyclic(|this| Self { links, courier, opening, this: this.clone() });
        team.mesh.listen(lazy.links.channel, &lazy);
        lazy
    }

    /// Says that the whole group has connected on GPUs, this rank on `index`.
    pub fn expect(&self, index: usize, transport: &CudaTransport) {
        let blocks = transport.tuning.largest_grid().blocks;
        _ = self.links.connected.set(Connected { gpu: index, blocks });
        self.links.unanswered_offers().into_iter().for_each(|it| self.answer_in_background(it));
    }

    fn answer_in_background(&self, peer: usize) {
        let Some(this) = self.this.upgrade() else { return };
        let answer = move || {
            // After a failure here, our own first transfer tries again, and can report it.
            if let Some(Ok(courier)) = this.links.connected.get().map(|it| this.open(it.gpu)) {
                _ = this.links.open(peer, courier.gpu, &courier.mailbox);
            }
            _ = this.links.map_if_ready(peer).map_err(|error| this.links.team.fail(error));
        };
        _ = spawn_background("symm_mem-link", answer).map_err(|error| self.links.team.fail(error));
    }

    /// Local.
    #[inline]
    pub fn open(&self, index: usize) -> Result<&CudaCourier> {
        if let Some(courier) = self.courier.get() {
            return Ok(courier);
        }
        let _opening = self.opening.lock();
        if self.courier.get().is_none() {
            _ = self.courier.set(CudaCourier::new(&self.links, Gpu::get(index)?)?);
        }
        self.open(index)
    }

    #[inline]
    pub fn device(&self) -> Option<Device> {
        self.courier.get().map(|courier| Device::Cuda(courier.gpu.index))
    }

    pub fn pending(&self) -> Option<Pending> {
        self.courier
            .get()
            .map(|courier| Pending { gpu: courier.gpu, events: courier.timeline.snapshot() })
    }

    #[inline]
    pub fn collect_failure(&self) {
        if let Some(courier) = self.courier.get() {
            courier.mailbox.collect_failure(&self.links.team);
        }
    }
}

impl Listener for LazyCourier {
    fn on_notice(&self, from: usize, notice: Parcel) {
        if let Some(peer) = self.links.accept_offer(from, notice) {
            self.answer_in_background(peer);
        }
    }
}

impl CudaCourier {
    fn new(links: &Arc<Links>, gpu: &'static Gpu) -> Result<Self> {
        let team = &links.team;
        let (module, mailbox) =
            (Module::get(gpu, team.size())?, Arc::new(Mailbox::new(gpu, team.size())?));
        let state = gpu.allocate(layout::FLAGS_OFFSET)?;
        // SAFETY: the words were just allocated.
        unsafe { gpu.fill_now(state.address(), 0, layout::FLAGS_OFFSET / 4)? };
        team.footprint.add(Device::Cuda(gpu.index), state.bytes());
        team.health.observe(&mailbox);
        let segments =
            (0..team.size()).map(|rank| if rank == team.rank { state.address() } else { 0 });
        Ok(Self {
            links: Arc::clone(links),
            gpu,
            module,
            arguments: GroupArguments::new(mailbox.address, team.rank, segments),
            mailbox,
            timeline: gpu.timelines.add(Order::Independent),
            side_streams: Arc::new(SideStreams::new(gpu)),
            lanes: Mutex::default(),
            _state: state,
        })
    }

    /// Does all that can be refused, so that a batch is posted whole or not at all.
    fn check(&self, batch: &[Transfer], stream: CudaStream) -> Result<()> {
        check_batch(self.gpu, batch, stream)?;
        let mut any_new = false;
        for peer in batch.iter().filter_map(|transfer| transfer.peer) {
            any_new |= self.links.open(peer, self.gpu, &self.mailbox)?;
        }
        if any_new && self.links.connected.get().is_some() {
            self.links.wait_briefly_for_answers();
        }
        Ok(())
    }

    fn max_blocks(&self) -> usize {
        // Until the group has connected, we must assume that the whole world shares our GPU.
        let share = || self.gpu.properties.multiprocessors / self.links.team.mesh.size();
        self.links.connected.get().map_or_else(share, |it| it.blocks).clamp(1, DEFAULT_BLOCKS)
    }

    /// The context must have been entered.
    unsafe fn launch(
        &self,
        batch: &[Transfer],
        capture: Option<u64>,
        stream: CudaStream,
    ) -> Result<()> {
        let (module, blocks) = (self.module, self.max_blocks());
        let crews = lanes::crews_for(batch, self.links.team.size(), blocks);
        let small = Self::launch_as::<SMALL_BATCH>;
        let (kernel, launch_as): (_, unsafe fn(_, _, _, _, _, _) -> _) = match (batch.len(), crews)
        {
            (0, _) => return Ok(()),
            (1, Some(1)) => (&module.single_transfer, Self::launch_as::<1>),
            (_, Some(1)) => (&module.lone_transfers, small),
            (_, Some(_)) => (&module.crewed_transfers, small),
            (..=SMALL_BATCH, None) => (&module.small_batch, small),
            (_, None) => (&module.large_batch, Self::launch_as::<LARGE_BATCH>),
        };
        let crews = crews.unwrap_or(1);
        let largest = Grid { crews, ..Grid::new(blocks, MAX_THREADS / crews) };
        // SAFETY: the caller vouches for the buffers, and each kernel has its capacity.
        unsafe { launch_as(self, kernel, largest, batch, capture, stream) }
    }

    unsafe fn launch_as<const CAPACITY: usize>(
        &self,
        kernel: &Kernel,
        largest: Grid,
        batch: &[Transfer],
        capture: Option<u64>,
        stream: CudaStream,
    ) -> Result<()> {
        let _held = self.links.team.hold_peer_memory()?;
        let mut lanes = self.lanes.lock();
        let arguments = lanes.arrange::<CAPACITY>(batch, &self.links, capture);
        let grid = Grid { blocks: largest.blocks.min(arguments.task_count as usize), ..largest };
        let group = self.arguments.with_timeout(self.links.team.timeout());
        // SAFETY: the caller vouches for the buffers, and the links live as long as the group.
        let launch = || unsafe { self.gpu.launch(kernel, grid, group, &arguments, stream) };
        self.gpu.enqueue(&self.timeline, stream, launch)?;
        lanes.note_launched(&arguments, capture);
        Ok(())
    }
}

impl Courier for CudaCourier {
    unsafe fn post(&self, batch: Vec<Transfer>, stream: Stream) -> Result<Box<dyn Work>> {
        let (stream, team, _entered) = (expect_cuda(stream)?, &self.links.team, self.gpu.enter()?);
        let capture = self.gpu.capture_of(stream)?;
        self.check(&batch, stream)?;
        // Batches on one lane run one after the other anyway, so they may share a stream.
        let lane = lanes::only_lane(&batch);
        // SAFETY: the caller vouches for the buffers.
        let launch = |side_stream| unsafe { self.launch(&batch, capture, side_stream) };
        let forked = self
            .side_streams
            .fork(stream, capture, lane, launch)
            .map_err(|error| refuse_or_fail(team, error))?;
        Ok(Box::new(CudaWork::new(team, &self.mailbox, forked, &batch)))
    }

    unsafe fn complete(&self, transfer: Transfer, stream: Stream) -> Result<usize> {
        let (stream, batch, _entered) = (expect_cuda(stream)?, [transfer], self.gpu.enter()?);
        let capture = self.gpu.capture_of(stream)?;
        self.check(&batch, stream)?;
        // SAFETY: the caller vouches for the buffer.
        unsafe { self.launch(&batch, capture, stream) }
            .map_err(|error| refuse_or_fail(&self.links.team, error))?;
        Ok(batch[0].peer.expect("only the host receives from any rank"))
    }
}

/// Refuses a batch that is too long, or has memory that `gpu` cannot reach.
pub fn check_batch(gpu: &Gpu, batch: &[Transfer], stream: CudaStream) -> Result<()> {
    ensure!(
        batch.len() <= LARGE_BATCH,
        InvalidArgument,
        "a batch on a GPU has at most {LARGE_BATCH} ops, not {}; split it",
        batch.len()
    );
    for transfer in batch.iter().filter(|it| it.memory.is_none() && it.envelope.count > 0) {
        let checked = gpu.check_buffer("the buffer", &transfer.range()?, stream);
        checked.map_err(|error| error.within(transfer))?;
    }
    Ok(())
}
