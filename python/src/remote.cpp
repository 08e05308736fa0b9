// Checkpoints whose bytes a Python object fetches over a network.
#include "bindings.h"
#include "cli/main.h"
#include "formats/folder.h"
#include "formats/open.h"
#include "transfer/worker_group.h"

namespace tensorlift::python {
namespace {

// Wraps a RemoteFile of _io/remote.py. Workers call it at once: each waits without the GIL.
class RemoteSource final : public Source {
 public:
  explicit RemoteSource(nb::object file)
      : Source(from_str(file.attr("name"))),
        size_bytes_(nb::cast<std::uint64_t>(file.attr("size"))),
        file_(std::move(file)) {}

  RemoteSource(const RemoteSource&) = delete;
  RemoteSource& operator=(const RemoteSource&) = delete;

  ~RemoteSource() override {
    with_gil([&] { file_.reset(); });
  }

  std::uint64_t size() const override { return size_bytes_; }

  bool is_remote() const override { return true; }

  void read_at(std::uint64_t offset, std::span<std::byte> out) const override {
    if (out.empty()) return;
    with_gil([&] {
      // `read_into` releases the view, so that a request that it has abandoned cannot write here.
      file_.attr("read_into")(offset, checked(PyMemoryView_FromMemory(
                                          reinterpret_cast<char*>(out.data()),
                                          static_cast<Py_ssize_t>(out.size()), PyBUF_WRITE)));
    });
  }

  void expect_small_reads(const std::vector<std::uint64_t>& offsets) const override {
    with_gil([&] { file_.attr("expect")(offsets); });
  }

  void check_unchanged() const override {
    with_gil([&] { file_.attr("check_unchanged")(); });
  }

 private:
  std::uint64_t size_bytes_;
  nb::object file_;
};

// A file that had to be copied comes as the descriptor of the copy.
std::shared_ptr<Source> to_source(const nb::object& file) {
  if (file.is_none()) return nullptr;
  const nb::object copy = file.attr("descriptor");
  if (copy.is_none()) return std::make_shared<RemoteSource>(file);
  return open_descriptor(nb::cast<int>(copy), 0, from_str(file.attr("name")));
}

// `open_sibling(name)` gives a file, or None if there is none.
OpenCheckpoint open_remote(const nb::object& file,
                           const Function<nb::object(nb::str)>& open_sibling,
                           const OpenOptions& options, bool is_of_folder) {
  const std::shared_ptr<Source> source = to_source(file);
  const OpenSibling open = [&open_sibling](const std::string& name) {
    return with_gil([&] { return to_source(open_sibling(to_str(name))); });
  };
  return {without_gil([&] { return open_manifest(source, open, options, is_of_folder); })};
}

int run_command(const List<nb::str>& listed,
                const Function<std::optional<OpenCheckpoint>(nb::str, OpenOptions)>& open_url) {
  const std::vector<std::string> words = from_strs(listed);
  const cli::OpenUrl open = [&open_url](const std::string& file, const OpenOptions& options) {
    return with_gil([&] {
      const nb::object opened = open_url(to_str(file), OpenOptions(options));
      return opened.is_none() ? nullptr : nb::cast<const OpenCheckpoint&>(opened).manifest;
    });
  };
  return without_gil([&] { return cli::dispatch(words, open); });
}

}  // namespace

void bind_remote(nb::module_& module) {
  module.def("open_remote", &open_remote, "file"_a, "open_sibling"_a, "options"_a,
             "is_of_folder"_a);
  module.def("run_command", &run_command, "words"_a, "open_url"_a,
             "`open_url` gives None for a path.");
  module.def("is_transfer_stopping", &WorkerGroup::is_this_thread_stopping);
  module.def(
      "choose_checkpoint",
      [](const std::vector<std::string>& names, const nb::str& folder,
         const std::optional<std::string>& variant) {
        return naming_file(from_str(folder),
                           [&] { return choose_checkpoint(names, variant.value_or("")); });
      },
      "names"_a, "folder"_a, "variant"_a = nb::none());
}

}  // namespace tensorlift::python
