// An array file in any format is read, and its elements are used.
#include "tenon/arrays.hpp"

#include "tests/fuzz/fuzz.hpp"

namespace tenon::fuzz {
namespace {

void use(const Tensor& value) {
  for (const Tensor& item : value.items()) use(item);
  if (value.has_shape()) value.clone().converted(DType::float64);
}

void read(const std::filesystem::path& file, const Tensor& like) {
  attempt([&] { use(read_arrays({{"x0", file}}, {{"x0", like}}).at("x0")); });
}

void read_in_each_format(std::string_view bytes) {
  // The first bytes tell .npy, .npz, IDX and gzip apart, and the name tells the others.
  for (const char* name : {"array", "array.safetensors"}) {
    const std::filesystem::path file = put(name, bytes);
    read(file, Tensor::of_type(DType::bfloat16));
    attempt([&] {
      for (const auto& [key, array] : read_arrays(file)) use(array);
    });
  }
  const std::filesystem::path file = put("array.pb", bytes);
  for (const auto& [kind, flags] :
       {std::pair{TENON_TENSOR, 0}, {TENON_SEQUENCE, 0}, {TENON_TENSOR, TENON_IS_OPTIONAL}}) {
    Tensor like = Tensor::of_type(DType::float32);
    like.set_kind(kind, flags);
    read(file, like);
  }
}

}  // namespace
}  // namespace tenon::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  tenon::fuzz::read_in_each_format(tenon::fuzz::as_chars(data, size));
  return 0;
}
