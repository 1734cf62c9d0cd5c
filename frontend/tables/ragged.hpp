// What tokens and audio share: samples of any length, padded on the right.
#pragma once

#include "frontend/tables/encoder.hpp"
#include "tenon/support/threads.hpp"

namespace tenon::tables {

template <class T>
class RaggedEncoder : public Encoder {
 public:
  explicit RaggedEncoder(const EncoderSetup& setup) : Encoder(setup) {
    const bool is_fixed = setup.input.rank() == 2 && setup.input.dims()[1].known();
    if (is_fixed) fixed_length_ = setup.input.shape()[1];
    if (is_fixed && (recipe.max_length == 0 || recipe.max_length > fixed_length_)) {
      fail(recipe.where, ": the model's input is ", setup.input, "; set max_length to at most ", fixed_length_);
    }
  }

  std::map<std::string, int> ranks() const override {
    std::map<std::string, int> found = {{recipe.name, 2}};
    if (!recipe.mask.empty()) found[recipe.mask] = 2;
    if (!recipe.lengths.empty()) found[recipe.lengths] = 1;
    if (!recipe.prompt_column.empty()) found[recipe.scored()] = 2;
    return found;
  }

  void encode(const Table& table, const BatchPart& part, Tensors& arrays) const override {
    std::vector<Sequence> sequences(part.count);
    std::vector<int64_t> lengths(part.batch.size());
    share_work(std::ssize(part.batch), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (i < part.first || i >= part.first + part.count) {
          lengths[i] = *length(table, part.batch[i]);
        } else {
          sequences[i - part.first] = read(table.row(part.batch[i] + recipe.offset));
          lengths[i] = std::ssize(sequences[i - part.first].items);
        }
      }
    });

    const Shape shape = {part.count, std::max(fixed_length_, std::ranges::max(lengths))};
    const Tensor& values = arrays[recipe.name] = Tensor::filled(dtype_of<T>, shape, static_cast<double>(padding_));
    for (int64_t i = 0; i < part.count; ++i) std::ranges::copy(sequences[i].items, values.data<T>() + i * shape[1]);
    if (!recipe.mask.empty()) arrays[recipe.mask] = marks(sequences, shape, false);
    if (!recipe.prompt_column.empty()) arrays[recipe.scored()] = marks(sequences, shape, true);
    if (!recipe.lengths.empty()) {
      const auto first = lengths.begin() + part.first;
      arrays[recipe.lengths] = Tensor(Shape{part.count}, std::vector(first, first + part.count));
    }
  }

 protected:
  struct Sequence {
    std::vector<T> items;
    int64_t prompt = 0;  ///< how many of them are the prompt's
  };

  /// No longer than `max_length`.
  virtual Sequence read(const Row& row) const = 0;

  T padding_ = 0;

 private:
  static Tensor marks(const std::vector<Sequence>& sequences, const Shape& shape, bool skips_prompt) {
    Tensor array = Tensor::filled(DType::int64, shape, 0);
    for (int64_t i = 0; i < shape[0]; ++i) {
      int64_t* row = array.data<int64_t>() + i * shape[1];
      std::fill(row + (skips_prompt ? sequences[i].prompt : 0), row + sequences[i].items.size(), 1);
    }
    return array;
  }

  int64_t fixed_length_ = 0;
};

}  // namespace tenon::tables
