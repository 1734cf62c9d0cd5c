// Sequences of maps that have the same keys. They are sequences of rows, with the keys and the whole matrix stored
// after.
#include "tenon/tensor.hpp"

namespace tenon {
namespace {

const Tensor& stored_after_rows(const Tensor& maps, int index) {
  require(maps.is_maps() && maps.owner(), "a value of ", maps, " was read as a sequence of maps");
  return (*static_cast<const std::vector<Tensor>*>(maps.owner().get()))[maps.count() + index];
}

}  // namespace

Tensor Tensor::maps(const Tensor& keys, const Tensor& values) {
  require((DType::int64 | DType::string).contains(keys.dtype()), "keys are int64 or strings, not ", keys.dtype());
  require(keys.rank() == 1 && values.rank() == 2 && values.shape()[1] == keys.count(), "the keys ", keys,
          " do not fit the values ", values);
  const Tensor matrix = values.owned();
  const int64_t rows = matrix.shape()[0];
  std::vector<Tensor> stored;
  stored.reserve(rows + 2);
  for (int64_t row = 0; row < rows; ++row) {
    stored.push_back(matrix.view(matrix.dtype(), keys.shape(), row * keys.count() * size_of(matrix.dtype())));
  }
  stored.push_back(keys.owned());
  stored.push_back(matrix);

  Tensor made = of_type(matrix.dtype());
  made.set_kind(TENON_SEQUENCE, keys.dtype() == DType::string ? TENON_HAS_STRING_KEYS : TENON_HAS_INT64_KEYS);
  made.abi_.count = rows;
  made.owner_ = std::make_shared<const std::vector<Tensor>>(std::move(stored));
  return made;
}

const Tensor& Tensor::keys() const { return stored_after_rows(*this, 0); }
const Tensor& Tensor::values() const { return stored_after_rows(*this, 1); }

}  // namespace tenon
