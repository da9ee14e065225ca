// Single checkpoints: saving one, looking into one and loading it.
#include "format/open.h"
#include "format/run/shares.h"
#include "tools/api/caller.h"
#include "tools/api/loading.h"
#include "tools/api/saving.h"
#include "tools/convert/select.h"
#include "verify/evidence.h"
#include "verify/health.h"
#include "verify/save.h"

namespace ckpt {

std::optional<Error> save(const std::filesystem::path& path, std::span<const Tensor> tensors, const Value& metadata,
                          const SaveOptions& options) {
  CallerRanks ranks(options.ranks);
  Sharding sharding;
  const Shard shard = or_throw(shard_of(ranks, sharding, {tensors, metadata, options.optimizers, options.step}, path));
  return or_throw(save_checkpoint(any_file_system(), path, shard, options.allow_unhealthy, {}, ranks));
}

Value load(const std::filesystem::path& path, std::span<const Tensor> tensors, const OnWarning& on_warning) {
  Checkpoint checkpoint(path, {.on_warning = on_warning});
  checkpoint.load(tensors);
  return checkpoint.metadata();
}

Value load_in_one_pass(const std::filesystem::path& path, std::span<const Tensor> tensors,
                       const OnWarning& on_warning) {
  Checkpoint checkpoint(path, {.on_warning = on_warning});
  checkpoint.load(tensors, {.one_pass = true});
  return checkpoint.metadata();
}

struct Checkpoint::Impl {
  explicit Impl(const Communicator& communicator) : ranks(communicator) {}

  [[nodiscard]] const Source& source() const { return decoded ? *decoded : *stored; }

  // The ranks share the pass over a whole checkpoint. Of a part, each verifies what it will read.
  [[nodiscard]] Status verify(const Targets& targets, const LoadOptions& options) const {
    if (is_verified) return {};
    if (!options.one_pass && !options.partial) {
      return examine(*stored, {}, {}, {}, own_pieces(stored->catalog(), ranks)).and_then(&Examination::verdict);
    }
    std::vector<Box> boxes;
    for (const FieldMemory& memory : targets.memories) boxes.push_back(memory.box);
    if (!options.one_pass) CKPT_TRY(verify_boxes(source(), boxes, {}));
    return ranks.leads() ? Examination{stored->check_rest({})}.verdict() : Status();
  }

  CallerRanks ranks;
  std::unique_ptr<Source> stored, decoded;
  bool is_verified = false;
};

Checkpoint::Checkpoint(const std::filesystem::path& path, const OpenSettings& settings)
    : impl_(std::make_unique<Impl>(settings.ranks)) {
  const OpenOptions options{
      .check = check_health,
      .on_skip = [&](const Skipped& step) { warn(settings.on_warning, step.text()); },
      .param_names = settings.param_names,
      .wanted = settings.step || settings.best ? std::optional(Wanted{settings.step}) : std::nullopt};
  or_throw(check_same(impl_->ranks,
                      fmt::format("{} {}", settings.step ? std::to_string(*settings.step) : "", settings.best),
                      ranks_differ_in("the step to open")));
  FileSystem& fs = any_file_system();
  impl_->stored = or_throw(open_together(impl_->ranks, fs, path, options, false));
  // A run's step is verified as it is chosen.
  impl_->is_verified = or_throw(agree(impl_->ranks, is_run_folder(fs, path)));
  impl_->decoded = or_throw(dequantized(*impl_->stored));
}

Checkpoint::Checkpoint(Checkpoint&&) noexcept = default;
Checkpoint& Checkpoint::operator=(Checkpoint&&) noexcept = default;
Checkpoint::~Checkpoint() = default;

std::string Checkpoint::format() const { return std::string(impl_->stored->format()); }
std::optional<std::uint64_t> Checkpoint::step() const { return impl_->stored->catalog().manifest().step; }
const Value& Checkpoint::metadata() const { return impl_->stored->catalog().manifest().metadata; }
std::vector<StoredTensor> Checkpoint::tensors() const { return stored_tensors(impl_->source().catalog()); }
std::vector<OptimizerSettings> Checkpoint::optimizers() const { return stored_optimizers(impl_->stored->catalog()); }

std::vector<std::string> Checkpoint::attachments() const {
  std::vector<std::string> names;
  for (const Storage& storage : impl_->stored->catalog().plan()) {
    if (storage.attachment) names.push_back(storage.name);
  }
  return names;
}

std::string Checkpoint::attachment(const std::string& name) const {
  const Source& stored = *impl_->stored;
  const std::optional<std::size_t> index = stored.catalog().find(name);
  if (index && stored.catalog().plan()[*index].attachment) return or_throw(read_side_file(stored, name)).value_or("");
  throw Exception(at(stored.path(), fail(Code::NoSuchField, "there is no attachment {}.", name)).value());
}

void Checkpoint::load(std::span<const Tensor> tensors, const LoadOptions& options) {
  Ranks& ranks = impl_->ranks;
  or_throw(check_same(ranks, fmt::format("{} {}", options.one_pass, options.partial),
                      ranks_differ_in("one_pass or partial")));
  const Surplus surplus = options.partial ? Surplus::anything : Surplus::optimizer_state;
  const Targets targets = or_throw(find_targets(ranks, impl_->source(), tensors, surplus, options.cast));
  or_throw(agree(ranks,
                 targets.has_optimizer_state ? check_evidence(*impl_->stored, options.assume_model_order) : Status()));
  or_throw(agree(ranks, impl_->verify(targets, options)));
  or_throw(agree(ranks, fill(impl_->source(), targets)));
}

}  // namespace ckpt
