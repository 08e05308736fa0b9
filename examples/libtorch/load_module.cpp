#include "load_module.h"

#include <ATen/ops/from_blob.h>
#include <caffe2/serialize/inline_container.h>
#include <tensorlift/tensorlift.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>
#include <torch/csrc/jit/serialization/import_source.h>
#include <torch/csrc/jit/serialization/storage_context.h>

#include <algorithm>
#include <regex>
#include <unordered_set>

namespace {

namespace jit = torch::jit;
using Archive = caffe2::serialize::PyTorchStreamReader;

// The code of one Python module, such as "__torch__.model", with its device literals remapped.
std::shared_ptr<jit::Source> read_code(Archive& archive, std::string module,
                                       const tensorlift::MapLocation& map_location) {
  std::replace(module.begin(), module.end(), '.', '/');
  const auto record = "code/" + module + ".py";
  if (!archive.hasRecord(record)) return nullptr;
  const auto [data, size] = archive.getRecord(record);

  const std::regex literal(R"re((torch\.device\(")([a-z]+(:\d+)?)(?="\)))re");
  const char* rest = static_cast<const char*>(data.get());
  const char* end = rest + size;
  std::string code;
  for (std::cmatch match; std::regex_search(rest, end, match, literal); rest = match[0].second) {
    code.append(rest, match[2].first).append(map_location.resolve(match.str(2)));
  }
  return std::make_shared<jit::Source>(code.append(rest, end));
}

// libtorch skips the record of a storage that it is given, so give it all of them, hollow.
c10::IValue read_pickle(Archive& archive, const std::string& name,
                        const std::shared_ptr<jit::CompilationUnit>& unit,
                        const jit::SourceImporter& importer) {
  auto storages = std::make_shared<jit::DeserializationStorageContext>();
  for (const auto& record : archive.getAllRecords()) {
    if (!record.starts_with(name + "/")) continue;
    const auto size = archive.getRecordSize(record);
    storages->addStorage(record.substr(name.size() + 1),
                         {c10::Storage::use_byte_size_t{}, size, at::DataPtr(nullptr, at::kCPU)});
  }
  const auto find_type = [&](const c10::QualifiedName& type) {
    return c10::StrongTypePtr(unit, importer.loadType(type));
  };
  const auto make_object = [](const c10::StrongTypePtr& type, c10::IValue state) {
    TORCH_CHECK(!type.type_->expectRef<c10::ClassType>().findMethod("__setstate__"),
                type.type_->repr_str(), " has __setstate__, which this example cannot run");
    return jit::ObjLoaderFunc(type, std::move(state));
  };
  return jit::readArchiveAndTensors(name, "", "", find_type, make_object, at::Device(at::kCPU),
                                    archive, jit::Unpickler::defaultTypeParser, storages);
}

// Finds the hollow tensors under a value, by the names that tensorlift gives them, and fills them.
class Binder {
 public:
  explicit Binder(tensorlift::Weights weights) : weights_(std::move(weights)) {}

  void bind(const c10::IValue& value, const std::string& name) {
    const auto prefix = name.empty() ? name : name + ".";
    if (!value.isPtrType() && !value.isTensor()) return;
    if (!seen_.insert(value.internalToPointer()).second) return;
    if (value.isTensor()) {
      fill(value.toTensor(), weights_.at(name));
    } else if (value.isObject()) {
      const auto& object = value.toObjectRef();
      for (std::size_t i = 0; i < object.slots().size(); ++i) {
        bind(object.getSlot(i), prefix + object.type()->getAttributeName(i));
      }
    } else if (value.isGenericDict()) {
      for (const auto& item : value.toGenericDict()) {
        const auto& key = item.key();
        bind(item.value(), prefix + (key.isString() ? key.toStringRef() : c10::str(key)));
      }
    } else if (value.isList()) {
      bind_each(value.toListRef(), prefix);
    } else if (value.isTuple()) {
      bind_each(value.toTupleRef().elements(), prefix);
    }
  }

  void bind_each(c10::ArrayRef<c10::IValue> items, const std::string& prefix) {
    for (std::size_t i = 0; i < items.size(); ++i) bind(items[i], prefix + std::to_string(i));
  }

 private:
  static void fill(const at::Tensor& hollow, const tensorlift::Tensor& loaded) {
    TORCH_CHECK(loaded.device, loaded.info.name, " is on meta, and has no data");
    const at::Device device(loaded.device->caps().name);
    const auto address = loaded.buffer.handle + loaded.info.offset * hollow.itemsize();
    hollow.set_data(at::from_blob(
        reinterpret_cast<void*>(address), hollow.sizes(), hollow.strides(),
        [owner = loaded.buffer.owner](void*) {}, hollow.options().device(device), device));
  }

  tensorlift::Weights weights_;
  std::unordered_set<const void*> seen_;
};

}  // namespace

jit::Module load_module(const std::string& path, const tensorlift::MapLocation& map_location) {
  const auto checkpoint = tensorlift::Checkpoint::open(path);
  TORCH_CHECK(checkpoint.format() == tensorlift::Format::torchscript, path, " is not TorchScript");
  Binder binder(checkpoint.load({.map_location = map_location}));

  Archive archive(path);
  const auto unit = std::make_shared<jit::CompilationUnit>();
  std::vector<c10::IValue> constants;
  const jit::SourceImporter importer(
      unit, &constants,
      [&](const std::string& module) { return read_code(archive, module, map_location); },
      archive.version());

  // Constants come first: compiling the code compares their values.
  constants = read_pickle(archive, "constants", unit, importer).toTupleRef().elements().vec();
  binder.bind_each(constants, "CONSTANTS.c");
  const auto module = read_pickle(archive, "data", unit, importer);
  binder.bind(module, "");
  return module.toModule();
}
