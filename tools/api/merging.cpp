#include "tools/api/merging.h"

#include <algorithm>
#include <unordered_set>

namespace ckpt {
namespace {

// What travels in place of a manifest begins with this, and goes on with what the ranks differ in.
constexpr char kDiffers = '!';

bool add_members(Optimizer& ours, const Optimizer& theirs) {
  if (ours.class_name != theirs.class_name || ours.groups.size() != theirs.groups.size()) return false;
  for (std::size_t index = 0; index < ours.groups.size(); ++index) {
    Group& group = ours.groups[index];
    if (group.options != theirs.groups[index].options) return false;
    std::unordered_set<std::string> known;
    for (const Member& member : group.members) known.insert(member.name);
    std::ranges::copy_if(theirs.groups[index].members, std::back_inserter(group.members),
                         [&](const Member& member) { return !known.contains(member.name); });
  }
  return true;
}

void take_optimizer_state(Storage& storage, const Storage& other) {
  if (!storage.step) storage.step = other.step;
  if (storage.role != Role::frozen || other.role != Role::trainable) return;
  storage.role = other.role;
  storage.moment_dtype = other.moment_dtype;
}

bool add_storage(Storage& ours, Storage theirs) {
  take_optimizer_state(ours, theirs);
  take_optimizer_state(theirs, ours);
  return ours == theirs;
}

// Returns what the two differ in, or nothing.
std::string add_manifest(Manifest& ours, const Manifest& theirs) {
  if (ours.step != theirs.step) return "the step";
  if (ours.metadata != theirs.metadata) return "the metadata";
  std::unordered_map<std::string, std::size_t> places;
  for (const Storage& storage : ours.plan) places.emplace(storage.name, places.size());
  for (const Storage& storage : theirs.plan) {
    const auto place = places.find(storage.name);
    if (place == places.end()) {
      ours.plan.push_back(storage);
    } else if (!add_storage(ours.plan[place->second], storage)) {
      return fmt::format("the dtype, shape, step, aliases or moments of {}", storage.name);
    }
  }
  if (ours.optimizers.empty()) ours.optimizers = theirs.optimizers;
  if (theirs.optimizers.empty()) return "";
  if (!std::ranges::equal(ours.optimizers, theirs.optimizers, {}, &Optimizer::name, &Optimizer::name))
    return "their optimizers";
  for (std::size_t index = 0; index < ours.optimizers.size(); ++index) {
    if (!add_members(ours.optimizers[index], theirs.optimizers[index])) {
      return fmt::format("the class, groups or options of {}", ours.optimizers[index].name);
    }
  }
  return "";
}

std::string merge_texts(std::string lower, std::string upper) {
  if (lower == upper || lower.front() == kDiffers) return lower;
  if (upper.front() == kDiffers) return upper;
  Result<Manifest> ours = decode_manifest(lower);
  const Result<Manifest> theirs = decode_manifest(upper);
  const std::string difference = ours && theirs ? add_manifest(*ours, *theirs) : "their versions of ckpt";
  return difference.empty() ? encode_manifest(*ours) : kDiffers + difference;
}

}  // namespace

Result<Manifest> merge_manifests(Ranks& ranks, const Manifest& mine) {
  const std::string merged = CKPT_TRY(all_reduce(ranks, encode_manifest(mine), merge_texts));
  if (merged.front() == kDiffers) return fail(Code::ReplicaMismatch, "the ranks differ in {}.", merged.substr(1));
  return decode_manifest(merged);
}

}  // namespace ckpt
