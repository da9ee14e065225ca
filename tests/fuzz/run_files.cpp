// The input as a marker, as the intent of a rollback, as a head, as a log, and as a name in a run folder.
#include "format/run/head.h"
#include "format/run/line_log.h"
#include "format/run/listing.h"
#include "tests/fuzz/target.h"
#include "tests/support/simulated_file_system.h"

namespace ckpt::fuzz {

constexpr std::uint64_t kStep = 40;

std::vector<std::string> seeds() {
  RunHead head{"0123456789abcdef", 2, "writer"};
  head.steps = head.aside = {{kStep, object_name(step_file_name(kStep), head, 1), 4096, {}, true, {3}}};
  head.texts[kLogName] = {{{object_name("lines.txt", head, 2), 9}}, "{}\n"};
  return {encode_run_head(head),
          encode_marker({kStep, step_file_name(kStep), 4096, {}, true}),
          encode_intent({kStep, "rollback_0001"}),
          "{\"step\":39,\"loss\":1.5}\n{\"step\":40,\"sample\":\"\\n\"}\n{\"step\":41}\n{\"st",
          marker_name(kStep),
          step_file_name(kStep) + ".0123456789abcdef.tmp"};
}

void try_input(std::string_view input) {
  if (const Result<Marker> marker = decode_marker(input, kStep); accepted(marker)) {
    require(Path(marker->file).filename() == marker->file, "a marker names a file in its own folder");
    const std::string text = encode_marker(*marker);
    require(decode_marker(text, kStep).map(encode_marker) == text, "a marker can be written again");
  }
  if (const Result<Intent> intent = decode_intent(input); accepted(intent)) {
    require(intent->folder.find_first_of("/.") == std::string::npos, "a rollback stays in aside/");
    require(decode_intent(encode_intent(*intent)) == *intent, "an intent can be written again");
  }
  if (const Result<RunHead> head = decode_run_head(input); accepted(head)) {
    for (const std::string& name : head->names()) require(Path(name).filename() == name, "a head lists only its own");
    require(decode_run_head(encode_run_head(*head)).map(&RunHead::names) == head->names(),
            "a head can be written again");
  }

  testing::SimulatedFileSystem fs;
  fs.disk.put(kLogName, input);
  const std::unique_ptr<File> log = fs.open(kLogName, Access::update).value();
  const std::uint64_t end = plan_cut(*log, kStep).value().tail;
  require(end <= whole_lines_end(*log).value() && (end == 0 || input[end - 1] == '\n'), "a log is cut after a line");
  require(log->resize(end) && plan_cut(*log, kStep).value().tail == end, "a second cut changes nothing");

  if (input.empty() || input.find('/') != std::string_view::npos) return;
  fs.disk.put(input, "");
  accepted(list_run(fs, "."));
}

}  // namespace ckpt::fuzz
