#include "tools/api/saving.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "format/base/value_access.h"
#include "format/layout/floats.h"
#include "format/optimizer/table.h"
#include "tools/api/buffers.h"
#include "tools/api/caller.h"
#include "tools/api/merging.h"

namespace ckpt {
namespace {

// Memory for a field that has no number yet.
struct Given {
  std::string storage;
  FieldKind kind;
  Tensor::Slot memory;
};

// The dtype of the two slots that are a weight's moments, if it has such, and f32 holds them without loss.
std::optional<DType> moments_dtype(const Tensor& tensor, const std::vector<Tensor::Slot>& slots) {
  const auto first = std::ranges::find(slots, kFirstMomentKey, &Tensor::Slot::name);
  const auto second = std::ranges::find(slots, kSecondMomentKey, &Tensor::Slot::name);
  if (first == slots.end() || second == slots.end() || first->dtype != second->dtype) return std::nullopt;
  if (first->shape != tensor.shape || second->shape != tensor.shape) return std::nullopt;
  return converts_to_f32(first->dtype) && first->dtype != DType::f64 ? std::optional(first->dtype) : std::nullopt;
}

// A slot needs an optimizer to belong to. For a program that gives none, there is one with every weight that has state.
void imply_optimizer(Manifest& manifest) {
  std::unordered_set<std::string_view> owners;
  for (const Storage& storage : manifest.plan) {
    if (storage.slot) owners.insert(storage.slot->owner);
  }
  if (owners.empty()) return;
  Group group;
  for (const Storage& storage : manifest.plan) {
    if (storage.role == Role::trainable || owners.contains(storage.name)) group.members.push_back({storage.name});
  }
  manifest.optimizers = {{OptimizerSettings().name, "", {std::move(group)}}};
}

// What this rank has, as a manifest of its own.
class Description {
 public:
  static Result<Description> make(const Contents& contents) {
    Description made;
    made.manifest = {.step = contents.step, .metadata = contents.metadata};
    for (const OptimizerSettings& optimizer : contents.optimizers) made.add(optimizer);
    for (const Tensor& tensor : contents.tensors) CKPT_TRY(made.add(tensor));
    if (contents.optimizers.empty()) imply_optimizer(made.manifest);
    return made;
  }

  Manifest manifest;
  std::vector<Given> given;

 private:
  void add(const OptimizerSettings& settings) {
    Optimizer optimizer{settings.name, settings.class_name};
    for (const OptimizerSettings::Group& group : settings.groups) {
      optimizer.groups.push_back({group.options});
      for (const std::string& weight : group.weights) {
        optimizer.groups.back().members.push_back({weight});
        optimizer_of_.try_emplace(weight, manifest.optimizers.size());
      }
    }
    manifest.optimizers.push_back(std::move(optimizer));
  }

  Status add(const Tensor& tensor) {
    const std::vector<Tensor::Slot> slots = CKPT_TRY(slots_of(tensor));
    const std::optional<DType> moments = moments_dtype(tensor, slots);
    const Role role = moments ? Role::trainable : tensor.is_buffer ? Role::state : Role::frozen;
    Storage storage{tensor.name, role, tensor.dtype, tensor.shape, tensor.aliases};
    if (tensor.step != nullptr) storage.step = *tensor.step;
    if (moments != DType::f32) storage.moment_dtype = moments;
    manifest.plan.push_back(std::move(storage));
    given.push_back({tensor.name, FieldKind::data, own_memory(tensor)});
    if (slots.empty()) return {};

    const auto listed = optimizer_of_.find(tensor.name);
    if (listed == optimizer_of_.end() && !manifest.optimizers.empty()) {
      return about(tensor.name,
                   fail(Code::BadUsage, "{} has moments or slots, but is in no optimizer's group.", tensor.name));
    }
    const std::uint64_t optimizer = manifest.optimizers.empty() ? 0 : listed->second;
    const std::string prefix =
        manifest.optimizers.empty() ? OptimizerSettings().name : manifest.optimizers[optimizer].name;
    for (const Tensor::Slot& slot : slots) {
      if (const FieldKind kind = field_kind_of(slot.name); moments && kind != FieldKind::data) {
        given.push_back({tensor.name, kind, slot});
        continue;
      }
      const std::string name = dotted(dotted(prefix, tensor.name), slot.name);
      manifest.plan.push_back({.name = name,
                               .role = Role::state,
                               .dtype = slot.dtype,
                               .shape = slot.shape.value_or(Shape()),
                               .slot = Slot{tensor.name, slot.name, optimizer}});
      given.push_back({name, FieldKind::data, slot});
    }
    return {};
  }

  std::unordered_map<std::string, std::uint64_t> optimizer_of_;
};

// A rank's groups may also name the weights of other ranks.
Status check_own_part(Manifest manifest) {
  std::unordered_set<std::string> own;
  for (const Storage& storage : manifest.plan) own.insert(storage.name);
  for (Optimizer& optimizer : manifest.optimizers) {
    for (Group& group : optimizer.groups) {
      std::erase_if(group.members, [&](const Member& member) { return !own.contains(member.name); });
    }
  }
  CKPT_TRY(Catalog::make(std::move(manifest)));
  return {};
}

Result<Manifest> manifest_of_all(Ranks& ranks, Manifest mine, bool has_optimizers) {
  if (ranks.size() == 1) return mine;
  CKPT_TRY(agree(ranks, check_own_part(mine)));
  CKPT_TRY(check_same(ranks, has_optimizers ? "given" : "", ranks_differ_in("whether they give optimizers")));
  Manifest merged = CKPT_TRY(merge_manifests(ranks, mine));
  if (!has_optimizers) imply_optimizer(merged);
  return merged;
}

using Memories = std::vector<FieldMemory>;

// By field.
Result<Memories> bind_all(const Catalog& catalog, const std::vector<Given>& given) {
  Memories memories;
  for (const Given& one : given) {
    const std::size_t field = CKPT_TRY(catalog.find_field(one.storage, one.kind));
    memories.push_back(CKPT_TRY(FieldMemory::bind(catalog, field, one.memory, true)));
  }
  std::ranges::sort(memories, {}, [](const FieldMemory& memory) { return memory.box.field; });
  return memories;
}

// For a process that has every field whole.
class ProgramSource final : public Source {
 public:
  ProgramSource(std::shared_ptr<const Catalog> checked, Memories memories)
      : Source(std::move(checked), ""), memories_(std::move(memories)) {}

  [[nodiscard]] std::string_view format() const override { return "memory"; }
  [[nodiscard]] Status read(const Piece& piece, std::span<std::byte> out) const override {
    return memories_[piece.field].read(catalog(), piece.start, out);
  }

 private:
  Memories memories_;
};

}  // namespace

Result<Shard> shard_of(Ranks& ranks, Sharding& sharding, const Contents& contents, const Path& destination) {
  Description mine = CKPT_TRY(agree(ranks, Description::make(contents)));
  const std::shared_ptr<const Catalog> catalog =
      CKPT_TRY(manifest_of_all(ranks, std::move(mine.manifest), !contents.optimizers.empty()).and_then(Catalog::make));
  Memories memories = CKPT_TRY(agree(ranks, bind_all(*catalog, mine.given)));
  const auto is_whole = [&](const FieldMemory& memory) {
    return memory.elements() == catalog->field(memory.box.field).elements;
  };
  if (ranks.size() == 1 && std::ranges::all_of(memories, is_whole)) {
    return Shard(std::unique_ptr<Source>(std::make_unique<ProgramSource>(catalog, std::move(memories))));
  }
  std::erase_if(memories, [](const FieldMemory& memory) { return memory.elements() == 0; });
  std::vector<Held> boxes;
  for (const FieldMemory& memory : memories) boxes.push_back({memory.box});
  const auto read = [catalog, held = std::make_shared<Memories>(std::move(memories))](std::size_t box,
                                                                                      std::uint64_t start, auto out) {
    return (*held)[box].read(*catalog, start, out);
  };
  return sharding.shard(ranks, catalog, std::move(boxes), read, stripe_bytes_for(destination));
}

}  // namespace ckpt
