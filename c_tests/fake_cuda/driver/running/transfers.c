// A batch of transfers with one tag. Each pair has room for one piece, so that a larger send waits
// for its receive.
#include <string.h>

#include "fake_cuda/driver/running/running.h"

enum { PIECE_BYTES = 64 << 10 };

// Our own use of a rank's link with one peer. The words start out as zeros.
typedef struct {
  _Atomic uint64_t posted, consumed;
  uint64_t count;
  // The last batch of each lane, as an ordinary launch and in a graph.
  _Atomic uint32_t finished[2][2];
  char piece[PIECE_BYTES];
} link_t;

typedef struct {
  char* address;
  uint64_t at_peer, count;
  int tag;
  uint8_t dtype, element_bytes, channels;
} transfer_t;

typedef struct {
  link_t* link;
  uint32_t after;
  uint16_t first_transfer, end_transfer, first_task, channels, peer, receives;
} lane_t;

typedef struct {
  uint32_t id, is_captured, lane_count, task_count;
  // The transfers follow the lanes.
  lane_t lanes[];
} batch_t;

typedef struct {
  size_t transfers, bytes;
} progress_t;

typedef enum { WAITS, MOVED, DISAGREES } step_t;

size_t batch_bytes(int capacity) {
  return sizeof(batch_t) + capacity * (sizeof(lane_t) + sizeof(transfer_t));
}

static step_t move_piece(link_t* inbox, const transfer_t* transfer, bool receives, progress_t* at) {
  if (!inbox || (inbox->posted != inbox->consumed) != receives) return WAITS;
  const size_t left = transfer->count * transfer->element_bytes - at->bytes;
  const size_t bytes = left < PIECE_BYTES ? left : PIECE_BYTES;
  if (receives) {
    if (inbox->count != transfer->count) return DISAGREES;
    memcpy(transfer->address + at->bytes, inbox->piece, bytes);
    inbox->consumed++;
  } else {
    memcpy(inbox->piece, transfer->address + at->bytes, bytes);
    inbox->count = transfer->count;
    inbox->posted++;
  }
  *at = bytes == left ? (progress_t){at->transfers + 1, 0}
                      : (progress_t){at->transfers, at->bytes + bytes};
  return MOVED;
}

void run_batch(void* argument) {
  const launch_t* launch = argument;
  const group_t* group = &launch->group;
  const batch_t* batch = (const void*)launch->call;
  const transfer_t* transfers = (const void*)(batch->lanes + launch->capacity);
  progress_t progress[2 * MOST_RANKS] = {0};
  const uint64_t started = now_ns();
  for (uint32_t open = batch->lane_count; open > 0 && !has_failed(group);) {
    bool has_moved = false;
    for (uint32_t index = 0; index < batch->lane_count; index++) {
      const lane_t* lane = &batch->lanes[index];
      const size_t count = lane->end_transfer - lane->first_transfer;
      _Atomic uint32_t* finished = &lane->link->finished[lane->receives][batch->is_captured];
      if (progress[index].transfers == count || (lane->after && *finished != lane->after)) continue;

      const transfer_t* transfer = &transfers[lane->first_transfer + progress[index].transfers];
      const int reason = obstacle(group, lane->peer, started);
      link_t* inbox = lane->receives ? lane->link : group->mailbox->links[lane->peer];
      const step_t step = move_piece(inbox, transfer, lane->receives, &progress[index]);
      if (step == DISAGREES || (step == WAITS && reason != NO_REASON)) {
        mailbox_t* mailbox = group->mailbox;
        mailbox->ours[0] = transfer->count, mailbox->theirs[0] = lane->link->count;
        mailbox->ours[1] = mailbox->theirs[1] = (uint64_t)transfer->dtype << 32;
        report(group, step == WAITS ? reason : MISMATCH, lane->receives ? RECEIVE : SEND,
               lane->peer);
        return;
      }
      has_moved |= step == MOVED;
      if (progress[index].transfers < count) continue;
      *finished = batch->id;
      open--;
    }
    if (!has_moved) pause_briefly();
  }
}
