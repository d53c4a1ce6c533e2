// NCCL between simulated GPUs. A message is a file in the simulator's folder, and a call returns when it is complete.
//
// A rank whose GPU hangs before a call sends "absent" in place of its data. Its peers' streams then hang inside that
// call, and all hosts run on until they wait for their GPUs, as they would on real ones.

// nccl.h includes CUDA's headers for small floats, which need more of the toolkit than pip installs. Skip them.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>

#include "device.h"

struct ncclComm {
  std::string name;
  int rank, size;
  int splits = 0;
  std::map<int, long> sent, received;  // messages so far, by peer
  Moment last_call;                    // NCCL runs one communicator's calls in order, whatever their streams
};

namespace {

using Message = std::optional<std::string>;  // none: the sender is absent

thread_local int open_groups = 0;
thread_local std::vector<std::function<void()>> grouped_receives;

std::string path_of(ncclComm_t comm, int from, int to, long number) {
  return std::string(getenv("SIMULATOR_FOLDER")) + "/" + comm->name + "-" + std::to_string(from) + "-" +
         std::to_string(to) + "-" + std::to_string(number);
}

void post(ncclComm_t comm, int to, const Message& message) {
  std::string path = path_of(comm, comm->rank, to, comm->sent[to]++);
  std::ofstream(path + ".partial", std::ios::binary) << (message ? "+" + *message : "-");
  std::filesystem::rename(path + ".partial", path);
}

Message collect(ncclComm_t comm, int from) {
  std::string path = path_of(comm, from, comm->rank, comm->received[from]++);
  while (!std::filesystem::exists(path)) usleep(200);
  std::string content(std::filesystem::file_size(path), 0);
  std::ifstream(path, std::ios::binary).read(content.data(), content.size());
  std::filesystem::remove(path);
  return content[0] == '+' ? Message(content.substr(1)) : std::nullopt;
}

size_t width_of(ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 : 1;
}

// One call on one rank. Making it tells the device which memory the call reads and writes.
class Call {
 public:
  Call(const char* name, ncclComm_t comm, Stream stream, const void* in, size_t in_size, void* out, size_t out_size)
      : comm_(comm), stream_(stream) {
    Device& device = Device::get();
    std::lock_guard lock(device.mutex);
    std::string what = std::string(name) + " after " + current_operation;
    device.now(stream).absorb(comm->last_call);
    absent_ = device.hangs_before(device.now(stream));
    device.access({static_cast<const char*>(in), in_size}, false, stream, what);
    device.access({static_cast<char*>(out), out_size}, true, stream, what);
    comm->last_call = device.now(stream);
  }

  void send(int to, const void* start, size_t offset, size_t size) const {
    post(comm_, to, absent_ ? Message() : std::string(static_cast<const char*>(start) + offset, size));
  }

  // The same bytes to every rank, or with a `stride` a part of them to each.
  void send_to_all(const void* start, size_t size, size_t stride = 0) const {
    for (int peer = 0; peer < comm_->size; ++peer) send(peer, start, peer * stride, size);
  }

  void receive(int from, void* start, size_t offset, size_t size) const {
    Message message = collect(comm_, from);
    if (!message) {
      std::lock_guard lock(Device::get().mutex);
      Device::get().hang(stream_);
      comm_->last_call = Device::get().now(stream_);
    } else if (message->size() == size) {
      memcpy(static_cast<char*>(start) + offset, message->data(), size);
    } else {
      record_fault("ranks disagree on the size of a collective call after " + current_operation);
      abort();
    }
  }

  void receive_from_all(void* start, size_t size) const {
    for (int peer = 0; peer < comm_->size; ++peer) receive(peer, start, peer * size, size);
  }

  void receive_reduced(void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation) const;

 private:
  ncclComm_t comm_;
  Stream stream_;
  bool absent_;
};

struct Bfloat16 {
  uint16_t bits;

  Bfloat16() = default;
  explicit Bfloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    bits = value != value ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// `all` has each rank's `count` values, one rank after another.
template <class Stored, class Wide>
void reduce(const void* all, void* out, size_t count, int ranks, ncclRedOp_t operation) {
  for (size_t index = 0; index < count; ++index) {
    Wide total = static_cast<const Stored*>(all)[index];
    for (int rank = 1; rank < ranks; ++rank) {
      Wide value = static_cast<const Stored*>(all)[rank * count + index];
      if (operation == ncclMax) total = std::max(total, value);
      if (operation == ncclMin) total = std::min(total, value);
      if (operation == ncclProd) total *= value;
      if (operation == ncclSum || operation == ncclAvg) total += value;
    }
    static_cast<Stored*>(out)[index] = static_cast<Stored>(operation == ncclAvg ? total / ranks : total);
  }
}

void Call::receive_reduced(void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation) const {
  static const std::map<ncclDataType_t, decltype(&reduce<float, float>)> reducers = {
      {ncclInt8, reduce<int8_t, int>},        {ncclUint8, reduce<uint8_t, int>},
      {ncclInt32, reduce<int32_t, int32_t>},  {ncclInt64, reduce<int64_t, int64_t>},
      {ncclFloat16, reduce<_Float16, float>}, {ncclBfloat16, reduce<Bfloat16, float>},
      {ncclFloat32, reduce<float, float>},    {ncclFloat64, reduce<double, double>},
  };
  std::vector<char> all(count * width_of(type) * comm_->size);
  receive_from_all(all.data(), count * width_of(type));
  reducers.at(type)(all.data(), out, count, comm_->size, operation);
}

}  // namespace

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "nccl%d.%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm{id.internal, rank, size};
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* part, ncclConfig_t*) {
  for (int peer = 0; peer < comm->size; ++peer) post(comm, peer, std::to_string(color) + " " + std::to_string(key));
  int rank = 0, size = 0;
  for (int peer = 0; peer < comm->size; ++peer) {
    int their_color, their_key;
    sscanf(collect(comm, peer)->c_str(), "%d %d", &their_color, &their_key);
    size += their_color == color;
    rank += their_color == color && std::pair(their_key, peer) < std::pair(key, comm->rank);
  }
  std::string name = comm->name + "." + std::to_string(++comm->splits) + "." + std::to_string(color);
  *part = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm{name, rank, size};
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return *error = ncclSuccess; }
ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommDestroy(ncclComm_t) { return ncclSuccess; }
ncclResult_t ncclCommAbort(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclGroupStart() { return ++open_groups, ncclSuccess; }

// Inside a group, receives come last: two ranks that each receive before they send would wait for ever.
ncclResult_t ncclGroupEnd() {
  if (--open_groups == 0) {
    for (auto& receive : grouped_receives) receive();
    grouped_receives.clear();
  }
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int to, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call("a send", comm, stream, in, size, nullptr, 0).send(to, in, 0, size);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int from, ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width_of(type);
  ncclGroupStart();
  grouped_receives.push_back([=] { Call("a receive", comm, stream, nullptr, 0, out, size).receive(from, out, 0, size); });
  return ncclGroupEnd();
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call call("an all-reduce", comm, stream, in, size, out, size);
  call.send_to_all(in, size);
  call.receive_reduced(out, count, type, operation);
  return ncclSuccess;
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                               ncclComm_t comm, cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call call("a reduce-scatter", comm, stream, in, size * comm->size, out, size);
  call.send_to_all(in, size, size);
  call.receive_reduced(out, count, type, operation);
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call call("an all-gather", comm, stream, in, size, out, size * comm->size);
  call.send_to_all(in, size);
  call.receive_from_all(out, size);
  return ncclSuccess;
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                          cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call call("an all-to-all", comm, stream, in, size * comm->size, out, size * comm->size);
  call.send_to_all(in, size, size);
  call.receive_from_all(out, size);
  return ncclSuccess;
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  size_t size = count * width_of(type);
  Call call("a gather", comm, stream, in, size, out, comm->rank == root ? size * comm->size : 0);
  call.send(root, in, 0, size);
  if (comm->rank == root) call.receive_from_all(out, size);
  return ncclSuccess;
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  size_t size = count * width_of(type);
  bool is_root = comm->rank == root;
  Call call("a broadcast", comm, stream, in, is_root ? size : 0, out, is_root && in == out ? 0 : size);
  if (is_root) call.send_to_all(in, size);
  call.receive(root, out, 0, size);
  return ncclSuccess;
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

}  // extern "C"
