// Layers become oneDNN's primitives once the shapes are known. Between them, the channels come last in memory.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <dnnl.hpp>
#include <unordered_map>

#include "network.hpp"

using dnnl::algorithm;
using dnnl::memory;
using Tag = memory::format_tag;

namespace {

constexpr auto inference = dnnl::prop_kind::forward_inference;

memory::desc floats(const memory::dims& sizes, Tag layout) { return {sizes, memory::data_type::f32, layout}; }
memory::dims dims(Layer::Pair pair, int64_t less = 0) { return {pair[0] - less, pair[1] - less}; }

// What differs between versions 2 and 3 of the library.
#if DNNL_VERSION_MAJOR < 3
using Pooling = dnnl::pooling_v2_forward;
void append_relu(dnnl::post_ops& steps) { steps.append_eltwise(1, algorithm::eltwise_relu, 0, 0); }
template <class Primitive, class... Arguments>
auto describe(const dnnl::engine& engine, const dnnl::primitive_attr& more, const Arguments&... arguments) {
  return typename Primitive::primitive_desc(typename Primitive::desc(arguments...), more, engine);
}
#else
using Pooling = dnnl::pooling_forward;
void append_relu(dnnl::post_ops& steps) { steps.append_eltwise(algorithm::eltwise_relu, 0, 0); }
template <class Primitive, class... Arguments>
auto describe(const dnnl::engine& engine, const dnnl::primitive_attr& more, const Arguments&... arguments) {
  return typename Primitive::primitive_desc(engine, arguments..., more);
}
#endif

/// A region, for one set of shapes.
class Primitives {
 public:
  void add_input(const tenon::Shape& shape) {
    const memory::dims sizes(shape.begin(), shape.end());
    inputs_.emplace_back(floats(sizes, Tag::nchw), engine_, nullptr);
    add_copy(inputs_.back(), add_image(sizes));
  }

  void add_output(int64_t number) {
    outputs_.emplace_back(floats(images_[number].sizes, Tag::nchw), engine_, nullptr);
    add_copy(images_[number].data, outputs_.back());
  }

  void add_layer(const Layer& layer, const float* weights) {
    const Image x = images_[layer.x];
    switch (layer.kind) {
      case Layer::Kind::conv: return add_conv(layer, x, weights);
      case Layer::Kind::max_pool: return add_pool(algorithm::pooling_max, layer, x);
      case Layer::Kind::global_mean: return add_global_mean(layer, x);
      case Layer::Kind::add: return add_binary(algorithm::binary_add, layer, x, images_[layer.addend].data);
      case Layer::Kind::relu: return add_binary(algorithm::binary_max, layer, x, zero());
    }
  }

  void run(const tenon::Call& call) {
    for (int i = 0; i < call.input_count(); ++i) inputs_[i].set_data_handle(call.input(i).raw());
    for (int i = 0; i < call.output_count(); ++i) outputs_[i].set_data_handle(call.output(i).raw());
    for (const auto& [primitive, operands] : steps_) primitive.execute(stream_, operands);
    stream_.wait();
  }

 private:
  struct Image {
    memory::dims sizes;
    memory data;
  };

  memory add_image(const memory::dims& sizes) {
    images_.push_back({sizes, memory(floats(sizes, Tag::nhwc), engine_)});
    return images_.back().data;
  }

  memory add_windowed_image(const Layer& layer, const Image& x, int64_t channels) {
    const auto size = [&](int axis) {
      const int64_t padded = x.sizes[2 + axis] + layer.pads_before[axis] + layer.pads_after[axis];
      return (padded - (layer.kernel[axis] - 1) * layer.dilations[axis] - 1) / layer.strides[axis] + 1;
    };
    return add_image({x.sizes[0], channels, size(0), size(1)});
  }

  memory zero() const {
    memory made(floats({1, 1, 1, 1}, Tag::nhwc), engine_);
    *static_cast<float*>(made.get_data_handle()) = 0;
    return made;
  }

  static dnnl::primitive_attr ending_of(const Layer& layer) {
    dnnl::post_ops steps;
    if (layer.ends_in_relu != 0) append_relu(steps);
    dnnl::primitive_attr ending;
    ending.set_post_ops(steps);
    return ending;
  }

  void add_copy(const memory& from, const memory& to) {
    steps_.push_back({dnnl::reorder(from, to), {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}});
  }

  void add_conv(const Layer& layer, const Image& x, const float* weights) {
    const memory y = add_windowed_image(layer, x, layer.filters);
    const memory::dims filters = {layer.groups, layer.filters / layer.groups, x.sizes[1] / layer.groups,
                                  layer.kernel[0], layer.kernel[1]};
    memory given(floats(filters, Tag::goihw), engine_, const_cast<float*>(weights + layer.weights));
    const memory biases(floats({layer.filters}, Tag::x), engine_, const_cast<float*>(weights + layer.biases));
    const auto conv = describe<dnnl::convolution_forward>(
        engine_, ending_of(layer), inference, algorithm::convolution_direct, x.data.get_desc(),
        floats(filters, Tag::any), biases.get_desc(), y.get_desc(), dims(layer.strides), dims(layer.dilations, 1),
        dims(layer.pads_before), dims(layer.pads_after));
    memory packed(conv.weights_desc(), engine_);
    dnnl::reorder(given, packed).execute(stream_, given, packed);
    steps_.push_back(
        {dnnl::convolution_forward(conv),
         {{DNNL_ARG_SRC, x.data}, {DNNL_ARG_WEIGHTS, packed}, {DNNL_ARG_BIAS, biases}, {DNNL_ARG_DST, y}}});
  }

  void add_pool(algorithm how, const Layer& layer, const Image& x) {
    const memory y = add_windowed_image(layer, x, x.sizes[1]);
    const auto pool = describe<Pooling>(engine_, {}, inference, how, x.data.get_desc(), y.get_desc(),
                                        dims(layer.strides), dims(layer.kernel), dims(layer.dilations, 1),
                                        dims(layer.pads_before), dims(layer.pads_after));
    steps_.push_back({Pooling(pool), {{DNNL_ARG_SRC, x.data}, {DNNL_ARG_DST, y}}});
  }

  void add_global_mean(const Layer& layer, const Image& x) {
    const Layer whole{layer.kind, layer.x, 0, 0, {x.sizes[2], x.sizes[3]}, {1, 1}, {1, 1}};
    if (x.sizes[2] * x.sizes[3] > 0) return add_pool(algorithm::pooling_avg_exclude_padding, whole, x);
    // The library refuses the mean of no pixels.
    const memory y = add_image({x.sizes[0], x.sizes[1], 1, 1});
    std::fill_n(static_cast<float*>(y.get_data_handle()), x.sizes[0] * x.sizes[1], NAN);
  }

  void add_binary(algorithm how, const Layer& layer, const Image& x, memory other) {
    const memory y = add_image(x.sizes);
    const auto binary =
        describe<dnnl::binary>(engine_, ending_of(layer), how, x.data.get_desc(), other.get_desc(), y.get_desc());
    steps_.push_back({dnnl::binary(binary), {{DNNL_ARG_SRC_0, x.data}, {DNNL_ARG_SRC_1, other}, {DNNL_ARG_DST, y}}});
  }

  dnnl::engine engine_{dnnl::engine::kind::cpu, 0};
  dnnl::stream stream_{engine_};
  std::vector<memory> inputs_;
  std::vector<memory> outputs_;
  std::vector<Image> images_;
  std::vector<std::pair<dnnl::primitive, std::unordered_map<int, memory>>> steps_;
};

}  // namespace

Network::Network(std::string_view bytes, void* /*stream*/)
    : header_(reinterpret_cast<const Header*>(bytes.data())),
      layers_(reinterpret_cast<const Layer*>(header_ + 1)),
      outputs_(reinterpret_cast<const int64_t*>(layers_ + header_->layers)),
      weights_(reinterpret_cast<const float*>(outputs_ + header_->outputs)) {}

tenon::Run Network::prepare(tenon::Prepare& p) const {
  // The library has threads of its own, and gets as many as the session may use.
  const int threads = tenon::thread_count();
  omp_set_num_threads(threads);
  const auto primitives = std::make_shared<Primitives>();
  for (int i = 0; i < p.input_count(); ++i) primitives->add_input(p.input(i).shape());
  for (int64_t i = 0; i < header_->layers; ++i) primitives->add_layer(layers_[i], weights_);
  for (int64_t i = 0; i < header_->outputs; ++i) primitives->add_output(outputs_[i]);
  return [primitives, threads](tenon::Call& call) {
    omp_set_num_threads(threads);
    primitives->run(call);
  };
}
