// A batch, and its end of one channel to or from a peer.
//
// A channel is a queue of slots in the receiver's memory. Each message starts with a slot that has
// its header and a small message's data, as packets. Only plain data is followed by a fence. As in
// the collectives, what earlier kernels did to a buffer or to a slot needs none: it was visible to
// the whole system when they ended.
#pragma once

#include "link.cuh"

struct Transfer {
  u64 address;
  // Where the peer can reach the buffer, or 0.
  u64 at_peer;
  u64 count;
  int tag;
  u8 dtype, element_bytes;
  // A power of two.
  u8 channels;

  struct Piece {
    u64 offset, bytes;
  };

  INLINE u64 kind() const { return Header::kind_of(dtype, tag); }
  INLINE u64 bytes() const { return count * element_bytes; }
  INLINE bool agrees_with(const Header& sent) const {
    return kind() == sent.kind() && count == sent.count();
  }

  INLINE Piece piece(u32 channel) const {
    const u64 each = ((bytes() >> (31 - __clz(channels))) + 128) / 128 * 128;
    const u64 offset = min(channel * each, bytes());
    return {offset, min(each, bytes() - offset)};
  }
};

// A batch's transfers with one peer in one direction, in posting order.
struct Lane {
  Link* link;
  // The batch that used this lane last, or 0.
  u32 after;
  u16 first_transfer, end_transfer, first_task, channels, peer, receives;
};

template <int kCapacity>
struct Batch {
  u32 id;
  u32 is_captured;
  u32 lane_count, task_count;
  Lane lanes[kCapacity];
  Transfer transfers[kCapacity];

  INLINE u32 lane_of(u32 task) const {
    u32 lane = 0;
    while (kCapacity > 1 && lane + 1 < lane_count && lanes[lane + 1].first_task <= task) ++lane;
    return lane;
  }
};
static_assert(sizeof(Transfer) == TRANSFER_BYTES && sizeof(Lane) == LANE_BYTES);

// One thread uses it, from `take_turn` to `end_turn`.
class ChannelEnd {
 public:
  template <class Batch>
  INLINE ChannelEnd(const Group& group, const Batch& batch, u32 lane, u32 task)
      : group(group),
        lane(batch.lanes[lane]),
        channel(task - batch.lanes[lane].first_task),
        batch_(batch.id),
        is_captured_(batch.is_captured) {}

  // The peer's link may not be mapped yet, and an earlier batch may still have the lane. A batch
  // may take its turn again, as long as it has used no slot.
  INLINE bool take_turn() {
    remote_ = load_volatile(&link().remote);
    if (!is_next()) return false;
    const u32 owner = claim_acquire(&order().owner, batch_);
    if (owner != 0 && owner != batch_) return false;
    slots_ = load_acquire(&ours().slots_used[lane.receives]);
    if (remote_ == 0) {
      remote_ = load_volatile(&at<Mailbox>(group.mailbox)->links[lane.peer]);
      if (remote_ == 0) return false;
      link().remote = remote_;
    }
    return true;
  }

  INLINE bool has_the_lane() const { return is_next() && load_volatile(&order().owner) == batch_; }

  // The last channel to do so hands the lane on.
  INLINE void end_turn() const {
    ours().slots_used[lane.receives] = slots_;
    fence_on_this_gpu();
    if (lane.channels > 1) {
      if (atomicInc(&order().channels_done, lane.channels - 1) != lane.channels - 1) return;
      fence_on_this_gpu();
    }
    store_relaxed(&order().finished[is_captured_], batch_);
    store_relaxed(&order().owner, 0);
  }

  // The current slot. Memory starts out as zeros, so the first has number 1.
  INLINE Serial serial() const { return {slots_ + 1}; }
  INLINE u64 packets() const {
    return reinterpret_cast<u64>(at<Link>(receivers_link())->packets[channel][slots_ % kSlots]);
  }
  INLINE u64 slot() const {
    return receivers_link() + SLOTS_OFFSET + (channel * kSlots + slots_ % kSlots) * u64{SLOT_BYTES};
  }

  // For a sender.
  INLINE u32 slots_in_flight() const {
    return static_cast<u32>(slots_) - load_acquire(&ours().consumed);
  }
  INLINE void post_header(const Transfer& transfer) {
    store_header(transfer);
    store_relaxed(&theirs().posted, ++slots_);
  }
  INLINE void post_header_and_plain_data(const Transfer& transfer) {
    store_header(transfer);
    post_plain_data();
  }
  INLINE void post_plain_data() { store_release(&theirs().posted, ++slots_); }
  // The reply answers the slot before the current one.
  INLINE bool has_reply(u64& destination) const {
    const Vector reply = load_relaxed(&ours().reply);
    destination = unpack(reply);
    return Serial{slots_}.marks(reply);
  }

  // For a receiver.
  INLINE bool is_posted() const { return load_acquire(&ours().posted) != static_cast<u32>(slots_); }
  INLINE const Header& header() const { return header(ours()); }
  INLINE void reply(u64 destination) const {
    store_relaxed(&theirs().reply, serial().pack(destination));
  }
  // The loads from the slot have returned, so this needs no fence.
  INLINE void free_slot() { store_relaxed(&theirs().consumed, ++slots_); }

  INLINE Reason peers_reason() const {
    return static_cast<Reason>(load_volatile(&link().abandoned));
  }

  // Tells the peer that this rank's buffers are the program's again.
  INLINE void abandon(Reason reason) const {
    if (Link* remote = at<Link>(load_volatile(&link().remote))) {
      __threadfence_system();
      if (reason == Reason::kPeerGaveUp) {
        // That must not replace the cause, which another task of the link may have given.
        atomicCAS_system(&remote->abandoned, 0, static_cast<u32>(reason));
      } else {
        store_relaxed(&remote->abandoned, static_cast<u32>(reason));
      }
      __threadfence_system();
    }
  }

  const Group& group;
  const Lane& lane;
  const u32 channel;

 private:
  INLINE Link& link() const { return *at<Link>(reinterpret_cast<u64>(lane.link)); }
  INLINE u64 receivers_link() const {
    return lane.receives ? reinterpret_cast<u64>(lane.link) : remote_;
  }
  INLINE Link::Order& order() const { return link().orders[lane.receives]; }
  INLINE Link::Channel& ours() const { return link().channels[channel]; }
  INLINE Link::Channel& theirs() const { return at<Link>(remote_)->channels[channel]; }
  INLINE Header& header(Link::Channel& of) const { return of.headers[slots_ % kSlots]; }
  INLINE void store_header(const Transfer& transfer) const {
    header(theirs()).store(serial(), transfer.count, transfer.at_peer, transfer.kind());
  }

  INLINE bool is_next() const {
    return lane.after == 0 || load_acquire(&order().finished[is_captured_]) == lane.after;
  }

  const u32 batch_, is_captured_;
  u64 slots_ = 0, remote_ = 0;
};
