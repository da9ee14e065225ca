#include "tests/support/disk.h"

#include <algorithm>
#include <array>
#include <set>

namespace ckpt::testing {

std::optional<Disk::Id> Disk::find(const Path& path) const {
  Id id = 0;
  for (const Path& part : path) {
    if (part == ".") continue;
    const auto found = names(id).find(part.native());
    if (found == names(id).end()) return std::nullopt;
    id = found->second;
  }
  return id;
}

std::map<std::string, std::string_view> Disk::contents() const {
  std::map<std::string, std::string_view> all;
  for (std::vector<std::pair<std::string, Id>> folders{{"", 0}}; !folders.empty();) {
    const auto [prefix, folder] = std::move(folders.back());
    folders.pop_back();
    for (const auto& [name, id] : names(folder)) {
      const std::string path = prefix + name + (is_folder(id) ? "/" : "");
      all[path] = bytes(id);
      if (is_folder(id)) folders.emplace_back(path, id);
    }
  }
  return all;
}

void Disk::Image::apply(const Change& change) {
  if (change.kind == Change::Kind::link) {
    names.erase(change.gone);
    if (!change.name.empty()) names[change.name] = change.node;
  } else if (change.kind == Change::Kind::resize) {
    bytes.resize(change.offset);
  } else {
    bytes.resize(std::max<std::size_t>(bytes.size(), change.offset + change.bytes.size()));
    bytes.replace(change.offset, change.bytes.size(), change.bytes);
  }
}

// Only the start of the write lands, or only its end; the file may have grown for all of it.
void Disk::Image::apply_torn(Change write, Dice& dice) {
  const std::size_t tear = dice.below(write.bytes.size() + 1);
  if (dice.percent(50)) bytes.resize(std::max<std::size_t>(bytes.size(), write.offset + write.bytes.size()));
  if (dice.percent(50)) {
    write.bytes.resize(tear);
  } else {
    write.bytes.erase(0, tear);
    write.offset += tear;
  }
  apply(write);
}

void Disk::change(Id id, Change made) {
  Node& node = nodes_.at(id);
  node.cached.apply(made);
  node.unsynced.push_back(std::move(made));
}

Disk::Id Disk::create(const Path& path, bool folder) {
  const Id id = next_id();
  nodes_[id].folder = folder;
  change(parent_of(path), {.kind = Change::Kind::link, .name = path.filename(), .node = id});
  return id;
}

void Disk::write(Id file, std::uint64_t offset, std::string_view bytes) {
  change(file, {.kind = Change::Kind::write, .offset = offset, .bytes = std::string(bytes)});
}

void Disk::resize(Id file, std::uint64_t bytes) { change(file, {.kind = Change::Kind::resize, .offset = bytes}); }

void Disk::rename(const Path& from, const Path& to) {
  const Id source = parent_of(from);
  const Id target = parent_of(to);
  Change arrival{.kind = Change::Kind::link, .name = to.filename(), .node = names(source).at(from.filename())};
  if (source == target) {
    arrival.gone = from.filename();
  } else {
    arrival.move = ++moves_;
    change(source, {.kind = Change::Kind::link, .gone = from.filename(), .move = moves_});
  }
  change(target, std::move(arrival));
}

void Disk::remove(const Path& path) { change(parent_of(path), {.kind = Change::Kind::link, .gone = path.filename()}); }

void Disk::put(const Path& path, std::string_view bytes) { write(create(path, false), 0, bytes); }

void Disk::sync(Id id) {
  Node& node = nodes_.at(id);
  for (const Change& each : node.unsynced) node.durable.apply(each);
  node.unsynced.clear();
}

void Disk::sync_all() {
  for (const auto& node : nodes_) sync(node.first);
}

void Disk::forget_writes(Id file) {
  std::erase_if(nodes_.at(file).unsynced, [](const Change& each) { return each.kind == Change::Kind::write; });
}

Disk Disk::after_power_cut(Dice& dice) const {
  constexpr std::array<std::uint64_t, 8> kChances{0, 25, 50, 50, 50, 75, 75, 100};
  const std::uint64_t chance = kChances.at(dice.below(kChances.size()));
  std::set<std::uint64_t> lost_moves;
  for (const auto& [id, node] : nodes_) {
    for (const Change& each : node.unsynced) {
      if (each.move != 0 && !each.name.empty() && !dice.percent(chance)) lost_moves.insert(each.move);
    }
  }
  Disk after;
  for (std::set<Id> reached{0}; !reached.empty();) {
    const Id id = reached.extract(reached.begin()).value();
    const Node& node = nodes_.at(id);
    Image image = node.durable;
    for (const Change& each : node.unsynced) {
      const bool arrival = each.move != 0 && !each.name.empty();
      if (lost_moves.contains(each.move) || (!arrival && !dice.percent(chance))) continue;
      if (each.kind == Change::Kind::write && dice.percent(30)) {
        image.apply_torn(each, dice);
      } else {
        image.apply(each);
      }
    }
    for (const auto& entry : image.names) reached.insert(entry.second);
    after.nodes_[id] = {.folder = node.folder, .cached = image, .durable = image};
  }
  return after;
}

}  // namespace ckpt::testing
