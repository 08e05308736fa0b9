#include "driver/machine.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

namespace substitute {
namespace {

constexpr std::size_t kPageBytes = 4096;

std::string variable(const char* name) {
  const char* text = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): no test changes these.
  return text == nullptr ? "" : text;
}

void read_variable(const char* name, std::uint64_t& value) {
  if (const std::string text = variable(name); !text.empty()) value = std::stoull(text);
}

}  // namespace

void require(bool kept, Result result, const char* why) {
  if (!kept) throw Misuse{result, why};
}

std::map<Address, Block>::const_iterator Heap::find(Address address, std::size_t size_bytes) const {
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return blocks.end();
  --block;
  const std::uint64_t room = block->second.size_bytes;
  return size_bytes <= room && address - block->first <= room - size_bytes ? block : blocks.end();
}

std::shared_ptr<std::byte> Heap::at(Address address, std::size_t size_bytes,
                                    const char* why) const {
  const auto block = find(address, size_bytes);
  require(block != blocks.end(), kInvalidValue, why);
  return {block->second.bytes, block->second.bytes.get() + (address - block->first)};
}

bool Heap::overlaps(Address address, std::size_t size_bytes) const {
  auto block = blocks.lower_bound(address + size_bytes);
  if (block == blocks.begin()) return false;
  --block;
  return block->first + block->second.size_bytes > address;
}

void Heap::add(Address address, const Block& block) {
  blocks.emplace(address, block);
  gpu_bytes.at(block.gpu) += block.size_bytes;
}

void Heap::release(Address address) {
  const auto node = blocks.extract(address);
  require(!node.empty(), kInvalidValue, "the memory is not allocated");
  const Block& block = node.mapped();
  gpu_bytes.at(block.gpu) -= block.size_bytes;
  require(block.bytes.use_count() == 1, kInvalidValue, "a copy of this memory is in flight");
}

Block make_block(std::size_t gpu, std::size_t size_bytes) {
  constexpr std::align_val_t kAlignment{kPageBytes};
  auto* bytes = static_cast<std::byte*>(operator new(size_bytes, kAlignment));
  std::memset(bytes, 0xcd, size_bytes);
  return {gpu, size_bytes, {bytes, [](std::byte* dead) { operator delete(dead, kAlignment); }}};
}

Marker end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->finished + stream->queue.size()};
}

bool is_reached(const Marker& marker) {
  return !marker.stream || marker.stream->finished >= marker.position;
}

void run_until(const Marker& marker) {
  while (!is_reached(marker)) {
    Stream& stream = *marker.stream;
    const Work& work = stream.queue.front();
    run_until(work.after);
    if (work.size_bytes > 0) std::memcpy(work.to.get(), work.from.get(), work.size_bytes);
    if (work.kernel) work.kernel();
    stream.queue.pop_front();
    ++stream.finished;
  }
}

void enqueue(Stream& stream, Work work) {
  if (stream.blocking) work.after = end_of(machine().gpus.at(stream.gpu).default_stream);
  stream.queue.push_back(std::move(work));
}

Machine::Machine() : misuse_log(variable("SUBSTITUTE_CUDA_MISUSE_LOG")) {
  for (std::size_t gpu = 0; gpu < kGpus; ++gpu) {
    gpus.at(gpu).default_stream = std::make_shared<Stream>(Stream{gpu});
  }
  read_variable("SUBSTITUTE_CUDA_MEMORY_BYTES", settings.memory_bytes);
  read_variable("SUBSTITUTE_CUDA_FAIL_CALL", settings.fail_call);
  shows_one_gpu = !variable("SUBSTITUTE_CUDA_ONE_GPU").empty();
  settings.prints_calls = !variable("SUBSTITUTE_CUDA_PRINT_CALLS").empty();
}

Result Machine::record(const char* function, const Misuse& misuse) {
  const std::string& text = report.misuses.emplace_back(std::string(function) + ": " + misuse.why);
  std::fprintf(stderr, "substitute driver: %s\n", text.c_str());
  if (!misuse_log.empty()) std::ofstream(misuse_log, std::ios::app) << text << '\n';
  return misuse.result;
}

void Machine::synchronize(std::size_t gpu) const {
  // The order among streams is free, and newest first is the one that callers least expect.
  for (auto entry = streams.rbegin(); entry != streams.rend(); ++entry) {
    if (entry->second->gpu == gpu) run_until(end_of(entry->second));
  }
  run_until(end_of(gpus.at(gpu).default_stream));
}

void Machine::destroy_context(std::size_t gpu) {
  const auto drop_work = [](Stream& stream) {
    stream.finished += stream.queue.size();
    stream.queue.clear();
  };
  drop_work(*gpus.at(gpu).default_stream);
  for (const auto& [handle, stream] : streams) {
    if (stream->gpu == gpu) drop_work(*stream);
  }
  std::erase_if(streams, [&](const auto& entry) { return entry.second->gpu == gpu; });
  std::erase_if(events, [&](const auto& entry) { return entry.second.gpu == gpu; });
  for (Heap* heap : {&device, &pinned}) {
    std::erase_if(heap->blocks, [&](const auto& entry) { return entry.second.gpu == gpu; });
    heap->gpu_bytes.at(gpu) = 0;
  }
  gpus.at(gpu).context_id = 0;
  fault = kSuccess;
}

Machine& machine() {
  // Never destroyed, since other threads may still call the driver while the process exits.
  static auto* const instance = new Machine;
  return *instance;
}

void reset(const Settings& settings) {
  const std::scoped_lock lock(machine().mutex);
  machine().settings = settings;
  machine().report = {};
  machine().call_count = 0;
}

Report report() {
  const std::scoped_lock lock(machine().mutex);
  return machine().report;
}

std::string held() {
  Machine& state = machine();
  const std::scoped_lock lock(state.mutex);
  std::string text;
  const auto note = [&](auto count, const char* what) {
    if (count != 0) text += std::to_string(count) + " " + what + "; ";
  };
  note(state.device.blocks.size(), "allocations");
  note(state.pinned.used_bytes(), "pinned bytes");
  note(state.streams.size(), "streams");
  note(state.events.size(), "events");
  note(state.pushed_contexts, "pushed contexts");
  for (const Gpu& gpu : state.gpus) note(gpu.retains, "context retains");
  return text;
}

int gpu_of(Address address) {
  const std::scoped_lock lock(machine().mutex);
  const auto block = machine().device.find(address, 1);
  return block == machine().device.blocks.end() ? -1 : static_cast<int>(block->second.gpu);
}

}  // namespace substitute
