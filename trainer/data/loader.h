// Batches in llm.c's order. A shard of n tokens has (n - 1) / (batch x seq) batches. With shuffling, mt19937 orders the
// shards once an epoch, and a shard's batches as it is entered.
#pragma once

#include <memory>
#include <optional>
#include <random>
#include <span>
#include <vector>

#include "trainer/data/dataset.h"

namespace ckpt {

inline constexpr std::uint32_t kShuffleSeed = 42;

struct Batch {
  std::span<const std::int32_t> inputs;
  std::span<const std::int32_t> targets;  // the inputs, one token on
};

class Loader {
 public:
  // Fails if a shard has no whole batch.
  [[nodiscard]] static Result<Loader> create(FileSystem& fs, Dataset data, std::uint64_t batch_tokens,
                                             std::uint64_t vocab, bool shuffle);

  // The batches passed so far. The generator and both orders follow from it, so it is the loader's whole state.
  [[nodiscard]] std::uint64_t position() const { return position_; }
  [[nodiscard]] std::uint64_t batches_per_epoch() const;

  // Forwards it takes time in proportion to the distance; backwards, to the target.
  void seek(std::uint64_t position);

  // Where llm.c's loader stands, having passed `passed` batches of the shard in `slot`. Orders are empty if unshuffled.
  struct Place {
    std::uint64_t slot = 0;
    std::uint64_t passed = 0;
    std::vector<std::uint32_t> shard_order;
    std::vector<std::uint32_t> batch_order;
  };
  // The position after `steps` equal steps of one or more batches that is this place; none if the data is other data.
  [[nodiscard]] std::optional<std::uint64_t> find(const Place& place, std::uint64_t steps);

  // The batch at the position, valid until the next call. It does not move on.
  [[nodiscard]] Result<Batch> read();

 private:
  Loader(FileSystem& fs, Dataset data, std::uint64_t batch_tokens, std::uint64_t vocab, bool shuffle);
  void restart();
  void enter(std::size_t slot);
  [[nodiscard]] std::uint64_t batches_in(const TokenShard& shard) const { return (shard.tokens - 1) / batch_tokens_; }

  FileSystem* fs_;
  Dataset data_;
  std::uint64_t batch_tokens_;
  std::uint64_t vocab_;
  bool shuffle_;

  std::mt19937 generator_;
  std::vector<std::uint32_t> shard_order_;
  std::vector<std::uint32_t> batch_order_;  // of the current shard
  std::size_t slot_ = 0;                    // of the current shard in shard_order_
  std::uint64_t shard_position_ = 0;        // where the current shard began
  std::uint64_t position_ = 0;

  std::unique_ptr<File> file_;  // of the current shard, once it is read
  std::vector<std::int32_t> tokens_;
};

}  // namespace ckpt
