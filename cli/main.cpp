// The command line: its grammar, and the one place where errors become an exit status.
#include "main.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <sstream>

#include "base/dtype_traits.h"
#include "base/fail.h"
#include "base/text.h"
#include "commands.h"
#include "output.h"
#include "tensorlift/tensorlift.h"

namespace tensorlift::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

bool is_for_python(std::string_view first) {
  const std::string_view option = first.substr(0, first.find('='));
  return first.ends_with(".py") || option == "-m" || option == "--device" || option == "--report" ||
         option == "--device-budget" || option == "--cache-budget";
}

}  // namespace

int dispatch(std::vector<std::string> words, const OpenUrl& open_url) {
  if (!words.empty() && is_for_python(words[0])) {
    print_error(
        "tensorlift: this command works on checkpoints, as --help shows; to run a Python "
        "program, give these arguments to `python -m tensorlift`");
    return kUsageError;
  }
  CLI::App app("Puts PyTorch checkpoints straight onto a device.", "tensorlift");
  app.set_version_flag("--version", std::string(version()));
  app.allow_windows_style_options(false);  // A leading slash starts a path.
  app.require_subcommand(1);
  Arguments arguments;
  arguments.open_url = open_url;
  int status = 0;
  const auto add = [&](const char* name, const char* help, void (*command)(const Arguments&)) {
    CLI::App* sub = app.add_subcommand(name, help);
    sub->add_flag("--json", arguments.json, "Print the report as JSON");
    sub->callback([&arguments, command] { command(arguments); });
    return sub;
  };
  const auto with_file = [&](CLI::App* sub) {
    sub->add_option("FILE", arguments.file, "A checkpoint, a shard index or a folder")->required();
    sub->add_option("--variant", arguments.variant, "In a folder, take this variant, such as fp16");
    sub->add_flag("--packed", arguments.packed, "Take a GGUF file's blocks as they are, as bytes");
    return sub;
  };

  with_file(add("inspect", "List the tensors, values and globals, reading no tensor data", inspect))
      ->add_option("--key", arguments.keys, "List only this name, and what lies below it")
      ->allow_extra_args(false);
  CLI::App* loading = with_file(add("load", "Load onto a device, and report how it went", load));
  loading->add_option("--device", arguments.device,
                      "cpu, cuda, vulkan, d3d12, dml or meta, with an optional :N; by default, "
                      "where each tensor was saved from");
  loading->add_option("--map", arguments.map, "FROM=TO, such as cuda:1=cpu; wins over --device")
      ->allow_extra_args(false);
  loading->add_option("--key", arguments.keys, "Load only this name, and what lies below it")
      ->allow_extra_args(false);
  loading->add_flag("--compare", arguments.compare,
                    "Read the device's bytes back, and compare them with the file");
  with_file(add("verify", "Read every tensor and check its checksum", verify))
      ->add_flag("--finite", arguments.finite, "Also name the tensors that hold NaN or infinity");
  CLI::App* comparing = with_file(add("diff", "Compare the tensors of two checkpoints", diff));
  comparing->add_option("OTHER", arguments.other, "The second checkpoint")->required();
  comparing->add_flag("--no-verify", arguments.no_verify, "Skip the checksums");
  CLI::App* converting =
      with_file(add("convert", "Rewrite as safetensors, or in torch's format", convert));
  converting
      ->add_option("OUT", arguments.output, "The file to write, or a folder that ends in a slash")
      ->required();
  converting->add_option("--format", arguments.format, "By default, what OUT's name asks for")
      ->check(CLI::IsMember({"safetensors", "torch"}));
  converting->add_option("--drop", arguments.drop, "Leave out this name, and what lies below it")
      ->allow_extra_args(false);
  converting->add_option("--key", arguments.key,
                         "Take what lies below this name, without the prefix");
  converting->add_option("--max-shard-size", arguments.max_shard_size,
                         "Split into shards, such as 5GB");
  for (CLI::App* sub : {loading, converting}) {
    sub->add_option("--dtype", arguments.dtype, "Cast floating tensors")
        ->check(CLI::IsMember(cast_target_names()));
    sub->add_option("--host-budget", arguments.host_budget, "RAM for staging (default 64MiB)");
    sub->add_flag("--no-verify", arguments.no_verify, "Skip the checksums");
  }
  add("devices", "List the devices, and say why a back end is unavailable", devices);

  try {
    std::ranges::reverse(words);  // As CLI11 takes them.
    app.parse(words);
  } catch (const Finding&) {
    status = kFailure;
  } catch (const CLI::ParseError& error) {
    std::ostringstream complaint;
    if (app.exit(error, std::cout, complaint) == 0) return 0;
    std::string_view lines = complaint.view();
    while (!lines.empty()) print_error(printable_path(take_until(lines, '\n')));
    return kUsageError;
  }
  if (std::fflush(stdout) != 0) fail_system(errno, "cannot write the report");
  return status;
}

int run(std::vector<std::string> words) {
  try {
    return dispatch(std::move(words), {});
  } catch (const std::exception& error) {
    print_error(std::string("tensorlift: ") + error.what());
    return kFailure;
  }
}

}  // namespace tensorlift::cli
