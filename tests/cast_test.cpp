// Loads that change the dtype of floating tensors.
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "driver/control.h"
#include "support/checks.h"
#include "support/pickle_writer.h"

namespace tensorlift::test {
namespace {

template <class To, class From>
std::vector<To> cast_by_loading(const std::vector<From>& values, DType from, DType to) {
  const Checkpoint checkpoint = open_arrays({{"w", packed(values), from}}, Layout::safetensors);
  const std::string bytes = contents(checkpoint.load({.dtype = to}).at("w"));
  std::vector<To> results(bytes.size() / sizeof(To));
  std::memcpy(results.data(), bytes.data(), bytes.size());
  return results;
}

struct FloatLayout {
  DType dtype;
  int exponent_bits;
  int fraction_bits;

  unsigned infinity() const { return ((1U << exponent_bits) - 1) << fraction_bits; }

  unsigned sign() const { return 1U << (exponent_bits + fraction_bits); }

  // By IEEE 754's definition, but with the top exponent read like any other.
  double magnitude(unsigned bits) const {
    const int exponent = static_cast<int>(bits >> fraction_bits);
    const unsigned one = 1U << fraction_bits;
    const int bias = (1 << (exponent_bits - 1)) - 1;
    return std::ldexp((bits % one) + (exponent == 0 ? 0 : one),
                      std::max(exponent, 1) - bias - fraction_bits);
  }
};

constexpr FloatLayout kHalf{DType::float16, 5, 10};
constexpr FloatLayout kBrain{DType::bfloat16, 8, 7};

// `first_special` is the lowest pattern that is not a finite number.
template <class Bits>
void expect_exact_widening(const FloatLayout& from, unsigned first_special) {
  std::vector<Bits> patterns;
  for (unsigned bits = 0; bits < 2 * from.sign(); ++bits) {
    patterns.push_back(static_cast<Bits>(bits));
  }
  const auto results = cast_by_loading<float>(patterns, from.dtype, DType::float32);
  for (const Bits bits : patterns) {
    const unsigned low = bits % from.sign();
    const float result = results.at(bits);
    const double magnitude = low < first_special ? from.magnitude(low) : HUGE_VAL;
    const bool right = low >= first_special && low != from.infinity()
                           ? std::isnan(result)
                           : std::abs(result) == magnitude && std::signbit(result) == (bits != low);
    ASSERT_TRUE(right) << to_string(from.dtype) << " pattern " << +bits << " gave " << result;
  }
}

TEST(Cast, WidensEveryBitPatternExactly) {
  expect_exact_widening<std::uint16_t>(kHalf, kHalf.infinity());
  expect_exact_widening<std::uint16_t>(kBrain, kBrain.infinity());
  expect_exact_widening<std::uint8_t>({DType::float8_e5m2, 5, 2}, 0x7c);
  expect_exact_widening<std::uint8_t>({DType::float8_e4m3fn, 4, 3}, 0x7f);
}

TEST(Cast, NarrowsToTheNearestAndTiesToEven) {
  for (const FloatLayout& to : {kHalf, kBrain}) {
    std::vector<float> values;
    std::vector<unsigned> expected;
    for (unsigned bits = 0; bits < to.infinity(); ++bits) {
      const auto tie = static_cast<float>((to.magnitude(bits) + to.magnitude(bits + 1)) / 2);
      values.insert(values.end(), {-static_cast<float>(to.magnitude(bits)),
                                   std::nextafter(tie, 0.0F), tie, std::nextafter(tie, HUGE_VALF)});
      expected.insert(expected.end(), {bits + to.sign(), bits, bits + (bits % 2), bits + 1});
    }
    const auto results = cast_by_loading<std::uint16_t>(values, DType::float32, to.dtype);
    for (std::size_t i = 0; i < values.size(); ++i) {
      ASSERT_EQ(results.at(i), expected[i]) << values[i] << " to " << to_string(to.dtype);
    }
  }
}

TEST(Cast, NarrowingKeepsInfinityAndNan) {
  // Dropping the low bits of this NaN would leave infinity.
  const std::vector<float> values = {HUGE_VALF, -std::numeric_limits<float>::max(),
                                     std::bit_cast<float>(0x7f800001U)};
  for (const FloatLayout& to : {kHalf, kBrain}) {
    const auto results = cast_by_loading<std::uint16_t>(values, DType::float32, to.dtype);
    EXPECT_EQ(results.at(0), to.infinity());
    EXPECT_EQ(results.at(1), to.infinity() + to.sign());
    EXPECT_GT(results.at(2) % to.sign(), to.infinity());
  }
}

template <class T>
std::string ramp(std::size_t count) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = static_cast<T>(i) / 4;
  return packed(values);
}

TEST(Cast, GoesPieceByPieceWithinTheBudgetAndLeavesOtherDtypes) {
  // The odd bytes in front leave the floats misaligned in most layouts.
  const Arrays singles = {{"mask", "odd", DType::uint8},
                          {"large", ramp<float>(200'001)},
                          {"ids", noise(80), DType::int64},
                          {"roots", noise(80), DType::complex64},
                          {"small", ramp<float>(3)}};
  Arrays doubles = singles;
  doubles[1] = {"large", ramp<double>(200'001), DType::float64};
  doubles[4] = {"small", ramp<double>(3), DType::float64};
  for (const Layout layout : kLayouts) {
    const Checkpoint narrow = open_arrays(singles, layout);
    const Checkpoint wide = open_arrays(doubles, layout);
    for (const char* device : {"cpu", "cuda"}) {
      SCOPED_TRACE(testing::Message() << layout << " to " << device);
      substitute::reset();
      LoadOptions options = least_budget(device);
      options.dtype = DType::float64;
      const Weights widened = narrow.load(options);
      options.dtype = DType::float32;
      const Weights narrowed = wide.load(options);
      EXPECT_LE(substitute::report().peak_pinned_bytes, kMinHostBudget);
      EXPECT_TRUE(holds(widened, doubles));
      EXPECT_TRUE(holds(narrowed, singles));
    }
  }
}

TEST(Cast, KeepsSharingAndOffsets) {
  const std::string storage = pickled::storage("FloatStorage", "0", 6);
  const std::string views =
      pickled::list({pickled::tensor(storage, 0, {6}, {1}), pickled::tensor(storage, 1, {2}, {3})});
  const Weights weights =
      open_bytes(write_zip(torch_members(views, {ramp<float>(6)}))).load({.dtype = DType::float64});
  const Tensor& view = weights.at("1");
  EXPECT_EQ(view.buffer.handle, weights.at("0").buffer.handle);
  EXPECT_EQ(view.info.offset, 1U);
  EXPECT_EQ(view.info.size_bytes, 16U);
  EXPECT_TRUE(same_bytes(contents(view), ramp<double>(6)));
}

TEST(Cast, OnlyToAFloatingDtype) {
  EXPECT_ERROR(open_arrays(arrays_of({40})).load({.dtype = DType::int32}), invalid_argument,
               "int32");
}

}  // namespace
}  // namespace tensorlift::test
