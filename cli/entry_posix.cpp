#include "main.h"

int main(int argc, char** argv) {
  return tensorlift::cli::run({argv + 1, argv + argc});
}
