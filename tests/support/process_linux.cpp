#include <sys/wait.h>

#include <cstdlib>

#include "support/process.h"

namespace tensorlift::test {

int run_cli(const std::filesystem::path& folder, const std::string& arguments,
            const std::string& variable) {
  const std::string command = "cd '" + folder.string() + "' && " + variable +
                              " LD_LIBRARY_PATH='" TENSORLIFT_DRIVER_FOLDER
                              "':$LD_LIBRARY_PATH '" TENSORLIFT_CLI "' " +
                              arguments + " >out 2>errors";
  // NOLINTNEXTLINE(concurrency-mt-unsafe,bugprone-command-processor): one thread, our own text.
  const int status = std::system(command.c_str());
  return WEXITSTATUS(status);
}

}  // namespace tensorlift::test
