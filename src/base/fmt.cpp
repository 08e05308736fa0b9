// fmt's functions, compiled once. Used as headers alone, it compiles them in every file; and as a
// shared library, it would be one more that users must have.
#include <fmt/format-inl.h>

// Those of its templates that its headers leave to the library.
// clang-format off
FMT_BEGIN_NAMESPACE
namespace detail {
template auto thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template auto decimal_point_impl<char>(locale_ref) -> char;
template auto dragonbox::to_decimal<float>(float) noexcept -> dragonbox::decimal_fp<float>;
template auto dragonbox::to_decimal<double>(double) noexcept -> dragonbox::decimal_fp<double>;
}  // namespace detail
FMT_END_NAMESPACE
