#include "format/run/line_log.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "format/io/files.h"

namespace ckpt {
namespace {

constexpr std::uint64_t kLogChunkBytes = 1 << 20;

}  // namespace

Status for_each_line(File& file, const LineVisitor& visit) {
  const std::uint64_t size = CKPT_TRY(file.size());
  std::string line;
  for (std::uint64_t offset = 0; offset < size;) {
    const std::string chunk = CKPT_TRY(read_string(file, offset, std::min(kLogChunkBytes, size - offset)));
    for (const char byte : chunk) {
      ++offset;
      if (byte != '\n') {
        line += byte;
        continue;
      }
      if (!visit(line, offset)) return {};
      line.clear();
    }
  }
  return {};
}

void LineLog::append(std::string_view line) {
  const std::lock_guard lock(mutex_);
  pending_.append(line).push_back('\n');
  // Syncing now and then bounds what is kept in a run that seldom saves.
  std::ignore = pending_.size() > kLogChunkBytes ? sync_locked() : write_pending();
}

Status LineLog::sync() {
  const std::lock_guard lock(mutex_);
  return sync_locked();
}

Status LineLog::write_pending() {
  CKPT_TRY(write_all(*file_, durable_bytes_ + written_, bytes_of(pending_).subspan(written_)));
  written_ = pending_.size();
  return {};
}

Status LineLog::sync_locked() {
  if (pending_.empty()) return {};
  CKPT_TRY(write_pending());
  written_ = 0;
  CKPT_TRY(file_->sync());
  durable_bytes_ += pending_.size();
  pending_.clear();
  return {};
}

Result<LogCut> plan_cut(File& file, std::optional<std::uint64_t> step) {
  LogCut cut;
  if (!step) return cut;
  bool passed = false;
  CKPT_TRY(for_each_line(file, [&](const std::string& line, std::uint64_t after) {
    // The parser would stop at a zero byte, which is what a power cut leaves in a hole.
    if (line.find('\0') != std::string::npos) return true;
    const nlohmann::json entry = nlohmann::json::parse(line, nullptr, false);
    if (!entry.is_object() || !entry.contains("step") || !entry["step"].is_number_unsigned()) return true;
    if (entry["step"].get<std::uint64_t>() > *step) {
      passed = true;
    } else if (passed) {
      cut.late.append(line).push_back('\n');
    } else {
      cut.tail = after;
    }
    return true;
  }));
  return cut;
}

Result<std::uint64_t> whole_lines_end(File& file) {
  for (std::uint64_t end = CKPT_TRY(file.size()); end > 0;) {
    const std::uint64_t count = std::min<std::uint64_t>(end, kBlockBytes);
    end -= count;
    const std::size_t last = CKPT_TRY(read_string(file, end, count)).rfind('\n');
    if (last != std::string::npos) return end + last + 1;
  }
  return 0;
}

}  // namespace ckpt
