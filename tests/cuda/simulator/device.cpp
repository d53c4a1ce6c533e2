#include "device.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>

namespace {

// Work this old is found finished. Real races are far quicker, and without it an idle GPU would look hung.
constexpr std::chrono::milliseconds kOld{1500};
constexpr int kNanByte = 0xff;                // all ones is NaN in every float type
constexpr size_t kMostPoisoned = 32ul << 20;  // of one allocation, so that untouched memory stays free

std::string describe(bool writes, const std::string& what, Stream stream) {
  return (writes ? "a write by " : "a read by ") + what + (stream ? " on a side stream" : " on the default stream");
}

}  // namespace

thread_local std::string current_operation;

void record_fault(const std::string& line) {
  std::cerr << "SIMULATED GPU: " + line + "\n";
  std::ofstream(std::string(getenv("SIMULATOR_FOLDER")) + "/faults", std::ios::app) << line + "\n";
}

void Moment::absorb(const Moment& other) {
  for (auto [stream, count] : other.counts) counts[stream] = std::max(counts[stream], count);
  issued = std::max(issued, other.issued);
}

bool Moment::follows(Stream stream, long count) const {
  auto found = counts.find(stream);
  return found != counts.end() && found->second >= count;
}

Device& Device::get() {
  static Device* device = new Device;  // never destroyed: torch calls CUDA from its own destructors
  return *device;
}

void* Device::allocate(size_t size, Memory kind) {
  char* address = static_cast<char*>(aligned_alloc(512, (size + 511) / 512 * 512));
  if (kind == Memory::device) memset(address, kNanByte, std::min(size, kMostPoisoned));
  if (kind == Memory::pinned) pinned_bytes += size;
  allocations_[address] = {size, kind};
  return address;
}

void Device::release(void* address) {
  wait_for(everything());  // as cudaFree does
  if (auto found = allocations_.extract(static_cast<char*>(address))) {
    if (found.mapped().second == Memory::pinned) pinned_bytes -= found.mapped().first;
    free(address);
  }
}

Memory Device::kind_of(const void* address) const {
  auto after = allocations_.upper_bound(static_cast<const char*>(address));
  if (after == allocations_.begin()) return Memory::pageable;
  auto& [start, allocation] = *std::prev(after);
  return address < start + allocation.first ? allocation.second : Memory::pageable;
}

Moment Device::everything() const {
  Moment all;
  for (auto& [stream, moment] : streams_) all.absorb(moment);
  return all;
}

long Device::issue(Stream stream) {
  Moment& moment = now(stream);
  moment.absorb(known_);
  moment.issued = std::chrono::steady_clock::now();
  return ++moment.counts[stream];
}

void Device::access(Range range, bool writes, Stream stream, const std::string& what) {
  if (range.size == 0) return;
  long count = issue(stream);
  for (const Access& earlier : accesses_) {
    bool conflicts = (writes || earlier.writes) && earlier.range.overlaps(range);
    if (conflicts && !now(stream).follows(earlier.stream, earlier.count))
      report(describe(writes, what, stream) + " races with " + describe(earlier.writes, earlier.what, earlier.stream));
  }
  // Whatever is ordered after this write is ordered after the accesses that it covers.
  if (writes) std::erase_if(accesses_, [&](const Access& earlier) { return range.contains(earlier.range); });
  accesses_.push_back({{stream, count, what}, range, writes});
}

void Device::copy(void* to, const void* from, size_t size, Stream stream, const std::string& what) {
  Range source{static_cast<const char*>(from), size}, target{static_cast<char*>(to), size};
  Memory source_kind = kind_of(from), target_kind = kind_of(to);
  if (source_kind == Memory::device) access(source, false, stream, what);
  if (target_kind == Memory::device) access(target, true, stream, what);

  std::string content(source.start, size);
  if (source_kind == Memory::pinned) {
    // The GPU may rightly read back what it is still writing to the host, if the two are in order.
    auto pending = std::find_if(copies_.rbegin(), copies_.rend(), [&](const PinnedCopy& it) {
      return it.to_host && Range{it.host, it.content.size()}.contains(source) && now(stream).follows(it.stream, it.count);
    });
    if (pending != copies_.rend()) {
      content = pending->content.substr(source.start - pending->host, size);
    } else {
      copies_.push_back({{stream, issue(stream), what}, const_cast<char*>(source.start), content, false});
    }
  }
  if (target_kind == Memory::pinned) {  // a host that reads it before waiting gets NaN
    copies_.push_back({{stream, issue(stream), what}, static_cast<char*>(to), content, true});
    memset(to, kNanByte, size);
    return;
  }
  memcpy(to, content.data(), size);
  if (source_kind == Memory::device && target_kind == Memory::pageable) wait_for(now(stream));
}

void Device::wait_for(Moment moment) {
  if (hangs_before(moment)) {
    mutex.unlock();
    while (true) pause();
  }
  ++waits;
  learn(moment);
}

bool Device::has_finished(const Moment& moment) {
  if (!hangs_before(moment) && std::chrono::steady_clock::now() - moment.issued > kOld) learn(Moment(moment));
  return std::all_of(moment.counts.begin(), moment.counts.end(),
                     [&](auto& it) { return known_.follows(it.first, it.second); });
}

void Device::hang(Stream stream) { hangs_.push_back({stream, issue(stream), current_operation}); }

bool Device::hangs_before(const Moment& moment) const {
  return std::any_of(hangs_.begin(), hangs_.end(), [&](auto& it) { return moment.follows(it.stream, it.count); });
}

void Device::learn(const Moment& finished) {
  known_.absorb(finished);
  std::erase_if(accesses_, [&](const Access& it) { return known_.follows(it.stream, it.count); });
  copies_.remove_if([&](const PinnedCopy& it) {
    if (!known_.follows(it.stream, it.count)) return false;
    if (it.to_host) {
      memcpy(it.host, it.content.data(), it.content.size());
    } else if (memcmp(it.host, it.content.data(), it.content.size()) != 0) {
      report("the host's change of pinned memory races with " + it.what);
    }
    return true;
  });
}

void Device::report(const std::string& race) {
  ++races;
  if (reported_.insert(race).second) record_fault(race);
}
