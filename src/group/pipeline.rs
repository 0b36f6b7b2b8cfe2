//! All-gather and reduce-scatter that compute on one shard while the others are on their way.
//!
//! The computing is enqueued on the caller's stream, and the meetings and copies on one of ours.
//! The host takes the same steps, one after the other.

use std::ops::Range;

use super::collectives::Operand;
use super::sequence::Sequence;
use crate::backend::cuda::{CopyStream, Milestone};
use crate::device::Stream;
use crate::error::Result;

/// The shards of some ranks, which lie side by side.
pub(super) struct Shards {
    pub ranks: Range<usize>,
    pub address: usize,
}

/// Consumes or produces shards, in the order of the caller's stream.
pub(super) type Compute<'a> = &'a dyn Fn(Shards) -> Result<()>;

pub(super) struct Pipeline<'a> {
    pub sequence: Sequence<'a>,
    /// Whether computing may load kernels on a GPU that peers use too. That can wait for a peer's
    /// kernel, so none may then be waiting for one that this rank has yet to enqueue.
    pub computes_in_step: bool,
    /// Whether all shards travel in one ordinary collective, and are computed on together.
    pub is_at_once: bool,
    /// One for each time that work was put aside on a GPU.
    milestones: Vec<Milestone>,
}

impl<'a> Pipeline<'a> {
    pub fn new(sequence: Sequence<'a>) -> Self {
        let is_at_once = sequence.is_small();
        Self { sequence, computes_in_step: false, is_at_once, milestones: Vec::new() }
    }

    /// An empty `output` is not written.
    ///
    /// # Safety
    /// The operands must be valid for the pattern until the operation is done.
    pub unsafe fn all_gather(
        self,
        input: &Operand,
        output: &Operand,
        consume: Compute<'_>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the operands.
        self.run(|it| unsafe {
            match it.is_at_once {
                true => it.gather_at_once(input, output, consume),
                false => it.gather_by_shard(input.range.start, output.range.start, consume),
            }
        })
    }

    /// # Safety
    /// The output must hold a part until the operation is done.
    pub unsafe fn reduce_scatter(self, output: &Operand, produce: Compute<'_>) -> Result<()> {
        // SAFETY: the caller vouches for the output.
        self.run(|it| unsafe {
            match it.is_at_once {
                true => it.scatter_at_once(output, produce),
                false => it.scatter_by_shard(output.range.start, produce),
            }
        })
    }

    /// Makes the steps count as one collective on the caller's stream, however they end.
    fn run(mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (gpu, stream) = (self.sequence.gpu(), self.sequence.stream);
        let fall_in_line = || gpu.map_or(Ok(()), |gpu| gpu.fall_in_line(stream));
        fall_in_line()?;
        let outcome = steps(&mut self);
        let ended = self.await_all().and_then(|()| fall_in_line());
        outcome.and_then(|()| self.sequence.or_fail(ended))
    }

    unsafe fn gather_at_once(
        &self,
        input: &Operand,
        output: &Operand,
        consume: Compute<'_>,
    ) -> Result<()> {
        let local = output.range.is_empty().then(|| self.local_parts()).transpose()?;
        let output = local.as_ref().unwrap_or(output);
        // SAFETY: the caller vouches for its operands.
        unsafe { self.sequence.run_whole(input, output)? };
        self.compute_on_all(output, consume)
    }

    unsafe fn scatter_at_once(&self, output: &Operand, produce: Compute<'_>) -> Result<()> {
        let (sequence, input) = (&self.sequence, self.local_parts()?);
        if self.computes_in_step {
            // A peer in another collective would never come to the host's meetings.
            sequence.meet(sequence.stream)?;
        }
        self.compute_on_all(&input, produce)?;
        // SAFETY: the caller vouches for the output.
        sequence.or_fail(unsafe { sequence.run_whole(&input, output) })
    }

    /// Every input is staged, since a consumer cannot take back a shard from the wrong place.
    unsafe fn gather_by_shard(
        &mut self,
        input: usize,
        output: usize,
        consume: Compute<'_>,
    ) -> Result<()> {
        let (rank, size) = (self.sequence.group.rank(), self.sequence.group.size());
        self.put_aside(Sequence::meet)?;
        let (slots, pattern) = (self.sequence.reserve(size)?, self.sequence.pattern);
        let place_for = |sender| match output {
            0 => slots.address(rank, sender),
            _ => output + pattern.output_offset(sender),
        };
        // SAFETY: the caller vouches for our buffers, and `slots` keeps the peers' mapped.
        let copy = |it: &Sequence<'_>, from, to, side| unsafe { it.copy(from, to, side) };
        self.commit(|pipeline| {
            pipeline.put_aside(|it, side| {
                copy(it, input, slots.address(rank, rank), side)?;
                it.meet(side)
            })?;
            let mut arrivals = Vec::new();
            for peer in pipeline.sequence.peers() {
                let from = slots.address(peer, peer);
                let pulled =
                    pipeline.put_aside(|it, side| copy(it, from, place_for(peer), side))?;
                arrivals.push((peer, pulled));
            }
            pipeline.put_aside(|it, side| {
                copy(it, input, if output == 0 { input } else { place_for(rank) }, side)?;
                it.meet(side)
            })?;

            pipeline.keep_in_step()?;
            pipeline.compute(consume, rank..rank + 1, input)?;
            for (peer, pulled) in arrivals {
                pipeline.await_milestone(pulled)?;
                pipeline.compute(consume, peer..peer + 1, place_for(peer))?;
            }
            pipeline.finish_in_step()
        })
    }

    /// The first slots take the ranks' parts for us, and the others ours for the peers.
    unsafe fn scatter_by_shard(&mut self, output: usize, produce: Compute<'_>) -> Result<()> {
        let (rank, size) = (self.sequence.group.rank(), self.sequence.group.size());
        self.put_aside(Sequence::meet)?;
        let slots = self.sequence.reserve(2 * size - 1)?;
        self.commit(|pipeline| {
            pipeline.keep_in_step()?;
            for (outgoing, peer) in (size..).zip(pipeline.sequence.peers()) {
                let (from, to) = (slots.address(rank, outgoing), slots.address(peer, rank));
                pipeline.compute(produce, peer..peer + 1, from)?;
                // SAFETY: both are slots, which `slots` keeps mapped.
                pipeline.put_aside(|it, side| unsafe { it.copy(from, to, side) })?;
            }
            let own = slots.address(rank, rank);
            pipeline.compute(produce, rank..rank + 1, own)?;
            pipeline.finish_in_step()?;
            pipeline.await_all()?;
            // SAFETY: the caller vouches for the output.
            unsafe { pipeline.sequence.reduce_slots(&slots, own, output) }
        })
    }

    /// Room for a part of each rank.
    fn local_parts(&self) -> Result<Operand> {
        let Sequence { group, ref admission, pattern, stream, .. } = self.sequence;
        let bytes = pattern.bytes * group.size();
        let address = group.workspaces.local(&admission.turn, admission.device, bytes)?;
        group.operand_at("the shards", address, bytes, stream)
    }

    fn compute_on_all(&self, parts: &Operand, compute: Compute<'_>) -> Result<()> {
        self.keep_in_step()?;
        self.compute(compute, 0..self.sequence.group.size(), parts.range.start)?;
        self.finish_in_step()
    }

    fn compute(&self, compute: Compute<'_>, ranks: Range<usize>, address: usize) -> Result<()> {
        let Sequence { group, admission, .. } = &self.sequence;
        self.sequence
            .or_fail(group.call_back(&admission.turn, || compute(Shards { ranks, address })))
    }

    fn keep_in_step(&self) -> Result<()> {
        if self.computes_in_step { self.sequence.meet_on_host() } else { Ok(()) }
    }

    /// Waits with one block for the peers' computing. The many blocks of a later collective could
    /// leave a peer's product no room to start, and would then wait for that peer.
    fn finish_in_step(&self) -> Result<()> {
        if !self.computes_in_step {
            return Ok(());
        }
        let sequence = &self.sequence;
        sequence.meet_on_host()?;
        sequence.or_fail(self.await_all().and_then(|()| sequence.meet(sequence.stream)))
    }

    fn commit(&mut self, steps: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let outcome = steps(self);
        self.sequence.or_fail(outcome)
    }

    /// Runs `work` after the caller's stream so far, without holding that up. Gives its milestone.
    fn put_aside(
        &mut self,
        work: impl FnOnce(&Sequence<'a>, Stream) -> Result<()>,
    ) -> Result<usize> {
        let (sequence, milestone) = (&self.sequence, self.milestones.len());
        let outcome = match sequence.gpu() {
            None => work(sequence, sequence.stream),
            Some(gpu) => {
                let copies = sequence.group.copy_stream.get_or_init(|| CopyStream::new(gpu));
                let (reached, outcome) =
                    copies.fork(sequence.stream, |side| work(sequence, side))?;
                self.milestones.push(reached);
                outcome
            }
        };
        outcome.map(|()| milestone)
    }

    fn await_milestone(&self, milestone: usize) -> Result<()> {
        self.milestones.get(milestone).map_or(Ok(()), |it| it.hold_back(self.sequence.stream))
    }

    fn await_all(&self) -> Result<()> {
        self.milestones.last().map_or(Ok(()), |it| it.hold_back(self.sequence.stream))
    }
}
