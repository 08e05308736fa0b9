#include <optional>

#include "base/text.h"
#include "support/process.h"
#include "support/variable.h"

namespace tensorlift::test {

int run_cli(const std::filesystem::path& folder, const std::string& arguments,
            const std::string& variable) {
  std::string_view value = variable;
  const std::string_view name = take_until(value, '=');
  std::optional<Variable> assigned;
  if (!name.empty()) assigned.emplace(name, value);

  SECURITY_ATTRIBUTES inherited{sizeof inherited, nullptr, TRUE};
  const auto create = [&](const char* file) {
    return Handle(CreateFileW((folder / file).c_str(), GENERIC_WRITE, kShareAll, &inherited,
                              CREATE_ALWAYS, 0, nullptr));
  };
  const Handle out = create("out");
  const Handle errors = create("errors");
  STARTUPINFOW start{};
  start.cb = sizeof start;
  start.dwFlags = STARTF_USESTDHANDLES;
  start.hStdOutput = out.get();
  start.hStdError = errors.get();
  // The build puts a copy of the tool beside the substitute, which is where it looks first.
  std::wstring command = to_wide("\"" TENSORLIFT_DRIVER_FOLDER "/tensorlift.exe\" " + arguments);
  PROCESS_INFORMATION child{};
  check_windows(CreateProcessW(nullptr, command.data(), nullptr, nullptr, TRUE, 0, nullptr,
                               folder.c_str(), &start, &child) != 0,
                "cannot start the tool");
  const Handle process(child.hProcess);
  const Handle thread(child.hThread);
  WaitForSingleObject(process.get(), INFINITE);
  DWORD status = 0;
  GetExitCodeProcess(process.get(), &status);
  return static_cast<int>(status);
}

}  // namespace tensorlift::test
