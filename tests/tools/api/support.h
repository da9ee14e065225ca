#pragma once

#include "tools/api/ckpt.h"

namespace ckpt::testing {

template <class Call>
Error refusal(const Call& call) {
  try {
    call();
  } catch (const Exception& failure) {
    return failure.error();
  }
  throw std::logic_error("it was not refused");
}

inline bool says(const Error& error, std::string_view text) { return error.message.find(text) != std::string::npos; }

}  // namespace ckpt::testing
