// A pack that hands the layers of convolutional networks to the library oneDNN.
#pragma once

#include <array>
#include <tenon/sdk/regions.hpp>

// A compiled region is a Header, the layers, the numbers of the outputs, and then the weights. Its values are float32
// images [N, C, H, W], numbered from 0: first the inputs, and then the result of each layer.

struct Header {
  int64_t inputs;
  int64_t layers;
  int64_t outputs;
};

struct Layer {
  enum class Kind : int64_t { conv, max_pool, global_mean, add, relu };
  using Pair = std::array<int64_t, 2>;

  Kind kind;
  int64_t x;
  int64_t addend;
  int64_t ends_in_relu;
  Pair kernel, strides, dilations, pads_before, pads_after;
  int64_t filters;
  int64_t groups;
  int64_t weights;  ///< positions among the region's weights
  int64_t biases;
};

class Network {
 public:
  static bool claims(const tenon::Node& node, const tenon::Options& options);
  static void compile(const tenon::Region& region);

  Network(std::string_view bytes, void* stream);
  tenon::Run prepare(tenon::Prepare& p) const;

 private:
  const Header* header_;
  const Layer* layers_;
  const int64_t* outputs_;
  const float* weights_;
};
