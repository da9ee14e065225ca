#include "tools/report/chart.h"

#include <algorithm>
#include <cmath>
#include <set>

namespace ckpt::report {
namespace {

constexpr double kWidth = 960, kHeight = 320, kLeft = 56, kRight = 24, kTop = 12, kBottom = 44;

struct Axis {
  double from, to;  // on the page
  double low = INFINITY, high = -INFINITY;

  void cover(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }

  [[nodiscard]] double at(double value) const {
    return from + (to - from) * (high > low ? (value - low) / (high - low) : 0.5);
  }

  // Multiples of 1, 2 or 5 times a power of ten.
  [[nodiscard]] std::vector<double> ticks(double least_gap) const {
    constexpr int kMost = 10;
    const double rough = std::max((high - low) / 8, least_gap);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double gap = power * (rough <= power ? 1 : rough <= 2 * power ? 2 : rough <= 5 * power ? 5 : 10);
    std::vector<double> values;
    for (int index = 0; index < kMost; ++index) {
      if (const double value = (std::ceil(low / gap) + index) * gap; value <= high) values.push_back(value);
    }
    return values;
  }
};

std::string curve_svg(const Curve& curve, const Axis& x, const Axis& y, std::string_view kind) {
  constexpr std::size_t kFewEnoughForDots = 60;
  std::string line;
  std::string extras;
  for (const Curve::Stretch& stretch : curve.stretches()) {
    const double left = x.at(stretch.sum.step / stretch.count);
    const double top = y.at(stretch.sum.value / stretch.count);
    line += fmt::format("{:.1f},{:.1f} ", left, top);
    if (stretch.count > 1) {
      extras += fmt::format(R"(<path class="range" d="M{:.1f} {:.1f}V{:.1f}"/>)", left, y.at(stretch.low),
                            y.at(stretch.high));
    } else if (curve.stretches().size() <= kFewEnoughForDots) {
      extras += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {:.0f}: {:.5g}</title></circle>)",
                            left, top, stretch.sum.step, stretch.sum.value);
    }
  }
  return fmt::format(R"(<g class="{}"><polyline points="{}"/>{}</g>)", kind, line, extras);
}

}  // namespace

std::string loss_chart(const Findings& findings) {
  Axis x{kLeft, kWidth - kRight};
  Axis y{kHeight - kBottom, kTop};
  for (const Curve* curve : {&findings.loss, &findings.validation}) {
    for (const Curve::Stretch& stretch : curve->stretches()) {
      x.cover(stretch.sum.step / stretch.count);
      y.cover(stretch.low);
      y.cover(stretch.high);
    }
  }
  if (x.low > x.high) return "";
  for (const StepFindings& step : findings.steps) {
    if (step.report.step) x.cover(static_cast<double>(*step.report.step));
  }

  std::string svg = fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="Loss by step">)", kWidth, kHeight);
  for (const double tick : y.ticks(1e-9)) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{1:.1f}" dy="4" text-anchor="end">{4:.4g}</text>)",
        kLeft, y.at(tick), kWidth - kRight, kLeft - 8, tick);
  }
  for (const double tick : x.ticks(1)) {
    svg += fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x.at(tick), kHeight - 8, tick);
  }
  for (const std::uint64_t step : std::set(findings.resumes.begin(), findings.resumes.end())) {
    if (static_cast<double>(step) < x.low || static_cast<double>(step) > x.high) continue;
    svg += fmt::format(R"(<path class="resume" d="M{:.1f} {}V{}"><title>resumed from step {}</title></path>)",
                       x.at(static_cast<double>(step)), kTop, kHeight - kBottom, step);
  }
  svg += curve_svg(findings.loss, x, y, "loss") + curve_svg(findings.validation, x, y, "validation");
  for (const StepFindings& step : findings.steps) {
    if (!step.report.step) continue;
    svg += fmt::format(R"(<path class="save {}" d="M{:.1f} {}l5 10h-10z"><title>step {} saved</title></path>)",
                       step.report.ok() ? "good" : "bad", x.at(static_cast<double>(*step.report.step)),
                       kHeight - kBottom + 6, *step.report.step);
  }
  return svg + "</svg>";
}

}  // namespace ckpt::report
