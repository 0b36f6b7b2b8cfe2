//! Point-to-point transfers.

use std::ffi::{c_char, c_void};

use super::arguments::{Output, answer, array};
use super::registry::Opaque;
use super::status::{boundary, symm_mem_status_t};
use super::types::{
    symm_mem_dtype_t, symm_mem_group_t, symm_mem_stream_t, symm_mem_work_t, to_stream,
};
use crate::deadline::Timeout;
use crate::error::Result;
use crate::group::Group;
use crate::p2p::{Direction, Envelope, MAX_BATCH, Transfer};

/// An operation's kind: a send.
pub const SYMM_MEM_ISEND: i32 = 1;
/// An operation's kind: a receive.
pub const SYMM_MEM_IRECV: i32 = 2;

/// A peer is named by its rank in the group.
pub const SYMM_MEM_GROUP_RANK: i32 = 1;
/// A peer is named by its rank in the world that the group descends from.
pub const SYMM_MEM_GLOBAL_RANK: i32 = 2;

/// In place of a peer: receive from whichever rank sends with this tag first. Host only.
pub const SYMM_MEM_ANY_SOURCE: i32 = -2_147_483_647;

/// One send or receive of a batch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct symm_mem_p2p_op_t {
    /// `SYMM_MEM_ISEND` or `SYMM_MEM_IRECV`.
    pub kind: i32,
    /// The other rank, which may be the caller's own.
    pub peer: i32,
    /// `SYMM_MEM_GROUP_RANK` or `SYMM_MEM_GLOBAL_RANK`. There is no default.
    pub peer_kind: i32,
    /// Any value. A send matches only a receive with the same.
    pub tag: i32,
    /// Any memory of the stream's device.
    pub data: *mut c_void,
    /// Elements. The send and its receive must have the same number, of the same type.
    pub count: usize,
    /// The type of the elements.
    pub dtype: symm_mem_dtype_t,
    /// Zero.
    pub flags: u32,
}

impl symm_mem_p2p_op_t {
    #[inline]
    fn new(
        kind: i32,
        data: *const c_void,
        count: usize,
        dtype: symm_mem_dtype_t,
        peer: i32,
        tag: i32,
    ) -> Self {
        Self {
            kind,
            peer,
            peer_kind: SYMM_MEM_GROUP_RANK,
            tag,
            data: data.cast_mut(),
            count,
            dtype,
            flags: 0,
        }
    }

    #[inline]
    fn convert(&self, group: &Group) -> Result<Transfer> {
        let Self { kind, peer, peer_kind, tag, data, count, dtype, flags } = *self;
        ensure!(flags == 0, InvalidArgument, "flags is {flags:#x}; set it to 0");
        let direction = match kind {
            SYMM_MEM_ISEND => Direction::Send,
            SYMM_MEM_IRECV => Direction::Receive,
            _ => bail!(InvalidArgument, "kind is {kind}; use SYMM_MEM_ISEND or SYMM_MEM_IRECV"),
        };
        let peer = match peer_kind {
            SYMM_MEM_GROUP_RANK | SYMM_MEM_GLOBAL_RANK if peer == SYMM_MEM_ANY_SOURCE => None,
            SYMM_MEM_GROUP_RANK => Some(group.check_rank("peer", peer)?),
            SYMM_MEM_GLOBAL_RANK => Some(group.translate(peer)?),
            _ => bail!(
                InvalidArgument,
                "peer_kind is {peer_kind}; use SYMM_MEM_GROUP_RANK or SYMM_MEM_GLOBAL_RANK"
            ),
        };
        let envelope = Envelope { tag, count, dtype: dtype.try_into()? };
        Ok(Transfer { direction, peer, envelope, address: data as usize, memory: None })
    }

    /// # Safety
    /// The buffer must be valid until the transfer is done.
    #[inline]
    unsafe fn complete(
        &self,
        group: *mut symm_mem_group_t,
        stream: symm_mem_stream_t,
    ) -> Result<usize> {
        let group = Opaque::get(group)?;
        // SAFETY: the caller vouches for the buffer.
        unsafe { group.transfer(self.convert(&group)?, to_stream(stream)) }
    }
}

/// Posts sends and receives, and gives a work object, to be released once.
///
/// It waits for no peer's call. On a GPU, a pair's first transfer may wait up to 250 ms for the
/// peer's background thread.
///
/// The whole batch is checked before any of it is posted. It starts after `stream`'s earlier work,
/// and blocks neither that stream nor other batches; each operation progresses on its own. `ops` is
/// copied, and the buffers are the library's until the work is done. Only the two ranks of a
/// transfer take part, and a lazy group stays lazy. A batch has up to 65536 operations on the host,
/// and up to 512 on a GPU.
///
/// On the host a send matches the oldest receive with its source and tag, as in MPI. On a GPU a
/// pair's sends arrive in posting order, and each matches by tag within the receiver's oldest open
/// batch from that peer. No such tag, or another count or type, fails the group with
/// `SYMM_MEM_ERROR_MISMATCH`. After a failure, a peer that has not noticed it yet may still write
/// to a symmetric buffer.
///
/// On a GPU, a batch that outlasts the group's timeout fails the group. Batches that are open at
/// once need a hardware queue each (`CUDA_DEVICE_MAX_CONNECTIONS`). Under graph capture, wait for
/// the work before the capture ends; and wait for open work with a peer before launching a graph
/// that talks to that peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_batch_isend_irecv(
    ops: *const symm_mem_p2p_op_t,
    count: usize,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
    work: *mut *mut symm_mem_work_t,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    unsafe {
        answer(work, "work", || {
            let (group, ops) = (Opaque::get(group)?, array(ops, count, MAX_BATCH, "ops")?);
            let mut batch = Vec::with_capacity(ops.len());
            for (index, op) in ops.iter().enumerate() {
                batch.push(
                    op.convert(&group).map_err(|it| it.within(format_args!("ops[{index}]")))?,
                );
            }
            Ok(symm_mem_work_t::reserve()?.fill(group.post(batch, to_stream(stream))?))
        })
    }
}

/// As `symm_mem_batch_isend_irecv`, for one send to the group rank `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_isend(
    data: *const c_void,
    count: usize,
    dtype: symm_mem_dtype_t,
    peer: i32,
    tag: i32,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
    work: *mut *mut symm_mem_work_t,
) -> symm_mem_status_t {
    let op = symm_mem_p2p_op_t::new(SYMM_MEM_ISEND, data, count, dtype, peer, tag);
    // SAFETY: the header's contract.
    unsafe { symm_mem_batch_isend_irecv(&op, 1, group, stream, work) }
}

/// As `symm_mem_batch_isend_irecv`, for one receive from the group rank `peer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_irecv(
    data: *mut c_void,
    count: usize,
    dtype: symm_mem_dtype_t,
    peer: i32,
    tag: i32,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
    work: *mut *mut symm_mem_work_t,
) -> symm_mem_status_t {
    let op = symm_mem_p2p_op_t::new(SYMM_MEM_IRECV, data, count, dtype, peer, tag);
    // SAFETY: the header's contract.
    unsafe { symm_mem_batch_isend_irecv(&op, 1, group, stream, work) }
}

/// `symm_mem_isend`, and a wait on the same stream. An expired wait fails the group.
///
/// A send may wait for its receive, so two ranks that swap buffers use a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_send(
    data: *const c_void,
    count: usize,
    dtype: symm_mem_dtype_t,
    peer: i32,
    tag: i32,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
) -> symm_mem_status_t {
    let op = symm_mem_p2p_op_t::new(SYMM_MEM_ISEND, data, count, dtype, peer, tag);
    // SAFETY: the header's contract.
    boundary(|| unsafe { op.complete(group, stream) }.map(drop))
}

/// `symm_mem_irecv`, and a wait on the same stream. An expired wait fails the group.
///
/// `source`, which may be NULL, gets the sender's group rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_recv(
    data: *mut c_void,
    count: usize,
    dtype: symm_mem_dtype_t,
    peer: i32,
    tag: i32,
    group: *mut symm_mem_group_t,
    stream: symm_mem_stream_t,
    source: *mut i32,
) -> symm_mem_status_t {
    let op = symm_mem_p2p_op_t::new(SYMM_MEM_IRECV, data, count, dtype, peer, tag);
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        op.complete(group, stream).map(|peer| Output::optional(source).set(peer as i32))
    })
}

/// Waits until all operations of the work are done.
///
/// With `SYMM_MEM_ON_HOST` the caller blocks; after a timeout the work goes on, and can be waited
/// for again. A CUDA stream is made to wait instead, and `timeout_ms` is not used. Either way, work
/// on a GPU fails the group once it has waited for the group's timeout.
#[unsafe(no_mangle)]
pub extern "C" fn symm_mem_work_wait(
    work: *mut symm_mem_work_t,
    timeout_ms: u64,
    stream: symm_mem_stream_t,
) -> symm_mem_status_t {
    boundary(|| Opaque::get(work)?.wait(Timeout::from_ms(timeout_ms), to_stream(stream)))
}

/// Whether all operations of the work are done. Never waits. Returns the failure if they failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_work_test(
    work: *mut symm_mem_work_t,
    done: *mut bool,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    unsafe { answer(done, "done", || Opaque::get(work)?.test()) }
}

/// The group rank at the other end of operation `index`. For `SYMM_MEM_ANY_SOURCE`, wait first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_work_peer(
    work: *const symm_mem_work_t,
    index: usize,
    group_rank: *mut i32,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    unsafe { answer(group_rank, "group_rank", || Ok(Opaque::get(work)?.peer_of(index)? as i32)) }
}

/// Releases a work object. This neither waits for unfinished work nor cancels it.
/// NULL is allowed.
#[unsafe(no_mangle)]
pub extern "C" fn symm_mem_work_release(work: *mut symm_mem_work_t) -> symm_mem_status_t {
    boundary(|| Opaque::release(work).map(drop))
}

/// Describes an operation as PyTorch does a `P2POp`, with group ranks.
///
/// As `snprintf` does, this writes at most `capacity` bytes, the last a NUL, to `text`, and gives
/// the length of the whole description. `length` may be NULL, and so may `text` if `capacity` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn symm_mem_p2p_op_describe(
    op: *const symm_mem_p2p_op_t,
    group: *const symm_mem_group_t,
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> symm_mem_status_t {
    // SAFETY: the header's contract.
    boundary(|| unsafe {
        let (group, op) = (Opaque::get(group)?, array(op, 1, 1, "op")?[0]);
        let description = op.convert(&group)?.describe_as_torch(group.name(), group.rank());
        if capacity > 0 {
            let kept = description.len().min(capacity - 1);
            Output::required(text, "text")?;
            text.copy_from_nonoverlapping(description.as_ptr().cast(), kept);
            text.add(kept).write(0);
        }
        Output::optional(length).set(description.len());
        Ok(())
    })
}
