// One channel's share of a batch's sends to, or receives from, one peer: a state machine that never
// waits. `poll` says whether a step is ready and what it has to move; `commit` follows the move.
//
// A small message comes with its header, as packets. The receiver pulls a larger one from a
// symmetric source. From any other, a piece that fits in a slot comes with its header too; for the
// rest the receiver replies with a symmetric destination, or else takes the data slot by slot.
#pragma once

#include "channel.cuh"

// What a task waits for, as wait.cuh wants it.
struct Transferring {
  static constexpr Presence kAbsent = Presence::kReleased;
  static constexpr u64 epoch = ~0ull;

  const Group& group;
  const Lane& lane;
  const Transfer& transfer;
  // The header that a receive is looking at.
  const Header* header;

  INLINE u64 timeout_ns() const { return group.timeout_ns; }
  INLINE u64 failing_epoch() const { return 0; }
  INLINE bool has_arrived(int) const { return true; }
  INLINE void describe(Mailbox& mailbox, int) const {
    mailbox.subject = lane.receives ? Subject::kReceive : Subject::kSend;
    mailbox.ours[0] = transfer.count;
    mailbox.ours[1] = transfer.kind();
    const Header theirs = header->load();
    mailbox.theirs[0] = theirs.count();
    mailbox.theirs[1] = theirs.kind();
  }
};

enum class Step { kNotReady, kReady, kMismatch };

// With `kIsAlone`, the lane has only one transfer, and the search for a match compiles away.
template <bool kIsAlone>
class Task {
 public:
  // `matched` has a bit for each transfer and channel.
  INLINE Task(const ChannelEnd& end, const Transfer* transfers, u32* matched)
      : end_(end), transfers_(transfers), matched_(matched), index_(end.lane.first_transfer) {
    if (!kIsAlone) skip_to_open_transfer();
  }

  INLINE const ChannelEnd& end() const { return end_; }
  INLINE bool is_done() const { return phase_ == Phase::kDone; }
  INLINE Transferring context() const { return {end_.group, lane(), transfer(), &end_.header()}; }

  // Whether the task waits for this rank's own batches or host, so that the peer may well have
  // gone.
  INLINE bool waits_for_this_rank() const {
    if (phase_ != Phase::kTurn) return false;
    return !end_.has_the_lane() || (lane().receives && end_.is_posted());
  }

  INLINE Step poll(Move& move) {
    move = {};
    if (phase_ == Phase::kTurn) {
      if (!end_.take_turn()) return Step::kNotReady;
      phase_ = Phase::kHeader;
    }
    return lane().receives ? poll_receive(move) : poll_send(move);
  }

  // Returns false if the peer had taken its buffer back, so that the move may be wrong.
  INLINE bool commit(const Move& move) {
    if (touches_peer_ && end_.peers_reason() != Reason::kNone) return false;
    moved_ += move.copy.bytes;
    if (uses_slot_) pass_slot_on();
    phase_ = next_phase_;
    if (phase_ == Phase::kStream && moved_ == piece().bytes) phase_ = Phase::kHeader;
    if (phase_ == Phase::kHeader) finish_transfer();
    return true;
  }

 private:
  enum class Phase : u8 { kTurn, kHeader, kReply, kStream, kPushed, kDone };

  INLINE const Lane& lane() const { return end_.lane; }
  INLINE const Transfer& transfer() const { return transfers_[kIsAlone ? 0 : index_]; }
  INLINE Transfer::Piece piece() const { return transfer().piece(end_.channel); }
  INLINE bool is_open(u32 index) const {
    return end_.channel < transfers_[index].channels &&
           !(load_volatile(&matched_[index]) >> end_.channel & 1);
  }

  INLINE Step ready(bool uses_slot, bool touches_peer, Phase next) {
    uses_slot_ = uses_slot, touches_peer_ = touches_peer, next_phase_ = next;
    return Step::kReady;
  }

  INLINE void pass_slot_on() {
    if (lane().receives) return end_.free_slot();
    if (phase_ != Phase::kHeader) return end_.post_plain_data();
    const bool has_plain_data = transfer().bytes() > INLINE_BYTES && next_phase_ == Phase::kHeader;
    has_plain_data ? end_.post_header_and_plain_data(transfer()) : end_.post_header(transfer());
  }

  INLINE Step poll_send(Move& move) {
    if (end_.slots_in_flight() >= (phase_ == Phase::kReply ? 1 : kSlots)) return Step::kNotReady;
    const auto [offset, length] = piece();
    const u64 data = transfer().address + offset;

    if (phase_ == Phase::kHeader) {
      if (transfer().bytes() <= INLINE_BYTES) {
        move = {{data, end_.packets(), length}, Move::kIntoPackets, end_.serial()};
      } else if (transfer().at_peer || length > SLOT_BYTES) {
        return ready(true, false, Phase::kReply);
      } else {
        move.copy = {data, end_.slot(), length};
      }
      return ready(true, false, Phase::kHeader);
    }
    if (phase_ == Phase::kReply) {
      if (transfer().at_peer) return ready(false, false, Phase::kHeader);
      u64 destination;
      if (!end_.has_reply(destination)) return Step::kNotReady;
      if (destination) {
        move.copy = {data, destination + offset, end_.peers_reason() == Reason::kNone ? length : 0};
        return ready(true, true, Phase::kHeader);
      }
    }
    move.copy = {data + moved_, end_.slot(), min(length - moved_, u64{SLOT_BYTES})};
    return ready(true, false, Phase::kStream);
  }

  INLINE Step poll_receive(Move& move) {
    // Loaded first, so that it comes in the same round trip.
    const Header sent = phase_ == Phase::kHeader ? end_.header().load() : Header{};
    if (!end_.is_posted()) return Step::kNotReady;
    if (phase_ == Phase::kPushed) return ready(true, false, Phase::kHeader);
    if (phase_ == Phase::kHeader) {
      if (!sent.is_marked(end_.serial())) return Step::kNotReady;
      if (!match(sent)) return Step::kMismatch;
    }
    const auto [offset, length] = piece();
    const u64 data = transfer().address + offset;

    if (phase_ == Phase::kStream) {
      move.copy = {end_.slot(), data + moved_, min(length - moved_, u64{SLOT_BYTES})};
      return ready(true, false, Phase::kStream);
    }
    if (transfer().bytes() <= INLINE_BYTES) {
      move = {{end_.packets(), data, length}, Move::kOutOfPackets, end_.serial()};
      return ready(true, false, Phase::kHeader);
    }
    if (sent.source()) {
      move.copy = {sent.source() + offset, data, length};
      return ready(true, true, Phase::kHeader);
    }
    if (length <= SLOT_BYTES) {
      move.copy = {end_.slot(), data, length};
      return ready(true, false, Phase::kHeader);
    }
    end_.reply(transfer().at_peer);
    return ready(true, false, transfer().at_peer ? Phase::kPushed : Phase::kStream);
  }

  // Moves on to the first open receive with the header's tag, and returns whether it agrees.
  INLINE bool match(const Header& sent) {
    for (u32 index = index_; !kIsAlone && index < lane().end_transfer; ++index) {
      if (!is_open(index) || transfers_[index].tag != sent.tag()) continue;
      index_ = index;
      break;
    }
    return transfer().agrees_with(sent);
  }

  INLINE bool skip_to_open_transfer() {
    for (; first_open_ < lane().end_transfer - lane().first_transfer; ++first_open_) {
      index_ = lane().first_transfer + first_open_;
      if (is_open(index_)) return true;
    }
    return false;
  }

  INLINE void finish_transfer() {
    if (!kIsAlone) {
      atomicOr(&matched_[index_], 1u << end_.channel);
      moved_ = 0;
      if (skip_to_open_transfer()) return;
    }
    phase_ = Phase::kDone;
    end_.end_turn();
  }

  ChannelEnd end_;
  const Transfer* transfers_;
  u32* matched_;
  u32 index_, first_open_ = 0;
  u64 moved_ = 0;
  Phase phase_ = Phase::kTurn, next_phase_ = Phase::kTurn;
  bool uses_slot_ = false, touches_peer_ = false;
};
