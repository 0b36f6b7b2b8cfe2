//! What the host shares with the kernels. `kernels/layout.cuh` mirrors the structs.

use std::mem::offset_of;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize, Ordering};

use crate::MAX_RANKS;
use crate::collective::Part;
use crate::deadline::Timeout;

pub const MAX_BLOCKS: usize = 256;
pub const MAX_THREADS: usize = 512;
/// The most blocks in a cluster that every GPU with clusters takes.
pub const MAX_CLUSTER: usize = 8;

/// Where a segment's flags start. They end at the stage.
pub const FLAGS_OFFSET: usize = 128;
/// One half of the packet area. A packet takes twice the room of its data.
pub const PACKET_BYTES: usize = 4608 << 10;
/// In an uneven all-to-all, the packets that come ahead of each sender's data.
pub const TERMS_PACKETS: usize = 8;
/// Where a segment has a word for each rank's factor.
pub const FACTORS_OFFSET: usize = STAGE_OFFSET - MAX_RANKS * 8;
pub const STAGE_OFFSET: usize = 10 << 20;
pub const STAGE_BYTES: usize = 16 << 20;
pub const SEGMENT_BYTES: usize = STAGE_OFFSET + STAGE_BYTES;

/// A segment's ticket holds the epoch above this many bits.
pub const TICKET_SHIFT: u32 = 16;

/// `Group`: the mailbox, the timeout, our rank, and then each rank's segment.
pub struct GroupArguments(Box<[AtomicU64]>);

impl GroupArguments {
    pub fn new(mailbox: usize, rank: usize, segments: impl Iterator<Item = usize>) -> Self {
        let words = [mailbox, 0, rank].into_iter().chain(segments);
        Self(words.map(|word| AtomicU64::new(word as u64)).collect())
    }

    /// For each launch of a kernel that waits, since a group's timeout can change.
    #[inline]
    pub fn with_timeout(&self, timeout: Timeout) -> &Self {
        if self.0[1].load(Ordering::Relaxed) != timeout.nanoseconds() {
            self.0[1].store(timeout.nanoseconds(), Ordering::Relaxed);
        }
        self
    }

    pub fn as_ptr(&self) -> *const u64 {
        self.0.as_ptr().cast()
    }
}

#[repr(C)]
pub struct BufferArguments {
    pub address: usize,
    pub table: usize,
    pub offset: usize,
}

#[repr(C)]
pub struct CollectiveArguments {
    pub fingerprint: [u64; 2],
    pub input: BufferArguments,
    pub output: BufferArguments,
    pub preload: usize,
    pub fetched_from: u64,
    pub bytes: usize,
    pub input_stride: usize,
    pub output_stride: usize,
    pub sender: i16,
    pub receiver: i16,
    pub dtype: u16,
    pub op: u16,
    pub factors: usize,
}

#[repr(C)]
pub struct FactorArguments {
    pub call: CollectiveArguments,
    pub value: [u8; 8],
    pub address: usize,
    pub bytes: usize,
}

#[repr(C)]
pub struct DeliveryArguments {
    pub call: CollectiveArguments,
    pub gates: usize,
}

/// The kernel has only as many parts as its group has ranks.
#[repr(C)]
pub struct UnevenArguments {
    pub call: CollectiveArguments,
    pub small_bytes: usize,
    pub longest: usize,
    pub balance: u64,
    pub parts: [Part; MAX_RANKS],
}

#[repr(C)]
pub struct NormArguments {
    pub call: CollectiveArguments,
    pub residual: usize,
    pub weight: usize,
    pub new_residual: usize,
    pub output: usize,
    pub rows: usize,
    pub row_bytes: usize,
    pub row_words: u32,
    pub per_column: f32,
    pub epsilon: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct SignalArguments {
    pub pads: usize,
    pub inboxes: usize,
    pub voucher: usize,
    pub timeout_ns: u64,
    pub action: u32,
    pub peer: u32,
    pub channel: usize,
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
}

pub const SIGNAL_BARRIER: u32 = 0;
pub const SIGNAL_PUT: u32 = 1;
pub const SIGNAL_WAIT: u32 = 2;
pub const SIGNAL_PUT_TO_ALL: u32 = 3;
pub const SIGNAL_WAIT_FOR_ALL: u32 = 4;
/// Added to an entry of a signal's tables that points to host memory.
pub const ON_HOST: usize = 1;

/// A rank's memory for one peer: control words and packets, and then two slots for each channel.
pub const LINK_BYTES: usize = 4 << 20;
pub const SLOTS_OFFSET: usize = 528 << 10;
/// A message up to this size goes as packets. Their memory is taken from the slots.
pub const INLINE_BYTES: usize = 128 << 10;
/// A message takes more channels until each has at most this.
const BYTES_PER_CHANNEL: usize = 16 << 10;
/// Into how many crews a block may be split, each for a channel.
pub const MOST_CREWS: usize = 4;
/// The operations that the two batch kernels have room for.
pub const SMALL_BATCH: usize = 16;
pub const LARGE_BATCH: usize = 512;

/// A block has a thread for each channel of each direction and peer.
pub fn channels(group_size: usize) -> usize {
    1 << (MAX_THREADS / 2 / group_size).min(32).ilog2()
}

/// How many of them a message takes. Both ends arrive at the same number from the sizes alone.
/// A share must exceed 128 bytes for each channel, so that no piece of a large message is empty.
pub fn channels_for(bytes: usize, group_size: usize) -> usize {
    bytes.div_ceil(BYTES_PER_CHANNEL).next_power_of_two().min(channels(group_size))
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct TransferArguments {
    pub address: usize,
    pub at_peer: usize,
    pub count: usize,
    pub tag: i32,
    pub dtype: u8,
    pub element_bytes: u8,
    pub channels: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct LaneArguments {
    pub link: usize,
    pub after: u32,
    pub first_transfer: u16,
    pub end_transfer: u16,
    pub first_task: u16,
    pub channels: u16,
    pub peer: u16,
    pub receives: u16,
}

#[repr(C)]
pub struct BatchArguments<const CAPACITY: usize> {
    pub id: u32,
    pub is_captured: u32,
    pub lane_count: u32,
    pub task_count: u32,
    pub lanes: [LaneArguments; CAPACITY],
    pub transfers: [TransferArguments; CAPACITY],
}

pub const SUBJECT_COLLECTIVE: u32 = 0;
pub const SUBJECT_SIGNAL: u32 = 1;
pub const SUBJECT_SEND: u32 = 2;
pub const SUBJECT_RECEIVE: u32 = 3;
pub const SUBJECT_PARTS: u32 = 4;

pub const REASON_TIMEOUT: u32 = 1;
pub const REASON_PEER_LOST: u32 = 2;
pub const REASON_MISMATCH: u32 = 3;

#[repr(C)]
pub struct MailboxContent {
    pub aborted: AtomicU32,
    /// Not 0 once a kernel has written the report.
    pub reason: AtomicU32,
    pub report: std::cell::UnsafeCell<Report>,
    pub presence: [AtomicU8; MAX_RANKS],
    pub links: [AtomicUsize; MAX_RANKS],
    pub unmatched: AtomicU64,
    pub progress: std::cell::UnsafeCell<Progress>,
}

/// How far the GPU has come with the operations that go over a vendor's library.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Progress {
    /// [`PHASES`] for each operation that has ended, plus the phase of one that is running.
    pub step: u64,
    /// How many of the operations that have begun are collectives.
    pub collectives: u64,
    /// The last one to begin.
    pub operation: Operation,
}

pub const PHASES: u64 = 3;
pub const PHASE_IDLE: u64 = 0;
/// Not all of the operation's ranks are known to have arrived.
pub const PHASE_MEETING: u64 = 1;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Operation {
    /// As in a [`Report`].
    pub words: [u64; 2],
    pub subject: u32,
    pub peer: u32,
    /// A bit for each rank that it needs.
    pub partners: [u64; MAX_RANKS / 64],
}

/// The terms that one launch can write.
pub const TERMS_PER_LAUNCH: usize = 32;

#[repr(C)]
pub struct TermsArguments {
    pub operation: Operation,
    pub begins: u32,
    pub count: u32,
    pub to: usize,
    pub terms: [[u64; 2]; TERMS_PER_LAUNCH],
}

#[repr(C)]
pub struct ComparisonArguments {
    pub subject: u32,
    pub dtype: u32,
    pub ours: usize,
    pub theirs: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Report {
    pub peer: u32,
    pub subject: u32,
    /// If another rank's kernel gave up: its reason, and the rank that it was waiting for.
    pub peers_reason: u32,
    pub peers_peer: u32,
    pub ours: [u64; 2],
    pub theirs: [u64; 2],
    pub timeout_ns: u64,
    pub missing: [u8; MAX_RANKS],
}

/// The macros that the kernels are compiled with.
pub fn definitions(group_size: usize) -> [(&'static str, usize); 33] {
    [
        ("RANKS", group_size),
        ("MAX_RANKS", MAX_RANKS),
        ("MAX_BLOCKS", MAX_BLOCKS),
        ("MAX_THREADS", MAX_THREADS),
        ("MAX_CLUSTER", MAX_CLUSTER),
        ("FLAGS_OFFSET", FLAGS_OFFSET),
        ("PACKET_BYTES", PACKET_BYTES),
        ("FACTORS_OFFSET", FACTORS_OFFSET),
        ("STAGE_OFFSET", STAGE_OFFSET),
        ("STAGE_BYTES", STAGE_BYTES),
        ("CHANNELS", channels(group_size)),
        ("SLOTS_OFFSET", SLOTS_OFFSET),
        ("SLOT_BYTES", (LINK_BYTES - SLOTS_OFFSET) / channels(group_size) / 2 / 128 * 128),
        ("INLINE_BYTES", INLINE_BYTES),
        ("INLINE_CHANNELS", channels_for(INLINE_BYTES, group_size)),
        ("BYTES_PER_CHANNEL", BYTES_PER_CHANNEL),
        ("MOST_CREWS", MOST_CREWS),
        ("SMALL_BATCH", SMALL_BATCH),
        ("LARGE_BATCH", LARGE_BATCH),
        ("TRANSFER_BYTES", size_of::<TransferArguments>()),
        ("LANE_BYTES", size_of::<LaneArguments>()),
        ("COLLECTIVE_BYTES", size_of::<CollectiveArguments>()),
        ("FACTOR_BYTES", size_of::<FactorArguments>()),
        ("DELIVERY_BYTES", size_of::<DeliveryArguments>()),
        ("TERMS_PACKETS", TERMS_PACKETS),
        ("UNEVEN_BYTES", offset_of!(UnevenArguments, parts) + group_size * size_of::<Part>()),
        ("NORM_BYTES", size_of::<NormArguments>()),
        ("SIGNAL_BYTES", size_of::<SignalArguments>()),
        ("TERMS_PER_LAUNCH", TERMS_PER_LAUNCH),
        ("TERMS_BYTES", size_of::<TermsArguments>()),
        ("COMPARISON_BYTES", size_of::<ComparisonArguments>()),
        ("PHASES", PHASES as usize),
        ("MAILBOX_BYTES", size_of::<MailboxContent>()),
    ]
}
