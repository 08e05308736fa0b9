// `main` would get its arguments in the ANSI code page, which lacks most characters.
#include "main.h"
#include "platform/windows/win32.h"

int wmain(int argc, wchar_t** argv) {
  std::vector<std::string> words;
  for (int i = 1; i < argc; ++i) words.push_back(tensorlift::to_utf8(argv[i]));
  return tensorlift::cli::run(std::move(words));
}
