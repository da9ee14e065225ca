#include "trainer/infer/inference.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "format/io/memory.h"
#include "format/layout/checked.h"
#include "trainer/data/loader.h"
#include "trainer/kernels/isa.h"
#include "trainer/model/transformer.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kPassTokens = 512;

Failure overflowed(const StoredModel& model) {
  return at(model.source().path(),
            fail(Code::NonFinite, "the model's loss is not finite. Its weights have diverged: use an earlier step."));
}

// A context with one of its endings.
struct Row {
  const std::vector<std::int32_t>* context;
  const std::vector<std::int32_t>* ending;
  double* mean_loss;
};

// The rows have one length, so nothing is padded and equal endings tie exactly.
Status score_rows(const StoredModel& stored, Transformer& model, std::span<const Row> rows) {
  std::vector<std::int32_t> inputs, targets;
  for (const Row& row : rows) {
    inputs.insert(inputs.end(), row.context->begin(), row.context->end());
    inputs.insert(inputs.end(), row.ending->begin(), row.ending->end() - 1);
    targets.insert(targets.end(), row.context->begin() + 1, row.context->end());
    targets.insert(targets.end(), row.ending->begin(), row.ending->end());
  }
  if (!std::isfinite(model.loss(inputs, targets))) return overflowed(stored);
  const std::size_t seq = inputs.size() / rows.size();
  for (std::size_t index = 0; index < rows.size(); ++index) {
    const std::span<const float> losses = model.row_losses().first((index + 1) * seq).last(rows[index].ending->size());
    *rows[index].mean_loss = std::accumulate(losses.begin(), losses.end(), 0.0) / static_cast<double>(losses.size());
  }
  return {};
}

}  // namespace

Result<StoredModel> StoredModel::open(FileSystem& fs, const Path& path, const OpenOptions& options) {
  CKPT_TRY(select_isa_from_environment());
  set_threads(static_cast<int>(options.work.threads));
  StoredModel model;
  model.options_ = options;
  model.examined_ = CKPT_TRY(is_run_folder(fs, path));
  model.source_ = CKPT_TRY(open_source(fs, path, options));
  model.import_ = CKPT_TRY(find_import(*model.source_));
  for (std::size_t index = 0; index < model.plan().size(); ++index) {
    Storage& storage = model.import_.plan[index];
    const FoundTensor& found = model.import_.tensors[index];
    const DType stored = model.source_->catalog().plan()[found.values].dtype;
    if (may_be_16_bits(found) && Weights::is_16_bits(stored)) storage.dtype = stored;
    if (storage.role == Role::trainable) storage.role = Role::frozen;
    storage.step.reset();
  }
  return model;
}

Result<State> StoredModel::load(std::uint64_t working_bytes, std::string_view flags) const {
  const auto layout = Layout::derive(plan());
  if (!layout) return Failure(layout.error().explain(plan()));
  if (const std::uint64_t available = available_memory();
      !(Size(working_bytes) + layout->extent()).at_most(available)) {
    return fail(Code::OutOfMemory,
                "the model needs {} of memory for its weights and {} to work in, but {} is available. Choose a smaller "
                "model or {}.",
                human_bytes(layout->extent()), human_bytes(working_bytes), human_bytes(available), flags);
  }
  if (!examined_) CKPT_TRY(examine(*source_, options_.check, options_.work).and_then(&Examination::verdict));
  State state = CKPT_TRY(State::create(plan()));
  CKPT_TRY(load_import(import_, Take::weights, state, options_.work));
  return state;
}

Result<ValidationLoss> validation_loss(FileSystem& fs, const StoredModel& stored, const Dataset& data,
                                       const Validation& validation, const OnProgress& on_progress) {
  const ModelConfig& config = stored.config();
  CKPT_TRY(check_seq(validation.seq, config.context));
  const Passes passes{validation.batch, validation.seq, Purpose::evaluate};
  const State state = CKPT_TRY(stored.load(Transformer::working_bytes(config, stored.plan(), passes), "--batch"));
  Transformer model = CKPT_TRY(Transformer::create(config, state, passes));
  const std::uint64_t batch_tokens = passes.batch * passes.seq;  // their activations fit in memory
  Loader loader = CKPT_TRY(Loader::create(fs, data, batch_tokens, config.vocab, false));
  const std::uint64_t batches = validation.batches.value_or(loader.batches_per_epoch());
  double sum = 0;
  for (std::uint64_t index = 0; index < batches; ++index) {
    on_progress(index, batches);
    loader.seek(index);
    const Batch batch = CKPT_TRY(loader.read());
    sum += model.loss(batch.inputs, batch.targets);
    if (!std::isfinite(sum)) return overflowed(stored);
  }
  return ValidationLoss{static_cast<float>(sum / static_cast<double>(batches)), batches * batch_tokens};
}

Status check_questions(const std::vector<Question>& questions, const ModelConfig& config) {
  for (std::size_t index = 0; index < questions.size(); ++index) {
    const std::vector<std::int32_t>& context = questions[index].context;
    for (const std::vector<std::int32_t>& ending : questions[index].endings) {
      if (const std::uint64_t top = std::max(std::ranges::max(context), std::ranges::max(ending));
          top >= config.vocab) {
        return fail(Code::BadData,
                    "question {} has the token {}, beyond the model's vocabulary of {}. The file must be made with the "
                    "model's own tokenizer.",
                    index, top, config.vocab);
      }
      if (const std::uint64_t seq = context.size() + ending.size() - 1; seq > config.context) {
        return fail(Code::BadData, "question {} needs a context of {}, and the model's is {}.", index, seq,
                    config.context);
      }
    }
  }
  return {};
}

Result<std::vector<std::size_t>> choose_endings(const StoredModel& stored, const std::vector<Question>& questions,
                                                const OnProgress& on_progress) {
  std::vector<std::vector<double>> losses(questions.size());
  std::map<std::uint64_t, std::vector<Row>> by_length;
  std::uint64_t done = 0, total = 0;
  for (std::size_t index = 0; index < questions.size(); ++index) {
    const Question& question = questions[index];
    losses[index].resize(question.endings.size());
    for (std::size_t ending = 0; ending < question.endings.size(); ++ending) {
      const std::uint64_t seq = question.context.size() + question.endings[ending].size() - 1;
      by_length[seq].push_back({&question.context, &question.endings[ending], &losses[index][ending]});
      total += seq;
    }
  }
  const Passes largest{1, std::max(kPassTokens, by_length.rbegin()->first), Purpose::evaluate};
  const State state =
      CKPT_TRY(stored.load(Transformer::working_bytes(stored.config(), stored.plan(), largest), "shorter questions"));
  for (const auto& [seq, rows] : by_length) {
    for (std::span<const Row> rest = rows; !rest.empty();) {
      const std::uint64_t batch = std::clamp<std::uint64_t>(kPassTokens / seq, 1, rest.size());
      Transformer model = CKPT_TRY(Transformer::create(stored.config(), state, {batch, seq, Purpose::evaluate}));
      for (; rest.size() >= batch; rest = rest.subspan(batch)) {
        on_progress(std::exchange(done, done + batch * seq), total);
        CKPT_TRY(score_rows(stored, model, rest.first(batch)));
      }
    }
  }
  std::vector<std::size_t> chosen;
  chosen.reserve(losses.size());
  for (const std::vector<double>& means : losses) chosen.push_back(std::ranges::min_element(means) - means.begin());
  return chosen;
}

}  // namespace ckpt
