// A heap for CPU tensors alone, which `allocator.py` builds and loads.
//
// In malloc's heap, small objects settle between freed tensors and keep the holes from merging, so a run's memory
// creeps up. Here a tensor takes the first hole that fits, and a step that repeats lands on the same pages.

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <mutex>
#include <unordered_map>

namespace {

// Smaller tensors fill malloc's holes well. Larger ones would leave large holes here, so they go back to the kernel.
constexpr size_t kSmallest = 64 << 10, kTooLarge = 32 << 20;
constexpr size_t kSegment = 256 << 20;  // its pages count only once they are written
constexpr size_t kLine = 64, kHugePage = 2 << 20;

using Holes = std::map<char*, size_t>;

struct Block {
  Holes* holes;  // of its segment
  size_t size;
};

class Heap final : public c10::Allocator {
 public:
  std::atomic<bool> enabled{false};
  std::mutex mutex;

  // Never destroyed: tensors are still freed while the process exits.
  static Heap& get() {
    static Heap* heap = new Heap;
    return *heap;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // The spare line keeps tensors whose size is a power of two off each other's cache sets.
    char* data = enabled && bytes >= kSmallest && bytes < kTooLarge ? take((bytes / kLine + 1) * kLine) : nullptr;
    if (data == nullptr) return from_system(bytes);
    c10::profiledCPUMemoryReporter().New(data, bytes);
    return {data, data, &release, c10::Device(c10::kCPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }

  // Hands the pages that lie wholly in holes back to the kernel.
  void trim() {
    std::lock_guard<std::mutex> guard(mutex);
    const uintptr_t page = sysconf(_SC_PAGESIZE);
    for (const Holes& holes : segments_) {
      for (auto [start, room] : holes) {
        const uintptr_t at = reinterpret_cast<uintptr_t>(start);
        const uintptr_t from = (at + page - 1) / page * page, to = (at + room) / page * page;
        if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_DONTNEED);
      }
    }
  }

 private:
  c10::Allocator* const system_ = c10::GetCPUAllocator();
  std::deque<Holes> segments_;
  std::unordered_map<void*, Block> blocks_;

  c10::DataPtr from_system(size_t bytes) {
    c10::DataPtr block = system_->allocate(bytes);  // which also words the error when memory runs out
#ifdef MADV_HUGEPAGE
    if (enabled && bytes >= kTooLarge) {  // it is faulted in anew at each step, so ask for few faults
      const uintptr_t at = reinterpret_cast<uintptr_t>(block.get()), spare = -at % kHugePage;
      madvise(reinterpret_cast<void*>(at + spare), (bytes - spare) / kHugePage * kHugePage, MADV_HUGEPAGE);
    }
#endif
    return block;
  }

  char* take(size_t size) {
    std::lock_guard<std::mutex> guard(mutex);
    for (size_t n = 0; n < segments_.size() || grow(); ++n) {
      Holes& holes = segments_[n];
      for (auto [start, room] : holes) {
        if (room < size) continue;
        holes.erase(start);
        if (room > size) holes[start + size] = room - size;
        blocks_[start] = {&holes, size};
        return start;
      }
    }
    return nullptr;
  }

  bool grow() {
    void* start = mmap(nullptr, kSegment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start != MAP_FAILED) segments_.emplace_back()[static_cast<char*>(start)] = kSegment;
    return start != MAP_FAILED;
  }

  // As the raw deleter, this is also handed the system's blocks.
  static void release(void* data) {
    Heap& heap = get();
    std::lock_guard<std::mutex> guard(heap.mutex);
    auto block = heap.blocks_.extract(data);
    if (block.empty()) return heap.system_->raw_deallocate(data);
    c10::profiledCPUMemoryReporter().Delete(data);
    Holes& holes = *block.mapped().holes;
    auto hole = holes.emplace(static_cast<char*>(data), block.mapped().size).first;
    merge_with_next(holes, hole);
    if (hole != holes.begin()) merge_with_next(holes, std::prev(hole));
  }

  static void merge_with_next(Holes& holes, Holes::iterator hole) {
    auto next = std::next(hole);
    if (next == holes.end() || hole->first + hole->second != next->first) return;
    hole->second += next->second;
    holes.erase(next);
  }
};

}  // namespace

// Once installed, the heap stays PyTorch's allocator, as only it can free its blocks. Disabled, it hands none out.
extern "C" void enable_heap(int enabled) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    c10::SetCPUAllocator(&Heap::get(), /*priority=*/1);
    auto unlock = [] { Heap::get().mutex.unlock(); };
    pthread_atfork([] { Heap::get().mutex.lock(); }, unlock, unlock);
  });
  Heap::get().enabled = enabled;
}

extern "C" void trim_heap() { Heap::get().trim(); }
