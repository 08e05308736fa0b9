// The command-line tool, run against the substitute driver.
#include <algorithm>
#include <fstream>
#include <iterator>

#include "support/checks.h"
#include "support/process.h"

namespace tensorlift::test {
namespace {

struct Outcome {
  int status;
  std::string out;
  std::string errors;
};

class Cli : public testing::Test {
 protected:
  Outcome run(const std::string& arguments, const std::string& variable = "") const {
    return {run_cli(folder.path(), arguments, variable), read("out"), read("errors")};
  }

  std::string read(const char* name) const {
    std::ifstream file(folder.path() / name);
    return {std::istreambuf_iterator<char>(file), {}};
  }

  // Returns the JSON without its white space.
  std::string json_of(const std::string& arguments) const {
    Outcome outcome = run(arguments + " --json");
    EXPECT_EQ(outcome.status, 0);
    EXPECT_EQ(outcome.errors, "");
    std::erase_if(outcome.out, [](char c) { return c == ' ' || c == '\n'; });
    return outcome.out;
  }

  static void expect_failure(const Outcome& outcome, const Strings& words) {
    EXPECT_EQ(outcome.status, 1);
    EXPECT_EQ(outcome.out, "");
    EXPECT_EQ(std::ranges::count(outcome.errors, '\n'), 1) << outcome.errors;
    EXPECT_TRUE(mentions(outcome.errors, words));
  }

  TempFolder folder;
  Arrays arrays = {{"small", noise(40), DType::float32, "cuda:7"}, {"large", noise(1'000'000)}};
  std::string path = folder.write(kFileName, write_checkpoint(arrays));
};

TEST_F(Cli, ListsTheGpus) {
  EXPECT_TRUE(mentions(json_of("devices"), {R"("name":"cuda:1")", "SubstituteGPU1"}));
}

TEST_F(Cli, LoadsOntoAGpu) {
  EXPECT_TRUE(mentions(json_of("load model.pt --device cuda --host-budget 256KiB"),
                       {R"("devices":["cuda:0"])", R"("tensors":2,)", R"("bytes":1000040,)",
                        R"("verified_bytes":1000040,)"}));
  EXPECT_TRUE(mentions(run("load model.pt --device cuda:1").out, {"cuda:1"}));
}

TEST_F(Cli, MapsAndSelects) {
  EXPECT_TRUE(mentions(json_of("load model.pt --map cuda:7=cuda:1 --key small --no-verify"),
                       {R"("devices":["cuda:1"])", R"("bytes":40,)", R"("verified_bytes":0,)"}));
}

TEST_F(Cli, TakesAndPrintsNamesBeyondAscii) {
  const std::string name = "\u6a21\u578b\U0001f680.safetensors";
  EXPECT_TRUE(mentions(run("convert model.pt " + name).out, {name}));
  EXPECT_TRUE(mentions(json_of("inspect " + name), {R"(\u6a21\u578b\ud83d\ude80.safetensors)"}));
  expect_failure(run("verify no" + name), {"no" + name});
}

TEST_F(Cli, TakesALeadingSlashAsAPath) {
  expect_failure(run("verify /absent/model.pt"), {"/absent/model.pt", "cannot open"});
}

TEST_F(Cli, RefusesAnAbsentGpu) {
  expect_failure(run("load model.pt"), {kFileName, "cuda:7", "cuda:1"});
}

TEST_F(Cli, ReportsAFullGpuThatACastWouldFit) {
  const std::string cap = "SUBSTITUTE_CUDA_MEMORY_BYTES=600000";
  expect_failure(run("load model.pt --device cuda", cap), {kFileName, "large", "out of memory"});
  EXPECT_EQ(run("load model.pt --device cuda --dtype float16", cap).status, 0);
}

TEST_F(Cli, ReportsADriverThatFailsToStart) {
  const std::string broken = "SUBSTITUTE_CUDA_FAIL_CALL=1";
  expect_failure(run("load model.pt --device cuda", broken), {kFileName, "CUDA_ERROR_UNKNOWN"});
  EXPECT_TRUE(mentions(run("devices", broken).out, {"cpu", "CUDA_ERROR_UNKNOWN"}));
  EXPECT_EQ(run("load model.pt --device cpu", broken).status, 0);
}

TEST_F(Cli, ReportsAFailedChecksum) {
  std::string bytes = write_checkpoint(arrays);
  bytes.at(bytes.size() / 2) ^= 1;
  folder.write(kFileName, bytes);
  expect_failure(run("load model.pt --device cuda"), {kFileName, "large", "CRC"});
  expect_failure(run("verify model.pt"), {kFileName, "large", "CRC"});
}

}  // namespace
}  // namespace tensorlift::test
