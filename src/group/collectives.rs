//! Takes a collective from the caller's arguments to a back end.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use parking_lot::MutexGuard;

use super::{Group, Turn, activity};
use crate::backend::{Buffer, GpuConnection, Plan, Prelude, Transport, host};
use crate::bootstrap::OpenCall;
use crate::collective::{Algorithm, Call, Collective, Kind, Pattern};
use crate::device::{Device, Stream};
use crate::error::Result;
use crate::memory::{self, Allocation, Index, Window};

/// How a collective ran.
#[derive(Clone, Copy)]
pub struct Path {
    /// An [`Algorithm`], one of the constants below, or 0 before the first collective.
    pub algorithm: u8,
    /// Whether peers used this rank's buffers directly.
    pub zero_copy: bool,
}

impl Path {
    pub const COPIES: u8 = 5;
    pub const MULTIMEM: u8 = 6;
    pub const NCCL: u8 = 7;
    pub const MESSAGES: u8 = 8;
}

/// One of the caller's buffers.
pub(super) struct Operand {
    what: &'static str,
    pub range: Range<usize>,
    /// Keeps symmetric memory alive during the call.
    pub allocation: Option<Arc<Allocation>>,
}

impl Operand {
    #[inline]
    pub fn window(&self, group: &Group) -> Option<Arc<Window>> {
        self.allocation.as_ref()?.window_in(&group.windows)
    }

    #[inline]
    pub fn buffer<'a>(&self, window: Option<&'a Window>, rank: usize) -> Buffer<'a> {
        let address = self.range.start;
        let at_peers = window.map(|it| (&it.at_peers, address - it.buffers.addresses[rank]));
        Buffer { address, at_peers }
    }
}

/// A collective call whose buffers have been checked. It has the group's turn.
pub(super) struct Admission<'a> {
    _call: OpenCall<'a>,
    /// Among the group's collectives. It counts once the call has a path, and so is not refused.
    number: u64,
    pub turn: MutexGuard<'a, Turn>,
    pub device: Device,
    pub transport: &'a dyn Transport,
}

impl Group {
    /// # Safety
    /// Buffers outside symmetric memory must be valid for the operation until it is done.
    pub unsafe fn run(&self, collective: &Collective, stream: Stream) -> Result<()> {
        let (call, footprint) = (collective.call, collective.validate(self.rank(), self.size())?);
        let index = Index::current();
        let input = self.operand(&index, "the input", footprint.input, stream)?;
        let output = self.operand(&index, "the output", footprint.output, stream)?;
        let (what, range) = match collective.factor {
            Some(factor) => ("the factor", factor.footprint(call.dtype, stream)?),
            None => ("the local input", footprint.preload),
        };
        let extra = self.operand(&index, what, range, stream)?;
        drop(index);
        let joins = matches!(call.kind, Kind::OneShotAllReduce | Kind::TwoShotAllReduce);
        let joining =
            (joins && call.count > 0).then(|| memory::find(collective.input)).transpose()?;

        let admission = self.admit(&call, &[&input, &output, &extra], stream)?;
        if let Some(allocation) = joining {
            self.join(&admission.turn, Ok(&allocation), allocation.device)?;
        }
        let prelude = match collective.factor {
            Some(factor) => Prelude::ShareFactor(factor),
            None => collective.preload.map_or(Prelude::None, Prelude::Preload),
        };
        let run = |plan: Plan<'_>| {
            // SAFETY: symmetric buffers were checked above, and the caller vouches for the others.
            unsafe { admission.transport.collective(&Plan { prelude, ..plan }, stream) }
        };
        self.with_plan(&admission, call, footprint.pattern, [&input, &output], run)
    }

    /// Takes the group's turn, connects, and refuses buffers that the device cannot reach.
    #[inline]
    pub(super) fn admit(
        &self,
        call: &Call,
        operands: &[&Operand],
        stream: Stream,
    ) -> Result<Admission<'_>> {
        self.check_health()?;
        let turn = self.take_turn()?;
        let number = self.team.collectives().load(Ordering::Relaxed) + 1;
        let _call = self.team.record(activity::collective(call, number));
        let hint = operands.iter().find_map(|operand| Some(operand.allocation.as_ref()?.device));
        let device = self.device_for(stream, hint)?;
        if device == Device::Cpu && !operands.iter().all(|operand| operand.range.is_empty()) {
            host::check_one_host(&self.team)?;
        }
        let transport = self.connect(&turn, device)?;
        // Asking the driver takes time, and in place the output is the input.
        let mut last_checked = None;
        for Operand { what, range, allocation } in operands {
            match allocation {
                Some(allocation) => self.check_device(allocation.device, what)?,
                None if range.is_empty() || last_checked.replace(range) == Some(range) => {}
                None => transport.check_buffer(what, range, stream)?,
            }
        }
        Ok(Admission { _call, number, turn, device, transport })
    }

    /// Chooses the algorithm, and keeps the peers' memory mapped while `run` uses the plan.
    #[inline]
    pub(super) fn with_plan(
        &self,
        admission: &Admission<'_>,
        call: Call,
        pattern: Pattern,
        [input, output]: [&Operand; 2],
        run: impl FnOnce(Plan<'_>) -> Result<()>,
    ) -> Result<()> {
        let (rank, limits) = (self.rank(), admission.transport.limits());
        let bytes = pattern.input_bytes(self.size()).saturating_add(call.padding_bytes());
        let algorithm = limits.select(call.kind, bytes, pattern.bytes);
        // Peers cannot read an input in place while we overwrite it with their parts.
        let is_overwritten =
            pattern.scatters && pattern.gathers() && input.range.start == output.range.start;
        let (input_window, output_window) = match algorithm {
            Algorithm::OneShot if !is_overwritten => (input.window(self), None),
            Algorithm::TwoShot => (input.window(self), output.window(self)),
            _ => (None, None),
        };
        let _held = (!algorithm.is_inline()).then(|| self.team.hold_peer_memory()).transpose()?;
        let stages_output =
            algorithm == Algorithm::TwoShot && pattern.receives(rank) && output_window.is_none();
        let zero_copy = input_window.is_some() && !stages_output;
        let path = Path { algorithm: algorithm as u8, zero_copy };
        self.note_path(admission, self.path_on_wire(admission, &call, &pattern).unwrap_or(path));
        run(Plan {
            call,
            pattern,
            algorithm,
            input: input.buffer(input_window.as_deref(), rank),
            output: output.buffer(output_window.as_deref(), rank),
            prelude: Prelude::None,
        })
    }

    /// `None` unless the data goes over a vendor's library.
    #[inline]
    pub(super) fn path_on_wire(
        &self,
        admission: &Admission<'_>,
        call: &Call,
        pattern: &Pattern,
    ) -> Option<Path> {
        let gpu = self.gpu.get().filter(|_| admission.device != Device::Cpu);
        let is_handed_over = gpu.and_then(GpuConnection::wired)?.is_handed_over(call, pattern);
        let algorithm = if is_handed_over { Path::NCCL } else { Path::MESSAGES };
        Some(Path { algorithm, zero_copy: false })
    }

    #[inline]
    pub(super) fn note_path(&self, admission: &Admission<'_>, Path { algorithm, zero_copy }: Path) {
        self.team.collectives().store(admission.number, Ordering::Relaxed);
        self.last_path.store(algorithm << 1 | u8::from(zero_copy), Ordering::Relaxed);
    }

    pub fn last_path(&self) -> Path {
        let code = self.last_path.load(Ordering::Relaxed);
        Path { algorithm: code >> 1, zero_copy: code & 1 != 0 }
    }

    #[inline]
    pub(super) fn operand(
        &self,
        index: &Index,
        what: &'static str,
        range: Range<usize>,
        stream: Stream,
    ) -> Result<Operand> {
        Ok(Operand { allocation: self.symmetric(index, what, &range, stream)?, what, range })
    }

    /// The allocation that a buffer lies in, if any, after checking that it may be used so.
    #[inline]
    pub(super) fn symmetric(
        &self,
        index: &Index,
        what: &str,
        range: &Range<usize>,
        stream: Stream,
    ) -> Result<Option<Arc<Allocation>>> {
        let Some(allocation) = index.find(range.start).filter(|_| !range.is_empty()) else {
            return Ok(None);
        };
        let available = allocation.address() + allocation.bytes - range.start;
        ensure!(
            range.len() <= available,
            InvalidArgument,
            "{what} must hold {} bytes, but its allocation ends after {available}; check the count \
             and the offset",
            range.len()
        );
        allocation.device.check_stream(stream, what)?;
        if allocation.device != Device::Cpu {
            self.check_device(allocation.device, what)?;
        }
        Ok(Some(Arc::clone(allocation)))
    }
}
