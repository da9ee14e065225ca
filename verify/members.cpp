#include "verify/members.h"

#include <algorithm>
#include <set>

#include "format/base/json_value.h"
#include "format/base/value_access.h"
#include "format/file/frame.h"
#include "format/foreign/common/folder.h"
#include "format/foreign/common/side_file.h"
#include "format/foreign/common/zip.h"
#include "format/foreign/gguf/gguf.h"
#include "format/foreign/hf/folder.h"
#include "format/foreign/hf/safetensors.h"
#include "format/foreign/identify.h"
#include "format/foreign/llmc/files.h"
#include "format/foreign/torch/dcp.h"
#include "format/foreign/torch/load.h"
#include "format/run/head.h"

namespace ckpt {
namespace {

// A whole file may be past our limits, or newer than we are.
bool is_beyond_us(Code code) {
  constexpr std::array kCodes{Code::TooManyValues,   Code::FileTooLarge, Code::NestingTooDeep, Code::RankTooLarge,
                              Code::TooManyStorages, Code::UnknownDType, Code::InvalidName,    Code::InvalidValue,
                              Code::NewerVersion,    Code::NewerFeature};
  return std::ranges::count(kCodes, code) != 0;
}

// What may be meant in a file of no known kind: one that was left out of a download, or JSON of another dialect.
bool may_be_meant(Code code) {
  return code == Code::LfsPointer || code == Code::MissingShard || code == Code::EmptyFile ||
         code == Code::MalformedFile;
}

bool is_checkpoint(const Path& name, std::string_view start) {
  if (foreign::looks_like_zip(start)) return start.find("data.pkl") != start.npos;
  return foreign::looks_like_torch(start) || foreign::looks_like_gguf(start) || start.starts_with(kMagic) ||
         llmc_magic(start) == kLlmcModelMagic || name.extension() == ".gguf" || name.extension() == ".safetensors" ||
         (foreign::looks_like_safetensors(start) && start.substr(8, 2) == "{\"");
}

class Members {
 public:
  // Without a catalog, the folder is one of steps, which are left out.
  Members(FileSystem& fs, Path folder, const Catalog* catalog, const OpenOptions& options, Report& report)
      : fs_(fs),
        catalog_(catalog),
        folder_(std::move(folder)),
        options_{options.check, options.work},
        report_(report) {}

  Status validate() {
    const std::set<std::string> told = name_the_files();
    std::set<std::string> nested;
    const auto skip = [&](const std::string& name) {
      const Path path(name);
      if (catalog_ == nullptr && (is_run_file(name) || is_object_name(name) || name == kAsideName ||
                                  foreign::trainer_step_of(name) || foreign::llmc_step_of(name)))
        return true;
      const bool step = foreign::trainer_step_of(name) && fs_.entry(folder_ / name) == Entry::folder;
      if (step || (foreign::is_dcp_index(path.filename().native()) && path.has_parent_path())) {
        nested.insert(step ? path : path.parent_path());
      }
      return step || path.filename().native().starts_with('.') || name.ends_with(".tmp") || told.contains(name);
    };
    for (const std::string& name : CKPT_TRY(foreign::list_side_files(fs_, folder_, skip))) {
      if (options_.work.poll) CKPT_TRY(options_.work.poll());
      const Status whole = validate_file(name);
      if (!whole && whole.error().code == Code::Cancelled) return Failure(whole.error());
      if (!whole) add(name, whole.error(), !foreign::is_of_known_kind(name) && may_be_meant(whole.error().code));
    }
    for (const std::string& name : nested) {
      if (is_checkpoint_folder(name)) CKPT_TRY(validate_checkpoint(name));
    }
    return {};
  }

 private:
  // The files of which the report already has a problem. One that is about no tensor gets its file's name.
  std::set<std::string> name_the_files() {
    std::set<std::string> files;
    for (Error& problem : report_.problems) {
      const std::string file = Path(problem.path).lexically_relative(folder_);
      if (problem.name.empty() && catalog_->find(file)) problem = foreign::about_member(folder_, file, problem);
      files.insert(problem.name);
    }
    return files;
  }

  [[nodiscard]] bool is_checkpoint_folder(const std::string& name) const {
    const std::vector<std::string> names = fs_.list(folder_ / name).value_or(std::vector<std::string>());
    // A step has no steps, though a link in it may lead back to itself.
    if (foreign::trainer_step_of(name)) return !foreign::trainer_step_of(folder_.filename().native());
    return std::ranges::any_of(names, [](const std::string& each) { return each.ends_with(".distcp"); });
  }

  Status validate_file(const std::string& name) {
    if (CKPT_TRY(fs_.entry(folder_ / name)) == Entry::none) return foreign::dangling_link();
    if (catalog_ != nullptr) {
      const std::optional<std::size_t> storage = catalog_->find(name);
      if (!storage || !catalog_->plan()[*storage].attachment) return {};
    }
    foreign::Store store(fs_);
    const foreign::Window file = CKPT_TRY(store.add_file(folder_ / name));
    // Opening the folder has checked those that it needs.
    if (catalog_ == nullptr || !foreign::is_needed(name)) CKPT_TRY(foreign::check_side_file(store, name, file));
    if (name.ends_with(foreign::kHfIndexSuffix)) return check_shards(name, CKPT_TRY(foreign::read_index(store, file)));
    return is_checkpoint(name, CKPT_TRY(store.sniff(file))) ? validate_checkpoint(name) : Status();
  }

  // A download often has the index of weights in a second format, and none of their shards.
  Status check_shards(const Path& index, std::string_view text) {
    const Value json = CKPT_TRY(parse_python_json(text, index.native()));
    const auto* weight_map = json["weight_map"].as<Value::Map>();
    if (weight_map == nullptr) return {};
    const std::vector<std::string> names = CKPT_TRY(fs_.list(folder_ / index.parent_path()));
    std::set<std::string> missing;
    for (const Value::Pair& pair : *weight_map) missing.insert(key_text(pair.value));
    const std::size_t present = std::erase_if(missing, [&](const std::string& shard) {
      return !foreign::stays_inside(shard) || fs_.entry(folder_ / index.parent_path() / shard) == Entry::file;
    });
    if (missing.empty() || (present == 0 && foreign::find_hf_weights(names) != index.filename())) return {};
    return fail(Code::MissingShard, "its shard {} is missing. Copy or download the whole folder again.",
                *missing.begin());
  }

  Status validate_checkpoint(const std::string& name) {
    return validate_path(fs_, folder_ / name, options_, [&](const Report& alone) {
      for (const Error& problem : alone.problems) add(name, problem, false);
      for (const Error& warning : alone.warnings) add(name, warning, true);
    });
  }

  // An optimizer in a file of its own is always unpaired, and a kind that we do not read is not ours to judge.
  void add(const std::string& name, const Error& finding, bool warning) {
    if (finding.code == Code::UnpairedState || finding.code == Code::Unsupported) return;
    Error told = foreign::about_member(folder_, name, finding);
    if (is_beyond_us(told.code)) told.message += " So it was not checked.";
    if (warning || is_beyond_us(told.code)) {
      report_.warnings.push_back(std::move(told));
    } else {
      report_.add_problem(std::move(told));
    }
  }

  FileSystem& fs_;
  const Catalog* catalog_;
  Path folder_;
  OpenOptions options_;
  Report& report_;
};

}  // namespace

Status validate_members(FileSystem& fs, const Source& source, const OpenOptions& options, Report& report) {
  if (fs.entry(source.path()) != Entry::folder) return {};
  Status done = foreign::check_finished(fs, source.path());
  if (!done) report.add_problem(done.error());
  done = Members(fs, source.path(), &source.catalog(), options, report).validate();
  if (done || done.error().code == Code::Cancelled) return done;
  report.add_problem(done.error());
  return {};
}

Result<Report> validate_beside_steps(FileSystem& fs, const Path& folder, const OpenOptions& options) {
  Report report{.path = folder};
  const Status done = Members(fs, folder, nullptr, options, report).validate();
  if (!done && done.error().code == Code::Cancelled) return Failure(done.error());
  if (!done) report.warnings.push_back(done.error());
  return report;
}

}  // namespace ckpt
