// tenon test
#include <cmath>
#include <set>

#include "core/support/files.hpp"
#include "core/support/text.hpp"
#include "frontend/cli/commands.hpp"
#include "frontend/data/formats.hpp"

namespace tenon::cli {
namespace {

namespace fs = std::filesystem;

/// The defaults of ONNX's own runner, which a test's data.json may replace.
struct Tolerance {
  double relative = 1e-3;
  double absolute = 1e-7;
};

Tolerance read_tolerance(const fs::path& file) {
  Tolerance tolerance;
  if (!fs::exists(file)) return tolerance;
  const Setting given = within([&] { return file.string(); }, [&] { return parse_json(MappedFile(file).bytes); });
  if (given["rtol"]) tolerance.relative = given["rtol"].as_real();
  if (given["atol"]) tolerance.absolute = given["atol"].as_real();
  return tolerance;
}

void compare(const std::string& name, const Tensor& got, const Tensor& wanted, Tolerance tolerance) {
  if (got.is_none() && wanted.is_none()) return;
  if (got.is_sequence() && wanted.is_sequence()) {
    require(got.count() == wanted.count(), name, " has ", got.count(), " items; expected ", wanted.count());
    for (int64_t i = 0; i < got.count(); ++i) compare(text(name, ".", i), got.items()[i], wanted.items()[i], tolerance);
    return;
  }
  require(got.has_shape() && wanted.has_shape() && got.dtype() == wanted.dtype() && got.shape() == wanted.shape(), name,
          " is ", got, "; expected ", wanted);
  if (!floats.contains(got.dtype())) {
    const std::string_view bytes = bytes_of(got);
    const int64_t at = std::ranges::mismatch(bytes, bytes_of(wanted)).in1 - bytes.begin();
    return require(at == std::ssize(bytes), name, " differs at element ", at / size_of(got.dtype()));
  }
  // Two steps of bfloat16, as in ONNX's runner.
  if (got.dtype() == DType::bfloat16) tolerance.relative = std::max(tolerance.relative, 0x1p-6);
  const std::vector<double> a = got.to_vector<double>();
  const std::vector<double> b = wanted.to_vector<double>();
  for (size_t i = 0; i < a.size(); ++i) {
    const bool close = std::isfinite(b[i])
                           ? std::abs(a[i] - b[i]) <= tolerance.absolute + tolerance.relative * std::abs(b[i])
                           : a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i]));
    require(close, name, " is ", a[i], " at element ", i, "; expected ", b[i]);
  }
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
               compare(text("'", session.outputs()[i].name, "'"), got[i], wanted[i], tolerance);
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
