// Assertions about loads and their errors.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/fixtures.h"
#include "support/sources.h"
#include "tensorlift/tensorlift.h"

namespace tensorlift::test {

using Strings = std::vector<std::string>;

// Options that make small fixtures take many pieces.
LoadOptions least_budget(const std::string& device);

// Options with just the budget for that many readers. A load uses them if it has a MiB for each.
LoadOptions on_threads(const std::string& device, unsigned threads);

std::string contents(Device& device, const Buffer& buffer);

// The tensor's whole storage.
std::string contents(const Tensor& tensor);

Strings names_of(const Weights& weights);

// Each tensor's device, in order.
Strings devices_of(const Weights& weights);

testing::AssertionResult same_bytes(const std::string& found, const std::string& expected);

// Whether `weights` are exactly `arrays`, in order.
testing::AssertionResult holds(const Weights& weights, const Arrays& arrays);

std::optional<Error> error_of(const std::function<void()>& action);

testing::AssertionResult mentions(const std::string& text, const Strings& words);

// Whether this is an error of that kind whose message is one line, with all of `words` in it.
testing::AssertionResult is_error(const std::optional<Error>& error, ErrorKind kind,
                                  const Strings& words = {});

testing::AssertionResult names_a_tensor(const Error& error, const Arrays& arrays);

}  // namespace tensorlift::test

// Takes a statement, an ErrorKind's name, and any words that the message must have.
#define EXPECT_ERROR(statement, kind, ...)                                                   \
  EXPECT_TRUE(::tensorlift::test::is_error(::tensorlift::test::error_of([&] { statement; }), \
                                           ::tensorlift::ErrorKind::kind, {__VA_ARGS__}))
