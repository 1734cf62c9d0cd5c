// Lists of named tensors.
#include <algorithm>

#include "frontend/c/boundary.hpp"
#include "tenon/support/text.hpp"

namespace tenon::c {
namespace {

DType element_type(int32_t number) {
  const DType dtype = to_dtype(number);
  require(any_or_string.contains(dtype), "tensors of type ", dtype, " are not supported");
  return dtype;
}

Tensor borrow(DType dtype, int32_t rank, const int64_t* shape, const void* data, size_t bytes) {
  require(rank >= 0 && rank <= max_rank, "its rank is ", rank, ", but must be from 0 to ", max_rank);
  const Ints sizes = rank == 0 ? Ints() : Ints(given(shape, "shape"), shape + rank);
  for (const int64_t size : sizes) require(size >= 0, "its shape ", sizes, " has a negative size");
  const Tensor type = Tensor::of_type(dtype, sizes);
  require(bytes == type.bytes(), "it has ", bytes, " bytes of data, but ", type, " needs ", type.bytes());
  require(data != nullptr || bytes == 0, "`data` is null");
  require(reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0, "its data is not aligned for ", dtype);
  return Tensor::wrap(dtype, type.shape(), data);
}

std::vector<ValueInfo> parts_of(const Tensor& sequence) {
  if (sequence.is_maps()) return {{"keys", sequence.keys()}, {"values", sequence.values()}};
  std::vector<ValueInfo> entries;
  for (const Tensor& item : sequence.items()) entries.push_back({to_text(entries.size()), item});
  return entries;
}

void put(TensorList& list, const std::string& name, Tensor tensor) {
  const auto found = std::ranges::find(list.entries, name, &ValueInfo::name);
  ValueInfo& entry = found != list.entries.end() ? *found : list.entries.emplace_back();
  entry = {name, std::move(tensor)};
}

}  // namespace

const ValueInfo& TensorList::find(const std::string& name) const {
  const auto found = std::ranges::find(entries, name, &ValueInfo::name);
  if (found != entries.end()) return *found;
  std::vector<std::string> known;
  for (const ValueInfo& entry : entries) known.push_back(entry.name);
  fail("the list has no tensor '", name, "'", suggest(name, known));
}

TenonTensors* to_handle(std::vector<ValueInfo> entries) {
  auto list = std::make_unique<TensorList>();
  list->entries = std::move(entries);
  return wrap<TenonTensors>(std::move(list));
}

TenonTensors* to_handle(const Tensors& tensors) {
  std::vector<ValueInfo> entries;
  for (const auto& [name, tensor] : tensors) entries.push_back({name, tensor.owned()});
  return to_handle(std::move(entries));
}

TenonTensors* to_handle(const Tensors& tensors, const std::vector<ValueInfo>& like) {
  std::vector<ValueInfo> entries;
  for (const ValueInfo& each : like) entries.push_back({each.name, tensors.at(each.name).owned()});
  return to_handle(std::move(entries));
}

Tensors tensors_of(const TenonTensors* handle, const char* name) {
  Tensors tensors;
  for (const ValueInfo& entry : unwrap<const TensorList>(handle, name).entries) {
    const Tensor& tensor = entry.type;
    require(tensor.has_value() || tensor.owner() || tensor.is_none(), "in `", name, "`, '", entry.name,
            "' is only a description, without data");
    tensors.emplace(entry.name, tensor);
  }
  return tensors;
}

}  // namespace tenon::c

using namespace tenon;
using namespace tenon::c;

TenonStatus tenon_tensors_new(TenonTensors** tensors) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(tensors, "tensors");
    made = wrap<TenonTensors>(std::make_unique<TensorList>());
  });
}

TenonStatus tenon_tensors_set(TenonTensors* tensors, const char* name, int32_t dtype, int32_t rank,
                              const int64_t* shape, const void* data, size_t bytes) {
  return at_boundary(__func__, [&] {
    auto& list = unwrap<TensorList>(tensors, "tensors");
    const std::string key = given(name, "name");
    within([&] { return "'" + key + "'"; },
           [&] { put(list, key, borrow(element_type(dtype), rank, shape, data, bytes)); });
  });
}

TenonStatus tenon_tensors_set_sequence(TenonTensors* tensors, const char* name, int32_t dtype,
                                       const TenonTensors* items) {
  return at_boundary(__func__, [&] {
    auto& list = unwrap<TensorList>(tensors, "tensors");
    const DType wanted = element_type(dtype);
    std::vector<Tensor> sequence;
    for (const ValueInfo& entry : unwrap<const TensorList>(items, "items").entries) {
      const Tensor& item = sequence.emplace_back(entry.type);
      require(item.has_shape() && item.has_value() && item.dtype() == wanted, "the item '", entry.name, "' is ", item,
              ", but a tensor of ", wanted, " with data is expected");
    }
    put(list, given(name, "name"), Tensor::sequence(wanted, std::move(sequence)));
  });
}

TenonStatus tenon_tensors_get(const TenonTensors* tensors, const char* name, int32_t dtype,
                              const TenonTensor** tensor) {
  return at_boundary(__func__, [&] {
    const TenonTensor*& found = result(tensor, "tensor");
    const Tensor& entry = unwrap<const TensorList>(tensors, "tensors").find(given(name, "name")).type;
    if (dtype != 0) {
      const DType wanted = element_type(dtype);
      require(entry.dtype() == wanted && entry.abi()->kind == TENON_TENSOR, "'", name, "' is ", entry,
              ", but a tensor of ", wanted, " is expected");
    }
    found = entry.abi();
  });
}

TenonStatus tenon_tensors_name(const TenonTensors* tensors, int64_t index, const char** name) {
  return at_boundary(__func__, [&] {
    const char*& found = result(name, "name");
    const std::vector<ValueInfo>& entries = unwrap<const TensorList>(tensors, "tensors").entries;
    require(index >= 0 && index < std::ssize(entries), "`index` is ", index, ", but the list has ", entries.size(),
            " tensors");
    found = entries[index].name.c_str();
  });
}

TenonStatus tenon_tensors_symbol(const TenonTensors* tensors, const char* name, int32_t axis, const char** symbol) {
  return at_boundary(__func__, [&] {
    const char*& found = result(symbol, "symbol");
    const ValueInfo& entry = unwrap<const TensorList>(tensors, "tensors").find(given(name, "name"));
    require(axis >= 0 && axis < entry.type.rank(), "`axis` is ", axis, ", but '", name, "' is ", entry.type);
    found = axis < std::ssize(entry.symbols) ? entry.symbols[axis].c_str() : "";
  });
}

TenonStatus tenon_tensors_count(const TenonTensors* tensors, int64_t* count) {
  return at_boundary(__func__, [&] {
    int64_t& found = result(count, "count");
    found = std::ssize(unwrap<const TensorList>(tensors, "tensors").entries);
  });
}

TenonStatus tenon_tensors_get_sequence(const TenonTensors* tensors, const char* name, TenonTensors** items) {
  return at_boundary(__func__, [&] {
    TenonTensors*& made = result(items, "items");
    const Tensor& sequence = unwrap<const TensorList>(tensors, "tensors").find(given(name, "name")).type;
    require(sequence.is_sequence() && sequence.owner(), "'", name, "' is ", sequence,
            ", but a sequence with its items is expected");
    made = to_handle(parts_of(sequence));
  });
}
