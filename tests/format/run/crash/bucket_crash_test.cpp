// Kills, failed requests and second writers at every request of a run in a bucket, on a simulated store.
#include <future>
#include <iostream>
#include <list>

#include "format/run/head.h"
#include "format/run/leftovers.h"
#include "format/run/run_copy.h"
#include "format/run/run_folder.h"
#include "tests/format/run/plain_policy.h"
#include "tests/support/checkpoints.h"
#include "tests/support/simulated_store.h"

namespace ckpt::testing {
namespace {

const Path kRun = "s3://bucket/run";
const Work kOneThread{.threads = 1};
const Retention kPolicy{1, 4, 1, "loss"};
constexpr std::uint64_t kPartBytes = 3000;  // a step has two parts

// What a resume can go on from.
struct Save {
  std::optional<std::uint64_t> step;
  Digest root{};
  std::string log;
  Scores steps;  // that the run has had up to it
};

struct Promises {
  std::vector<Save> attempted{Save()};
  std::size_t acknowledged = 0;  // the last of those

  // Its place, if it is the acknowledged one or a later one.
  [[nodiscard]] std::optional<std::size_t> find(const Digest& root) const {
    for (std::size_t place = attempted.size(); place-- > acknowledged;) {
      if (attempted[place].root == root) return place;
    }
    return std::nullopt;
  }
};

std::shared_ptr<FileSystem> connect(SimulatedStore::Carry carry) {
  return object_files(std::make_shared<SimulatedStore>(std::move(carry), kPartBytes, 1));
}

std::shared_ptr<FileSystem> connect(Bucket& bucket) {
  return connect([&bucket](const StoreRequest& request) { return bucket.apply(request); });
}

// Like a patient program, it tries each action once more after a failure.
class Job {
 public:
  Job(std::shared_ptr<FileSystem> fs, Promises& promises) : fs_(std::move(fs)), promises_(promises) {}

  std::vector<Error> failures;
  Digest resumed{};

  Status start() {
    CKPT_TRY(twice([&] { return RunFolder::open(*fs_, kRun, {}).map([&](auto run) { run_ = std::move(run); }); }));
    return resume();
  }

  Status resume() {
    return twice([&]() -> Status {
      const Survey survey = CKPT_TRY(run_->survey(kOneThread));
      CKPT_TRY(run_->resume(survey, kPolicy, kOneThread));
      resumed = survey.chosen ? CKPT_TRY(survey.chosen->reader->root()) : Digest();
      const auto& all = promises_.attempted;
      const auto save = std::ranges::find(all.rbegin(), all.rend(), resumed, &Save::root);
      if (save == all.rend()) return fail(Code::BadData, "it resumes what was never saved");
      now_ = *save;
      return {};
    });
  }

  // A long line needs an object of its own. A second try is of another state.
  Status train_and_save(std::size_t padding = 0) {
    for (int count = 0; count < 2; ++count) {
      const std::uint64_t step = *(now_.step = now_.step.value_or(0) + 1);
      const std::string line =
          say(R"({{"step":{},"loss":{},"text":"{}"}})", step, (step + 3) % 5, std::string(padding, 'x'));
      now_.log += line + "\n";
      run_->log(line);
    }
    now_.steps[*now_.step] = (*now_.step + 3) % 5;
    return twice([&]() -> Status {
      static std::atomic<unsigned> states = 0;
      const Sample sample({.step = now_.step, .plan = {{"w", Role::trainable, DType::f32, {5}}}}, ++states);
      const std::unique_ptr<Source> source = sample.source();
      now_.root = CKPT_TRY(hash_checkpoint(*source, {}, kOneThread)).root;
      return promise(now_, [&] { return run_->commit(*source, kOneThread).map([](const Written&) {}); });
    });
  }

  Status roll_back(const Save& to) {
    Save target = to;
    target.steps = plainly_kept(kPolicy, now_.steps);
    target.steps.erase(target.steps.upper_bound(*to.step), target.steps.end());
    CKPT_TRY(
        twice([&] { return promise(target, [&] { return run_->rollback(*to.step, kOneThread).map([](auto) {}); }); }));
    return resume();
  }

  Status whole_script(std::size_t padding) {
    CKPT_TRY(start());
    CKPT_TRY(twice([&] { return run_->write_flags("{}"); }));
    CKPT_TRY(train_and_save(padding));
    const Save best = now_;
    CKPT_TRY(train_and_save());
    CKPT_TRY(train_and_save(padding));
    CKPT_TRY(roll_back(best));
    return train_and_save();
  }

 private:
  Status promise(const Save& save, const std::function<Status()>& act) {
    const std::size_t place = promises_.attempted.size();
    promises_.attempted.push_back(save);
    return act().map([&] { promises_.acknowledged = place; });
  }

  Status twice(const std::function<Status()>& act) {
    const Status first = act();
    if (first) return {};
    failures.push_back(first.error());
    return first.error().code == Code::Locked ? first : act();
  }

  std::shared_ptr<FileSystem> fs_;
  Promises& promises_;
  std::unique_ptr<RunFolder> run_;
  Save now_;
};

// For a reader, and then for the next writer.
void check(Bucket bucket, Promises promises) {
  const std::shared_ptr<FileSystem> fs = connect(bucket);
  const Listing listing = list_run(*fs, kRun).value_or(Listing());
  for (const StepNames& names : listing.steps) must(open_usable_step(*fs, kRun, names, whole_verifier({}, kOneThread)));
  const auto place = promises.find(listing.steps.empty() ? Digest() : listing.steps.back().listed->root);
  REQUIRE_MESSAGE(place, "the step that was last acknowledged, or a newer one, is the newest");
  const Save save = promises.attempted[*place];
  for (const auto& [step, score] : plainly_kept(kPolicy, save.steps)) {
    REQUIRE_MESSAGE(listing.find(step) != nullptr, "each step that the policy keeps is there");
  }
  Job next(fs, promises);
  must(next.start());
  REQUIRE(next.resumed == save.root);
  REQUIRE_MESSAGE((must(read_text(*fs, kRun / kLogName)) == save.log), "the log has each line up to the step, once");
  must(next.train_and_save());
  REQUIRE(next.failures.empty());
  REQUIRE_MESSAGE(!bucket.has_rewritten, "no object is ever rewritten");
  std::set<std::string> names = must(read_run_head(*fs, kRun)).value().names();
  names.insert(kRunHeadName);
  REQUIRE_MESSAGE(std::ranges::equal(must(fs->list(kRun)), names), "what is listed is there, and nothing else");
  REQUIRE_MESSAGE(bucket.uploads.empty(), "no upload is left");
}

TEST_CASE("a kill after any request breaks no promise, and neither does a second one") {
  std::size_t kills = 0;
  for (const std::size_t padding : {0, 70'000}) {
    using Moments = std::vector<std::pair<Bucket, Promises>>;
    const auto moments_of = [](Bucket bucket, Promises promises, const std::function<Status(Job&)>& script) {
      Moments moments;
      Job job(connect([&](const StoreRequest& request) {
                Result<StoreReply> reply = bucket.apply(request);
                if (request.kind != StoreRequest::Kind::get) moments.emplace_back(bucket, promises);
                return reply;
              }),
              promises);
      must(script(job));
      moments.emplace_back(bucket, promises);
      return Moments(moments);
    };
    for (const auto& [bucket, promises] : moments_of({}, {}, [&](Job& job) { return job.whole_script(padding); })) {
      check(bucket, promises);
      ++kills;
      if (padding != 0) continue;
      const auto go_on = [](Job& job) { return job.start().and_then([&] { return job.train_and_save(); }); };
      for (const auto& [later, promised] : moments_of(bucket, promises, go_on)) {
        check(later, promised);
        ++kills;
      }
    }
  }
  std::cout << kills << " kills\n";
}

struct Trouble {
  int first, times;
  int delay;  // in requests until it takes effect all the same: 0 is at once, and -1 never
};

// Returns whether the script came as far as the trouble.
bool suffer(const Trouble& trouble, std::size_t padding) {
  struct Late {
    int due;
    StoreRequest request;
    std::string body;
    std::vector<UploadedPart> parts;
  };
  Bucket bucket{.least_part_bytes = kPartBytes};
  Promises promises;
  std::list<Late> late;
  int number = -1;
  const auto deliver = [&] {
    for (; !late.empty() && late.front().due <= number; late.pop_front())
      std::ignore = bucket.apply(late.front().request);
  };
  const auto carry = [&](const StoreRequest& request) -> Result<StoreReply> {
    deliver();
    if (++number < trouble.first || number >= trouble.first + trouble.times) return bucket.apply(request);
    if (trouble.delay >= 0 && request.kind != StoreRequest::Kind::get) {
      Late& one = late.emplace_back(Late{number + trouble.delay, request});
      one.body.assign(reinterpret_cast<const char*>(request.body.data()), request.body.size());
      one.parts.assign(request.parts.begin(), request.parts.end());
      one.request.body = bytes_of(one.body);
      one.request.parts = one.parts;
    }
    return fail(Code::Interrupted, "the connection was reset.");
  };
  {
    Job job(connect(carry), promises);
    const Status done = job.whole_script(padding);
    for (const Error& error : job.failures) REQUIRE_MESSAGE(fault_of(error.code) == Fault::system, describe(error));
    REQUIRE_MESSAGE((trouble.times > 1 || job.failures.empty()), "one passing error fails nothing");
    if (trouble.times <= int{SimulatedStore::kAttempts}) must(done);
  }
  const bool reached = number >= trouble.first;
  number += 1000;
  deliver();
  // An upload that begins after its key has left the record is found only by a prefix.
  bucket.finds_uploads_by_prefix = trouble.delay > 0 || trouble.times > 1;
  check(bucket, promises);
  return reached;
}

TEST_CASE("no request that fails, before or after it takes effect or long before, breaks a promise") {
  int trials = 0;
  for (const int times : {1, int{SimulatedStore::kAttempts}, 1000}) {
    for (const int delay : {-1, 0, 2, 7}) {
      const std::size_t padding = times == SimulatedStore::kAttempts && delay == 0 ? 70'000 : 0;
      for (int first = 0;; ++first, ++trials) {
        INFO(say("request {} fails {} times, with the delay {}", first, times, delay));
        if (!suffer({first, times, delay}, padding)) break;
      }
    }
  }
  std::cout << trials << " trials of a failed request\n";
}

// The first writer pauses at one of its changes, and wakes at one of the second's. Returns whether each came so far.
std::pair<bool, bool> overlap(int pause_at, bool after_effect, int wake_at) {
  Bucket bucket;
  Promises first_promises;
  std::promise<void> paused, woken;
  int first_count = 0, second_count = 0;
  bool has_paused = false;
  const auto first_carry = [&](const StoreRequest& request) {
    if (request.kind == StoreRequest::Kind::get || first_count++ != pause_at) return bucket.apply(request);
    const Result<StoreReply> reply = after_effect ? bucket.apply(request) : StoreReply();
    has_paused = true;
    paused.set_value();
    woken.get_future().wait();
    return after_effect ? reply : bucket.apply(request);
  };
  std::future<Status> first = std::async(std::launch::async, [&] {
    Status done = Job(connect(first_carry), first_promises).whole_script(0);
    if (!has_paused) paused.set_value();
    return done;
  });
  paused.get_future().wait();
  Promises promises = first_promises;
  bool has_taken_over = false;
  const auto wake = [&] {
    woken.set_value();
    const Status done = first.get();
    // Its upload may have been aborted, but its next attempt tells it why.
    CHECK((done || done.error().code == Code::Locked));
  };
  Job second(connect([&](const StoreRequest& request) {
               if (has_taken_over && first.valid() && second_count++ == wake_at) wake();
               Result<StoreReply> reply = bucket.apply(request);
               has_taken_over |= reply && request.kind == StoreRequest::Kind::put;
               return reply;
             }),
             promises);
  const Status done = second.start().and_then([&] { return second.train_and_save(); });
  const bool has_woken = !first.valid();
  if (!has_woken) wake();
  must(done);
  REQUIRE_MESSAGE(first_promises.find(second.resumed),
                  "the second has gone on from all that the first was ever promised");
  check(bucket, promises);
  return {has_paused, has_woken};
}

TEST_CASE("a writer that wakes at any point after another has taken over breaks no promise") {
  int trials = 0;
  bool has_paused = true;
  for (int pause_at = 0; has_paused; ++pause_at) {
    for (const bool after_effect : {false, true}) {
      bool has_woken = pause_at > 1 || (pause_at == 1 && after_effect);  // before that it has no run to lose
      for (int wake_at = 0; has_woken; ++wake_at, ++trials) {
        INFO(say("it pauses at {}, {} the effect, and wakes at {}", pause_at, after_effect ? "after" : "before",
                 wake_at));
        std::tie(has_paused, has_woken) = overlap(pause_at, after_effect, wake_at);
      }
    }
  }
  std::cout << trials << " trials of two writers\n";
}

TEST_CASE("a prune at any request of a live writer costs that one nothing") {
  for (int at = 0, count = 1; at < count; ++at) {
    Bucket bucket;
    Promises promises;
    count = 0;
    const auto carry = [&](const StoreRequest& request) {
      if (count++ == at) {
        std::ignore = prune_run(*connect(bucket), kRun,
                                {[](const Retention& own) { return own; }, whole_verifier({}, kOneThread)});
      }
      return bucket.apply(request);
    };
    Job job(connect(carry), promises);
    must(job.whole_script(0));
    REQUIRE(job.failures.empty());
    check(bucket, promises);
  }
}

TEST_CASE("a copy that is killed after any request is a run, and the next copy completes it") {
  const Path original = "s3://bucket/original";
  const auto copy = [&](FileSystem& fs) -> Status {
    const std::unique_ptr<StepStore> store = CKPT_TRY(StepStore::open(fs, kRun));
    CKPT_TRY(store->recover());
    RunCopy job(fs, original, *store, kOneThread);
    const RunCopy::Plan plan = CKPT_TRY(job.plan());
    CKPT_TRY(job.copy_texts());
    for (const Marker& step : plan.missing) CKPT_TRY(job.copy_step(step.step));
    return {};
  };
  Bucket made, bucket;
  Promises promises;
  must(Job(connect(made), promises).whole_script(70'000));
  for (const auto& [key, object] : made.objects) bucket.objects[original / Path(key).filename()] = object;
  std::vector<Bucket> moments;
  must(copy(*connect([&](const StoreRequest& request) {
    Result<StoreReply> reply = bucket.apply(request);
    if (request.kind != StoreRequest::Kind::get) moments.push_back(bucket);
    return reply;
  })));
  for (Bucket& moment : moments) {
    const std::shared_ptr<FileSystem> fs = connect(moment);
    must(survey_run(*fs, kRun, whole_verifier({}, kOneThread)).or_else([](const Error& error) -> Result<Survey> {
      return error.code == Code::NotFound ? Result<Survey>(Survey()) : Failure(error);
    }));
    must(copy(*fs));
    check(moment, promises);
  }
}

}  // namespace
}  // namespace ckpt::testing
