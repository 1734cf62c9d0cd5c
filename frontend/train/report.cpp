#include "frontend/train/report.hpp"

#include <cmath>
#include <fstream>
#include <map>

#include "frontend/train/progress.hpp"
#include "tenon/support/files.hpp"

namespace tenon {
namespace {

/// Also tells a report from other pages, so it never changes.
constexpr const char* page_opening =
    "<!DOCTYPE html>\n<html lang='en'><meta charset='utf-8'>"
    "<meta name='viewport' content='width=device-width, initial-scale=1'><title>";

constexpr const char* style = R"(
:root { color-scheme: light dark; --page: #f6f7f9; --card: #fff; --ink: #1c2430; --faint: #5d6877; --grid: #e3e7ec;
        --training: #2a6fdb; --validation: #d9600a }
@media (prefers-color-scheme: dark) {
  :root { --page: #12161c; --card: #1b212a; --ink: #e6eaf0; --faint: #9aa5b4; --grid: #2d3542;
          --training: #6ea8ff; --validation: #ffa257 } }
body { font: 15px/1.45 system-ui, sans-serif; background: var(--page); color: var(--ink); max-width: 1160px;
       margin: 0 auto; padding: 24px }
h1 { font-size: 22px; margin: 0; overflow-wrap: anywhere } h2 { font-size: 15px; margin: 0 0 6px }
h2 span { font-weight: 400; font-size: 13px; margin-left: 12px }
dl { display: flex; flex-wrap: wrap; gap: 8px 40px } dt { color: var(--faint); font-size: 13px }
dd { margin: 0; font-size: 22px }
main { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 16px;
       margin-bottom: 16px }
section { background: var(--card); border: 1px solid var(--grid); border-radius: 8px; padding: 14px 16px }
pre { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere }
text { fill: var(--faint); font-size: 12px } line { stroke: var(--grid) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round } circle { fill: currentColor }
.training { color: var(--training) } .validation { color: var(--validation) }
)";

constexpr const char* reloading = "<meta http-equiv='refresh' content='10'>";

// The plot's area within its picture.
constexpr double width = 540;
constexpr double height = 270;
constexpr double left = 58;
constexpr double right = width - 22;
constexpr double top = 10;
constexpr double bottom = height - 40;

/// More points than this are averaged, which smooths a noisy curve and bounds the page's size.
constexpr size_t max_points = 400;
constexpr size_t max_markers = 40;
/// Values that span this ratio get a logarithmic axis.
constexpr double logarithmic_ratio = 200;

using Point = Curve::Point;
using Curves = std::map<std::string, Curve>;

std::string escaped(std::string_view raw) {
  std::string safe;
  for (const char c : raw) {
    const bool is_markup = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    safe += is_markup ? text("&#", static_cast<int>(c), ";") : std::string(1, c);
  }
  return safe;
}

/// A range with ticks at 1, 2 or 5 times a power of ten.
struct Axis {
  Axis(double least, double most, double finest) {
    const double span = most > least ? most - least : std::max(std::abs(most), 1e-9);
    const double power = std::pow(10, std::floor(std::log10(span / 5)));
    const double ratio = span / 5 / power;
    tick = std::max(finest, power * (ratio > 5 ? 10 : ratio > 2 ? 5 : ratio > 1 ? 2 : 1));
    first = std::floor(least / tick);
    intervals = std::max(1.0, std::ceil(most / tick) - first);
  }

  /// From 0 to 1.
  double position(double value) const { return (value / tick - first) / intervals; }
  double at_tick(int i) const { return (first + i) * tick; }

  double tick;
  double first;
  double intervals;
};

std::string label(double x, double y, const char* anchor, const std::string& content) {
  return text("<text x='", x, "' y='", y, "' text-anchor='", anchor, "'>", content, "</text>");
}

/// Of the curves with these names that were logged.
std::string chart(const std::string& title, const std::vector<std::string>& names, const Curves& curves,
                  int64_t steps) {
  Curves shown;
  std::vector<double> values;
  for (const std::string& name : names) {
    if (!curves.contains(name)) continue;
    for (const Point& point : (shown[name] = curves.at(name)).points) values.push_back(point.value);
  }
  if (values.empty()) return "";
  const auto [least, most] = std::ranges::minmax(values);
  const bool logarithmic = title == "Loss" && least > 0 && most / least > logarithmic_ratio;
  const auto scaled = [&](double value) { return logarithmic ? std::log10(value) : value; };
  const bool from_zero = !logarithmic && least > 0 && !names[0].starts_with("val_");
  const Axis across(0, static_cast<double>(steps), 1);
  const Axis up(from_zero ? 0 : scaled(least), scaled(most), logarithmic ? 1 : 0);
  const auto x_of = [&](double step) { return left + (right - left) * across.position(step); };
  const auto y_of = [&](double position) { return bottom - (bottom - top) * up.position(position); };

  std::string svg = label((left + right) / 2, height - 4, "middle", "step");
  for (int i = 0; i <= across.intervals; ++i) {
    svg += label(x_of(across.at_tick(i)), bottom + 18, "middle", to_text(std::llround(across.at_tick(i))));
  }
  for (int i = 0; i <= up.intervals; ++i) {
    const double y = y_of(up.at_tick(i));
    svg += text("<line x1='", left, "' x2='", right, "' y1='", y, "' y2='", y, "'/>");
    svg += label(left - 8, y + 4, "end", to_text(logarithmic ? std::pow(10, up.at_tick(i)) : up.at_tick(i)));
  }
  std::string legend;
  for (const auto& [name, curve] : shown) {
    const char* kind = name.starts_with("val_") ? "validation" : "training";
    const std::string averaged = curve.stride > 1 ? text(", means of ", curve.stride) : "";
    legend += text("<span class='", kind, "'>&#9679; ", kind, averaged, "</span>");
    std::string line;
    std::string markers;
    for (const Point& point : curve.points) {
      const double x = x_of(point.step);
      const double y = y_of(scaled(point.value));
      line += text(x, ",", y, " ");
      if (curve.points.size() > max_markers) continue;
      markers += text("<circle r='3.5' cx='", x, "' cy='", y, "'><title>step ", std::llround(point.step), ": ",
                      point.value, "</title></circle>");
    }
    svg += text("<g class='", kind, "'><polyline points='", line, "'/>", markers, "</g>");
  }
  return text("<section><h2>", escaped(title), legend, "</h2><svg role='img' aria-label='", escaped(title),
              " by step' viewBox='0 0 ", width, " ", height, "'>", svg, "</svg></section>\n");
}

/// In YAML's layout: the first two levels a key to a line, and the rest in brackets.
std::string settings_text(const Setting& setting, size_t depth) {
  if (setting.kind == Setting::Kind::scalar) return setting.text;
  const bool is_map = setting.kind == Setting::Kind::map;
  std::vector<std::string> parts;
  for (const Setting& item : setting.items) {
    if (item) parts.push_back((is_map ? item.key + ": " : "") + settings_text(item, depth + 1));
  }
  if (!is_map) return to_text(parts);
  return depth == 0 ? join(parts, "\n") : depth == 1 ? "\n  " + join(parts, "\n  ") : "{" + join(parts) + "}";
}

}  // namespace

bool is_report(std::string_view start) { return start.starts_with(page_opening); }

void Curve::add(double step, double value) {
  last = value;
  if (points.size() == max_points && points.back().count == stride) {
    stride *= 2;
    for (size_t i = 0; i < points.size() / 2; ++i) {
      const Point& a = points[2 * i];
      const Point& b = points[2 * i + 1];
      points[i] = {(a.step + b.step) / 2, (a.value + b.value) / 2, stride};
    }
    points.resize(points.size() / 2);
  }
  if (points.empty() || points.back().count == stride) points.emplace_back();
  Point& point = points.back();
  ++point.count;
  point.step += (step - point.step) / point.count;
  point.value += (value - point.value) / point.count;
}

Report::Report(const std::filesystem::path& metrics) {
  std::ifstream lines(metrics);
  for (std::string line; std::getline(lines, line);) {
    const Setting logged = parse_json(line);
    Record record{logged["step"].as_integer()};
    for (const Setting& entry : logged.entries()) {
      if (entry && entry.key != "step") record.values.emplace_back(entry.key, entry.as_real());
    }
    add(record);
  }
}

void Report::add(const Record& record) {
  step_ = record.step;
  for (const auto& [name, value] : record.values) {
    if (!std::isfinite(value)) continue;
    curves_[name].add(static_cast<double>(step_), value);
    if (name == "val_loss" && (!lowest_loss_ || value < lowest_loss_->value)) lowest_loss_ = {name, value, step_};
  }
}

void Report::write(const std::filesystem::path& file, const SessionFile& settings, const Standing& standing) const {
  std::string figures;
  const auto add_figure = [&](const std::string& name, const std::string& value) {
    figures += text("<div><dt>", escaped(name), "</dt><dd>", value, "</dd></div>");
  };
  add_figure("status", standing.status);
  add_figure("steps", standing.total_steps > step_ ? text(step_, " of ", standing.total_steps) : to_text(step_));
  add_figure("time", duration_text(standing.seconds));
  if (const std::optional<BestResult> best = standing.best ? standing.best : lowest_loss_) {
    add_figure("best step", to_text(best->step));
    add_figure("best " + best->metric, to_text(best->value));
  }
  std::string charts = chart("Loss", {"loss", "val_loss"}, curves_, step_);
  for (const auto& [name, curve] : curves_) {
    if (name == "loss" || name.starts_with("val_")) add_figure("last " + name, to_text(curve.last));
    if (name.starts_with("val_") && name != "val_loss") charts += chart(name, {name}, curves_, step_);
  }
  charts += chart("Learning rate", {"lr"}, curves_, step_);
  charts += chart("Samples per second", {"samples_per_second"}, curves_, step_);

  const std::string title = escaped(settings.output.string());
  write_atomically(file, text(page_opening, title, "</title>", standing.status == Standing::running ? reloading : "",
                              "<style>", style, "</style>\n<h1>", title, "</h1><dl>", figures, "</dl>\n<main>\n",
                              charts, "</main>\n<section><h2>Settings</h2><pre>",
                              escaped(settings_text(settings.settings, 0)), "</pre></section></html>\n"));
}

}  // namespace tenon
