// POSIX has no leases, so a mapping follows what is done to its file.
#include "platform/posix/mapping.h"

#include <pthread.h>
#include <sys/mman.h>

namespace tensorlift {
namespace {

void lock_mappings() {
  mappings_mutex().lock();
}

void unlock_mappings() {
  mappings_mutex().unlock();
}

[[maybe_unused]] const int kUnlocksForForks =
    pthread_atfork(lock_mappings, unlock_mappings, unlock_mappings);

}  // namespace

std::shared_ptr<Mapping> map_private(const Descriptor& file, std::size_t size_bytes,
                                     bool is_writable) {
  auto mapping = std::make_unique<Mapping>();
  void* address = mmap(nullptr, size_bytes, is_writable ? PROT_READ | PROT_WRITE : PROT_READ,
                       MAP_PRIVATE | MAP_NORESERVE, file.number(), 0);
  if (address == MAP_FAILED) return nullptr;
  mapping->data = static_cast<std::byte*>(address);
  return {mapping.release(), [size_bytes](Mapping* mapped) {
            munmap(mapped->data, size_bytes);
            delete mapped;
          }};
}

// Never destroyed: mappings may outlive static objects.
std::mutex& mappings_mutex() {
  static auto* const kMutex = new std::mutex;
  return *kMutex;
}

}  // namespace tensorlift
