//! The one place where an algorithm is chosen. It uses only facts that all ranks share.

use serde::{Deserialize, Serialize};

use super::Kind;
use crate::error::Result;
use crate::settings;

/// The values are those of `symm_mem_algorithm_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    /// The data travels with the ready flag, and each rank combines all of it.
    OneShotInline = 1,
    /// Like `TwoShot`, with the data of both halves travelling with the ready flags.
    TwoShotInline,
    /// Each rank reads all that it needs from its peers, between two barriers.
    OneShot,
    /// Each rank reduces one slice and gives the result to all.
    TwoShot,
}

impl Algorithm {
    #[inline]
    pub fn is_inline(self) -> bool {
        matches!(self, Self::OneShotInline | Self::TwoShotInline)
    }
}

/// The largest inputs, in bytes, that the inline algorithms are used for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub one_shot_inline: usize,
    pub two_shot_inline: usize,
    /// The standard collectives that have no two-shot form, and the products, also go inline while
    /// what one rank gives to another is at most this.
    pub inline_part: usize,
    /// The same for a broadcast, in which only one rank's packets travel.
    pub inline_broadcast: usize,
    /// The standard reductions of a whole input, and the fused norm, also go inline up to this.
    pub inline_reduction: usize,
    /// Whether a larger RMSNorm takes `OneShot`, in which a rank normalises each row as it sums it.
    pub normalises_in_one_shot: bool,
}

impl Limits {
    pub const ALL_INLINE: Self = Self {
        one_shot_inline: usize::MAX,
        two_shot_inline: usize::MAX,
        inline_part: usize::MAX,
        inline_broadcast: usize::MAX,
        inline_reduction: usize::MAX,
        normalises_in_one_shot: false,
    };

    /// Applies the user's settings to a back end's `defaults`, as far as its `capacity` allows.
    pub fn configure(defaults: Self, capacity: Self) -> Result<Self> {
        let one_shot = settings::bytes("SYMM_MEM_ONE_SHOT_INLINE_BYTES")?;
        let two_shot = settings::bytes("SYMM_MEM_TWO_SHOT_INLINE_BYTES")?;
        let unless_set = |default: usize| if one_shot.is_some() { 0 } else { default };
        let wanted = Self {
            one_shot_inline: one_shot.unwrap_or(defaults.one_shot_inline),
            two_shot_inline: two_shot.unwrap_or(defaults.two_shot_inline),
            inline_part: unless_set(defaults.inline_part),
            inline_broadcast: unless_set(defaults.inline_broadcast),
            inline_reduction: unless_set(defaults.inline_reduction),
            ..defaults
        };
        Ok(wanted.min(capacity))
    }

    /// Ranks whose settings differ all use the smaller limit.
    pub fn min(self, other: Self) -> Self {
        Self {
            one_shot_inline: self.one_shot_inline.min(other.one_shot_inline),
            two_shot_inline: self.two_shot_inline.min(other.two_shot_inline),
            inline_part: self.inline_part.min(other.inline_part),
            inline_broadcast: self.inline_broadcast.min(other.inline_broadcast),
            inline_reduction: self.inline_reduction.min(other.inline_reduction),
            normalises_in_one_shot: self.normalises_in_one_shot && other.normalises_in_one_shot,
        }
    }

    /// `input_bytes` includes any padding in packets, and `part_bytes` is what one rank gives to another.
    #[inline]
    pub fn select(&self, kind: Kind, input_bytes: usize, part_bytes: usize) -> Algorithm {
        let fits_one_shot = input_bytes <= self.one_shot_inline
            || self.has_room_of_its_own(kind, input_bytes, part_bytes);
        let in_two_shots = match kind {
            Kind::AllReduceRmsNorm if self.normalises_in_one_shot => false,
            Kind::AllReduce | Kind::MultimemAllReduce | Kind::AllReduceRmsNorm => !fits_one_shot,
            // Each rank reduces a slice, so that the root does not have to read everything.
            Kind::Reduce | Kind::MultimemReduce if !fits_one_shot => return Algorithm::TwoShot,
            Kind::TwoShotAllReduce => input_bytes > 0,
            _ => false,
        };
        match in_two_shots {
            true if input_bytes <= self.two_shot_inline => Algorithm::TwoShotInline,
            true => Algorithm::TwoShot,
            false if fits_one_shot => Algorithm::OneShotInline,
            false => Algorithm::OneShot,
        }
    }

    #[inline]
    fn has_room_of_its_own(&self, kind: Kind, input_bytes: usize, part_bytes: usize) -> bool {
        match kind {
            Kind::Broadcast => part_bytes <= self.inline_broadcast,
            Kind::AllReduce | Kind::AllReduceRmsNorm | Kind::OneShotAllReduce | Kind::Reduce => {
                input_bytes <= self.inline_reduction
            }
            Kind::AllGather
            | Kind::AllGatherMatmul
            | Kind::AllToAll
            | Kind::Gather
            | Kind::MatmulReduceScatter
            | Kind::ReduceScatter
            | Kind::Scatter => part_bytes <= self.inline_part,
            _ => false,
        }
    }
}
