// The C interface to checkpoints, loads and tensors.
#include <deque>
#include <unordered_map>

#include "c_api/boundary.h"
#include "devices/device_name.h"
#include "platform/path.h"

namespace tensorlift::c {

// A tl_tensor, with all that it points to.
class Described : public tl_tensor {
 public:
  Described(Tensor held, bool has_data)
      : tl_tensor{}, tensor(std::move(held)), is_loaded(has_data) {
    const TensorInfo& info = tensor.info;
    dtype_ = to_string(info.dtype);
    device_ = info.saved_device;
    if (tensor.device || is_loaded) device_ = tensor.device ? tensor.device->caps().name : "meta";
    static_cast<tl_tensor&>(*this) = {
        .name = info.name.c_str(),
        .name_bytes = info.name.size(),
        .dtype = dtype_.c_str(),
        .element_bytes = tensorlift::element_bytes(info.dtype),
        .rank = info.shape.size(),
        .shape = info.shape.data(),
        .strides = info.strides.data(),
        .offset = info.offset,
        .size_bytes = info.size_bytes,
        .storage = info.storage ? static_cast<std::int64_t>(*info.storage) : -1,
        .is_lazy = info.is_lazy ? 1 : 0,
        .device = device_.c_str(),
        .buffer = to_c(tensor.buffer)};
  }

  Described(const Described&) = delete;
  Described& operator=(const Described&) = delete;
  ~Described() = default;

  const Tensor tensor;
  const bool is_loaded;

 private:
  std::string dtype_;
  std::string device_;
};

namespace {

const Tensor& loaded(const tl_tensor* tensor) {
  const auto& described = *static_cast<const Described*>(required(tensor, "tensor"));
  if (!described.is_loaded || !described.tensor.device) {
    fail(ErrorKind::invalid_argument, "tensor {} has no data: it is not loaded, or is on meta",
         quote(described.tensor.info.name));
  }
  return described.tensor;
}

// "npu" and "npu:0" are one device.
bool is_same_device(std::string_view first, std::string_view second) {
  const auto one = parse_device_name(first);
  const auto other = parse_device_name(second);
  const auto type = [](const DeviceName& name) { return name.type == "dml" ? "d3d12" : name.type; };
  return one && other && type(*one) == type(*other) &&
         one->index.value_or(0) == other->index.value_or(0);
}

void set_callbacks(const tl_load_options& given, LoadOptions& options) {
  if (given.progress != nullptr) {
    options.transfer.progress = [given](std::uint64_t done_bytes, std::uint64_t total_bytes) {
      if (given.progress(given.user, done_bytes, total_bytes) == 0) return;
      fail(ErrorKind::cancelled, "the load was cancelled");
    };
  }
  if (given.allocate == nullptr) return;
  options.allocate = [given](Device& device, const TensorInfo& info, std::uint64_t size_bytes) {
    const Described tensor({info, {std::shared_ptr<Device>(), &device}, {}}, false);
    tl_buffer buffer{0, 0, size_bytes};
    if (const tl_status status = given.allocate(given.user, &tensor, size_bytes, &buffer)) {
      fail_with(status, fmt::format("the allocate callback returned status {}", status));
    }
    return borrow(buffer);
  };
}

LoadOptions to_options(const tl_load_options& given) {
  LoadOptions options{.compare = given.compare != 0};
  if (given.device != nullptr) {
    const std::shared_ptr<Device> device = given.device->device;
    options.map_location = device->caps().name;
    options.open_device = [device](std::string_view name) {
      return is_same_device(name, device->caps().name) ? device : open_device(name);
    };
  }
  if (given.map_location != nullptr) options.map_location = given.map_location;
  if (given.dtype != nullptr) {
    options.dtype = parse_dtype(given.dtype);
    if (!options.dtype) fail(ErrorKind::invalid_argument, "{} is not a dtype", quote(given.dtype));
  }
  if (given.keys != nullptr || given.key_count != 0) {
    options.keys.emplace();
    for (const char* key : std::span(required(given.keys, "keys"), given.key_count)) {
      options.keys->emplace_back(required(key, "a key"));
    }
  }
  if (given.host_budget != 0) options.transfer.host_budget = given.host_budget;
  options.transfer.threads = given.threads;
  options.transfer.verify = given.skip_checksums == 0;
  set_callbacks(given, options);
  return options;
}

}  // namespace
}  // namespace tensorlift::c

using namespace tensorlift;

struct tl_checkpoint {
  explicit tl_checkpoint(Checkpoint opened) : checkpoint(std::move(opened)) {
    for (TensorInfo& info : checkpoint.tensors()) {
      tensors.emplace_back(Tensor{std::move(info), nullptr, {}}, false);
    }
  }

  Checkpoint checkpoint;
  std::deque<c::Described> tensors;
};

struct tl_weights {
  explicit tl_weights(Weights weights) {
    for (Tensor& tensor : weights.tensors) {
      const c::Described& added = tensors.emplace_back(std::move(tensor), true);
      by_name.emplace(added.tensor.info.name, &added);
    }
    for (const std::string& name : weights.stats.overflowed) {
      // A tied tensor is listed under all its names, also those that `keys` left out.
      if (const auto found = by_name.find(name); found != by_name.end())
        overflowed.push_back(found->second);
    }
  }

  std::deque<c::Described> tensors;
  std::unordered_map<std::string_view, const tl_tensor*> by_name;
  std::vector<const tl_tensor*> overflowed;
};

tl_status tl_checkpoint_open(const char* path, tl_checkpoint** checkpoint) {
  return tl_checkpoint_open_variant(path, nullptr, checkpoint);
}

tl_status tl_checkpoint_open_variant(const char* path, const char* variant,
                                     tl_checkpoint** checkpoint) {
  return c::produce(checkpoint, [&] {
    const std::string_view text = c::required(path, "path");
    const OpenOptions options{.variant = variant == nullptr ? "" : variant};
    return new tl_checkpoint(Checkpoint::open(path_from_text(text), options));
  });
}

tl_status tl_checkpoint_open_memory(const void* data, size_t size_bytes,
                                    tl_checkpoint** checkpoint) {
  return c::produce(checkpoint, [&] {
    const auto* bytes = static_cast<const std::byte*>(c::required(data, "data"));
    return new tl_checkpoint(Checkpoint::open(open_memory({bytes, size_bytes})));
  });
}

void tl_checkpoint_free(tl_checkpoint* checkpoint) {
  delete checkpoint;
}

size_t tl_checkpoint_count(const tl_checkpoint* checkpoint) {
  return checkpoint == nullptr ? 0 : checkpoint->tensors.size();
}

const tl_tensor* tl_checkpoint_tensor(const tl_checkpoint* checkpoint, size_t index) {
  return index < tl_checkpoint_count(checkpoint) ? &checkpoint->tensors[index] : nullptr;
}

tl_status tl_load(const tl_checkpoint* checkpoint, const tl_load_options* options,
                  tl_weights** weights) {
  return c::produce(weights, [&] {
    const auto given =
        options == nullptr ? tl_load_options{} : c::read_sized(*options, "tl_load_options");
    const Checkpoint& opened = c::required(checkpoint, "checkpoint")->checkpoint;
    return new tl_weights(opened.load(c::to_options(given)));
  });
}

void tl_weights_free(tl_weights* weights) {
  delete weights;
}

size_t tl_weights_count(const tl_weights* weights) {
  return weights == nullptr ? 0 : weights->tensors.size();
}

const tl_tensor* tl_weights_tensor(const tl_weights* weights, size_t index) {
  return index < tl_weights_count(weights) ? &weights->tensors[index] : nullptr;
}

const tl_tensor* tl_weights_find(const tl_weights* weights, const char* name) {
  if (weights == nullptr || name == nullptr) return nullptr;
  const auto found = weights->by_name.find(name);
  return found == weights->by_name.end() ? nullptr : found->second;
}

const tl_tensor* tl_weights_overflowed(const tl_weights* weights, size_t index) {
  if (weights == nullptr || index >= weights->overflowed.size()) return nullptr;
  return weights->overflowed[index];
}

tl_status tl_tensor_read(const tl_tensor* tensor, uint64_t offset, void* data, size_t size_bytes) {
  return c::guard([&] {
    const Tensor& source = c::loaded(tensor);
    auto* bytes = static_cast<std::byte*>(size_bytes == 0 ? data : c::required(data, "data"));
    read_back(*source.device, source.buffer, offset, {bytes, size_bytes});
  });
}

tl_status tl_tensor_to_dlpack(const tl_tensor* tensor, DLManagedTensorVersioned** exported) {
  return c::produce(exported, [&] { return to_dlpack(c::loaded(tensor)); });
}
