// tenon test
#include <set>

#include "frontend/check/compare.hpp"
#include "frontend/cli/commands.hpp"
#include "tenon/support/files.hpp"
#include "tenon/support/text.hpp"

namespace tenon::cli {
namespace {

namespace fs = std::filesystem;

/// The defaults of ONNX's own runner, unless a test's data.json replaces them.
Tolerance read_tolerance(const fs::path& file) {
  Tolerance tolerance = {1e-3, 1e-7};
  if (!fs::exists(file)) return tolerance;
  const Setting given = within([&] { return file.string(); }, [&] { return parse_json(MappedFile(file).bytes); });
  if (given["rtol"]) tolerance.relative = given["rtol"].as_real();
  if (given["atol"]) tolerance.absolute = given["atol"].as_real();
  return tolerance;
}

/// <stem>_0.pb and so on, one for each of `values`.
std::vector<Tensor> read_numbered(const fs::path& folder, const char* stem, const std::vector<ValueInfo>& values) {
  const auto file = [&](size_t i) { return folder / text(stem, "_", i, ".pb"); };
  require(!fs::exists(file(values.size())), "it has more files than the model's ", values.size(), " ", stem, "s");
  std::vector<Tensor> tensors;
  for (const ValueInfo& value : values) tensors.push_back(read_pb(file(tensors.size()), value.type));
  return tensors;
}

void run_test(const fs::path& folder, const SessionOptions& options) {
  const InferenceSession session(Model::load(folder / "model.onnx"), options);
  const Tolerance tolerance = read_tolerance(folder / "data.json");
  std::set<fs::path> data_sets;
  for (const fs::path& entry : fs::directory_iterator(folder)) {
    if (entry.filename().string().starts_with("test_data_set_")) data_sets.insert(entry);
  }
  require(!data_sets.empty(), "it has no test_data_set_N folder");
  for (const fs::path& data : data_sets) {
    within([&] { return data.filename().string(); },
           [&] {
             const std::vector<Tensor> got = session.run(read_numbered(data, "input", session.inputs()));
             const std::vector<Tensor> wanted = read_numbered(data, "output", session.outputs());
             for (size_t i = 0; i < got.size(); ++i) {
               require_close(text("'", session.outputs()[i].name, "'"), got[i], wanted[i], tolerance);
             }
           });
  }
}

std::set<fs::path> find_tests(const fs::path& folder) {
  require(fs::is_directory(folder), folder.string(), " is not a folder");
  std::set<fs::path> found;
  for (const fs::path& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.filename() == "model.onnx") found.insert(entry.parent_path());
  }
  require(!found.empty(), folder.string(), " holds no model.onnx");
  return found;
}

}  // namespace

int test_command(const Arguments& arguments) {
  const SessionOptions options = load_settings(arguments).options;
  int passed = 0;
  int failed = 0;
  for (const std::string& given : arguments.folders) {
    for (const fs::path& folder : find_tests(given)) {
      try {
        run_test(folder, options);
        print("ok   " + folder.string());
        ++passed;
      } catch (const Error& error) {
        print(text("FAIL ", folder.string(), ": ", error.what()));
        ++failed;
      }
    }
  }
  print(text(passed, " passed, ", failed, " failed"));
  return failed == 0 ? 0 : 1;
}

}  // namespace tenon::cli
