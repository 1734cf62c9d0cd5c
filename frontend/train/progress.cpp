#include "frontend/train/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "tenon/sdk/error.hpp"

namespace tenon {
namespace {

constexpr double seconds_between_bars = 0.2;
constexpr double seconds_between_lines = 5;
constexpr int64_t widest_bar = 30;

bool stderr_is_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

int64_t terminal_columns() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string duration_text(double seconds) {
  const int64_t whole = std::llround(seconds);
  const auto two_digits = [](int64_t number) { return text(number < 10 ? "0" : "", number); };
  const std::string minutes = whole < 3600 ? to_text(whole / 60) : text(whole / 3600, ":", two_digits(whole / 60 % 60));
  return text(minutes, ":", two_digits(whole % 60));
}

Progress::Progress(int64_t done, int64_t total, bool shown)
    : first_(done), total_(total), shown_(shown), on_terminal_(stderr_is_terminal()) {}

void Progress::step(int64_t done, double loss, int64_t samples) {
  if (!shown_) return;
  recent_.steps += 1;
  recent_.samples += samples;
  recent_.loss_sum += loss;
  const double seconds = recent_.clock.seconds();
  const bool at_an_end = done == first_ + 1 || done == total_;
  if (!at_an_end && seconds < (on_terminal_ ? seconds_between_bars : seconds_between_lines)) return;

  char mean_loss[32];
  std::snprintf(mean_loss, sizeof mean_loss, "%#.4g", recent_.loss_sum / recent_.steps);
  const double left = since_start_.seconds() * std::max<int64_t>(total_ - done, 0) / (done - first_);
  const std::string line = text("step ", done, total_ > 0 ? text("/", total_) : "", "  loss ", mean_loss, "  ",
                                std::llround(recent_.samples / seconds), " samples/s",
                                total_ > 0 ? text("  ", duration_text(left), " left") : "");
  recent_ = {};
  if (!on_terminal_) return say(line);

  const int64_t columns = terminal_columns() - 1;
  // Room for the longest likely line, so that the bar keeps its width.
  const int64_t width =
      std::clamp<int64_t>(columns - std::max<int64_t>(std::ssize(line), 62) - 3, 0, total_ > 0 ? widest_bar : 0);
  std::string bar(width * done / std::max(total_, done), '=');
  bar.resize(width, ' ');
  std::fprintf(stderr, "\r%s\033[K", (width > 0 ? text("[", bar, "] ", line) : line.substr(0, columns)).c_str());
  drawn_ = true;
}

void Progress::say(const std::string& line) {
  clear();
  if (shown_) std::fprintf(stderr, "%s\n", line.c_str());
}

void Progress::clear() {
  if (drawn_) std::fputs("\r\033[K", stderr);
  drawn_ = false;
}

}  // namespace tenon
