#include <fmt/ranges.h>
#include <algorithm>
#include <array>

#include "base/dtype_traits.h"
#include "base/text.h"
#include "common.h"
#include "formats/diagnosis.h"
#include "formats/folder.h"
#include "formats/sharded/names.h"
#include "interruption.h"
#include "platform/path.h"
#include "sink/output_file.h"
#include "source/cursor.h"

namespace tensorlift::cli {
namespace {

namespace fs = std::filesystem;

// Another checkpoint in the folder is not ours to remove, but may be the one that gets loaded.
void warn_if_outranked(const fs::path& output, const Converted& converted) {
  const VariantName name = split_variant(path_text(output.filename()));
  if (!is_standard_name(name.plain)) return;
  fs::path chosen;
  try {
    chosen = find_checkpoint(output.parent_path() / ".", name.variant).filename();
  } catch (const Error&) {
    return;  // Then nothing else is loaded from it either.
  }
  if (std::ranges::any_of(converted.files,
                          [&](const auto& file) { return file.filename() == chosen; }))
    return;
  print_error(fmt::format("tensorlift: warning: a load of the folder takes {} instead",
                          quote(path_text(chosen))));
}

std::vector<std::string> path_texts(const std::vector<fs::path>& paths) {
  std::vector<std::string> texts;
  texts.reserve(paths.size());
  for (const auto& path : paths) texts.push_back(path_text(path));
  return texts;
}

bool ends_with_any(std::string_view name, std::initializer_list<std::string_view> suffixes) {
  return std::ranges::any_of(suffixes, [&](auto suffix) { return name.ends_with(suffix); });
}

Format format_for(const Arguments& arguments, bool is_folder) {
  if (!arguments.format.empty())
    return arguments.format == "torch" ? Format::zip : Format::safetensors;
  const std::string name = is_folder ? "" : lowercase(arguments.output);
  if (ends_with_any(name, {".gguf", ".pt2", ".onnx", ".npz"})) {
    fail(ErrorKind::invalid_argument,
         "{} names a format that cannot be written; end it in .safetensors or .pt",
         quote(arguments.output));
  }
  return has_checkpoint_suffix(name) && !name.ends_with(".safetensors") ? Format::zip
                                                                        : Format::safetensors;
}

// transformers' name, unless the source has diffusers'.
std::string name_in_folder(const Manifest& source, Format format, const std::string& variant) {
  const bool is_diffusers =
      path_text(path_from_text(source.name).filename()).starts_with("diffusion_");
  const char* stem = format == Format::zip ? "pytorch_model" : "model";
  return add_variant(fmt::format("{}{}", is_diffusers ? "diffusion_pytorch_model" : stem,
                                 format == Format::zip ? ".bin" : ".safetensors"),
                     variant);
}

// Makes the folders that are missing, and removes them again unless they have been filled.
class NewFolders {
 public:
  explicit NewFolders(fs::path folder) {
    for (; folder.has_relative_path() && kind_of(folder) == PathKind::other;
         folder = folder.parent_path()) {
      made_.push_back(folder);
    }
    for (std::size_t i = made_.size(); i-- > 0;) {
      naming_file(path_text(made_[i]), [&] { make_folder(made_[i]); });
    }
  }

  NewFolders(const NewFolders&) = delete;
  NewFolders& operator=(const NewFolders&) = delete;

  ~NewFolders() {
    std::error_code not_empty;
    for (const fs::path& folder : made_) fs::remove(folder, not_empty);
  }

  bool any() const { return !made_.empty(); }

 private:
  std::vector<fs::path> made_;  // The innermost first.
};

// What transformers and diffusers keep beside the weights: settings, a tokenizer, a model's code.
bool is_config(const std::string& name) {
  return !name.starts_with('.') && !name_behind_index(name) &&
         ends_with_any(name,
                       {".json", ".txt", ".model", ".jinja", ".tiktoken", ".py", ".yaml", ".yml"});
}

// transformers loads a model in the dtype that its config names.
std::string with_dtype(std::string config, const std::string& dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    for (const auto& old : cast_target_names()) {
      const std::string from = fmt::format(R"("{}": "{}")", key, old);
      const std::string to = fmt::format(R"("{}": "{}")", key, dtype);
      for (std::size_t at = 0; (at = config.find(from, at)) != std::string::npos; at += to.size()) {
        config.replace(at, from.size(), to);
      }
    }
  }
  return config;
}

using Copies = std::vector<std::pair<fs::path, std::unique_ptr<OutputFile>>>;

// They take their names when they are committed.
Copies copy_configs(const fs::path& from, const fs::path& to, const std::string& dtype) {
  constexpr std::uint64_t kStepBytes = std::uint64_t{1} << 20;
  std::vector<std::string> names = list_folder(from);
  std::ranges::sort(names);
  Copies copies;
  for (const std::string& name : names) {
    const fs::path original = from / path_from_text(name);
    const fs::path copy = to / path_from_text(name);
    if (!is_config(name) || kind_of(original) != PathKind::file ||
        identify_file(original) == identify_file(copy))
      continue;
    const auto source = open_file(original);
    OutputFile& file = *copies.emplace_back(copy, replace_file(copy)).second;
    if (name == "config.json" && !dtype.empty() && source->size() <= kStepBytes) {
      file.write_at(
          0, bytes_of(with_dtype(read_range(*source, 0, source->size(), "the file"), dtype)));
      continue;
    }
    for (std::uint64_t done = 0; done < source->size(); done += kStepBytes) {
      file.write_at(done,
                    bytes_of(read_range(*source, done, std::min(kStepBytes, source->size() - done),
                                        "the file")));
    }
  }
  return copies;
}

void report_conversion(const Converted& converted, const std::vector<std::string>& copied,
                       bool as_json) {
  const std::vector<std::string> files = path_texts(converted.files);
  if (as_json) {
    return print_json({{"files", files},
                       {"tensors", converted.tensors},
                       {"bytes", converted.size_bytes},
                       {"copied", copied}});
  }
  const auto listed = [](const std::vector<std::string>& paths) {
    return printable_path(fmt::format("{}", fmt::join(paths, ", ")));
  };
  fmt::print("wrote {}, {}, to {}\n", count_of_tensors(converted.tensors),
             human_bytes(converted.size_bytes), listed(files));
  if (!copied.empty()) fmt::print("copied {}\n", listed(copied));
  if (!converted.removed.empty()) {
    fmt::print("removed the rest of the old checkpoint: {}\n",
               listed(path_texts(converted.removed)));
  }
}

}  // namespace

void convert(const Arguments& arguments) {
  if (contains(arguments.output, "://")) fail(ErrorKind::invalid_argument, "OUT cannot be a URL");
  fs::path output = path_from_text(arguments.output);
  const bool is_folder =
      kind_of(output) == PathKind::folder || (!output.empty() && !output.has_filename());
  const LoadOptions common = load_options(arguments);
  ConvertOptions options{.dtype = common.dtype,
                         .key = arguments.key,
                         .transfer = common.transfer,
                         .format = format_for(arguments, is_folder),
                         .drop = arguments.drop};
  if (!arguments.max_shard_size.empty())
    options.max_shard_bytes = parse_size(arguments.max_shard_size);
  std::vector<std::string> copied;
  const Converted converted = [&] {
    const Checkpoint checkpoint = open_checkpoint(arguments, arguments.file);
    if (is_folder) {
      output /= path_from_text(name_in_folder(CheckpointAccess::manifest(checkpoint),
                                              options.format, arguments.variant));
    }
    const Interruption interruption;  // Where new files have names, they must be removed.
    const NewFolders folders(output.parent_path());
    const fs::path input = path_from_text(arguments.file);
    const bool brings_configs = kind_of(input) == PathKind::folder && (is_folder || folders.any());
    const Copies configs =
        brings_configs ? copy_configs(input, output.parent_path(), arguments.dtype) : Copies();
    ProgressBar bar;
    options.transfer.progress = Interruption::cancelling(bar.callback());
    Converted written = checkpoint.convert(output, options);
    for (const auto& [path, file] : configs) {
      file->commit();
      copied.push_back(path_text(path));
    }
    return written;
  }();
  warn_of_overflow(converted.overflowed, arguments);
  warn_if_outranked(output, converted);
  report_conversion(converted, copied, arguments.json);
}

}  // namespace tensorlift::cli
