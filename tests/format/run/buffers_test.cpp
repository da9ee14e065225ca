// NaN in a buffer, which is unhealthy only if it has appeared.
#include "tests/format/run/run_fixture.h"
#include "verify/validate.h"

namespace ckpt::testing {
namespace {

struct BufferFixture : RunFixture {
  // Whether the step is healthy, with these values in its two buffers and in a tensor of its metadata.
  bool save(std::uint64_t step, float mean, float table = 0, float noted = 0) {
    Manifest manifest{.step = step, .metadata = Value::Map{{"extra", Value::Ref{"noted"}}}};
    for (const char* name : {"mean", "table", "noted"}) manifest.plan.push_back({name, Role::state, DType::f32, {9}});
    const Sample sample(manifest, 1);
    sample.state.floats(0)[8] = mean;
    sample.state.floats(1)[0] = table;
    sample.state.floats(2)[0] = noted;
    return !must(run->commit(*sample.source(), {})).unhealthy;
  }

  // That of validate, of a reader and of a resume, which must agree.
  std::uint64_t step_that_counts() {
    std::uint64_t validated = 0;
    must(validate_path(fs, folder, {check_health}, [&](const Report& report) {
      if (report.ok()) validated = report.step.value();
    }));
    CHECK(must(find_latest(fs, folder, whole_verifier(check_health, {}))).chosen->step == validated);
    CHECK(must(reopen()) == validated);
    return validated;
  }
};

TEST_CASE_FIXTURE(BufferFixture, "NaN that appears in a buffer is unhealthy, and stays so") {
  must(reopen(1));
  CHECK(save(1, 0, NAN));
  for (const std::uint64_t step : {2, 3, 4}) CHECK_FALSE(save(step, NAN, NAN));
  CHECK(steps() == Steps{1, 2, 4});
  CHECK(step_that_counts() == 1);
}

TEST_CASE_FIXTURE(BufferFixture, "NaN from the first step on, infinity, and NaN in the metadata cost no step") {
  must(reopen(1));
  CHECK(save(1, 0, NAN));
  CHECK(events == std::vector<std::string>{"warning 1"});
  CHECK(save(2, -INFINITY, NAN, NAN));
  must(reopen(1));
  CHECK(save(3, 0, NAN));
  CHECK(steps() == Steps{3});
  CHECK(step_that_counts() == 3);
}

TEST_CASE_FIXTURE(BufferFixture, "a buffer that has left its first NaN behind must not get it back") {
  must(reopen());
  CHECK(save(1, NAN));
  CHECK(save(2, 1));
  CHECK_FALSE(save(3, NAN));
}

TEST_CASE_FIXTURE(BufferFixture, "a spoiled buffer is found without a marker, and behind one that says healthy") {
  must(reopen());
  for (const std::uint64_t step : {1, 2, 3, 4}) save(step, step == 1 ? 0 : NAN);
  for (const StepNames& names : must(list_run(fs, folder)).steps) {
    Marker marker = must(read_marker(fs, folder, names));
    marker.healthy = true;
    write_file(folder / marker_name(names.step), encode_marker(marker));
  }
  std::filesystem::remove(folder / marker_name(4));
  CHECK(step_that_counts() == 1);
}

TEST_CASE_FIXTURE(BufferFixture, "a whole step without its marker counts for all, and a damaged one for none") {
  must(reopen());
  for (const std::uint64_t step : {1, 2, 3}) save(step, 0);
  for (const std::uint64_t step : {2, 3}) std::filesystem::remove(folder / marker_name(step));
  std::filesystem::resize_file(folder / step_file_name(3), 50);
  CHECK(step_that_counts() == 2);
}

}  // namespace
}  // namespace ckpt::testing
