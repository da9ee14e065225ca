// Objects on a simulated store: what is fetched for a reader, what ranks upload, and a mirror beside its run.
#include <numeric>

#include "format/io/upload.h"
#include "format/open.h"
#include "tests/support/checkpoints.h"
#include "tests/support/simulated_store.h"
#include "tools/bench/simulated_ranks.h"
#include "verify/manager.h"

namespace ckpt::testing {
namespace {

const Path kObject = "s3://bucket/model.ckpt";

std::uint64_t bytes_fetched(SharedBucket& bucket) {
  const std::lock_guard lock(bucket.mutex);
  std::uint64_t bytes = 0;
  for (const StoreRequest& request : std::exchange(bucket.requests, {})) bytes += request.out.size();
  return bytes;
}

TEST_CASE("part sizes fit S3's limits up to its largest object") {
  for (const std::uint64_t bytes : {std::uint64_t{1}, kMostParts * kUsualPartBytes + 1, kMostParts * kMostPartBytes}) {
    const std::uint64_t part = part_bytes_for(bytes, kUsualPartBytes);
    CHECK((part >= 5 << 20 && part <= kMostPartBytes && part * kMostParts >= bytes));
  }
  SharedBucket bucket;
  const std::shared_ptr<FileSystem> fs = bucket.files(kUsualPartBytes);
  PendingFile pending = must(PendingFile::create(*fs, kObject));
  CHECK(outcome(pending.file().resize(kMostParts * kMostPartBytes + 1)) == "DiskFull");
}

TEST_CASE("an upload has its bytes whatever its size, and one with a gap or without an end leaves nothing") {
  SharedBucket bucket;
  const std::shared_ptr<FileSystem> fs = bucket.files(10);
  for (const std::size_t size : {0, 1, 9, 10, 11, 20, 35}) {
    std::string text(size, ' ');
    std::iota(text.begin(), text.end(), 'A');
    must(write_atomically(*fs, kObject, text));
    CHECK(must(read_whole(*fs, kObject, 99)) == text);
  }
  for (const bool ends : {false, true}) {
    PendingFile pending = must(PendingFile::create(*fs, "s3://bucket/other"));
    must(write_all(pending.file(), 1, bytes_of(std::string(25, 'x'))));
    if (ends) CHECK(outcome(pending.commit()) == "IoError");
  }
  CHECK((bucket.objects.size() == 1 && bucket.uploads.empty()));
}

TEST_CASE("a whole file is read in joined ranges, and one tensor costs its own bytes") {
  constexpr std::uint64_t kBytes = 24 << 20;
  Manifest manifest;
  for (const char* name : {"a", "b", "c"}) manifest.plan.push_back({name, Role::frozen, DType::u8, {kBytes}});
  const Sample sample(manifest, 1);
  SharedBucket bucket;
  const std::shared_ptr<FileSystem> fs = bucket.files(kUsualPartBytes);
  must(write_checkpoint(*fs, kObject, *sample.source(), {}, {}));
  bytes_fetched(bucket);
  std::vector<std::byte> tensor(kBytes);
  must(read_range(*must(open_source(*fs, kObject, {})), 1, 0, tensor));
  CHECK(std::ranges::equal(tensor, sample.state.bytes(1)));
  CHECK(bytes_fetched(bucket) < kBytes + (1 << 20));

  const std::unique_ptr<Source> source = must(open_source(*fs, kObject, {}));
  for (std::size_t field = 0; field < 3; ++field) must(read_range(*source, field, 0, tensor));
  CHECK(bucket.requests.size() < source->catalog().piece_count() / 2);
  CHECK(bytes_fetched(bucket) < 3 * kBytes + (1 << 20));
  CHECK(sample.equals(*source));

  must(write_atomically(*fs, kObject, "another"));
  const Status stale = read_range(*source, 1, 0, tensor);
  CHECK((!stale && stale.error().message.find("replaced") != std::string::npos));
}

TEST_CASE("each rank uploads parts of its own, and together they are the file of one process") {
  constexpr std::uint64_t kStripeBytes = 3 << 19;
  const Sample sample(
      {.plan = {{"rows", Role::trainable, DType::f32, {1001, 1003}}, {"same", Role::state, DType::u8, {77}}}}, 1);
  const std::shared_ptr<const Catalog> catalog = must(Catalog::make(sample.manifest));
  SharedBucket bucket;
  must(write_checkpoint(*bucket.files(kStripeBytes), "s3://bucket/alone", *sample.source(), {}, {}));
  for (const unsigned size : {2U, 3U, 5U}) {
    const std::shared_ptr<FileSystem> fs = bucket.files(kStripeBytes);
    std::vector<std::string> outcomes(size);
    std::vector<std::size_t> owned(size);
    SimulatedRanks::run(size, [&](SimulatedRanks& ranks) {
      std::vector<Held> boxes;
      const std::uint64_t first = 1001 * ranks.rank() / size;
      for (std::size_t field = 0; field < catalog->layout().fields().size(); ++field) {
        const bool is_cut = catalog->field(field).storage == 0;
        boxes.push_back({is_cut ? Box{field, {first, 0}, {1001 * (ranks.rank() + 1) / size - first, 1003}}
                                : whole_box(*catalog, field)});
      }
      const auto read = [&](std::size_t box, std::uint64_t start, std::span<std::byte> out) {
        const std::uint64_t skip = boxes[box].origin[0] * 1003 * sizeof(float);
        std::ranges::copy(sample.state.spans()[box].subspan(skip + start, out.size()), out.begin());
        return Status();
      };
      const Shard shard = Sharding().shard(ranks, catalog, boxes, read, kStripeBytes).value();
      owned[ranks.rank()] = std::ranges::count(shard.schedule()->stripes, ranks.rank(), &Stripe::owner);
      outcomes[ranks.rank()] = outcome(write_checkpoint(*fs, kObject, shard, {}, {2}, {}, {}, ranks));
    });
    CHECK(outcomes == std::vector<std::string>(size, "ok"));
    CHECK(std::ranges::count(owned, 0) < size - 1);
    CHECK((bucket.objects[kObject].bytes == bucket.objects["s3://bucket/alone"].bytes));
    must(fs->remove(kObject));
  }
}

TEST_CASE("a mirror ends with the steps that its run keeps, and a new run goes on from them") {
  SharedBucket bucket;
  const std::shared_ptr<FileSystem> fs = bucket.files(3000);
  const auto train = [&](const Path& folder, std::uint64_t last) {
    const auto run = must(RunManager::open(*fs, folder, {}, Ranks::alone(), "s3://bucket/mirror"));
    run->set_policy({{2, 10, 1, "loss"}});
    const Survey survey = must(run->survey({}));
    must(run->resume(survey, {}));
    const std::uint64_t first = survey.chosen ? survey.chosen->step : 0;
    for (std::uint64_t step = first + 1; step <= last; ++step) {
      run->folder().log(say(R"({{"step":{},"loss":{}}})", step, step == 7 ? 0 : 1));
      const Sample sample = Sample::at_step(step);
      must(run->start(sample.source()));
      must(run->collect());
    }
    CHECK(run->folder().index().best().value().step == 7);
    run->end(false);
    return first;
  };
  CHECK(train("s3://bucket/first", 15) == 0);
  CHECK(train("s3://bucket/second", 24) == 15);
  std::vector<std::uint64_t> steps;
  const Listing listing = must(list_run(*fs, "s3://bucket/mirror"));
  for (const StepNames& names : listing.steps) steps.push_back(names.step);
  CHECK(steps == std::vector<std::uint64_t>{7, 10, 20, 23, 24});
}

}  // namespace
}  // namespace ckpt::testing
