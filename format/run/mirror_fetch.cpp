// The half of Mirror that brings steps back from it.
#include <algorithm>

#include "format/run/head_writer.h"
#include "format/run/mirror.h"

namespace ckpt {
namespace {

// A run that has steps of its own waits no longer for the mirror's first answer.
Status ask_briefly(const std::function<Status()>& ask, const Work& work) {
  constexpr std::chrono::seconds kPatience(10);
  const auto end = std::chrono::steady_clock::now() + kPatience;
  const Interruptible scope([&]() -> Status {
    if (work.poll) CKPT_TRY(work.poll());
    if (std::chrono::steady_clock::now() < end) return {};
    return fail(Code::IoError, "the mirror has not answered within {} s.", kPatience.count());
  });
  return ask();
}

}  // namespace

// The newest healthy step that is wanted and is intact.
Result<bool> Mirror::fetch_first(RunCopy& copy, const std::function<bool(std::uint64_t)>& wanted, bool with_texts) {
  for (const StepNames& names : copy.offered()) {
    if (!wanted(names.step) || !fetched_.insert(names.step).second) continue;
    const Result<Marker> marker = read_marker(*fs_, path_, names);
    if (marker && !marker->healthy) continue;
    if (std::exchange(with_texts, false)) {
      CKPT_TRY(copy.set_aside_other_branch());
      CKPT_TRY(copy.copy_texts());
    }
    const Result<std::optional<StepNames>> copied = copy.copy_step(names.step);
    if (!copied && fault_of(copied.error().code) != Fault::rejected) return Failure(copied.error());
    if (!copied) {
      tell({"skipped", names.step, say("Skipped step {} of the mirror: ", names.step) + describe(copied.error()),
            copied.error().code});
      const std::lock_guard lock(mutex_);
      spoiled_.insert(names.step);
    } else if (!*copied) {
      return at(path_.native(),
                fail(Code::Locked, "another job is writing to this mirror, and has just pruned step {}.", names.step));
    } else {
      tell({"fetched", names.step, say("Fetched step {} from the mirror.", names.step)});
      return true;
    }
  }
  return false;
}

// Without them the run would take a worse step for its best.
Status Mirror::fetch_best(RunCopy& copy) {
  Listing valid{.steps = copy.offered()};
  std::ranges::reverse(valid.steps);
  if (valid.steps.empty() || read_marker(*fs_, path_, valid.steps.back()).value_or(Marker()).retention.keep_best == 0)
    return {};
  StepIndex index(*fs_, path_);
  CKPT_TRY(index.load(valid));
  for (const std::size_t place : rank_steps(index.policy(), index.records(), index.policy().keep_best)) {
    const auto is_it = [&](std::uint64_t step) {
      return step == valid.steps[place].step && copy.destination().find(step) == nullptr;
    };
    CKPT_TRY(fetch_first(copy, is_it, false));
  }
  return {};
}

Status Mirror::fetch_at_start(const Work& work, bool has_steps) {
  RunCopy copy(*fs_, path_, run_, work);
  const auto look = [&]() -> Status {
    CKPT_TRY(check_same_run(run_.files(), run_.path(), *fs_, path_));
    CKPT_TRY(run_.recover());
    if (const std::optional<std::uint64_t> step = CKPT_TRY(copy.look())) {
      tell({"rolled_back", *step,
            say("The mirror was rolled back to step {}, so the run's later steps are set aside.", *step)});
    }
    return {};
  };
  CKPT_TRY(has_steps ? ask_briefly(look, work) : look());
  is_readable_ = true;
  const std::vector<StepNames>& own = copy.destination().steps;
  if (own.empty() && copy.offered().empty() && is_url(path_)) CKPT_TRY(check_head_is_not_lost(*fs_, path_));
  const auto newest = own.empty() ? std::nullopt : std::optional(own.back().step);
  const auto is_newer = [&](std::uint64_t step) { return step > newest; };
  if (!CKPT_TRY(fetch_first(copy, is_newer, true)) && own.empty() && !copy.offered().empty()) {
    return at(path_.native(), fail(Code::NoUsableStep, "the mirror has steps, but none is usable."));
  }
  return fetch_best(copy);
}

Status Mirror::fetch_newest(const Work& work) {
  const auto has_steps = [&] { return !list_run(run_.files(), run_.path()).value_or(Listing()).steps.empty(); };
  Status fetched = fetch_at_start(work, has_steps());
  if (fetched) return {};
  const Code code = fetched.error().code;
  if (code == Code::Cancelled || code == Code::AlreadyExists) return fetched;
  if (!has_steps()) {
    fetched.error().message += " The run has no step of its own, and must not begin anew if the mirror has one.";
    return fetched;
  }
  is_readable_ = false;
  tell({"mirror_failed", 0,
        "The mirror cannot be read, so the run goes on from its own steps: " + describe(fetched.error()), code});
  return {};
}

bool Mirror::fetch_if_reachable(const std::function<bool(std::uint64_t)>& wanted, const Work& work) {
  if (!is_readable_) return false;
  RunCopy copy(*fs_, path_, run_, work);
  const Result<bool> fetched = ask_briefly([&] { return copy.look().map([](auto) {}); }, work).and_then([&] {
    return fetch_first(copy, wanted, false);
  });
  if (!fetched)
    tell({"mirror_failed", 0, "No step could be fetched from the mirror: " + describe(fetched.error()),
          fetched.error().code});
  return fetched == true;
}

bool Mirror::fetch(std::uint64_t step, const Work& work) {
  if (list_run(run_.files(), run_.path()).value_or(Listing()).find(step) != nullptr) return false;
  fetched_.erase(step);
  return fetch_if_reachable([step](std::uint64_t offered) { return offered == step; }, work);
}

bool Mirror::fetch_after(std::optional<std::uint64_t> usable, const Work& work) {
  return fetch_if_reachable([usable](std::uint64_t offered) { return offered > usable; }, work);
}

}  // namespace ckpt
