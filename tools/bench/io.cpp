
#include <algorithm>
#include <random>

#include "format/file/digest.h"
#include "format/file/state.h"
#include "format/io/files.h"
#include "format/io/temporary.h"
#include "tools/api/ckpt.h"
#include "tools/bench/bench.h"
#include "trainer/model/config.h"

namespace ckpt {
namespace {

constexpr ModelConfig kGpt2Small{.layers = 12, .heads = 12, .channels = 768, .context = 1024, .vocab = 50257};

// Random, so that no layer below can compress them.
void fill_randomly(const State& state) {
  std::minstd_rand generator;
  for (const std::span<std::byte> field : state.spans()) {
    for (float& value : std::span(reinterpret_cast<float*>(field.data()), field.size() / sizeof(float))) {
      value = static_cast<float>(generator()) * 0x1p-31F;
    }
  }
}

Digest digest_of_all(const State& state) {
  Hasher hasher;
  for (const std::span<std::byte> field : state.spans()) hasher.add(field);
  return hasher.digest();
}

Result<IoReport> measure(const Path& path, const State& state, unsigned repeats) try {
  std::vector<Tensor> tensors;
  for (std::size_t index = 0; index < state.plan().size(); ++index) {
    tensors.push_back({state.plan()[index].name, DType::f32, state.plan()[index].shape, state.floats(index).data(),
                       state.floats(index, FieldKind::first_moment).data(),
                       state.floats(index, FieldKind::second_moment).data()});
  }
  const Digest saved = digest_of_all(state);
  std::vector<double> saves;
  std::array<std::vector<double>, 2> loads;
  for (unsigned repeat = 0; repeat < repeats; ++repeat) {
    if (repeat > 0) CKPT_TRY(posix_file_system().remove(path));
    CKPT_TRY(posix_file_system().sync_folder(folder_of(path)));
    saves.push_back(seconds_of([&] { save(path, tensors); }));
    load(path, tensors);  // the save went past the page cache, and this warms it
    for (std::size_t way = 0; way < loads.size(); ++way) {
      for (const std::span<std::byte> field : state.spans()) std::ranges::fill(field, std::byte{0});
      loads.at(way).push_back(seconds_of([&] { (way == 0 ? load_in_one_pass : load)(path, tensors, {}); }));
      if (digest_of_all(state) != saved) return fail(Code::DigestMismatch, "what was loaded is not what was saved.");
    }
  }
  return IoReport{std::filesystem::file_size(path), median(saves), median(loads[0]), median(loads[1])};
} catch (const Exception& failure) {
  return Failure(failure.error());
}

}  // namespace

Result<IoReport> bench_io(const std::filesystem::path& folder, unsigned repeats) {
  if (is_url(folder))
    return fail(Code::BadUsage, "this measures a disk. tools/bench/compare.py has rows for a bucket.");
  CKPT_TRY(make_folders(posix_file_system(), folder));
  const State state = CKPT_TRY(State::create(model_plan(kGpt2Small)));
  fill_randomly(state);
  FileSystem& fs = posix_file_system();
  remove_abandoned(fs, folder / "bench");
  Temporary scratch =
      CKPT_TRY(make_temporary(fs, folder / "bench", [&](const Path& path) { return fs.make_folder(path); }));
  Result<IoReport> report = measure(scratch.path / "bench.ckpt", state, repeats);
  scratch.lock.reset();
  std::ignore = remove_tree(fs, scratch.path);
  return report;
}

}  // namespace ckpt
