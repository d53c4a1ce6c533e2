// The simulated GPU: which of its work is ordered before which, what the host knows to be finished, and races.
//
// All work really happens at once, on the calling thread. But the GPU is treated as being as slow as CUDA allows: a
// piece of work counts as finished only when the host has waited for it, or finds it old when it asks. Order is kept
// in vector clocks. Each stream counts its own work, and knows how far it has waited for every other stream.
#pragma once

#include <chrono>
#include <cstddef>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

using Stream = const void*;  // null is the default stream

// A point in the GPU's work: an event, or all that a stream has been given so far.
struct Moment {
  std::map<Stream, long> counts;
  std::chrono::steady_clock::time_point issued;

  void absorb(const Moment& other);
  bool follows(Stream stream, long count) const;
};

struct Range {
  const char* start;
  size_t size;

  bool overlaps(Range other) const { return start < other.start + other.size && other.start < start + size; }
  bool contains(Range other) const { return start <= other.start && other.start + other.size <= start + size; }
};

enum class Memory { pageable, pinned, device };

class Device {
 public:
  static Device& get();

  // Hold it around every call. `wait_for` lets go of it if the GPU hangs, so that other threads can still ask.
  std::mutex mutex;
  long races = 0, waits = 0;
  size_t pinned_bytes = 0;

  void* allocate(size_t size, Memory kind);
  void release(void* address);
  Memory kind_of(const void* address) const;

  Moment& now(Stream stream) { return streams_[stream]; }
  Moment everything() const;
  long issue(Stream stream);  // adds a piece of work, and returns its count
  void access(Range range, bool writes, Stream stream, const std::string& what);
  void copy(void* to, const void* from, size_t size, Stream stream, const std::string& what);

  void wait_for(Moment moment);
  bool has_finished(const Moment& moment);

  void hang(Stream stream);  // its next piece of work never ends
  bool hangs_before(const Moment& moment) const;

 private:
  struct Work {
    Stream stream;
    long count;
    std::string what;
  };
  struct Access : Work {
    Range range;
    bool writes;
  };
  struct PinnedCopy : Work {
    char* host;
    std::string content;
    bool to_host;
  };

  void learn(const Moment& finished);
  void report(const std::string& race);

  std::map<Stream, Moment> streams_;
  Moment known_;  // what the host knows to be finished
  std::vector<Access> accesses_;
  std::list<PinnedCopy> copies_;
  std::vector<Work> hangs_;
  std::map<const char*, std::pair<size_t, Memory>> allocations_;
  std::set<std::string> reported_;
};

// What Python says this thread is doing, for reports.
extern thread_local std::string current_operation;

// Adds a line to the file that the tests read, and prints it.
void record_fault(const std::string& line);
