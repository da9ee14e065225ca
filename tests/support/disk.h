// A disk and its cache, as a value. It promises only what specs/run.md assumes of a real one.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "format/io/file_system.h"

namespace ckpt::testing {

// Draws the same numbers with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : generator_(seed) {}
  std::uint64_t below(std::uint64_t end) { return generator_() % end; }
  bool percent(std::uint64_t chance) { return below(100) < chance; }

 private:
  std::mt19937_64 generator_;
};

// Paths are relative to the root, ".". The caller sees to it that what a call needs is there.
class Disk {
 public:
  using Id = std::uint64_t;

  Disk() { nodes_[0].folder = true; }

  [[nodiscard]] std::optional<Id> find(const Path& path) const;
  [[nodiscard]] bool is_folder(Id id) const { return nodes_.at(id).folder; }
  [[nodiscard]] const std::string& bytes(Id file) const { return nodes_.at(file).cached.bytes; }
  [[nodiscard]] const std::map<std::string, Id>& names(Id folder) const { return nodes_.at(folder).cached.names; }
  [[nodiscard]] Id next_id() const { return nodes_.rbegin()->first + 1; }
  // Every file by its path, and every folder by its path and a slash.
  [[nodiscard]] std::map<std::string, std::string_view> contents() const;

  Id create(const Path& path, bool folder);
  void write(Id file, std::uint64_t offset, std::string_view bytes);
  void resize(Id file, std::uint64_t bytes);
  void rename(const Path& from, const Path& to);
  void remove(const Path& path);
  void put(const Path& path, std::string_view bytes);  // as `cp` would, without a sync

  // Makes durable the changes to this file's bytes, or to this folder's names, and to nothing else.
  void sync(Id id);
  void sync_all();
  // What a failed fsync does on Linux: the writes stay in the cache, and no later sync stores them.
  void forget_writes(Id file);

  // The disk after a power cut. Each unsynced change survives or not, whatever became of those before it, and a write
  // may be torn at any byte. A rename never loses its file unless the folder that it left was synced first.
  [[nodiscard]] Disk after_power_cut(Dice& dice) const;

 private:
  struct Change {
    enum class Kind { write, resize, link } kind;
    std::uint64_t offset = 0;  // of a write; the new size of a resize
    std::string bytes;
    std::string gone;  // a link takes this name away, or gives `name` to `node`, or both at once
    std::string name;
    Id node = 0;
    std::uint64_t move = 0;  // shared by the two halves of a rename between folders
  };
  struct Image {
    std::string bytes;
    std::map<std::string, Id> names;
    void apply(const Change& change);
    void apply_torn(Change write, Dice& dice);
  };
  struct Node {
    bool folder = false;
    Image cached;
    Image durable;
    std::vector<Change> unsynced;
  };

  void change(Id id, Change made);
  [[nodiscard]] Id parent_of(const Path& path) const { return find(path.parent_path()).value_or(0); }

  std::map<Id, Node> nodes_;
  std::uint64_t moves_ = 0;
};

}  // namespace ckpt::testing
