//! Sorts a batch into lanes, one for each peer and direction, and keeps each lane in posting order.
//!
//! Batches run on different streams, so each is told which batch to wait for on each of its lanes.
//! In a graph the first batch of a lane waits for none: launches are the program's to order.

use std::collections::{BTreeMap, HashMap};

use smallvec::SmallVec;

use super::links::Links;
use crate::backend::cuda::layout::{self, BatchArguments, LaneArguments, TransferArguments};
use crate::p2p::{Direction, Transfer};

/// Nothing tells us when a capture has ended, so only this many are remembered.
const MOST_CAPTURES: usize = 16;

/// A peer, and whether we receive from it.
pub type Lane = (u16, bool);

#[derive(Default)]
pub struct Lanes {
    last_id: u32,
    /// The last batch on each lane, outside any capture and in each.
    last_batch: BTreeMap<Option<u64>, HashMap<Lane, u32>>,
}

fn lane_of(transfer: &Transfer) -> Lane {
    let peer = transfer.peer.expect("only the host receives from any rank");
    (peer as u16, transfer.direction == Direction::Receive)
}

pub fn only_lane(batch: &[Transfer]) -> Option<Lane> {
    let first = lane_of(batch.first()?);
    batch.iter().all(|transfer| lane_of(transfer) == first).then_some(first)
}

/// Whether each transfer has a lane to itself.
fn are_distinct(batch: &[Transfer]) -> bool {
    let shares =
        |index: usize| batch[..index].iter().any(|it| lane_of(it) == lane_of(&batch[index]));
    !(0..batch.len()).any(shares)
}

impl Lanes {
    /// The batch's links must be open.
    pub fn arrange<const CAPACITY: usize>(
        &self,
        batch: &[Transfer],
        links: &Links,
        capture: Option<u64>,
    ) -> BatchArguments<CAPACITY> {
        let mut arguments = BatchArguments {
            id: self.last_id.wrapping_add(1).max(1),
            is_captured: capture.is_some().into(),
            lane_count: 0,
            task_count: 0,
            lanes: [LaneArguments::default(); CAPACITY],
            transfers: [TransferArguments::default(); CAPACITY],
        };
        let mut sorted: SmallVec<[&Transfer; layout::SMALL_BATCH]> = batch.iter().collect();
        sorted.sort_by_key(|transfer| lane_of(transfer));
        let (last_batch, mut start) = (self.last_batch.get(&capture), 0);
        for transfers in sorted.chunk_by(|first, second| lane_of(first) == lane_of(second)) {
            let (lane @ (peer, receives), end) = (lane_of(transfers[0]), start + transfers.len());
            let places = &mut arguments.transfers[start..end];
            for (place, transfer) in places.iter_mut().zip(transfers) {
                *place = describe(transfer, peer.into(), links);
            }
            let channels =
                places.iter().map(|transfer| transfer.channels.into()).max().unwrap_or(1);
            arguments.lanes[arguments.lane_count as usize] = LaneArguments {
                link: links.address(peer.into()).expect("the link is open"),
                after: last_batch.and_then(|last| last.get(&lane)).copied().unwrap_or(0),
                first_transfer: start as u16,
                end_transfer: end as u16,
                first_task: arguments.task_count as u16,
                channels,
                peer,
                receives: receives.into(),
            };
            arguments.lane_count += 1;
            arguments.task_count += u32::from(channels);
            start = end;
        }
        arguments
    }

    pub fn note_launched<const CAPACITY: usize>(
        &mut self,
        batch: &BatchArguments<CAPACITY>,
        capture: Option<u64>,
    ) {
        self.last_id = batch.id;
        let lanes = batch.lanes[..batch.lane_count as usize].iter();
        let last_batch = self.last_batch.entry(capture).or_default();
        last_batch.extend(lanes.map(|lane| ((lane.peer, lane.receives != 0), batch.id)));
        if self.last_batch.len() > MOST_CAPTURES {
            let oldest = self.last_batch.keys().copied().find(Option::is_some);
            self.last_batch.remove(&oldest.flatten());
        }
    }
}

/// Into how many crews the `blocks` must be split for each channel to have its own, if the shorter
/// kernel can take the batch at all.
pub fn crews_for(batch: &[Transfer], group_size: usize, blocks: usize) -> Option<usize> {
    if batch.len() > layout::SMALL_BATCH || !are_distinct(batch) {
        return None;
    }
    let channels = batch.iter().map(|it| layout::channels_for(it.envelope.bytes(), group_size));
    let crews = channels.sum::<usize>().div_ceil(blocks).next_power_of_two();
    (crews <= layout::MOST_CREWS).then_some(crews)
}

fn describe(transfer: &Transfer, peer: usize, links: &Links) -> TransferArguments {
    let (envelope, team) = (transfer.envelope, &links.team);

    TransferArguments {
        address: transfer.address,
        at_peer: transfer.address_at(peer, team.rank),
        count: envelope.count,
        tag: envelope.tag,
        dtype: envelope.dtype as u8,
        element_bytes: envelope.dtype.size() as u8,
        channels: layout::channels_for(envelope.bytes(), team.size()) as u8,
    }
}
