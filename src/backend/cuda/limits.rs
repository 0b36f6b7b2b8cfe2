//! Up to which sizes the inline algorithms run on a GPU. `docs/performance.md` has the times and the
//! cost model behind the defaults.

use super::layout::{PACKET_BYTES, TERMS_PACKETS};
use crate::MAX_RANKS;
use crate::collective::Limits;
use crate::error::Result;

/// What NVLink is assumed to carry in the time of a one-way trip: 400 GB/s for 1 µs.
const BYTES_PER_TRIP: usize = 400_000;

pub fn propose(size: usize, is_shared: bool, is_gated: bool) -> Result<Limits> {
    let capacity = capacity(size);
    let usual = if is_shared { measured(size) } else { modelled(size) };
    // Only one shot passes through a gate.
    let gated = Limits { two_shot_inline: usual.two_shot_inline, ..capacity };
    Limits::configure(if is_gated { gated } else { usual }, capacity)
}

fn capacity(size: usize) -> Limits {
    // An uneven all-to-all has a cell for each rank, which starts with its terms.
    let cell = (PACKET_BYTES / 16 / size - TERMS_PACKETS) * 8;
    let for_a_lone_sender = PACKET_BYTES / 2;
    let for_each_sender = if size > 2 { cell } else { for_a_lone_sender };
    Limits {
        one_shot_inline: cell,
        inline_part: for_each_sender,
        inline_broadcast: for_a_lone_sender,
        inline_reduction: for_each_sender,
        // Each word is sent twice, in slices that are padded by less than 32 words.
        two_shot_inline: (PACKET_BYTES / 32 - 32 * MAX_RANKS) * 8,
        normalises_in_one_shot: false,
    }
}

/// Where the next algorithm takes over on a GPU that 2, 4 or 8 ranks share.
fn measured(size: usize) -> Limits {
    let share_of = |[for_two, up_to_four, for_more]: [usize; 3]| {
        let kibibytes = match size {
            ..=2 => for_two,
            3..=4 => up_to_four,
            _ => for_more,
        };
        (kibibytes << 10) / size
    };
    Limits {
        one_shot_inline: share_of([512, 512, 384]),
        inline_part: share_of([3072, 2048, 768]),
        inline_broadcast: share_of([4608, 5120, 3584]),
        inline_reduction: share_of([3584, 0, 0]),
        two_shot_inline: share_of([2048, 3584, 3072]).clamp(256 << 10, 1 << 20),
        normalises_in_one_shot: false,
    }
}

/// Where the bytes that packets add take as long as the trips that they save.
fn modelled(size: usize) -> Limits {
    let peers = (size - 1).max(1);
    let part = 3 * BYTES_PER_TRIP / peers;
    Limits {
        one_shot_inline: match size {
            // Left for the calls that overlap, which are to keep the SMs free.
            ..=2 => measured(2).one_shot_inline,
            _ => BYTES_PER_TRIP * size / (2 * peers * (size - 2)),
        },
        // Between two ranks, two shots of packets save no bytes.
        inline_reduction: if size <= 2 { part } else { 0 },
        inline_part: part,
        inline_broadcast: part,
        two_shot_inline: BYTES_PER_TRIP * size / peers,
        normalises_in_one_shot: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn separate_gpus_have_the_limits_of_the_cost_model() {
        for (size, kibibytes) in [(2, [1171, 781, 1171]), (4, [130, 520, 390]), (8, [37, 446, 167])]
        {
            let limits = modelled(size).min(capacity(size));
            let one_shot = limits.one_shot_inline.max(limits.inline_reduction);
            let bytes = [one_shot, limits.two_shot_inline, limits.inline_part];
            assert_eq!(bytes.map(|it| it >> 10), kibibytes, "with {size} ranks");
        }
    }
}
