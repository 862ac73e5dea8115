// NCCL's communicators, collectives, sends and receives, over Unix sockets.
//
// Two ranks share three sockets: one for collectives, and one for the messages of each direction.
// A call becomes one transfer with each rank that it involves. In a transfer both sides write
// their call's signature and then their data, if any. So a send waits for its receive, and calls
// that disagree are found, where NCCL would hang or give wrong data.
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <list>
#include <memory>
#include <set>
#include <utility>

#include "controls.h"
#include "device.h"
#include "reductions.h"

struct UniqueId {
  char path[128];  // Each rank listens at this path, followed by its number.
};

namespace {

enum Result {
  kSuccess,
  kUnhandledCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
};
enum Kind { kAllReduce, kReduceToRoot, kReduceScatter, kBroadcast, kAllGather, kSend, kRecv };
constexpr const char* kNames[] = {"ncclAllReduce", "ncclReduce", "ncclReduceScatter",
                                  "ncclBroadcast", "ncclAllGather", "ncclSend", "ncclRecv"};
enum Lane { kCollectives, kToHigherRank, kToLowerRank, kLanes };
constexpr int kVersion = 23207;
constexpr int kPollMilliseconds = 5;
constexpr char kIdPrefix[] = "/tmp/nccl-stand-in-";

void Pause() { poll(nullptr, 0, kPollMilliseconds); }

struct Comm {
  int rank, size;
  std::map<std::pair<int, int>, int> sockets;  // By peer and lane.
  std::atomic<int> error{kSuccess};
  std::atomic<bool> aborted{false};
  std::atomic<int> running{0};  // Calls that may be touching their buffers.
  Mark last;                    // The end of its latest operation.

  ~Comm() {
    for (auto [key, socket] : sockets) close(socket);
  }
};

std::mutex mutex;  // Guards these three, and each communicator's `last`.
auto& comms = *new std::map<uintptr_t, std::shared_ptr<Comm>>;
auto& used_ids = *new std::set<std::string>;
uintptr_t last_handle = 0x1000;  // No handle is used twice, so that a stale one is noticed.

std::shared_ptr<Comm> FindComm(const char* function, uintptr_t handle) {
  std::lock_guard lock(mutex);
  if (comms.count(handle)) return comms[handle];
  Refuse(kInvalidArgument, "%s: the communicator was aborted, or never made", function);
  return nullptr;
}

// Making a communicator.

struct Hello {
  int rank, size, lane;
  char gpu[256];
};

sockaddr_un Address(const UniqueId& id, int rank) {
  sockaddr_un address{AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%.64s-%d", id.path, rank);
  return address;
}

int Dial(sockaddr_un address) {
  int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (connect(connection, reinterpret_cast<sockaddr*>(&address), sizeof address)) {
    if (errno != ENOENT && errno != ECONNREFUSED && errno != EINTR) break;  // Greet reports it.
    Pause();
  }
  return connection;
}

// Swaps greetings on a new connection, and gives the connection to the communicator.
int Greet(Comm& comm, int connection, Hello ours, std::vector<std::string>& gpus) {
  Hello theirs;
  constexpr ssize_t kSize = sizeof(Hello);
  if (TEMP_FAILURE_RETRY(send(connection, &ours, kSize, MSG_NOSIGNAL)) != kSize ||
      TEMP_FAILURE_RETRY(recv(connection, &theirs, kSize, MSG_WAITALL)) != kSize) {
    close(connection);
    return Refuse(kSystemError, "ncclCommInitRank: rank %d lost a connection", comm.rank);
  }
  int lane = theirs.rank > ours.rank ? theirs.lane : ours.lane;  // The one who dials chooses.
  if (theirs.size != ours.size || !comm.sockets.insert({{theirs.rank, lane}, connection}).second) {
    close(connection);
    return Refuse(kInvalidUsage, "ncclCommInitRank: rank %d of %d met a rank %d of %d", ours.rank,
                  ours.size, theirs.rank, theirs.size);
  }
  gpus[theirs.rank] = theirs.gpu;
  return kSuccess;
}

// Each rank dials the lower ranks, and then answers the higher ones.
int Connect(Comm& comm, const UniqueId& id, int listener) {
  Hello hello{comm.rank, comm.size};
  const char* host = getenv("NCCL_HOSTID");
  snprintf(hello.gpu, sizeof hello.gpu, "%s of host '%s'", BusId().c_str(), host ? host : "");
  std::vector<std::string> gpus(comm.size, hello.gpu);
  for (int peer = 0; peer < comm.size; ++peer) {
    for (hello.lane = 0; hello.lane < kLanes && peer != comm.rank; ++hello.lane) {
      int connection = peer < comm.rank
                           ? Dial(Address(id, peer))
                           : TEMP_FAILURE_RETRY(accept4(listener, nullptr, nullptr, SOCK_CLOEXEC));
      if (int error = Greet(comm, connection, hello, gpus)) return error;
    }
  }
  for (int rank = 0; rank < comm.size; ++rank) {
    int first = std::find(gpus.begin(), gpus.end(), gpus[rank]) - gpus.begin();
    if (first != rank) {
      return Refuse(kInvalidUsage, "Duplicate GPU detected: ranks %d and %d are both on %s", first,
                    rank, gpus[rank].c_str());
    }
  }
  return kSuccess;
}

// Running calls.

// What the ranks of a call must agree on.
struct Signature {
  int kind;
  size_t count;
  int type, op = 0, root = 0;

  bool Matches(const Signature& other) const {
    int expected = kind == kSend ? kRecv : kind == kRecv ? kSend : kind;
    return other.kind == expected && other.count == count && other.type == type &&
           other.op == op && other.root == root;
  }

  std::string Text() const {
    char text[128];
    snprintf(text, sizeof text, "%s(count %zu, type %d, op %d, root %d)", kNames[kind], count, type,
             op, root);
    return text;
  }
};

struct Call : Signature {
  int peer = 0;
  std::shared_ptr<Comm> comm;
  Stream* stream;
  Span input, output;                       // Empty where this rank does not use them.
  const char* from_self = nullptr;          // For a receive: the input of this rank's own send.
  std::vector<std::vector<char>> received;  // By rank.

  size_t Bytes() const { return count * kTypeSizes[type]; }
  bool IsMessage() const { return kind == kSend || kind == kRecv; }

  // Whether data goes from the one rank to the other.
  bool Flows(int from, int to) const {
    if (IsMessage()) return (kind == kSend ? from : to) == comm->rank;
    if (kind == kReduceToRoot) return to == root;
    return kind != kBroadcast || from == root;
  }

  char* InputFor(int rank) const {
    return kind == kReduceScatter ? input.data + rank * Bytes() : input.data;
  }

  const char* PartFrom(int rank) const {
    if (rank != comm->rank) return received[rank].data();
    return kind == kRecv ? from_self : InputFor(rank);
  }

  void WriteOutput(bool wrong_sums) const {
    if (!output.size) return;
    if (kind == kRecv || kind == kBroadcast) {
      memmove(output.data, PartFrom(kind == kRecv ? peer : root), Bytes());
    } else if (kind == kAllGather) {
      for (int rank = 0; rank < comm->size; ++rank) {
        memmove(output.data + rank * Bytes(), PartFrom(rank), Bytes());
      }
    } else {
      std::vector<const char*> parts;
      for (int rank = 0; rank < comm->size; ++rank) parts.push_back(PartFrom(rank));
      kReduce[type](op, parts, count, output.data, wrong_sums);
    }
  }
};

struct Transfer {
  Call* call;
  int peer;
  Signature theirs;
  // What is left to write and to read: of the signature, and of the data.
  std::array<Span, 2> to_write, to_read;

  // What it waits for on its socket, or 0 when it is done. The data waits for both signatures.
  int Events() const {
    int stage = to_write[0].size || to_read[0].size ? 0 : 1;
    return (to_write[stage].size ? POLLOUT : 0) | (to_read[stage].size ? POLLIN : 0);
  }
};

// Moves as much as the socket allows now. Returns false if the other side is gone.
bool Move(int socket, Span& left, bool writing) {
  if (!left.size) return true;
  ssize_t moved = writing ? send(socket, left.data, left.size, MSG_DONTWAIT | MSG_NOSIGNAL)
                          : recv(socket, left.data, left.size, MSG_DONTWAIT);
  if (moved <= 0) return moved < 0 && (errno == EAGAIN || errno == EINTR);
  left = {left.data + moved, left.size - moved};
  return true;
}

int Advance(int socket, Transfer& transfer) {
  const Call& call = *transfer.call;
  bool alive = Move(socket, transfer.to_write[0], true);
  alive &= Move(socket, transfer.to_read[0], false);
  if (!transfer.to_read[0].size && !call.Matches(transfer.theirs)) {
    return Refuse(kInvalidUsage, "rank %d called %s, but rank %d called %s", call.comm->rank,
                  call.Text().c_str(), transfer.peer, transfer.theirs.Text().c_str());
  }
  if (!transfer.to_write[0].size && !transfer.to_read[0].size) {
    alive &= Move(socket, transfer.to_write[1], true) && Move(socket, transfer.to_read[1], false);
  }
  if (alive || call.comm->aborted) return kSuccess;
  return Refuse(kRemoteError, "%s: rank %d lost its connection to rank %d", kNames[call.kind],
                call.comm->rank, transfer.peer);
}

// The transfers of each socket, in order.
std::map<int, std::list<Transfer>> PlanTransfers(std::vector<Call>& calls) {
  std::map<int, std::list<Transfer>> queues;
  for (Call& call : calls) {
    int rank = call.comm->rank;
    call.received.resize(call.comm->size);
    for (int peer = 0; peer < call.comm->size; ++peer) {
      if (peer == rank || (call.IsMessage() && peer != call.peer)) continue;
      int lane = kCollectives;
      if (call.IsMessage()) {
        lane = (call.kind == kSend) == (peer > rank) ? kToHigherRank : kToLowerRank;
      }
      auto& queue = queues[call.comm->sockets.at({peer, lane})];
      Transfer& transfer = queue.emplace_back(Transfer{&call, peer});
      Signature* ours = &call;
      transfer.to_write[0] = {reinterpret_cast<char*>(ours), sizeof(Signature)};
      transfer.to_read[0] = {reinterpret_cast<char*>(&transfer.theirs), sizeof(Signature)};
      if (call.Flows(rank, peer)) transfer.to_write[1] = {call.InputFor(peer), call.Bytes()};
      if (call.Flows(peer, rank)) {
        call.received[peer].resize(call.Bytes());
        transfer.to_read[1] = {call.received[peer].data(), call.Bytes()};
      }
    }
  }
  return queues;
}

bool IsAborted(const Call& call) { return call.comm->aborted; }
bool IsStopped(const Call& call) { return call.comm->aborted || call.comm->error; }

// Advances all calls together. Returns false after an error or an abort.
bool TransferAll(std::vector<Call>& calls) {
  auto queues = PlanTransfers(calls);
  while (std::none_of(calls.begin(), calls.end(), IsStopped)) {
    std::vector<pollfd> waiting;
    for (auto& [socket, queue] : queues) {
      for (; !queue.empty(); queue.pop_front()) {
        Transfer& transfer = queue.front();
        if (int error = Advance(socket, transfer)) {
          transfer.call->comm->error = error;
          break;
        }
        if (transfer.Events()) {
          waiting.push_back({socket, short(transfer.Events())});
          break;
        }
      }
    }
    if (waiting.empty()) return std::none_of(calls.begin(), calls.end(), IsStopped);
    poll(waiting.data(), waiting.size(), kPollMilliseconds);
  }
  return false;
}

// What a stream does for one group of calls. After an error it stays here until an abort.
void Run(std::vector<Call>& calls, Fault injected, double delay) {
  auto aborted = [&] { return std::any_of(calls.begin(), calls.end(), IsAborted); };
  auto start = std::chrono::steady_clock::now() + std::chrono::duration<double>(delay);
  while (std::chrono::steady_clock::now() < start && !aborted()) Pause();
  if (injected == Fault::kAsyncError) calls[0].comm->error = kSystemError;

  for (Call& call : calls) ++call.comm->running;
  bool completed = injected != Fault::kHang && TransferAll(calls);
  if (completed) {
    for (Call& call : calls) call.WriteOutput(injected == Fault::kWrongSums);
  }
  for (Call& call : calls) --call.comm->running;
  while (!completed && !aborted()) Pause();
}

// Checking and queueing calls.

thread_local std::vector<Call> group;
thread_local int group_error = kSuccess;

int PairMessagesToSelf(std::vector<Call>& calls) {
  std::map<Comm*, std::array<std::vector<Call*>, 2>> messages;
  for (Call& call : calls) {
    if (call.IsMessage() && call.peer == call.comm->rank) {
      messages[call.comm.get()][call.kind == kRecv].push_back(&call);
    }
  }
  for (auto& [comm, both] : messages) {
    auto& [sends, receives] = both;
    for (size_t i = 0; i < std::max(sends.size(), receives.size()); ++i) {
      if (sends.size() != receives.size() || !sends[i]->Matches(*receives[i])) {
        return Refuse(kInvalidUsage, "rank %d's sends to itself do not match its group's receives",
                      comm->rank);
      }
      receives[i]->from_self = sends[i]->input.data;
    }
  }
  return kSuccess;
}

// The calls of a group run at the same time, so none may write what another uses.
int CheckForRaces(const std::vector<Call>& calls) {
  for (const Call& writer : calls) {
    if (writer.from_self == writer.output.data) continue;  // It changes nothing.
    for (const Call& other : calls) {
      if (&other != &writer &&
          (writer.output.Overlaps(other.input) || writer.output.Overlaps(other.output))) {
        return Refuse(kInvalidUsage, "%s writes to memory that %s of the same group uses",
                      kNames[writer.kind], kNames[other.kind]);
      }
    }
  }
  return kSuccess;
}

// As in NCCL, a group waits for all its streams and holds them all up, and the operations of one
// communicator run in the order of their calls, whatever their streams.
int Launch(std::vector<Call> calls) {
  if (int error = PairMessagesToSelf(calls)) return error;
  if (int error = CheckForRaces(calls)) return error;
  Fault injected = fault;
  if (injected == Fault::kAsyncError || injected == Fault::kHang) fault = Fault::kNone;

  std::lock_guard lock(mutex);
  Stream* stream = calls[0].stream;
  for (Call& call : calls) {
    EnqueueWait(stream, End(call.stream));
    EnqueueWait(stream, call.comm->last);
  }
  double delay = delay_seconds;
  Mark end = Enqueue(stream, [=]() mutable { Run(calls, injected, delay); });
  for (Call& call : calls) {
    EnqueueWait(call.stream, end);
    call.comm->last = end;
  }
  return kSuccess;
}

int SetBuffers(Call& call, char* input, char* output) {
  const char* name = kNames[call.kind];
  size_t bytes = call.Bytes(), rank = call.comm->rank, size = call.comm->size;
  bool is_root = call.root == call.comm->rank;
  if (call.kind != kRecv && (call.kind != kBroadcast || is_root)) {
    call.input = {input, call.kind == kReduceScatter ? size * bytes : bytes};
  }
  if (call.kind != kSend && (call.kind != kReduceToRoot || is_root)) {
    call.output = {output, call.kind == kAllGather ? size * bytes : bytes};
  }
  for (Span span : {call.input, call.output}) {
    auto address = reinterpret_cast<uintptr_t>(span.data);
    if (span.size && (!address || address % kTypeSizes[call.type])) {
      return Refuse(kInvalidArgument, "%s: the buffer %p is null or not aligned", name, span.data);
    }
  }
  bool in_place = input + (call.kind == kReduceScatter ? rank * bytes : 0) ==
                  output + (call.kind == kAllGather ? rank * bytes : 0);
  if (!in_place && call.input.Overlaps(call.output)) {
    return Refuse(kInvalidArgument, "%s: the buffers overlap, and not in the in-place form", name);
  }
  if (in_place && bytes) Count("in_place");
  return kSuccess;
}

int CheckArguments(const Call& call) {
  const char* name = kNames[call.kind];
  if (!call.comm) return kInvalidArgument;
  if (!call.stream) return Refuse(kUnhandledCudaError, "%s: there is no such stream", name);
  if (call.type < 0 || call.type > kBfloat16) {
    return Refuse(kInvalidArgument, "%s: invalid type %d", name, call.type);
  }
  if (call.op < 0 || call.op > kAvg) {
    return Refuse(kInvalidArgument, "%s: invalid reduction %d", name, call.op);
  }
  for (int rank : {call.root, call.peer}) {
    if (rank < 0 || rank >= call.comm->size) {
      return Refuse(kInvalidArgument, "%s: there is no rank %d of %d", name, rank, call.comm->size);
    }
  }
  return kSuccess;
}

int Submit(Signature signature, char* input, char* output, uintptr_t comm, void* stream,
           int peer = 0) {
  const char* name = kNames[signature.kind];
  Count(name);
  Call call{signature, peer, FindComm(name, comm), FindStream(stream)};
  int error = CheckArguments(call);
  if (!error) error = SetBuffers(call, input, output);
  if (!group_depth) return error ? error : Launch({call});
  if (error) group_error = error;  // The whole group fails.
  group.push_back(call);
  return error;
}

}  // namespace

EXPORT int ncclGetVersion(int* version) {
  Count(__func__);
  *version = kVersion;
  return kSuccess;
}

EXPORT int ncclGetUniqueId(UniqueId* id) {
  Count(__func__);
  unsigned long long number;
  if (getentropy(&number, sizeof number)) return kSystemError;
  *id = {};
  snprintf(id->path, sizeof id->path, "%s%016llx", kIdPrefix, number);
  return kSuccess;
}

EXPORT int ncclCommInitRank(uintptr_t* handle, int size, UniqueId id, int rank) {
  Count(__func__);
  *handle = 0;
  if (rank < 0 || rank >= size) {
    return Refuse(kInvalidArgument, "%s: there is no rank %d of %d", __func__, rank, size);
  }
  if (group_depth) return Refuse(kInvalidUsage, "%s: a group is open", __func__);
  if (strncmp(id.path, kIdPrefix, strlen(kIdPrefix)) || id.path[sizeof id.path - 1]) {
    return Refuse(kInvalidArgument, "%s: the id is not from ncclGetUniqueId", __func__);
  }
  if (std::lock_guard lock(mutex); !used_ids.insert(id.path).second) {
    return Refuse(kInvalidUsage, "%s: the id was used before", __func__);
  }
  if (fault == Fault::kInitFails || fault == Fault::kInitHangs) {
    while (fault == Fault::kInitHangs) Pause();
    return kSystemError;
  }

  auto comm = std::make_shared<Comm>();
  comm->rank = rank;
  comm->size = size;
  sockaddr_un address = Address(id, rank);
  int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), error;
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), sizeof address)) {
    error = Refuse(kSystemError, "%s: rank %d cannot listen: %m", __func__, rank);
  } else {
    listen(listener, SOMAXCONN);
    error = Connect(*comm, id, listener);
    unlink(address.sun_path);
  }
  close(listener);
  if (error) return error;
  std::lock_guard lock(mutex);
  comms[*handle = ++last_handle] = comm;
  return kSuccess;
}

// Its queued operations end without a result, and ranks that wait for it get ncclRemoteError.
EXPORT int ncclCommAbort(uintptr_t handle) {
  Count(__func__);
  if (!handle) return kSuccess;
  auto comm = FindComm(__func__, handle);
  if (!comm) return kInvalidArgument;
  comm->aborted = true;
  while (comm->running) Pause();
  for (auto [key, socket] : comm->sockets) shutdown(socket, SHUT_RDWR);
  std::lock_guard lock(mutex);
  comms.erase(handle);
  return kSuccess;
}

EXPORT int ncclCommGetAsyncError(uintptr_t handle, int* error) {
  Count(__func__);
  auto comm = FindComm(__func__, handle);
  if (!comm) return kInvalidArgument;
  *error = comm->error;
  return kSuccess;
}

EXPORT const char* ncclGetErrorString(int result) {
  Count(__func__);
  switch (result) {
    case kSuccess: return "no error";
    case kUnhandledCudaError: return "unhandled cuda error";
    case kSystemError: return "unhandled system error";
    case kInternalError: return "internal error";
    case kInvalidArgument: return "invalid argument";
    case kInvalidUsage: return "invalid usage";
    case kRemoteError: return "remote process exited or there was a network error";
    default: return "unknown result code";
  }
}

EXPORT int ncclGroupStart() {
  Count(__func__);
  ++group_depth;
  return kSuccess;
}

EXPORT int ncclGroupEnd() {
  Count(__func__);
  if (!group_depth) return Refuse(kInvalidUsage, "ncclGroupEnd: no group is open");
  if (--group_depth) return kSuccess;
  std::vector<Call> calls = std::exchange(group, {});
  if (int error = std::exchange(group_error, kSuccess)) return error;
  if (calls.empty()) return kSuccess;
  Count("groups");
  return Launch(std::move(calls));
}

EXPORT int ncclAllReduce(char* input, char* output, size_t count, int type, int op, uintptr_t comm,
                         void* stream) {
  return Submit({kAllReduce, count, type, op}, input, output, comm, stream);
}

EXPORT int ncclReduce(char* input, char* output, size_t count, int type, int op, int root,
                      uintptr_t comm, void* stream) {
  return Submit({kReduceToRoot, count, type, op, root}, input, output, comm, stream);
}

EXPORT int ncclReduceScatter(char* input, char* output, size_t count, int type, int op,
                             uintptr_t comm, void* stream) {
  return Submit({kReduceScatter, count, type, op}, input, output, comm, stream);
}

EXPORT int ncclBroadcast(char* input, char* output, size_t count, int type, int root,
                         uintptr_t comm, void* stream) {
  return Submit({kBroadcast, count, type, 0, root}, input, output, comm, stream);
}

EXPORT int ncclAllGather(char* input, char* output, size_t count, int type, uintptr_t comm,
                         void* stream) {
  return Submit({kAllGather, count, type}, input, output, comm, stream);
}

EXPORT int ncclSend(char* input, size_t count, int type, int peer, uintptr_t comm, void* stream) {
  return Submit({kSend, count, type}, input, nullptr, comm, stream, peer);
}

EXPORT int ncclRecv(char* output, size_t count, int type, int peer, uintptr_t comm, void* stream) {
  return Submit({kRecv, count, type}, nullptr, output, comm, stream, peer);
}
