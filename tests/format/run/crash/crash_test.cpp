// Kills, power cuts and failed calls at every operation of a run folder, on a simulated disk. CKPT_CRASH_SEED gives
// another sample of what the power cuts leave.
#include <cstdlib>
#include <iostream>
#include <unordered_set>

#include "tests/format/run/crash/crash_scenarios.h"

namespace ckpt::testing {
namespace {

std::uint64_t seed() {
  const char* text = std::getenv("CKPT_CRASH_SEED");
  return parse_count(text != nullptr ? text : "").value_or(1);
}

// The events and the insides of temporaries are left out, so that what no reader looks at makes no state distinct.
std::size_t state_hash(const Disk& disk) {
  std::string text;
  for (const auto& [path, bytes] : disk.contents()) {
    if (path.ends_with(kEventsName)) continue;
    const bool temporary = path.ends_with(".tmp");
    text += temporary ? without_numbers(path) : path + std::to_string(std::hash<std::string_view>()(bytes));
  }
  return std::hash<std::string>()(text);
}

std::size_t promises_hash(const Promises& promises) {
  std::string text =
      say("{} {} {} {}", promises.policy.keep + 10 * promises.policy.keep_best + 100 * promises.policy.keep_every,
          promises.spoiled, promises.log_settled, promises.kept.size());
  for (const Save& save : promises.resumable) text += digest_text(save.root);
  for (const std::string& flags : promises.flags) text += flags + "\n";
  return std::hash<std::string>()(text);
}

std::string listing_of(const Disk& disk) {
  std::string text;
  for (const auto& [path, bytes] : disk.contents()) text += say("\n  {} ({} bytes)", path, bytes.size());
  return text;
}

// What holds before any writer has come back.
void check_as_reader(const World& world) {
  SimulatedFileSystem fs(world.disk);
  if (const Result<Listing> listing = list_run(fs, kRun); listing && !world.promises.spoiled) {
    for (const StepNames& names : listing->steps) {
      if (names.markers.empty() || listing->rolled_back(names.step)) continue;
      require(open_usable_step(fs, kRun, names, whole_verifier({}, kOneThread)).has_value(),
              "a marker is never without its data");
    }
  }
  if (world.promises.log_settled) {
    require(world.disk.contents()[kRun / kLogName] == world.promises.resumable.front().log,
            "a log that was cut stays so");
  }
  Result<Survey> latest = find_latest(fs, kRun, whole_verifier({}, kOneThread));
  require(!latest || world.promises.resumable.size() > 1 || latest->chosen->marker,
          "an acknowledged step has its marker");
  require(world.promises.find(latest ? std::move(latest->chosen) : std::nullopt) != nullptr,
          "a reader finds the step that was last acknowledged, or a newer one");
}

// Runs the script to its end, or to an action that fails twice. Gives the world before each change, and at the end.
std::vector<World> play(Process& process, const Script& script) {
  std::ignore = script(process);
  process.moments.push_back(process.world());
  return std::move(process.moments);
}

class Explorer {
 public:
  explicit Explorer(std::string skipped_sync = "") : skipped_sync_(std::move(skipped_sync)) {}

  std::unordered_set<std::size_t> states;
  Dice dice{seed()};

  // Cuts the power after each operation.
  void crash(const Scenario& scenario, int cuts) {
    for (const World& moment : moments(scenario.start, scenario.script, scenario.trouble)) cut_power(moment, cuts);
  }

  // After each operation, kills the process, or cuts the power; then cuts the power after each operation of the next.
  void crash_twice(const Scenario& scenario, int cuts, bool kill) {
    for (World& moment : moments(scenario.start, scenario.script, scenario.trouble)) {
      if (!kill) moment.disk = moment.disk.after_power_cut(dice);
      for (const World& later : moments(moment, scenario.restart, {})) cut_power(later, cuts);
    }
  }

  // Processes that act at random, each going on from a crash of the one before.
  void wander(std::uint64_t keep) {
    const Retention policy{keep, dice.percent(50) ? 3U : 0U, dice.below(3), "loss", dice.percent(50)};
    World world{.promises = {.policy = policy}, .states = static_cast<unsigned>(dice.below(1000))};
    for (int life = 0; life < 4; ++life) {
      std::vector<World> all = moments(world, [&](Process& process) { return act_at_random(process, dice); }, {});
      for (const World& moment : all) cut_power(moment, 2);
      world = std::move(all[dice.below(all.size())]);
      if (dice.percent(50)) world.disk = world.disk.after_power_cut(dice);
    }
  }

  void cut_power(const World& world, int cuts) {
    if (!skipped_sync_.empty() && !world.troubled) return;
    for (int cut = 0; cut < cuts; ++cut) {
      Disk disk = world.disk.after_power_cut(dice);
      const std::size_t state = state_hash(disk);
      states.insert(state);
      if (checked_.insert(state ^ promises_hash(world.promises)).second) {
        check({std::move(disk), world.promises, world.states});
      }
    }
  }

  static void check(const World& world) {
    try {
      check_as_reader(world);
      Process next(world);
      next.remembers = false;
      must(go_on(next));
    } catch (Broken& broken) {
      broken.promise += listing_of(world.disk);
      throw;
    }
  }

 private:
  std::vector<World> moments(const World& start, const Script& script, const Trouble& trouble) {
    Process process(start, trouble, skipped_sync_);
    return play(process, script);
  }

  std::string skipped_sync_;
  std::unordered_set<std::size_t> checked_;
};

// The promise that is broken, or nothing.
std::string broken_by(const std::function<void()>& trial) {
  try {
    trial();
    return "";
  } catch (const Broken& broken) {
    return broken.promise;
  }
}

TEST_CASE("no power cut, alone or after another crash, breaks a promise") {
  Explorer explorer;
  for (const Scenario& scenario : all_scenarios()) {
    INFO(scenario.name);
    CHECK(broken_by([&] { explorer.crash(scenario, 60); }) == "");
    CHECK(broken_by([&] { explorer.crash_twice(scenario, 2, true); }) == "");
    CHECK(broken_by([&] { explorer.crash_twice(scenario, 1, false); }) == "");
  }
  const std::size_t scripted = explorer.states.size();
  for (int history = 0; history < 80; ++history) REQUIRE(broken_by([&] { explorer.wander(history % 4); }) == "");
  std::cout << explorer.states.size() << " distinct states after a power cut, " << scripted << " of them scripted\n";
  CHECK(explorer.states.size() >= 10'000);
}

std::vector<Trouble> troubles_of(const std::string& call, int number) {
  std::vector<Trouble> all{{call, number, 1, {Code::IoError}}};
  const bool transfer = call == "read_some" || call == "write_some";
  if (transfer) all.push_back({call, number, 1, {.halved = true}});
  if (transfer || call == "close") all.push_back({call, number, 2, {Code::Interrupted}});
  if (call == "read_some" || call == "size" || call == "entry" || call == "list" || call == "open") return all;
  all.push_back({call, number, 3, {Code::IoError}});
  all.push_back({call, number, Trouble::kLasting, {Code::DiskFull}});
  return all;
}

void suffer(Explorer& explorer, const Scenario& scenario, const Trouble& trouble) {
  Process process(scenario.start, trouble);
  const std::vector<World> moments = play(process, scenario.script);
  if (trouble.fate.halved || (trouble.fate.error == Code::Interrupted && trouble.call != "close")) {
    require(process.failed_actions.empty(), "a short or interrupted transfer fails nothing");
  }
  if (trouble.times == 1) {
    require(std::ranges::count(process.failed_actions, "commit") == 0, "one passing error does not fail a save");
  }
  Explorer::check(moments.back());
  explorer.cut_power(moments.back(), 2);
  for (const World& moment : moments) {
    if (moment.troubled && explorer.dice.percent(60)) explorer.cut_power(moment, 1);
  }
}

TEST_CASE("no failed call, alone or before a power cut, breaks a promise") {
  Explorer explorer;
  int trials = 0;
  for (const Scenario& scenario : all_scenarios()) {
    if (scenario.by_hand || !scenario.trouble.call.empty()) continue;
    Process undisturbed(scenario.start);
    must(scenario.script(undisturbed));
    for (const auto& kind : undisturbed.calls) {
      for (int number = 0; number < kind.second; ++number) {
        for (const Trouble& trouble : troubles_of(kind.first, number)) {
          INFO(say("{}: {} number {}, {} times", scenario.name, trouble.call, number, trouble.times));
          REQUIRE(broken_by([&] { suffer(explorer, scenario, trouble); }) == "");
          ++trials;
        }
      }
    }
  }
  std::cout << trials << " trials of a failed call, and " << explorer.states.size() << " distinct states after them\n";
}

TEST_CASE("crashes without end do not fill the disk") {
  constexpr std::uint64_t kKeep = 2;
  Dice dice(seed());
  World world{.promises = {.policy = {kKeep}}};
  CHECK(broken_by([&] {
          for (int crash = 0; crash < 1000; ++crash) {
            Process process(world);
            std::vector<World> moments = play(process, go_on);
            world = std::move(moments[dice.below(moments.size())]);
            if (dice.percent(50)) world.disk = world.disk.after_power_cut(dice);
            world.promises.history.clear();
            const auto is_large = [](const auto& file) { return file.first.find("step_") != std::string::npos; };
            // Beside those kept: the one being written, and one whose removal is not yet durable.
            require(std::ranges::count_if(world.disk.contents(), is_large) <= int{kKeep + 2}, "the disk does not fill");
          }
        }) == "");
  CHECK(world.promises.resumable.front().step > 100);
}

std::string broken_without(const std::string& sync, const std::vector<Scenario>& scenarios) {
  return broken_by([&] {
    Explorer explorer(sync);
    for (const Scenario& scenario : scenarios) explorer.crash(scenario, 30);
    for (const Scenario& scenario : scenarios) explorer.crash_twice(scenario, 10, true);
  });
}

// Those of the scenario, and those by which the next writer settles what a kill has left.
std::set<std::string> syncs_of(const Scenario& scenario) {
  Process process(scenario.start, scenario.trouble);
  for (const World& moment : play(process, scenario.script)) {
    Process next(moment);
    must(next.open());
    process.syncs.merge(next.syncs);
  }
  return process.syncs;
}

// Syncs are told apart by their action, their path and the change before them, so one call site may count as several.
TEST_CASE("leaving out any one sync breaks a promise") {
  std::map<std::string, std::vector<Scenario>> users;
  for (const Scenario& scenario : all_scenarios()) {
    for (const std::string& sync : syncs_of(scenario)) users[sync].push_back(scenario);
  }
  // The probe is synced to try the mount, and nothing depends on it.
  CHECK(users.erase("open: sync runs/a/.probe.tmp.#.tmp") == 1);
  CHECK(users.size() >= 20);
  for (const auto& user : users) {
    const std::string broken = broken_without(user.first, user.second);
    CHECK_MESSAGE(!broken.empty(), user.first);
    std::cout << user.first << "\n    keeps the promise: " << broken.substr(0, broken.find('\n')) << "\n";
  }
}

}  // namespace
}  // namespace ckpt::testing
