#include "trainer/data/loader.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace ckpt {
namespace {

void fill_identity(std::vector<std::uint32_t>& order, std::size_t size) {
  order.resize(size);
  std::iota(order.begin(), order.end(), 0);
}

// Not std::shuffle, whose draws differ between libraries.
void shuffle_from_top(std::vector<std::uint32_t>& order, std::mt19937& generator) {
  for (std::size_t count = order.size(); count > 1; --count) std::swap(order[count - 1], order[generator() % count]);
}

}  // namespace

Result<Loader> Loader::create(FileSystem& fs, Dataset data, std::uint64_t batch_tokens, std::uint64_t vocab,
                              bool shuffle) {
  for (const TokenShard& shard : data.shards) {
    if (shard.tokens <= batch_tokens) {
      return at(shard.path.native(),
                fail(Code::BadData,
                     "the file has {} tokens, fewer than the {} that one batch needs. Lower --batch or --seq, or join "
                     "small files into one.",
                     with_commas(shard.tokens), with_commas(batch_tokens + 1)));
    }
    if (shard.tokens / batch_tokens > std::numeric_limits<std::uint32_t>::max()) {
      return at(shard.path.native(), fail(Code::BadData, "the file has 2^32 batches or more. Split it."));
    }
  }
  return Loader(fs, std::move(data), batch_tokens, vocab, shuffle);
}

Loader::Loader(FileSystem& fs, Dataset data, std::uint64_t batch_tokens, std::uint64_t vocab, bool shuffle)
    : fs_(&fs), data_(std::move(data)), batch_tokens_(batch_tokens), vocab_(vocab), shuffle_(shuffle) {
  restart();
}

std::uint64_t Loader::batches_per_epoch() const {
  std::uint64_t batches = 0;
  for (const TokenShard& shard : data_.shards) batches += batches_in(shard);
  return batches;
}

void Loader::restart() {
  generator_.seed(kShuffleSeed);
  fill_identity(shard_order_, data_.shards.size());
  shard_position_ = 0;
  enter(0);
}

// An epoch's order of shards is shuffled from the last epoch's; a shard's batches, from the identity.
void Loader::enter(std::size_t slot) {
  slot_ = slot;
  if (shuffle_ && slot == 0) shuffle_from_top(shard_order_, generator_);
  fill_identity(batch_order_, batches_in(data_.shards[shard_order_[slot]]));
  if (shuffle_) shuffle_from_top(batch_order_, generator_);
  if (data_.shards.size() > 1) file_.reset();
}

void Loader::seek(std::uint64_t position) {
  if (position < shard_position_) restart();
  while (position - shard_position_ >= batch_order_.size()) {
    shard_position_ += batch_order_.size();
    enter((slot_ + 1) % shard_order_.size());
  }
  position_ = position;
}

std::optional<std::uint64_t> Loader::find(const Place& place, std::uint64_t steps) {
  constexpr std::uint64_t kFurthestGuess = std::uint64_t{1} << 26;  // about a second of seeking
  constexpr std::uint64_t kMostBatchesAStep = 1024;
  if (steps == 0 || shuffle_ == place.batch_order.empty()) return std::nullopt;
  for (std::uint64_t position = steps; position <= std::clamp(kFurthestGuess, steps, steps * kMostBatchesAStep);
       position += steps) {
    seek(position - 1);  // llm.c enters a shard only when it needs a batch of it
    if (slot_ == place.slot && position - shard_position_ == place.passed &&
        (!shuffle_ || (shard_order_ == place.shard_order && batch_order_ == place.batch_order))) {
      return position;
    }
  }
  return std::nullopt;
}

Result<Batch> Loader::read() {
  const TokenShard& shard = data_.shards[shard_order_[slot_]];
  if (!file_) file_ = CKPT_TRY(open_tokens(*fs_, shard));
  if (file_ && CKPT_TRY(file_->size()) != shard.start + shard.tokens * shard.width) {
    return at(shard.path.native(), fail(Code::DataChanged, "the file's size changed during the run. Put it back."));
  }
  tokens_.resize(batch_tokens_ + 1);
  CKPT_TRY(read_tokens(file_.get(), shard, batch_order_[position_ - shard_position_] * batch_tokens_, vocab_, tokens_));
  return Batch{std::span(tokens_).first(batch_tokens_), std::span(tokens_).last(batch_tokens_)};
}

}  // namespace ckpt
