#include "tools/api/loading.h"

#include <algorithm>
#include <map>

#include "format/file/piece_buffer.h"
#include "format/layout/floats.h"
#include "format/optimizer/table.h"
#include "format/run/schedule.h"

namespace ckpt {
namespace {

// The fields of a weight's moments and slots, by their names.
using StateFields = std::vector<std::pair<std::string, std::size_t>>;

// By storage. A slot whose name the weight has already, from another optimizer, stays a tensor of its own.
std::vector<StateFields> state_fields(const Catalog& catalog) {
  std::vector<StateFields> states(catalog.plan().size());
  for (std::size_t index = 0; index < states.size(); ++index) {
    for (const char* key : {kFirstMomentKey, kSecondMomentKey}) {
      if (const auto field = catalog.layout().find(index, field_kind_of(key))) states[index].emplace_back(key, *field);
    }
  }
  for (std::size_t index = 0; index < states.size(); ++index) {
    const std::optional<Slot>& slot = catalog.plan()[index].slot;
    const std::optional<std::size_t> owner = slot ? catalog.find(slot->owner) : std::nullopt;
    if (!slot || !owner || std::ranges::count(states[*owner], slot->name, &StateFields::value_type::first) != 0)
      continue;
    states[*owner].emplace_back(slot->name, index);  // field i is the data of storage i
  }
  return states;
}

// The one that the program which saved it had.
DType original_dtype(const Catalog& catalog, std::size_t field) {
  const Field& stored = catalog.field(field);
  return stored.kind == FieldKind::data ? stored.dtype : catalog.storage_of(field).moment_dtype.value_or(DType::f32);
}

class Matcher {
 public:
  Matcher(const Catalog& catalog, bool may_cast)
      : taken(catalog.layout().fields().size()),
        step_taken(catalog.plan().size()),
        catalog_(catalog),
        states_(state_fields(catalog)),
        may_cast_(may_cast) {}

  Status add(const Tensor& tensor) {
    const std::vector<Tensor::Slot> slots = CKPT_TRY(slots_of(tensor));
    const std::optional<std::size_t> index = catalog_.find(tensor.name);
    if (!index) return note(tensor.name, "is missing from the checkpoint");
    const Storage& stored = catalog_.plan()[*index];
    if (const auto [first, is_new] = askers_.emplace(*index, tensor.name); !is_new) {
      return note(tensor.name, "is stored as one tensor with " + first->second);
    }
    const std::size_t mismatches_before = mismatches.size();
    CKPT_TRY(bind(tensor.name, *index, own_memory(tensor)));
    if (mismatches.size() != mismatches_before) {
      for (const auto& [name, field] : states_[*index]) taken[field] = 1;
      return {};
    }
    for (const Tensor::Slot& slot : slots) {
      const auto found = std::ranges::find(states_[*index], slot.name, &StateFields::value_type::first);
      CKPT_TRY(found != states_[*index].end() ? bind(say("{} of {}", slot.name, tensor.name), found->second, slot)
                                              : note(tensor.name, say("is stored without {}", slot.name)));
    }
    targets.has_optimizer_state |= !slots.empty();
    if (tensor.step == nullptr) return {};
    if (!stored.step) return note(tensor.name, "is stored without a step");
    targets.steps.emplace_back(tensor.step, *stored.step);
    step_taken[*index] = 1;
    return {};
  }

  // Once `taken` has the fields of all ranks.
  void note_surplus(Surplus surplus) {
    for (std::size_t field = 0; field < taken.size() && surplus != Surplus::anything; ++field) {
      const Storage& stored = catalog_.storage_of(field);
      const FieldKind kind = catalog_.field(field).kind;
      const bool is_state = kind != FieldKind::data || stored.slot;
      if (taken[field] != 0 || stored.attachment || (is_state && surplus == Surplus::optimizer_state)) continue;
      const bool has_weight = taken[catalog_.field(field).storage] != 0;
      if (kind == FieldKind::data) std::ignore = note(stored.name, "is extra in the checkpoint");
      if (kind != FieldKind::data && has_weight)
        std::ignore = note(catalog_.field_title(field), "is extra in the checkpoint");
    }
  }

  // Once `step_taken` is that of all ranks. A step that is the checkpoint's own is not lost.
  void note_dropped_steps() {
    for (std::size_t index = 0; index < step_taken.size(); ++index) {
      const Storage& stored = catalog_.plan()[index];
      if (step_taken[index] != 0 || !stored.step || stored.step == catalog_.manifest().step) continue;
      std::ignore = note(stored.name, say("has a step of its own, {}, which needs Tensor::step", *stored.step));
    }
  }

  Targets targets;
  std::vector<std::uint64_t> taken;       // by field
  std::vector<std::uint64_t> step_taken;  // by storage
  std::string mismatches;

 private:
  Status note(const std::string& title, const std::string& how) {
    mismatches += "\n" + say("  {} {}", title, how);
    return {};
  }

  Status bind(const std::string& title, std::size_t field, const Tensor::Slot& slot) {
    taken[field] = 1;
    const DType dtype = original_dtype(catalog_, field);
    const Shape& shape = catalog_.storage_of(field).shape;
    const bool fits = slot.dtype == dtype || slot.dtype == catalog_.field(field).dtype ||
                      (may_cast_ && is_float(dtype) && dtype != DType::f4e2m1x2 && converts_to_f32(slot.dtype));
    if (!fits || shape != slot.shape) {
      return note(title, say("is stored as {} {}, not {} {}", dtype_name(dtype), shape_text(shape),
                             dtype_name(slot.dtype), shape_text(slot.shape.value_or(Shape()))));
    }
    targets.memories.push_back(CKPT_TRY(FieldMemory::bind(catalog_, field, slot, false)));
    return {};
  }

  const Catalog& catalog_;
  std::vector<StateFields> states_;
  bool may_cast_;
  std::map<std::size_t, std::string> askers_;  // by storage
};

// Collective. Plans a save of the same boxes, so that a hole shows now and not after the training up to the next one.
Status check_no_holes(Ranks& ranks, const Catalog& catalog, const Targets& targets) {
  std::vector<Held> boxes;
  for (const FieldMemory& memory : targets.memories) boxes.push_back({memory.box});
  for (std::size_t index = 0; index < catalog.plan().size(); ++index) {
    if (catalog.plan()[index].attachment) boxes.push_back({whole_box(catalog, index)});
  }
  return make_schedule(ranks, catalog, std::move(boxes), 0).map([](const Schedule&) {});
}

// Through the host's memory, a stretch at a time.
Status fill_in_stretches(const Source& source, const FieldMemory& memory, PieceBuffer& buffer) {
  constexpr std::uint64_t kStretchBytes = 32 * kPieceBytes;
  const std::uint64_t width = dtype_width(source.catalog().field(memory.box.field).dtype);
  for (std::uint64_t first = 0; first < memory.elements(); first += kStretchBytes / width) {
    const BoxTarget target{memory.box, first,
                           buffer.take(std::min(kStretchBytes, (memory.elements() - first) * width))};
    CKPT_TRY(read_boxes(source, {&target, 1}, {}));
    CKPT_TRY(memory.write(source.catalog(), first, target.out));
  }
  return {};
}

}  // namespace

std::vector<StoredTensor> stored_tensors(const Catalog& catalog) {
  const std::vector<StateFields> states = state_fields(catalog);
  std::vector<bool> is_listed_as_slot(catalog.layout().fields().size());
  for (const StateFields& state : states) {
    for (const auto& [name, field] : state) is_listed_as_slot[field] = true;
  }
  std::vector<StoredTensor> tensors;
  for (std::size_t index = 0; index < states.size(); ++index) {
    const Storage& storage = catalog.plan()[index];
    if (storage.attachment || is_listed_as_slot[index]) continue;
    tensors.push_back(
        {storage.name, storage.dtype, storage.shape, storage.step, storage.role == Role::state, storage.aliases});
    for (const auto& [name, field] : states[index]) {
      tensors.back().slots.push_back({name, original_dtype(catalog, field), catalog.storage_of(field).shape});
    }
  }
  return tensors;
}

std::vector<OptimizerSettings> stored_optimizers(const Catalog& catalog) {
  std::vector<OptimizerSettings> optimizers;
  for (const Optimizer& optimizer : catalog.manifest().optimizers) {
    OptimizerSettings settings{optimizer.name, optimizer.class_name};
    for (const Group& group : optimizer.groups) {
      settings.groups.push_back({group.options});
      for (const Member& member : group.members) settings.groups.back().weights.push_back(member.name);
    }
    optimizers.push_back(std::move(settings));
  }
  return optimizers;
}

Result<Targets> find_targets(Ranks& ranks, const Source& source, std::span<const Tensor> tensors, Surplus surplus,
                             bool may_cast) {
  Matcher matcher(source.catalog(), may_cast);
  Status added;
  for (const Tensor& tensor : tensors) added = added.and_then([&] { return matcher.add(tensor); });
  CKPT_TRY(agree(ranks, added));
  CKPT_TRY(all_reduce_max(ranks, matcher.taken));
  matcher.note_surplus(surplus);
  if (surplus == Surplus::nothing) {
    CKPT_TRY(all_reduce_max(ranks, matcher.step_taken));
    if (matcher.mismatches.empty()) matcher.note_dropped_steps();
  }
  Failure failure = fail(Code::PlanMismatch, "the checkpoint does not fit these tensors, and nothing was changed:");
  failure.value().message += matcher.mismatches;
  CKPT_TRY(agree(ranks, matcher.mismatches.empty() ? Status() : at(source.path(), std::move(failure))));
  if (surplus == Surplus::nothing)
    CKPT_TRY(at(source.path(), check_no_holes(ranks, source.catalog(), matcher.targets)));
  return std::move(matcher.targets);
}

Status fill(const Source& source, const Targets& targets) {
  std::vector<BoxTarget> in_place;
  PieceBuffer buffer;
  for (const FieldMemory& memory : targets.memories) {
    if (memory.device.write || memory.dtype != source.catalog().field(memory.box.field).dtype) {
      CKPT_TRY(fill_in_stretches(source, memory, buffer));
    } else if (memory.elements() != 0) {
      in_place.push_back(
          {memory.box, 0, {static_cast<std::byte*>(memory.data), memory.elements() * dtype_width(memory.dtype)}});
    }
  }
  CKPT_TRY(read_boxes(source, in_place, {}));
  for (const auto& [place, step] : targets.steps) *place = step;
  return {};
}

}  // namespace ckpt
