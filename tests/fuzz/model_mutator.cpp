// Changes a model field by field, since few changes to its bytes would get past protobuf.
#include <cstring>
#include <limits>
#include <random>

#include "tenon/sdk/dtype.hpp"
#include "tests/fuzz/model.hpp"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace tenon::fuzz {
namespace {

using Field = google::protobuf::FieldDescriptor;
using google::protobuf::Message;

constexpr int64_t most_elements = 2048;
const std::vector<int64_t> small_integers = {0, 0, 1, 1, 2, 3, 4, 5, 7, 9, 16, 17, 33, -1, -1, -2, -3, -9};
const std::vector<int64_t> large_integers = {1000,      INT32_MAX,  INT32_MIN, int64_t{1} << 32, int64_t{1} << 62,
                                             INT64_MAX, -INT64_MAX, INT64_MIN};
const std::vector<float> reals = {0, 1, -1, 0.5, 3, 1e-30, 1e10, 3e38, -3e38, INFINITY, -INFINITY, NAN};
const std::vector<DType> dtypes = {DType::float32, DType::float64, DType::float16, DType::int64,  DType::int32,
                                   DType::int8,    DType::uint8,   DType::uint64,  DType::boolean};

class Mutator {
 public:
  Mutator(onnx::ModelProto& model, unsigned seed) : model_(model), random_(seed) { collect(model); }

  void mutate() {
    const size_t kind = tensors_.empty() ? 0 : below(10);
    if (kind < 5) return change_field();
    onnx::TensorProto& tensor = *pick(tensors_);
    if (kind < 7) return change_element(tensor);
    kind < 9 ? change_shape(tensor) : change_type(tensor.data_type());
  }

  /// Makes each tensor's data, and a fed one's declaration, agree with its type and shape.
  void repair() {
    for (onnx::TensorProto* tensor : tensors_) {
      double count = 1;
      for (const int64_t size : tensor->dims()) count *= static_cast<double>(size);
      const bool has_type = tensor->data_type() > 0 && tensor->data_type() < dtype_count;
      if (!has_type || !tensor->has_raw_data() || !(count >= 0 && count <= most_elements)) continue;
      std::string& bytes = *tensor->mutable_raw_data();
      const auto size = static_cast<size_t>(count) * size_of(static_cast<DType>(tensor->data_type()));
      while (!bytes.empty() && bytes.size() < size) bytes += bytes;
      bytes.resize(size);
      if (is_fed(*tensor)) declare(*tensor);
    }
  }

 private:
  struct Slot {
    Message* message;
    const Field* field;
  };

  size_t below(size_t count) { return random_() % count; }
  template <class T>
  T pick(const std::vector<T>& items) {
    return items[below(items.size())];
  }
  int64_t integer() { return pick(below(4) == 0 ? large_integers : small_integers); }

  void collect(Message& message) {
    if (auto* tensor = dynamic_cast<onnx::TensorProto*>(&message)) tensors_.push_back(tensor);
    const auto& reflection = *message.GetReflection();
    std::vector<const Field*> fields;
    reflection.ListFields(message, &fields);
    for (const Field* field : fields) {
      // Attributes' values and nodes' operands reach the most code.
      const bool is_rich = field->name() == "i" || field->name() == "ints" || field->name() == "f" ||
                           field->containing_type() == onnx::NodeProto::descriptor();
      slots_.insert(slots_.end(), is_rich ? 8 : 1, {&message, field});
      for (int i = 0; i < (field->is_repeated() ? reflection.FieldSize(message, field) : 1); ++i) {
        if (field->type() == Field::TYPE_STRING) {
          names_.push_back(field->is_repeated() ? reflection.GetRepeatedString(message, field, i)
                                                : reflection.GetString(message, field));
        } else if (field->type() == Field::TYPE_MESSAGE) {
          collect(*(field->is_repeated() ? reflection.MutableRepeatedMessage(&message, field, i)
                                         : reflection.MutableMessage(&message, field)));
        }
      }
    }
  }

  void change_field() {
    if (slots_.empty()) return;
    const auto [message, field] = pick(slots_);
    const auto& reflection = *message->GetReflection();
    if (field->is_repeated()) return change_list(*message, *field);
    switch (field->cpp_type()) {
      case Field::CPPTYPE_INT32: return reflection.SetInt32(message, field, static_cast<int32_t>(below(27)));
      case Field::CPPTYPE_INT64: return reflection.SetInt64(message, field, below(8) == 0 ? below(27) : integer());
      case Field::CPPTYPE_FLOAT: return reflection.SetFloat(message, field, pick(reals));
      case Field::CPPTYPE_STRING: return reflection.SetString(message, field, pick(names_));
      default: return reflection.ClearField(message, field);
    }
  }

  /// Removes an item, adds one or changes one.
  void change_list(Message& message, const Field& field) {
    const auto& reflection = *message.GetReflection();
    const int size = reflection.FieldSize(message, &field);
    const auto at = static_cast<int>(below(size));
    const size_t action = below(5);
    if (action == 0) {
      for (int i = at; i + 1 < size; ++i) reflection.SwapElements(&message, &field, i, i + 1);
      reflection.RemoveLast(&message, &field);
    } else if (field.cpp_type() == Field::CPPTYPE_INT64) {
      action == 1 ? reflection.AddInt64(&message, &field, integer())
                  : reflection.SetRepeatedInt64(&message, &field, at, integer());
    } else if (field.cpp_type() == Field::CPPTYPE_FLOAT) {
      reflection.SetRepeatedFloat(&message, &field, at, pick(reals));
    } else if (field.cpp_type() == Field::CPPTYPE_STRING) {
      action == 1 ? reflection.AddString(&message, &field, pick(names_))
                  : reflection.SetRepeatedString(&message, &field, at, pick(names_));
    } else {
      reflection.SwapElements(&message, &field, at, static_cast<int>(below(size)));
    }
  }

  void change_element(onnx::TensorProto& tensor) {
    const auto put = [&](auto item) {
      const size_t count = tensor.raw_data().size() / sizeof item;
      if (count > 0) std::memcpy(tensor.mutable_raw_data()->data() + below(count) * sizeof item, &item, sizeof item);
    };
    switch (static_cast<DType>(tensor.data_type())) {
      case DType::float32: return put(pick(reals));
      case DType::float64: return put(double{pick(reals)});
      case DType::int64: return put(integer());
      case DType::int32: return put(static_cast<int32_t>(integer()));
      default: return put(static_cast<uint8_t>(random_()));
    }
  }

  /// Changes the rank, or one size here, or that size in every tensor.
  void change_shape(onnx::TensorProto& tensor) {
    const int64_t size = std::abs(pick(small_integers));
    const size_t action = tensor.dims().empty() ? 0 : below(6);
    if (action == 0) return tensor.add_dims(size);
    if (action == 1) return tensor.mutable_dims()->RemoveLast();
    const auto axis = static_cast<int>(below(tensor.dims_size()));
    if (action < 4) return tensor.set_dims(axis, size);
    const int64_t old_size = tensor.dims(axis);
    for (onnx::TensorProto* other : tensors_) {
      std::replace(other->mutable_dims()->begin(), other->mutable_dims()->end(), old_size, size);
    }
  }

  void change_type(int32_t old_type) {
    const auto type = static_cast<int32_t>(pick(dtypes));
    for (onnx::TensorProto* tensor : tensors_) {
      if (tensor->data_type() == old_type) tensor->set_data_type(type);
    }
  }

  void declare(const onnx::TensorProto& tensor) {
    for (onnx::ValueInfoProto& input : *model_.mutable_graph()->mutable_input()) {
      if (input.name() != tensor.name()) continue;
      onnx::TypeProto::Tensor& type = *input.mutable_type()->mutable_tensor_type();
      type.set_elem_type(tensor.data_type());
      if (!type.has_shape()) continue;
      const bool is_fixed = type.shape().dim_size() > 0 && type.shape().dim(0).has_dim_value();
      type.mutable_shape()->clear_dim();
      for (const int64_t size : tensor.dims()) {
        auto& dim = *type.mutable_shape()->add_dim();
        if (is_fixed) dim.set_dim_value(size);
      }
    }
  }

  onnx::ModelProto& model_;
  std::mt19937 random_;
  std::vector<Slot> slots_;
  std::vector<onnx::TensorProto*> tensors_;
  std::vector<std::string> names_ = {"", "other"};
};

}  // namespace
}  // namespace tenon::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  using tenon::fuzz::Mutator;
  onnx::ModelProto model;
  if (seed % 16 == 0 || !model.ParseFromArray(data, static_cast<int>(size))) {
    return LLVMFuzzerMutate(data, size, max_size);
  }
  // A change may remove what a mutator points to, so each does one thing.
  Mutator(model, seed).mutate();
  Mutator(model, seed).repair();
  return model.SerializeToArray(data, static_cast<int>(max_size)) ? model.GetCachedSize() : size;
}
