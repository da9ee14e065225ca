// A value or an Error, and the means to make and pass on the latter.
#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <tl/expected.hpp>
#include <type_traits>
#include <utility>

#include "format/base/error.h"
#include "format/base/text.h"

namespace ckpt {

template <class T>
using Result = tl::expected<T, Error>;
using Status = Result<void>;
using Failure = tl::unexpected<Error>;

namespace detail {

template <class T>
auto as_text(const T& argument) {
  if constexpr (std::is_convertible_v<const T&, std::string_view>) {
    return printable(argument);
  } else {
    return argument;
  }
}

// Checked against the arguments when it is compiled.
template <class... Args>
using Pattern = fmt::format_string<decltype(as_text(std::declval<const Args&>()))...>;

template <class T>
T unwrap(Result<T>&& result) {
  if constexpr (!std::is_void_v<T>) return std::move(*result);
}

}  // namespace detail

// Formats a message for a person. Every string argument goes through printable(), so a name cannot forge a line.
template <class... Args>
[[nodiscard]] std::string say(detail::Pattern<Args...> pattern, const Args&... args) {
  return fmt::format(pattern, detail::as_text(args)...);
}

template <class... Args>
[[nodiscard]] Failure fail(Code code, detail::Pattern<Args...> pattern, const Args&... args) {
  return Failure(Error{.code = code, .message = say<Args...>(pattern, args...)});
}

// The same failure, about `path` unless it already names a file.
[[nodiscard]] inline Failure at(std::string_view path, Failure failure) {
  if (failure.value().path.empty()) failure.value().path = path;
  return failure;
}

template <class T>
[[nodiscard]] Result<T> at(std::string_view path, Result<T> result) {
  if (!result) return at(path, Failure(std::move(result.error())));
  return result;
}

// The same failure, about the storage `name`.
[[nodiscard]] inline Failure about(std::string_view name, Failure failure) {
  failure.value().name = name;
  return failure;
}

}  // namespace ckpt

// The value of a Result, or else return its Error from the enclosing function. Do not nest it, and do not use it
// inside a braced initialiser, where g++ does not destroy the members already made.
#define CKPT_TRY(...)                                                       \
  __extension__({                                                           \
    auto ckpt_tried = (__VA_ARGS__);                                        \
    if (!ckpt_tried) return ::ckpt::Failure(std::move(ckpt_tried.error())); \
    ::ckpt::detail::unwrap(std::move(ckpt_tried));                          \
  })
