/* Adds a device in plain C, and loads a checkpoint onto it: c_device FILE
 *
 * The device's memory is a temporary file, so that the library can reach it only by the callbacks.
 */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <tensorlift/c_api.h>

/* All buffers are ranges of one file. */
typedef struct {
  FILE* file;
  uint64_t used_bytes;
} Tape;

static tl_status tape_allocate(void* user, uint64_t size_bytes, tl_buffer* buffer) {
  Tape* tape = user;
  if (size_bytes > LONG_MAX - tape->used_bytes) return TL_OUT_OF_MEMORY;
  buffer->offset_bytes = tape->used_bytes;
  tape->used_bytes += size_bytes;
  return TL_OK;
}

static int wind(Tape* tape, const tl_buffer* buffer, uint64_t offset) {
  return fseek(tape->file, (long)(buffer->offset_bytes + offset), SEEK_SET) == 0;
}

static tl_status tape_upload(void* user, const tl_buffer* buffer, uint64_t offset, const void* data,
                             size_t size_bytes) {
  Tape* tape = user;
  const int done = wind(tape, buffer, offset) && fwrite(data, size_bytes, 1, tape->file) == 1;
  return done ? TL_OK : TL_DEVICE;
}

static tl_status tape_download(void* user, const tl_buffer* buffer, uint64_t offset, void* data,
                               size_t size_bytes) {
  Tape* tape = user;
  const int done = wind(tape, buffer, offset) && fread(data, size_bytes, 1, tape->file) == 1;
  return done ? TL_OK : TL_DEVICE;
}

int main(int argc, char** argv) {
  if (argc != 2) return fputs("usage: c_device FILE\n", stderr), 2;
  Tape tape = {tmpfile(), 0};
  if (tape.file == NULL) return perror("c_device"), 1;

  const tl_device_callbacks callbacks = {
      .struct_size = sizeof callbacks,
      .name = "tape",
      .user = &tape,
      .caller_thread = 1, /* A FILE has one position, so its copies must take turns. */
      .upload = tape_upload,
      .allocate = tape_allocate,
      .download = tape_download,
  };
  tl_load_options options = {.struct_size = sizeof options, .compare = 1};
  tl_checkpoint* checkpoint = NULL;
  tl_weights* weights = NULL;
  const int failed = tl_device_create(&callbacks, &options.device) ||
                     tl_checkpoint_open(argv[1], &checkpoint) ||
                     tl_load(checkpoint, &options, &weights);
  if (failed) fprintf(stderr, "c_device: %s\n", tl_last_error());

  for (size_t i = 0; i < tl_weights_count(weights); ++i) {
    const tl_tensor* tensor = tl_weights_tensor(weights, i);
    printf("tensor %zu: %" PRIu64 " bytes of %s on %s, at %" PRIu64 "\n", i, tensor->size_bytes,
           tensor->dtype, tensor->device, tensor->buffer.offset_bytes);
  }
  tl_weights_free(weights);
  tl_checkpoint_free(checkpoint);
  tl_device_free(options.device);
  fclose(tape.file);
  return failed;
}
