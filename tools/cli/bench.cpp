#include "tools/bench/bench.h"

#include "format/base/json.h"
#include "format/base/parallel.h"
#include "tools/cli/command.h"
#include "tools/cli/output.h"
#include "trainer/kernels/isa.h"

namespace ckpt::cli {
namespace {

class BenchCommand final : public Command {
 public:
  [[nodiscard]] Help help() const override {
    return {"bench", "Measure this machine: matrix products, saving and loading, or planning a sharded save",
            "  ckpt bench matmul\n"
            "  ckpt bench io /scratch --json\n"
            "  ckpt bench plan 1024"};
  }

  std::vector<Argument> arguments() override {
    return {
        positionals("WHAT", words_, "matmul; io and a folder on the disk to measure; or plan and a number of ranks"),
        flag("--json", json_, "Print a line of JSON"),
        option("--repeats", "N", repeats_, "Times to measure, for the median; 5 for matmul and 3 for io"),
        option("--precision", "f32|bf16", precision_, "For matmul, as in `ckpt train`; by default f32")};
  }

  Result<int> run() override {
    const std::optional<std::uint64_t> repeats = parse_count(repeats_);
    if (!repeats_.empty() && !(repeats >= 1 && repeats <= 1000)) {
      return fail(Code::BadUsage, "--repeats needs a number from 1 to 1000, not \"{}\".", repeats_);
    }
    if (precision_ != "f32" && precision_ != "bf16") {
      return fail(Code::BadUsage, "--precision needs one of f32, bf16, not \"{}\".", precision_);
    }
    if (words_.size() == 1 && words_[0] == "matmul") return matmul(repeats.value_or(5));
    if (precision_ != "f32") return fail(Code::BadUsage, "only `ckpt bench matmul` takes --precision.");
    if (words_.size() == 2 && words_[0] == "io") return io(repeats.value_or(3));
    if (words_.size() == 2 && words_[0] == "plan") return plan(parse_count(words_[1]).value_or(0));
    return fail(Code::BadUsage, "say `ckpt bench matmul`, `ckpt bench io DIR` or `ckpt bench plan RANKS`.");
  }

 private:
  [[nodiscard]] Result<int> matmul(std::uint64_t repeats) const {
    CKPT_TRY(select_isa_from_environment());
    const MatmulReport report =
        CKPT_TRY(bench_matmul(precision_ == "bf16" ? Precision::bf16 : Precision::f32, repeats));
    Json json{{"cpu", report.cpu},
              {"isa", isa_name()},
              {"threads", thread_count()},
              {"precision", precision_},
              {"peak_gflops", report.peak_gflops}};
    Rows rows{{"rows x inputs x outputs", "product", "error", "GFLOP/s", "of peak"}};
    const auto describe_layer = [&](const MatmulReport::Layer& layer) {
      Json entry{{"rows", layer.rows}, {"inputs", layer.inputs}, {"outputs", layer.outputs}};
      for (const auto& [name, error, gflops] : layer.products) {
        const double share = gflops / report.peak_gflops;
        entry["products"][name] = {{"gflops", gflops}, {"share_of_peak", share}, {"relative_error", error}};
        rows.push_back({say("{} x {} x {}", layer.rows, layer.inputs, layer.outputs), name, say("{:.1e}", error),
                        say("{:.1f}", gflops), say("{:.0f}%", 100 * share)});
      }
      return entry;
    };
    json.update(describe_layer(report.large));
    json["small"] = describe_layer(report.small);
    print(json_ ? json_line(json)
                : say("{} ({}, {} threads) has a measured peak of {:.0f} GFLOP/s.", report.cpu, isa_name(),
                      thread_count(), report.peak_gflops));
    if (!json_) print_table(rows, "llrrr");
    return 0;
  }

  [[nodiscard]] Result<int> io(std::uint64_t repeats) const {
    const IoReport report = CKPT_TRY(bench_io(words_[1], repeats));
    const double gigabytes = static_cast<double>(report.file_bytes) / 1e9;
    print(json_ ? say(R"({{"save_s":{:.3f},"load_s":{:.3f},"two_pass_load_s":{:.3f},"bytes":{}}})", report.save_s,
                      report.load_s, report.two_pass_load_s, report.file_bytes)
                : say("{}: durable save {:.2f} s ({:.2f} GB/s), verified load {:.2f} s ({:.2f} GB/s), in two passes "
                      "{:.2f} s",
                      human_bytes(report.file_bytes), report.save_s, gigabytes / report.save_s, report.load_s,
                      gigabytes / report.load_s, report.two_pass_load_s));
    return 0;
  }

  [[nodiscard]] Result<int> plan(std::uint64_t ranks) const {
    if (ranks == 0 || ranks > kMaxThreads) return fail(Code::BadUsage, "RANKS is a number from 1 to {}.", kMaxThreads);
    const PlanReport most = CKPT_TRY(bench_plan(ranks));
    const Json json{{"ranks", ranks},
                    {"bytes", most.file_bytes},
                    {"cpu_s", most.cpu_s},
                    {"again_cpu_s", most.again_cpu_s},
                    {"plan_messages", most.plan_messages},
                    {"plan_bytes", most.plan_bytes},
                    {"rounds", most.rounds},
                    {"save_messages", most.save_messages},
                    {"sent_bytes", most.sent_bytes},
                    {"written_bytes", most.written_bytes},
                    {"least_written_bytes", most.least_written_bytes}};
    if (json_) {
      print(json_line(json));
      return 0;
    }
    print(say("{} weights with both moments, {}, on {} simulated ranks. The most of any rank:", most.kWeights,
              human_bytes(most.file_bytes), ranks));
    print(say("  planning: {:.3f} s of CPU, {} in {} messages; {:.3f} s at later saves", most.cpu_s,
              human_bytes(most.plan_bytes), most.plan_messages, most.again_cpu_s));
    print(say("  the save: sends {} in {} messages over {} rounds; writes {} (the least is {})",
              human_bytes(most.sent_bytes), with_commas(most.save_messages), most.rounds,
              human_bytes(most.written_bytes), human_bytes(most.least_written_bytes)));
    return 0;
  }

  std::vector<std::string> words_;
  std::string repeats_, precision_ = "f32";
  bool json_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace ckpt::cli
