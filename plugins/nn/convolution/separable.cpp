// A depthwise convolution with the pointwise ones around it, as mobile networks have them. The images between the
// layers are the largest and take the least arithmetic, so each thread keeps a band of rows of them in its own cache.
#include "plugins/nn/convolution/channels_last.hpp"
#include "plugins/nn/workspace.hpp"

namespace tenon {
namespace {

/// Layer i has its filter in input 1 + 2 i and its bias after that. The first and the last may be absent.
enum Layer { expansion, depthwise, projection };
constexpr int residual_input = 7;
constexpr const char* activation_names[] = {"expansion_activation", "depthwise_activation", "projection_activation"};

constexpr int filter_input(int layer) { return 1 + 2 * layer; }

/// Of the filters of the three layers.
std::array<FilterShape, 3> filter_shapes(const Signature& s) {
  const auto channels = s.attribute<Ints>("channels");
  const auto kernel = s.attribute<Ints>("kernel_shape");
  require(channels.size() == 3 && *std::min_element(channels.begin(), channels.end()) > 0, "channels is ", channels,
          ", but the counts of the input, the depthwise layer and the output are expected");
  require(kernel.size() == 2, "kernel_shape is ", kernel, ", but a height and a width are expected");
  return {
      {{1, channels[1], channels[0], 1}, {channels[1], 1, 1, kernel[0] * kernel[1]}, {1, channels[2], channels[1], 1}}};
}

const ConvMethod& method_of(int layer) { return layer == depthwise ? depthwise_method() : product_method(); }

void infer_separable(Infer& c) {
  const auto filters = filter_shapes(c);
  const Dims x = c.dims(0, "X", 4);
  const Dims positions = window_positions(c, x.slice(1, 3), c.attribute<Ints>("kernel_shape"));
  Dim channels = x[3];
  for (const Layer layer : {expansion, depthwise, projection}) {
    if (!c.input(filter_input(layer))) continue;
    same(channels, filters[layer].input_channels(), "the channels of an image and of its filters");
    channels = filters[layer].output_channels();
    c.expect(filter_input(layer), "a packed filter", {method_of(layer).packed_size(filters[layer])});
    c.expect(filter_input(layer) + 1, "a bias", {channels});
  }
  require(c.input(filter_input(projection)) || !c.input(residual_input), "a residual needs a projection");
  c.set(0, {x[0], positions[0], positions[1], channels});
  c.expect(residual_input, "residual", c.output(0).dims());
}

class Separable {
 public:
  explicit Separable(Prepare& p)
      : expands_(p.input(filter_input(expansion))), projects_(p.input(filter_input(projection))) {
    const auto filters = filter_shapes(p);
    const Window window =
        make_window(p, p.input(0).size(0), spatial_dims(p.input(0)), p.attribute<Ints>("kernel_shape"));
    const auto pointwise = [&](int64_t pixels) { return Window(window.images(), {{pixels, pixels}}); };
    for (const Window& own : {pointwise(window.input_pixels()), window, pointwise(window.output_pixels())}) {
      const size_t layer = layers_.size();
      layers_.push_back({own, filters[layer]});
      if (p.input(filter_input(layer))) layers_.back().activation = read_activation(p, activation_names[layer]);
    }
    rows_ = window.axes()[0];
    columns_ = window.axes()[1];
    channels_ = filters[depthwise].groups;

    // A band should stay in the L2 cache, yet have enough pixels to pay for loading the pointwise filters.
    constexpr int64_t cached_floats = 1 << 16;
    constexpr int64_t min_pixels = 96;
    const int64_t row_floats = ((expands_ ? rows_.stride * columns_.input : 0) + columns_.output) * channels_;
    band_ = std::max(cached_floats / row_floats, ceil_div(min_pixels, columns_.output));

    // Neighbouring threads both expand the rows between them, which pays only if each has several of its own.
    constexpr int64_t min_thread_rows = 3;
    in_bands_ = thread_count() == 1 || window.images() * rows_.output >= min_thread_rows * thread_count();
    if (in_bands_) return;
    if (expands_) expanded_ = p.scratch<float>(layers_[expansion].pixels() * channels_);
    if (projects_) filtered_ = p.scratch<float>(layers_[depthwise].pixels() * channels_);
  }

  void operator()(const Call& call) const {
    if (!in_bands_) return run_layers(call);
    constexpr int64_t min_thread_floats = 1 << 12;
    const int64_t rows = layers_[depthwise].window.images() * rows_.output;
    parallel_for(rows, ceil_div(min_thread_floats, columns_.output * channels_), [&](int64_t begin, int64_t end) {
      run_bands(call, {begin, end});
    });
  }

 private:
  static ConvOperands operands(const Call& call, Layer layer, const float* x, float* y,
                               const float* residual = nullptr) {
    return {x, call.in<float>(filter_input(layer)), call.in<float>(filter_input(layer) + 1), residual, y};
  }

  void run_layers(const Call& call) const {
    const float* x = call.in<float>(0);
    float* y = call.out<float>(0);
    if (expands_) product_method().run(layers_[expansion], operands(call, expansion, x, expanded_(call)));
    float* filtered = projects_ ? filtered_(call) : y;
    depthwise_method().run(layers_[depthwise], operands(call, depthwise, expands_ ? expanded_(call) : x, filtered));
    if (projects_)
      product_method().run(layers_[projection],
                           operands(call, projection, filtered, y, call.in<float>(residual_input)));
  }

  /// The input pixels that some output rows of one image read. Rows and pixels count across the batch.
  Span sources(Span rows) const {
    const int64_t image = rows.begin / rows_.output;
    const auto pixel = [&](int64_t row) {
      return (image * rows_.input + std::clamp<int64_t>(row, 0, rows_.input)) * columns_.input;
    };
    return {pixel(rows_.source(rows.begin % rows_.output)),
            pixel(rows_.source((rows.end - 1) % rows_.output, rows_.size - 1) + 1)};
  }

  /// Makes `expanded` hold the pixels `wanted`, of which it has those in `held` already, and returns them.
  Span expand_band(const Call& call, Span held, Span wanted, float* expanded) const {
    const int64_t kept = std::max<int64_t>(held.end - wanted.begin, 0);
    if (kept > 0) std::memmove(expanded, expanded + (held.size() - kept) * channels_, kept * channels_ * sizeof(float));
    const float* x = call.in<float>(0) + (wanted.begin + kept) * layers_[expansion].filter.inputs;
    convolve_pixels(layers_[expansion], operands(call, expansion, x, expanded + kept * channels_),
                    {0, wanted.size() - kept});
    return wanted;
  }

  void run_bands(const Call& call, Span rows) const {
    const int64_t band = std::min(band_, rows_.output);
    const int64_t reach = std::min((band - 1) * rows_.stride + (rows_.size - 1) * rows_.dilation + 1, rows_.input);
    const int64_t expanded_size = expands_ ? round_up(reach * columns_.input * channels_, 16) : 0;
    float* expanded = thread_workspace<float, Separable>(expanded_size + band * columns_.output * channels_);
    Span held{0, 0};
    for (int64_t first = rows.begin, last = 0; first < rows.end; first = last) {
      const int64_t left = std::min(rows.end, (first / rows_.output + 1) * rows_.output) - first;
      last = first + ceil_div(left, ceil_div(left, band));
      if (expands_) held = expand_band(call, held, sources({first, last}), expanded);

      const Span pixels{first * columns_.output, last * columns_.output};
      const int64_t offset = pixels.begin * call.output(0).size(3);
      float* y = call.out<float>(0) + offset;
      float* filtered = projects_ ? expanded + expanded_size : y;
      const float* x = expands_ ? expanded : call.in<float>(0);
      convolve_depthwise_pixels(layers_[depthwise], operands(call, depthwise, x, filtered), pixels, held.begin);
      if (!projects_) continue;
      const float* residual = call.input(residual_input) ? call.in<float>(residual_input) + offset : nullptr;
      convolve_pixels(layers_[projection], operands(call, projection, filtered, y, residual), {0, pixels.size()});
    }
  }

  bool expands_, projects_, in_bands_;
  std::vector<Convolution> layers_;
  WindowAxis rows_, columns_;
  int64_t channels_, band_;
  Scratch<float> expanded_, filtered_;
};

/// Whether it is a PackedConv that multiplies each pixel by one matrix.
bool is_pointwise(const Node& node) {
  if (!node.is("ai.tenon.PackedConv") || node.attribute<int64_t>("group") != 1 || node.attribute<bool>("bf16"))
    return false;
  return Shape(node.attribute<Ints>("filter_shape")).slice(2) == Shape{1, 1} &&
         node.attribute_or("strides", Ints{1, 1}) == Ints{1, 1} && node.attribute_or("pads", Ints(4)) == Ints(4);
}

Values fuse_separable(Rule& r) {
  const Shape filter = r.attribute<Ints>("filter_shape");
  const auto groups = r.attribute<int64_t>("group");
  if (filter.size() != 4 || groups == 1 || filter[0] != groups || filter[1] != 1 || r.input(3)) return {};
  Node layers[] = {r.input(0).used_once() ? r.input(0).producer() : Node(), r,
                   r.output(0).used_once() ? r.output(0).consumers()[0] : Node()};
  if (!is_pointwise(layers[expansion]) || layers[expansion].input(3)) layers[expansion] = Node();
  if (!is_pointwise(layers[projection]) || layers[projection].input(0) != r.output(0)) layers[projection] = Node();
  if (!layers[expansion] && !layers[projection]) return {};

  const Node& first = layers[expansion] ? layers[expansion] : r;
  const Node& last = layers[projection] ? layers[projection] : r;
  Values inputs{first.input(0)};
  Attributes attributes = r.attributes({"group", "kernel_shape", "filter_shape", "winograd", "bf16", "activation"});
  for (const Layer layer : {expansion, depthwise, projection}) {
    inputs.append({layers[layer].input(1), layers[layer].input(2)});
    if (layers[layer]) attributes.emplace_back(activation_names[layer], layers[layer].attribute<Floats>("activation"));
  }
  inputs.push_back(last.input(3));
  const int64_t input_channels = layers[expansion] ? first.attribute<Ints>("filter_shape")[1] : groups;
  attributes.emplace_back("channels", Ints{input_channels, groups, last.attribute<Ints>("filter_shape")[0]});
  attributes.emplace_back("kernel_shape", Ints{filter[2], filter[3]});
  replace(last.output(0), emit("ai.tenon.SeparableConv", inputs, attributes));
  return {};
}

}  // namespace

TENON_OPS(pack) {
  with_window(pack.op("ai.tenon", "SeparableConv", 1))
      .doc("Up to three PackedConvs of a 2-D image in a row: a pointwise, a depthwise and another pointwise one.")
      .input("X", "T")
      .input("expansion", "T", param::optional)
      .input("expansion_bias", "T", param::optional)
      .input("depthwise", "T")
      .input("depthwise_bias", "T", param::optional)
      .input("projection", "T", param::optional)
      .input("projection_bias", "T", param::optional)
      .input("residual", "T", param::optional)
      .output("Y", "T")
      .type("T", DType::float32)
      .required<Ints>("channels")
      .optional<Floats>(activation_names[expansion])
      .required<Floats>(activation_names[depthwise])
      .optional<Floats>(activation_names[projection])
      .shape(infer_separable)
      .kernel<float>([](Prepare& p) -> Run { return Separable(p); })
      .example(
          "(float[1, 8, 9, 10] x, float[19, 8, 1, 1] a, float[19, 1, 3, 3] b, float[5, 19, 1, 1] c) "
          "=> (float[1, 5, 7, 8] y) { e = Conv(x, a)  d = Conv <group = 19> (e, b)  r = Relu(d)  "
          "y = Conv(r, c) }");

  pack.rewrite("separable convolution", "ai.tenon.PackedConv", Stage::layout, fuse_separable);
}

}  // namespace tenon
