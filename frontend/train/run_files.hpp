// Tells the files that a run wrote from those of its user, who may keep anything in the output folder.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace tenon {

/// Under the output folder.
namespace run_file {
inline constexpr const char* model = "model.onnx";
inline constexpr const char* best_model = "best.onnx";
inline constexpr const char* adapter = "adapter";
inline constexpr const char* best_adapter = "best-adapter";
inline constexpr const char* metrics = "metrics.jsonl";
inline constexpr const char* report = "report.html";
inline constexpr const char* learned = "learned.json";
inline constexpr const char* events = "events.out.tfevents.tenon";
inline constexpr const char* checkpoints = "checkpoints";

std::filesystem::path checkpoint(int64_t step);
/// What a checkpoint is renamed to.
std::filesystem::path damaged(const std::filesystem::path& checkpoint);
}  // namespace run_file

/// The checkpoints in an output folder, by step.
std::map<int64_t, std::filesystem::path> list_checkpoints(const std::filesystem::path& folder);

/// The files of the run in a folder, relative to it: the checkpoints from the oldest on, and then the others.
/// Fails if something that no run wrote has a name that a run needs.
std::vector<std::filesystem::path> files_of_run(const std::filesystem::path& folder);

/// Deletes what a run leaves when it is killed while it writes.
void remove_partial_files(const std::filesystem::path& folder);

}  // namespace tenon
