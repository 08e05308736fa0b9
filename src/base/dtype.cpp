#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/bytes.h"
#include "base/dtype_traits.h"

namespace tensorlift {
namespace {

constexpr auto kTraits = std::to_array<DTypeTraits>({
    {DType::float64, "float64", 8, 8, "DoubleStorage", "F64"},
    {DType::float32, "float32", 4, 4, "FloatStorage", "F32"},
    {DType::float16, "float16", 2, 2, "HalfStorage", "F16"},
    {DType::bfloat16, "bfloat16", 2, 2, "BFloat16Storage", "BF16"},
    {DType::float8_e4m3fn, "float8_e4m3fn", 1, 1, "", "F8_E4M3"},
    {DType::float8_e4m3fnuz, "float8_e4m3fnuz", 1, 1, "", "F8_E4M3FNUZ"},
    {DType::float8_e5m2, "float8_e5m2", 1, 1, "", "F8_E5M2"},
    {DType::float8_e5m2fnuz, "float8_e5m2fnuz", 1, 1, "", "F8_E5M2FNUZ"},
    {DType::float8_e5m3fnu, "float8_e5m3fnu", 1, 1, "", ""},
    {DType::float8_e8m0fnu, "float8_e8m0fnu", 1, 1, "", "F8_E8M0"},
    {DType::float4_e2m1fn_x2, "float4_e2m1fn_x2", 1, 1, "", "F4"},
    {DType::complex128, "complex128", 16, 8, "ComplexDoubleStorage", ""},
    {DType::complex64, "complex64", 8, 4, "ComplexFloatStorage", "C64"},
    {DType::complex32, "complex32", 4, 2, "", ""},
    {DType::bcomplex32, "bcomplex32", 4, 2, "", ""},
    {DType::int64, "int64", 8, 8, "LongStorage", "I64"},
    {DType::int32, "int32", 4, 4, "IntStorage", "I32"},
    {DType::int16, "int16", 2, 2, "ShortStorage", "I16"},
    {DType::int8, "int8", 1, 1, "CharStorage", "I8"},
    {DType::uint64, "uint64", 8, 8, "", "U64"},
    {DType::uint32, "uint32", 4, 4, "", "U32"},
    {DType::uint16, "uint16", 2, 2, "", "U16"},
    {DType::uint8, "uint8", 1, 1, "ByteStorage", "U8"},
    {DType::boolean, "bool", 1, 1, "BoolStorage", "BOOL"},
    {DType::qint32, "qint32", 4, 4, "QInt32Storage", ""},
    {DType::qint8, "qint8", 1, 1, "QInt8Storage", ""},
    {DType::quint8, "quint8", 1, 1, "QUInt8Storage", ""},
    {DType::quint4x2, "quint4x2", 1, 1, "QUInt4x2Storage", ""},
    {DType::quint2x4, "quint2x4", 1, 1, "QUInt2x4Storage", ""},
    {DType::bits16, "bits16", 2, 2, "", ""},
    {DType::bits8, "bits8", 1, 1, "", ""},
    {DType::bits4x2, "bits4x2", 1, 1, "", ""},
    {DType::bits2x4, "bits2x4", 1, 1, "", ""},
    {DType::bits1x8, "bits1x8", 1, 1, "", ""},
});
static_assert(std::ranges::is_sorted(kTraits, {}, &DTypeTraits::dtype) &&
              kTraits.size() == static_cast<std::size_t>(DType::bits1x8) + 1);

std::optional<DType> find(std::string_view DTypeTraits::* column, std::string_view value) {
  if (value.empty()) return std::nullopt;
  for (const DTypeTraits& row : kTraits) {
    if (row.*column == value) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace

std::span<const DTypeTraits> all_dtypes() {
  return kTraits;
}

std::string_view to_string(DType dtype) {
  return traits(dtype).name;
}

std::size_t element_bytes(DType dtype) {
  return traits(dtype).size_bytes;
}

std::optional<DType> parse_dtype(std::string_view name) {
  return find(&DTypeTraits::name, name);
}

std::optional<DType> dtype_of_storage_class(std::string_view name) {
  if (name == "UntypedStorage" || name == "_UntypedStorage") return DType::uint8;
  return find(&DTypeTraits::storage_class, name);
}

std::optional<DType> dtype_of_safetensors_code(std::string_view code) {
  return find(&DTypeTraits::safetensors_code, code);
}

std::uint64_t packed_bytes(DType dtype, std::uint64_t count) {
  if (dtype == DType::quint4x2) return round_up(count, 2) / 2;
  if (dtype == DType::quint2x4) return round_up(count, 4) / 4;
  return checked_multiply(count, element_bytes(dtype));
}

std::vector<std::string> cast_target_names() {
  std::vector<std::string> names;
  for (const DTypeTraits& row : kTraits) {
    if (is_cast_target(row.dtype)) names.emplace_back(row.name);
  }
  return names;
}

void check_cast_target(std::string_view dtype_name) {
  const std::optional<DType> dtype = parse_dtype(dtype_name);
  if (dtype && is_cast_target(*dtype)) return;
  const std::vector<std::string> names = cast_target_names();
  fail(ErrorKind::invalid_argument, "cannot cast to {}; dtype takes {} or {}",
       printable(dtype_name), fmt::join(names.begin(), names.end() - 1, ", "), names.back());
}

}  // namespace tensorlift
