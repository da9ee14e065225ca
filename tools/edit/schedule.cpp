#include "tools/edit/schedule.h"

#include <algorithm>

#include "format/base/value_access.h"
#include "format/foreign/torch/load.h"
#include "format/optimizer/hyperparameters.h"
#include "tools/edit/names.h"

namespace ckpt::edit {
namespace {

constexpr const char* kSchedulerFile = "scheduler.pt";

struct Scale {
  double from = 1, to = 1;

  void operator()(Value* rate) const {
    const std::optional<double> old = rate != nullptr ? plain_value(*rate).number() : std::nullopt;
    if (old && from != to) *rate = *old == from ? to : *old * (to / from);
  }
  bool operator==(const Scale&) const = default;
};

// One optimizer's groups. A scheduler is known by its base_lrs, which are their initial rates.
struct Schedule {
  Value::List initial;
  std::vector<Scale> scales;
};

Result<Scale> scale_group(Draft& draft, const Group& before, Group& group, std::string_view key) {
  const Value old = option_of(before, key);
  const Value initial = option_of(before, "initial_lr");
  if (initial.is_null() || old == option_of(group, key)) return Scale();
  if (!old.number() || !initial.number() || initial.number() == 0.0) {
    return fail(Code::Unsupported, "a scheduler sets this rate, from a tensor or from 0, which cannot be scaled.");
  }
  Scale scale{old.number().value_or(0), option_of(group, key).number().value_or(0)};
  if (scale.from == 0) {
    scale.from = initial.number().value_or(1);
    draft.remarks.emplace_back(
        "The schedule stands at a rate of 0, so the new rate is made the one that it rises to "
        "or fell from. A scheduler that has ended goes back to 0.");
  }
  for (const std::string_view other : {"lr", "initial_lr", "max_lr", "min_lr", "swa_lr"}) {
    if (other != key) scale(find(group.options, other));
  }
  return scale;
}

// A Trainer's side file becomes a tree of the metadata, like its optimizer.pt.
Status unpack_scheduler_file(Draft& draft) {
  const auto part = std::ranges::find_if(
      draft.parts, [](const Part& each) { return each.storage.attachment && each.storage.name == kSchedulerFile; });
  if (part == draft.parts.end()) return {};
  foreign::Store store(any_file_system());
  const foreign::Window file = store.add_input(as_blob(part->views.data));
  Value tree = CKPT_TRY(foreign::load_torch(store, file)).tree;
  bool has_tensors = false;
  walk(tree, "", [&](const Value& value, const std::string&) {
    has_tensors = has_tensors || foreign::tensor_id(value) || tagged(value, "storage") != nullptr;
    return true;
  });
  auto* files = const_cast<Value::Map*>(draft.manifest.metadata[kHfKey].as<Value::Map>());
  if (has_tensors || files == nullptr) {
    return fail(Code::Unsupported, "{} would set the rate again, and cannot be changed. Use --drop {} first.",
                kSchedulerFile, kSchedulerFile);
  }
  files->push_back({kSchedulerFile, Value::Map{{kTorchKey, std::move(tree)}}});
  remove_names(draft, {kSchedulerFile});
  return {};
}

Status scale_scheduler(Value::Map& state, const std::vector<Schedule>& schedules) {
  const Value::List* base = items_of(lookup(state, "base_lrs"));
  const std::vector<Scale>* scales = nullptr;
  for (const Schedule& schedule : schedules) {
    if (base == nullptr || plain_value(*base) != Value(schedule.initial)) continue;
    if (scales != nullptr && *scales != schedule.scales) {
      return fail(Code::Unsupported, "nothing shows which optimizer a scheduler is of. Set all groups alike.");
    }
    scales = &schedule.scales;
  }
  if (scales == nullptr) return {};
  for (const char* key : {"base_lrs", "max_lrs", "min_lrs", "_last_lr"}) {
    auto* rates = const_cast<Value::List*>(items_of(lookup(state, key)));
    if (rates == nullptr || rates->size() != scales->size()) continue;
    for (std::size_t group = 0; group < rates->size(); ++group) (*scales)[group](&(*rates)[group]);
  }
  Value* floor = find(state, "eta_min");
  if (floor == nullptr || plain_value(*floor).number() == 0.0) return {};
  if (std::ranges::count(*scales, scales->front()) != std::ssize(*scales)) {
    return fail(Code::Unsupported, "a scheduler has one eta_min for all groups. Set all groups alike.");
  }
  scales->front()(floor);
  return {};
}

}  // namespace

Status scale_schedules(Draft& draft, const std::vector<Optimizer>& before, std::string_view key) {
  std::vector<Schedule> schedules(before.size());
  bool any = false;
  for (std::size_t number = 0; number < before.size(); ++number) {
    for (std::size_t place = 0; place < before[number].groups.size(); ++place) {
      const Group& old = before[number].groups[place];
      const Scale scale = CKPT_TRY(scale_group(draft, old, draft.manifest.optimizers[number].groups[place], key));
      schedules[number].initial.push_back(option_of(old, "initial_lr"));
      schedules[number].scales.push_back(scale);
      any = any || scale != Scale();
    }
  }
  if (!any) return {};
  CKPT_TRY(unpack_scheduler_file(draft));
  Status scaled;
  for_each_dict(draft.manifest.metadata, [&](Value::Map& state) {
    if (scaled) scaled = scale_scheduler(state, schedules);
  });
  return scaled;
}

}  // namespace ckpt::edit
