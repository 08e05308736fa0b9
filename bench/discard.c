/* Times the engine into a device that discards its data: discard FILE [DTYPE]
 *
 * That is all of a load to a GPU but pinning and the upload. It prints what `tensorlift load
 * --json` would call bytes_per_second.
 */
#include <stdio.h>
#include <tensorlift/c_api.h>
#include <time.h>

static tl_status allocate(void* user, uint64_t size_bytes, tl_buffer* buffer) {
  (void)user, (void)size_bytes, (void)buffer;
  return TL_OK;
}

static tl_status upload(void* user, const tl_buffer* buffer, uint64_t offset, const void* data,
                        size_t size_bytes) {
  (void)user, (void)buffer, (void)offset, (void)data, (void)size_bytes;
  return TL_OK;
}

static int32_t progress(void* user, uint64_t done_bytes, uint64_t total_bytes) {
  (void)total_bytes;
  *(uint64_t*)user = done_bytes;
  return 0;
}

static double now(void) {
  struct timespec time;
  timespec_get(&time, TIME_UTC);
  return (double)time.tv_sec + ((double)time.tv_nsec / 1e9);
}

int main(int argc, char** argv) {
  if (argc < 2) return fputs("usage: discard FILE [DTYPE]\n", stderr), 2;
  uint64_t read_bytes = 0;
  const tl_device_callbacks callbacks = {
      .struct_size = sizeof callbacks, .name = "discard", .upload = upload, .allocate = allocate};
  tl_load_options options = {
      .struct_size = sizeof options, .dtype = argv[2], .user = &read_bytes, .progress = progress};
  tl_checkpoint* checkpoint = NULL;
  tl_weights* weights = NULL;
  const double start = now();
  const int failed = tl_device_create(&callbacks, &options.device) ||
                     tl_checkpoint_open(argv[1], &checkpoint) ||
                     tl_load(checkpoint, &options, &weights);
  if (failed) {
    fprintf(stderr, "discard: %s\n", tl_last_error());
  } else {
    printf("{\"bytes_per_second\": %f}\n", (double)read_bytes / (now() - start));
  }
  tl_weights_free(weights);
  tl_checkpoint_free(checkpoint);
  tl_device_free(options.device);
  return failed;
}
