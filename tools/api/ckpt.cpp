#include "tools/api/ckpt.h"

#include "format/open.h"
#include "format/run/background.h"
#include "tools/api/binding.h"
#include "verify/health.h"

namespace ckpt {
namespace {

template <class T>
T or_throw(Result<T> result) {
  if (!result) throw Exception(std::move(result.error()));
  return detail::unwrap(std::move(result));
}

Value load_tensors(const std::filesystem::path& path, std::span<const Tensor> tensors, bool verifies_first) {
  const std::unique_ptr<Source> source = or_throw(open_source(posix_file_system(), path, {.check = check_health}));
  const FieldSpans spans = or_throw(match_fields(*source, tensors, false));
  const Examination found = verifies_first ? or_throw(examine(*source, {}, {})) : Examination{source->check_rest({})};
  or_throw(found.verdict());
  or_throw(fill(*source, spans, tensors));
  return source->catalog().manifest().metadata;
}

}  // namespace

void save(const std::filesystem::path& path, std::span<const Tensor> tensors, const Value& metadata) {
  const std::unique_ptr<Source> source = or_throw(source_of(tensors, std::nullopt, metadata));
  or_throw(write_checkpoint(posix_file_system(), path, *source, {}, {}));
}

Value load(const std::filesystem::path& path, std::span<const Tensor> tensors) {
  return load_tensors(path, tensors, true);
}

Value load_in_one_pass(const std::filesystem::path& path, std::span<const Tensor> tensors) {
  return load_tensors(path, tensors, false);
}

struct Run::Impl {
  explicit Impl(std::unique_ptr<RunFolder> opened)
      : folder(std::move(opened)), saver(*folder, std::nullopt, available_threads()) {}
  ~Impl() { std::ignore = saver.finish(); }

  std::unique_ptr<RunFolder> folder;
  BackgroundSaver saver;
};

Run::Run(const std::filesystem::path& folder, std::uint64_t keep)
    : impl_(std::make_unique<Impl>(
          or_throw(RunFolder::open(posix_file_system(), folder, {.keep = keep, .check = check_health})))) {}

Run::Run(Run&&) noexcept = default;
Run& Run::operator=(Run&&) noexcept = default;
Run::~Run() = default;

std::optional<Run::Resumed> Run::resume(std::span<const Tensor> tensors) {
  wait();
  const Survey survey = or_throw(impl_->folder->survey({}));
  FieldSpans spans;
  if (survey.chosen) spans = or_throw(match_fields(*survey.chosen->reader, tensors, true));
  or_throw(impl_->folder->resume(survey, {}));
  if (!survey.chosen) return std::nullopt;
  or_throw(fill(*survey.chosen->reader, spans, tensors));
  Resumed resumed{survey.chosen->step, survey.chosen->reader->catalog().manifest().metadata};
  for (const Skipped& skipped : survey.skipped) resumed.skipped.push_back(skipped.why);
  return resumed;
}

void Run::save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata) {
  wait();
  or_throw(impl_->folder->commit(*or_throw(source_of(tensors, step, metadata)), {}));
}

void Run::start_save(std::uint64_t step, std::span<const Tensor> tensors, const Value& metadata) {
  wait();
  impl_->saver.start(or_throw(source_of(tensors, step, metadata)));
}

void Run::release() { impl_->saver.release(); }

void Run::wait() { or_throw(impl_->saver.finish()); }

}  // namespace ckpt
