#include "frontend/train/run_files.hpp"

#include <cinttypes>
#include <fstream>
#include <optional>

#include "frontend/tables/learned.hpp"
#include "frontend/train/checkpoint.hpp"
#include "frontend/train/event_file.hpp"
#include "frontend/train/report.hpp"

namespace tenon {
namespace {

namespace fs = std::filesystem;

constexpr const char* model_files[] = {run_file::model,
                                       "model.onnx.data",
                                       run_file::best_model,
                                       "best.onnx.data",
                                       "adapter/adapter_config.json",
                                       "adapter/adapter_model.safetensors",
                                       "best-adapter/adapter_config.json",
                                       "best-adapter/adapter_model.safetensors"};

/// Of a checkpoint's name.
std::optional<int64_t> step_of(const fs::path& name) {
  int64_t step = 0;
  const bool has_number = std::sscanf(name.c_str(), "step-%" SCNd64, &step) == 1;
  return has_number && name == run_file::checkpoint(step).filename() ? std::optional(step) : std::nullopt;
}

std::vector<fs::path> names_in(const fs::path& folder) {
  std::vector<fs::path> names;
  std::error_code no_folder;
  for (const fs::path& file : fs::directory_iterator(folder, no_folder)) names.push_back(file.filename());
  return names;
}

/// A link that leads nowhere counts too.
bool is_there(const fs::path& file) { return fs::exists(fs::symlink_status(file)); }

/// Enough for a line of the log.
std::string start_of(const fs::path& file) {
  std::string start(256, 0);
  start.resize(std::ifstream(file).read(start.data(), std::ssize(start)).gcount());
  return start;
}

/// A run that was killed may have left it empty, or within its first line.
bool is_log(std::string_view start) {
  constexpr std::string_view opening = R"({"step": )";
  if (start.find('}') == std::string_view::npos) return start.starts_with(opening) || opening.starts_with(start);
  const auto has = [&](std::string_view part) { return start.find(part) != std::string_view::npos; };
  return start.starts_with(opening) && (has(R"(, "samples_per_second": )") || has(R"(, "val_loss": )"));
}

/// Each with what tells from its start that a run wrote it.
constexpr std::pair<const char*, bool (*)(std::string_view)> marked_files[] = {{run_file::learned, tables::is_learned},
                                                                               {run_file::events, is_event_file},
                                                                               {run_file::report, is_report},
                                                                               {run_file::metrics, is_log}};

}  // namespace

fs::path run_file::checkpoint(int64_t step) { return fs::path(checkpoints) / text("step-", step, ".safetensors"); }

fs::path run_file::damaged(const fs::path& checkpoint) { return checkpoint.string() + ".damaged"; }

std::map<int64_t, fs::path> list_checkpoints(const fs::path& folder) {
  std::map<int64_t, fs::path> found;
  for (const fs::path& name : names_in(folder / run_file::checkpoints)) {
    if (const auto step = step_of(name)) found[*step] = folder / run_file::checkpoint(*step);
  }
  return found;
}

std::vector<fs::path> files_of_run(const fs::path& folder) {
  const auto require_ours = [&](const fs::path& name, bool is_ours) {
    require(is_ours, (folder / name).string(),
            " is in the output folder, but no run of Tenon wrote it; move it, or set another output");
  };
  const auto has_file = [&](const fs::path& name) {
    if (is_there(folder / name)) require_ours(name, fs::is_regular_file(folder / name));
    return is_there(folder / name);
  };
  require_ours(run_file::checkpoints,
               !is_there(folder / run_file::checkpoints) || fs::is_directory(folder / run_file::checkpoints));

  // The log, the report and a whole checkpoint show who wrote them. Models and damaged checkpoints do not, so they
  // count as a run's only beside one of those.
  std::vector<fs::path> checkpoints;
  std::vector<fs::path> others;
  std::vector<fs::path> unmarked;
  bool has_run = false;
  for (const fs::path& name : names_in(folder / run_file::checkpoints)) {
    const bool is_set_aside = name == run_file::damaged(name.stem()) && step_of(name.stem());
    if (is_set_aside) checkpoints.push_back(run_file::checkpoints / name);
  }
  for (const auto& [step, file] : list_checkpoints(folder)) {
    const fs::path& name = checkpoints.emplace_back(run_file::checkpoint(step));
    const std::optional<bool> is_marked = has_file(name) ? has_checkpoint_mark(file) : std::nullopt;
    require_ours(name, is_marked.value_or(true));
    if (!is_marked) unmarked.push_back(name);
    has_run = has_run || is_marked.has_value();
  }
  for (const char* name : model_files) {
    if (has_file(name)) unmarked.push_back(others.emplace_back(name));
  }
  for (const auto& [name, is_ours] : marked_files) {
    if (!has_file(name)) continue;
    const std::string start = start_of(folder / name);
    require_ours(name, is_ours(start));
    others.emplace_back(name);
    has_run = has_run || !start.empty();
  }
  for (const fs::path& name : unmarked) require_ours(name, has_run);

  checkpoints.insert(checkpoints.end(), others.begin(), others.end());
  return checkpoints;
}

void remove_partial_files(const fs::path& folder) {
  for (const fs::path& place :
       {folder, folder / run_file::checkpoints, folder / run_file::adapter, folder / run_file::best_adapter}) {
    // write_atomically() calls them <file>.<process id>.partial.
    for (const fs::path& name : names_in(place)) {
      const std::string id = name.stem().extension();
      const fs::path file = name.stem().stem();
      const bool has_id = id.size() > 1 && id.find_first_not_of("0123456789", 1) == std::string::npos;
      const bool is_ours = step_of(file) || file == run_file::report || file == run_file::learned ||
                           std::ranges::count(model_files, (place / file).lexically_relative(folder)) > 0;
      if (name.extension() == ".partial" && has_id && is_ours) fs::remove(place / name);
    }
  }
}

}  // namespace tenon
