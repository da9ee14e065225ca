// Where the library meets the program: its exceptions, its warnings and its ranks.
#pragma once

#include <cstdio>

#include "format/run/ranks.h"
#include "tools/api/ckpt.h"

namespace ckpt {

template <class T>
T or_throw(Result<T> result) {
  if (!result) throw Exception(std::move(result.error()));
  return detail::unwrap(std::move(result));
}

// Calls one of the program's functions. An exception must not unwind one rank alone, so it becomes a failure.
template <class Call>
[[nodiscard]] Status guarded(std::string_view what, const Call& call) {
  try {
    call();
    return {};
  } catch (const std::exception& thrown) {
    return fail(Code::IoError, "{} has failed: {}", what, thrown.what());
  } catch (...) {
    return fail(Code::IoError, "{} has failed.", what);
  }
}

inline void print_warning(const std::string& message) { std::fputs(("ckpt: " + message + '\n').c_str(), stderr); }

// The call goes on if the listener throws: it runs on one rank alone, and perhaps in a destructor.
inline void warn(const OnWarning& on_warning, const std::string& message) {
  if (!on_warning) return print_warning(message);
  if (const Status heard = guarded("on_warning", [&] { on_warning(message); }); !heard) {
    print_warning(message + ' ' + heard.error().message);
  }
}

[[nodiscard]] inline Failure ranks_differ_in(std::string_view what) {
  return fail(Code::BadUsage, "the ranks differ in {}.", what);
}

class CallerRanks final : public Ranks {
 public:
  // Throws BadUsage for a communicator that cannot work.
  explicit CallerRanks(const Communicator& communicator, int channel = 0)
      : communicator_(communicator),
        channel_(channel),
        background_(channel == 0 ? std::make_unique<CallerRanks>(communicator, 1) : nullptr) {
    if (rank() < size() && (size() == 1 || communicator.exchange)) return;
    throw Exception(
        fail(Code::BadUsage, "a Communicator needs a rank below its size and, for several ranks, its exchange.")
            .value());
  }

  [[nodiscard]] unsigned rank() const override { return communicator_.rank; }
  [[nodiscard]] unsigned size() const override { return communicator_.size; }
  [[nodiscard]] Ranks& background() override { return background_ ? *background_ : *this; }

 private:
  Status transfer(std::span<const Message> sends, std::span<const Message> receives) override {
    if (sends.empty() && receives.empty()) return {};
    const auto theirs = [](std::span<const Message> ours) {
      std::vector<Communicator::Message> messages;
      for (const Message& message : ours) messages.push_back({message.peer, message.bytes});
      return messages;
    };
    return guarded("the exchange between the ranks",
                   [&] { communicator_.exchange(channel_, theirs(sends), theirs(receives)); });
  }

  Communicator communicator_;
  int channel_;
  std::unique_ptr<CallerRanks> background_;
};

}  // namespace ckpt
