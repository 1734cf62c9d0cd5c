#include <unistd.h>

#include <fstream>

#include "tenon/arrays.hpp"
#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

namespace fs = std::filesystem;

const char* const linear = R"(
  <ir_version: 8, opset_import: ["": 18]>
  g (float[N, 5] x) => (float[N, 3] y)
  <float[5, 3] w = {1, 0, 0, 0, 1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0}, float[3] b = {0, 0, 0}> { y = Gemm(x, w, b) })";

Tensors samples(int64_t count) {
  return {{"x", Tensor::filled(DType::float32, {count, 5}, 0.5)}, {"label", Tensor::filled(DType::int64, {count}, 1)}};
}

struct Project {
  Project() {
    fs::create_directory(folder);
    Model::from_text(linear).save(folder / "model.onnx");
    write_arrays(folder / "train.npz", samples(22));
    write_arrays(folder / "validation.npz", samples(9));
  }
  ~Project() { fs::remove_all(folder); }

  fs::path folder = fs::temp_directory_path() / text("tenon-fuzz-", getpid());
};

}  // namespace

const fs::path& project() {
  static const Project made;
  return made.folder;
}

fs::path put(const fs::path& name, std::string_view bytes) {
  fs::path file = project() / name;
  std::ofstream(file, std::ios::binary) << bytes;
  return file;
}

}  // namespace tenon::fuzz

// A session loads the packs, since libFuzzer follows only the code that is loaded before it starts.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const tenon::InferenceSession session(tenon::Model::from_text(tenon::fuzz::linear));
  return 0;
}
