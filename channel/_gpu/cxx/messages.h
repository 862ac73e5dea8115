// Messages, which go by NCCL when both ends are there, and through the host when they are not.
//
// NCCL has no tags, and its send waits for its receive. So a rank that enters an exchange sends a
// notice to each of its two peers. A sender uses NCCL only if it knows two things from notices:
//
// - The receiver is waiting for this very message, and so will launch its receive at once.
// - Its own source, if it has one, is about to send. It then launches both halves soon, as one
//   group, and nobody's GPU waits for a rank that may never come.
//
// In either case one message goes through the host, which keeps the order, the tags and the
// numbers. It holds the data, or else is an empty header that says that the data comes by NCCL.
#pragma once

#include <deque>
#include <map>

#include "api.h"
#include "launch.h"
#include "patience.h"

struct Notice {
  int64_t is_sender;
  int64_t check;  // The plan's.
  int64_t count;  // How many messages have gone that way before, by the host's own count.
};

// The notices to and from one other rank. They travel by MPI, apart from the messages.
class Peer {
 public:
  enum class Answer { kUnknown, kYes, kNo };

  Peer(int64_t rank, int64_t comm) : rank_(rank), comm_(comm) {}

  // A peer that never sends notices does not read them either, as when its arrays are on the host.
  bool IsSilent() const { return unanswered_ >= kMostUnanswered; }

  // Returns whether the notice was sent. Leaving one out is always safe.
  bool Tell(bool is_sender, int64_t check) {
    TakeNotices();
    while (!outgoing_.empty() && Test(outgoing_.front().request)) outgoing_.pop_front();
    if (IsSilent()) return false;
    ++unanswered_;
    Outgoing& entry = outgoing_.emplace_back();
    entry.notice = {is_sender, check, is_sender ? Queue().sent : Queue().received};
    Check("MPI_Isend", Transfer(api.state->mpi_isend, entry.notice, entry.request));
    return true;
  }

  // Whether the peer waits for a message with this check, and has received all earlier ones.
  Answer IsWaitingFor(int64_t check) { return Match(as_receiver_, Queue().sent, check); }

  // Whether the next message to be received from the peer has this check, and is sure to come.
  Answer IsSending(int64_t check) {
    // With messages set aside for their tags, the count does not say which have been received.
    if (Queue().unexpected_bytes) return Answer::kNo;
    return Match(as_sender_, Queue().received, check);
  }

 private:
  static constexpr int64_t kTag = 1;  // A CUDA-aware MPI's data has tag 0 on this communicator.
  static constexpr int kMostUnanswered = 16;

  struct Outgoing {
    Notice notice;
    int64_t request;
  };

  // MPI's handles are ints in some libraries and pointers in others. A word can pass either.
  using Word = int64_t;

  const PeerQueue& Queue() const { return At<PeerQueue>(api.state->queues)[rank_]; }

  int Transfer(Word isend_or_irecv, Notice& notice, Word& request) const {
    using Function = int (*)(void*, Word, Word, Word, Word, Word, Word*);
    return reinterpret_cast<Function>(isend_or_irecv)(&notice, sizeof(Notice), api.state->mpi_byte,
                                                      rank_, kTag, comm_, &request);
  }

  static bool Test(Word& request) {
    auto test = reinterpret_cast<int (*)(Word*, int*, Word)>(api.state->mpi_test);
    int flag = 0;
    Check("MPI_Test", test(&request, &flag, api.state->mpi_no_status));
    return flag;
  }

  bool Probe() const {
    auto probe = reinterpret_cast<int (*)(Word, Word, Word, int*, Word)>(api.state->mpi_iprobe);
    int flag = 0;
    Check("MPI_Iprobe", probe(rank_, kTag, comm_, &flag, api.state->mpi_no_status));
    return flag;
  }

  void TakeNotices() {
    while (Probe()) {
      Notice notice;
      Word request = 0;
      Check("MPI_Irecv", Transfer(api.state->mpi_irecv, notice, request));
      while (!Test(request)) continue;  // So small a message has arrived whole.
      (notice.is_sender ? as_sender_ : as_receiver_).push_back(notice);
      unanswered_ = 0;
    }
    DropOutdated(as_sender_, Queue().received);
    DropOutdated(as_receiver_, Queue().sent);
  }

  static void DropOutdated(std::deque<Notice>& notices, int64_t count) {
    while (!notices.empty() && notices.front().count < count) notices.pop_front();
  }

  Answer Match(const std::deque<Notice>& notices, int64_t count, int64_t check) {
    TakeNotices();
    if (notices.empty()) return IsSilent() ? Answer::kNo : Answer::kUnknown;
    const Notice& notice = notices.front();
    return notice.count == count && notice.check == check ? Answer::kYes : Answer::kNo;
  }

  Word rank_, comm_;
  int unanswered_ = 0;
  std::deque<Outgoing> outgoing_;  // A deque never moves what MPI is reading.
  std::deque<Notice> as_sender_, as_receiver_;
};

class Messages {
 public:
  void Exchange(Invocation& invocation) {
    Plan& plan = *At<Plan>(invocation.plan);
    FrameCopy header(plan.header_frame, plan.header_words);
    invocation.dest = header->dest;
    invocation.source = header->source;

    // A rank that the host is going to refuse must send no notice, or its peer would launch alone.
    bool may_use_nccl =
        api.state->ready && At<Link>(plan.link)->mover == Mover::HANDLER && !plan.stage_next;
    plan.stage_next = 0;
    Peer* source = may_use_nccl ? Find(plan.source, plan) : nullptr;
    Peer* dest = may_use_nccl ? Find(plan.dest, plan) : nullptr;
    bool offers_nccl = source && source->Tell(false, plan.check);
    if (dest) dest->Tell(true, plan.check);
    bool source_is_usable = source || invocation.source == NOBODY;
    Halves by_nccl{dest && source_is_usable && MaySend(plan, *dest, source), false};

    if (by_nccl.sends) {
      header->source = NOBODY;
      header.Run(plan.header_site, Phase::WHOLE);
      invocation.sent = header->sent;
    } else if (invocation.dest != NOBODY) {
      invocation.stages_send = true;
      AskPython(Task::MOVE, invocation);
    }
    by_nccl.receives = offers_nccl && ReceiveHeader(plan, invocation);
    Stream stream = At<CUstream_st>(invocation.stream);
    launcher.Launch(plan, At<char*>(invocation.buffers), stream, by_nccl);
    if (by_nccl.sends) CountBytes(plan);
    if (!by_nccl.receives && invocation.source != NOBODY) {
      invocation.stages_send = false;
      AskPython(Task::MOVE, invocation);
    }

    if (int32_t* taken = At<int32_t>(invocation.taken)) {
      for (int64_t word : {invocation.dest, invocation.source, invocation.sent, invocation.received}) {
        PLATOON_CALL(cuMemsetD32Async, taken++, static_cast<unsigned>(word), 1, stream);
      }
    }
  }

 private:
  using Answer = Peer::Answer;

  Peer* Find(int64_t rank, const Plan& plan) {
    if (rank == NOBODY) return nullptr;
    return &peers_.try_emplace(rank, rank, At<Link>(plan.link)->notice_comm).first->second;
  }

  static bool MaySend(const Plan& plan, Peer& dest, Peer* source) {
    Answer waiting, sending;
    auto is_decided = [&] {
      waiting = dest.IsWaitingFor(plan.check);
      sending = source ? source->IsSending(plan.check) : Answer::kYes;
      if (waiting == Answer::kNo || sending == Answer::kNo) return true;
      return waiting == Answer::kYes && sending == Answer::kYes;
    };
    if (plan.receives) {
      AwaitBriefly(*At<Link>(plan.link), is_decided);
    } else {
      is_decided();  // A plain send is often far ahead of its receiver, so it does not wait.
    }
    return waiting == Answer::kYes && sending == Answer::kYes;
  }

  // Waits for the incoming message. Takes it if it is a header, and returns whether it was.
  static bool ReceiveHeader(const Plan& plan, Invocation& invocation) {
    FrameCopy header(plan.header_frame, plan.header_words);
    header->dest = NOBODY;
    header.Run(plan.header_site, Phase::PEEK);
    if (header->received != Purpose::GPU_HEADER) return false;
    header->received = 0;
    header.Run(plan.header_site, Phase::WHOLE);
    invocation.received = header->received;
    return true;
  }

  std::map<int64_t, Peer> peers_;
};
