#include "frontend/cli/op_times.hpp"

#include <cmath>

#include "tenon/support/files.hpp"

namespace tenon::cli {
namespace {

double microseconds(Profile::Clock::duration length) {
  return std::chrono::duration<double, std::micro>(length).count();
}

}  // namespace

OpTimes::OpTimes(const std::function<void()>& call, size_t runs) {
  Profile profile;
  for (size_t run = 0; run < runs; ++run) call();
  events_ = std::move(profile.events);

  std::map<std::string, Total> by_op;
  double all = 0;
  for (const Profile::Event& event : events_) {
    Total& total = by_op[event.op];
    ++total.calls;
    total.milliseconds += microseconds(event.length) / 1e3;
    all += microseconds(event.length) / 1e3;
  }
  for (const auto& [op, total] : by_op) {
    totals_.push_back(
        {op, total.calls / runs, total.milliseconds / static_cast<double>(runs), total.milliseconds / all});
  }
  std::sort(totals_.begin(), totals_.end(), [](const Total& a, const Total& b) { return a.share > b.share; });
}

std::vector<Strings> OpTimes::table() const {
  std::vector<Strings> rows;
  for (const Total& total : totals_) {
    rows.push_back({total.op, text("x", total.calls), text(std::round(total.milliseconds * 1e4) / 1e4, " ms"),
                    text(std::round(total.share * 1e3) / 10, "%")});
  }
  return rows;
}

Json OpTimes::json() const {
  std::vector<Json> rows;
  for (const Total& total : totals_) {
    rows.push_back(
        Json::object({{"op", total.op}, {"calls", total.calls}, {"ms", total.milliseconds}, {"share", total.share}}));
  }
  return Json::array(rows);
}

void OpTimes::write_trace(const std::string& file) const {
  std::vector<Json> slices;
  for (const Profile::Event& event : events_) {
    slices.push_back(Json::object({{"name", event.op},
                                   {"ph", "X"},
                                   {"pid", 0},
                                   {"tid", 0},
                                   {"ts", microseconds(event.start - events_[0].start)},
                                   {"dur", microseconds(event.length)},
                                   {"args", Json::object({{"node", event.node}})}}));
  }
  write_atomically(file, text(Json::object({{"traceEvents", Json::array(slices)}}), "\n"));
}

}  // namespace tenon::cli
