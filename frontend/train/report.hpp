// report.html: one page, with no script and no link, that plots a run's records and shows its settings.
#pragma once

#include <filesystem>
#include <map>
#include <optional>

#include "frontend/train/record.hpp"
#include "tenon/session_file.hpp"

namespace tenon {

struct BestResult {
  std::string metric;
  double value = 0;
  int64_t step = 0;
};

/// What the records do not tell.
struct Standing {
  static constexpr const char* running = "running";

  std::string status;
  int64_t total_steps = 0;         ///< 0: unknown
  double seconds = 0;              ///< also those before the run was resumed
  std::optional<BestResult> best;  ///< by default, the lowest validation loss
};

/// A bounded number of points, each the mean of `stride` logged values.
struct Curve {
  struct Point {
    double step = 0;
    double value = 0;
    int64_t count = 0;
  };

  void add(double step, double value);

  std::vector<Point> points;
  int64_t stride = 1;
  double last = 0;
};

class Report {
 public:
  /// Begins with the records that a metrics.jsonl has so far.
  explicit Report(const std::filesystem::path& metrics);

  void add(const Record& record);
  /// While the run is running, the page has the browser reload it.
  void write(const std::filesystem::path& file, const SessionFile& settings, const Standing& standing) const;

 private:
  std::map<std::string, Curve> curves_;
  int64_t step_ = 0;
  std::optional<BestResult> lowest_loss_;
};

/// Whether a file that starts so is such a page.
bool is_report(std::string_view start);

}  // namespace tenon
