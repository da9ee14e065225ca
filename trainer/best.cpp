#include "trainer/best.h"

#include "format/foreign/core/json_value.h"
#include "format/run/line_log.h"

namespace ckpt {

Result<std::optional<Best>> find_best(FileSystem& fs, const Path& folder, const Survey& survey) {
  std::optional<Best> best;
  if (!survey.chosen || CKPT_TRY(fs.entry(folder / kLogName)) == Entry::none) return best;
  const std::unique_ptr<File> log = CKPT_TRY(fs.open(folder / kLogName, Access::read));
  CKPT_TRY(for_each_line(*log, [&](const std::string& text, std::uint64_t) {
    if (text.find("\"val_loss\"") == std::string::npos) return true;
    const Value line = foreign::parse_json(text, kLogName).value_or(Value());
    const std::optional<std::uint64_t> step = line["step"].count();
    const std::optional<double> loss = line["val_loss"].number();
    if (!step || !loss || *step > survey.chosen->step || survey.listing.find(*step) == nullptr) return true;
    if (!best || static_cast<float>(*loss) < best->loss) best = Best{*step, static_cast<float>(*loss)};
    return true;
  }));
  return best;
}

}  // namespace ckpt
