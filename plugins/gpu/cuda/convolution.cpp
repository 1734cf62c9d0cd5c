// Convolution by cuDNN. What it does not take is expanded into windows and a matrix product, as on OpenCL;
// and if it has no algorithm for some sizes, which only a plan knows, plain kernels run.
#include <cudnn.h>

#include "plugins/gpu/cuda/compiler.hpp"
#include "plugins/gpu/cuda/device.hpp"
#include "plugins/gpu/ops/parts.hpp"

namespace tenon::gpu {
namespace {

/// Faster algorithms that need more are passed over.
constexpr size_t most_workspace_bytes = size_t{1} << 30;
/// cuDNN's vectorized kernels need their operands aligned to this many bytes.
constexpr size_t alignment = 16;
constexpr float one = 1;
constexpr float zero = 0;

const Library& cudnn() {
  static const Library library = toolkit_library("cuDNN", "cudnn", {to_text(CUDNN_MAJOR)});
  return library;
}

struct Unsupported : std::runtime_error {
  using runtime_error::runtime_error;
};

void check(cudnnStatus_t status, const char* function) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  const std::string message = text(function, " failed: ", TENON_IMPORT(cudnn, cudnnGetErrorString)(status));
  // From cuDNN 9 on, the thousand numbers after it say why.
  const bool is_reason = CUDNN_MAJOR >= 9 && status / 1000 == CUDNN_STATUS_NOT_SUPPORTED / 1000;
  if (status == CUDNN_STATUS_NOT_SUPPORTED || is_reason) throw Unsupported(message);
  fail(message);
}

#define CUDNN(function, ...) check(TENON_IMPORT(cudnn, function)(__VA_ARGS__), #function)
#define CUDNN_CREATE(kind) create(TENON_IMPORT(cudnn, cudnnCreate##kind), TENON_IMPORT(cudnn, cudnnDestroy##kind))

template <class Handle>
Owned<Handle> create(cudnnStatus_t (*make)(Handle*), cudnnStatus_t (*destroy)(Handle)) {
  Handle made = nullptr;
  check(make(&made), "creating an object of cuDNN's");
  return {made, destroy};
}

/// The stream's handle. Its context is the calling thread's for as long as this lasts.
class Cudnn {
 public:
  explicit Cudnn(void* stream) : stream_(*static_cast<CudaStream*>(stream)), entered_(stream_.enter()) {
    if (stream_.cudnn) return;
    const Owned<cudnnHandle_t> made = CUDNN_CREATE();
    CUDNN(cudnnSetStream, made.get(), entered_);
    stream_.cudnn = made;
  }

  operator cudnnHandle_t() const { return static_cast<cudnnHandle_t>(stream_.cudnn.get()); }

 private:
  CudaStream& stream_;
  Entered entered_;
};

bool can_open_cudnn() {
  try {
    cudnn();
    return true;
  } catch (const Error& error) {
    log_warning(text(error.what(), "; convolutions will be slower"));
    return false;
  }
}

/// cuDNN pads both ends of an axis alike. One spatial axis is run as two.
bool fits_cudnn(const Node& node) {
  static const bool has_cudnn = can_open_cudnn();
  const Value x = node.input(0);
  if (!has_cudnn || !x.has_rank() || x.rank() > 4) return false;
  if (node.attribute<std::string_view>("auto_pad").starts_with("SAME")) return false;
  const Ints pads = node.attribute_or("pads", Ints());
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return std::equal(pads.begin(), middle, middle, pads.end());
}

/// Of a node with the input X, the filter W and the result, or its gradient, `result`.
Window filter_window(const Prepare& p, TypeView result) {
  const TypeView x = p.input(0);
  return make_window(p, spatial_shape(x), spatial_shape(result), p.input(1).shape().slice(2), x.size(-1));
}

/// cuDNN's description of such a node.
struct Convolution {
  Convolution(const Prepare& p, TypeView result) : allows_tf32(allowed_rounding(p) != Rounding::none) {
    const Shape filter = p.input(1).shape();
    const Window window = filter_window(p, result);
    const int images = narrow(result.size(0));
    const int filters = narrow(filter[0]);
    enum { down = IMAGE_AXES - 2, across };
    CUDNN(cudnnSetTensor4dDescriptor, x.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, images, window.channels,
          window.input[down], window.input[across]);
    CUDNN(cudnnSetTensor4dDescriptor, y.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, images, filters,
          window.output[down], window.output[across]);
    CUDNN(cudnnSetTensor4dDescriptor, bias.get(), CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT, 1, filters, 1, 1);
    CUDNN(cudnnSetFilter4dDescriptor, w.get(), CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, filters, narrow(filter[1]),
          window.size[down], window.size[across]);
    CUDNN(cudnnSetConvolution2dDescriptor, settings.get(), window.before[down], window.before[across],
          window.stride[down], window.stride[across], window.dilation[down], window.dilation[across],
          CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT);
    CUDNN(cudnnSetConvolutionGroupCount, settings.get(), p.attribute<int>("group"));
    CUDNN(cudnnSetConvolutionMathType, settings.get(), allows_tf32 ? CUDNN_DEFAULT_MATH : CUDNN_FMA_MATH);
  }

  /// The first of cuDNN's suggestions that gives the same result in every run, and rounds no more than is allowed. Its
  /// conversion of float32 is to float16, which may overflow, so `precision: bf16` gets TF32 too.
  template <class Suggestion, size_t capacity, class Suggest>
  auto choose(const Suggest& suggest) const {
    Suggestion suggestions[capacity];
    int count = 0;
    suggest(static_cast<int>(capacity), &count, suggestions);
    for (const Suggestion& found : std::span(suggestions, count)) {
      const bool is_precise = found.mathType == CUDNN_FMA_MATH || found.mathType == CUDNN_DEFAULT_MATH ||
                              (found.mathType == CUDNN_TENSOR_OP_MATH && allows_tf32);
      if (found.status != CUDNN_STATUS_SUCCESS || found.determinism != CUDNN_DETERMINISTIC || !is_precise) continue;
      if (found.memory > most_workspace_bytes) continue;
      if (allows_tf32) CUDNN(cudnnSetConvolutionMathType, settings.get(), found.mathType);
      return found.algo;
    }
    throw Unsupported("cuDNN offers no deterministic algorithm");
  }

  bool allows_tf32;
  Owned<cudnnTensorDescriptor_t> x = CUDNN_CREATE(TensorDescriptor);
  Owned<cudnnTensorDescriptor_t> y = CUDNN_CREATE(TensorDescriptor);
  Owned<cudnnTensorDescriptor_t> bias = CUDNN_CREATE(TensorDescriptor);
  Owned<cudnnFilterDescriptor_t> w = CUDNN_CREATE(FilterDescriptor);
  Owned<cudnnConvolutionDescriptor_t> settings = CUDNN_CREATE(ConvolutionDescriptor);
};

/// Swaps the last two axes of [filters, rows, columns]: ONNX has a filter's channels first, and cuDNN here last.
BoxCopy filter_transposition(const Prepare& p, int64_t rows, int64_t columns) {
  return {p, {p.input(1).size(0), columns, rows}, {rows * columns, rows, 1}, {rows * columns, 1, columns}};
}

/// An input at an address that cuDNN takes: a view may start anywhere, and is then copied.
class AlignedInput {
 public:
  AlignedInput(const Prepare& p, int index) : index_(index), spare_(p, DType::float32, p.input(index).count()) {}

  void* operator()(const Call& call) const {
    const DevicePointer given = call.input(index_).device_pointer();
    if (given.offset % alignment == 0) return address(given);
    as_stream(call.stream()).copy(given, spare_(call).pointer, call.input(index_).bytes());
    return address(spare_(call).pointer);
  }

 private:
  int index_;
  Workspace spare_;
};

/// cuDNN refuses empty tensors. Without an input, a convolution gives its bias, input `bias`, or zeros.
Run fill_output(const Prepare& p, int bias) {
  const Shape shape = p.output(0).shape();
  return [bias, copy = BoxCopy(p, shape, row_major(shape), broadcast_strides({shape[-1]}, shape))](Call& call) {
    copy(call.output(0), call.input(bias));
  };
}

Run convolve_by_cudnn(const Prepare& p) {
  const Cudnn handle(p.stream());
  const Convolution c(p, p.output(0));
  const auto algorithm =
      c.choose<cudnnConvolutionFwdAlgoPerf_t, 2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT>([&](auto... results) {
        CUDNN(cudnnGetConvolutionForwardAlgorithm_v7, handle, c.x.get(), c.w.get(), c.settings.get(), c.y.get(),
              results...);
      });
  size_t bytes = 0;
  CUDNN(cudnnGetConvolutionForwardWorkspaceSize, handle, c.x.get(), c.w.get(), c.settings.get(), c.y.get(), algorithm,
        &bytes);
  const Workspace workspace(p, DType::uint8, static_cast<int64_t>(bytes));
  const Workspace filter(p, DType::float32, p.input(1).count());
  const BoxCopy to_channels_last = filter_transposition(p, p.input(1).size(1), p.input(1).shape().product(2));
  return [=, x = AlignedInput(p, 0)](Call& call) {
    const Cudnn running(call.stream());
    void* y = address(call.output(0).device_pointer());
    to_channels_last(filter(call), call.input(1));
    CUDNN(cudnnConvolutionForward, running, &one, c.x.get(), x(call), c.w.get(), address(filter(call).pointer),
          c.settings.get(), algorithm, address(workspace(call).pointer), bytes, &zero, c.y.get(), y);
    if (!call.input(2)) return;
    CUDNN(cudnnAddTensor, running, &one, c.bias.get(), address(call.input(2).device_pointer()), &one, c.y.get(), y);
  };
}

Run filter_gradient_by_cudnn(const Prepare& p) {
  const Cudnn handle(p.stream());
  const Convolution c(p, p.input(2));
  const auto algorithm =
      c.choose<cudnnConvolutionBwdFilterAlgoPerf_t, 2 * CUDNN_CONVOLUTION_BWD_FILTER_ALGO_COUNT>([&](auto... results) {
        CUDNN(cudnnGetConvolutionBackwardFilterAlgorithm_v7, handle, c.x.get(), c.y.get(), c.settings.get(), c.w.get(),
              results...);
      });
  size_t bytes = 0;
  CUDNN(cudnnGetConvolutionBackwardFilterWorkspaceSize, handle, c.x.get(), c.y.get(), c.settings.get(), c.w.get(),
        algorithm, &bytes);
  const Workspace workspace(p, DType::uint8, static_cast<int64_t>(bytes));
  const Workspace gradient(p, DType::float32, p.output(0).count());
  const BoxCopy to_channels_first = filter_transposition(p, p.input(1).shape().product(2), p.input(1).size(1));
  return [=, x = AlignedInput(p, 0), dy = AlignedInput(p, 2)](Call& call) {
    CUDNN(cudnnConvolutionBackwardFilter, Cudnn(call.stream()), &one, c.x.get(), x(call), c.y.get(), dy(call),
          c.settings.get(), algorithm, address(workspace(call).pointer), bytes, &zero, c.w.get(),
          address(gradient(call).pointer));
    to_channels_first(call.output(0), gradient(call));
  };
}

Run convolve_plainly(const Prepare& p) {
  return [window = filter_window(p, p.output(0)), kernel = Kernel(p, "convolve")](Call& call) {
    const TensorView filter = call.input(1);
    const TensorView y = call.output(0);
    kernel.items(y.count(),
                 {y.count(), window, filter.size(0), filter.size(1), call.input(0), filter, call.input(2), y});
  };
}

Run filter_gradient_plainly(const Prepare& p) {
  return [window = filter_window(p, p.input(2)), kernel = Kernel(p, "filter_gradient")](Call& call) {
    const TensorView dy = call.input(2);
    const TensorView dw = call.output(0);
    kernel.groups(dw.count(), {dy.count() / dw.size(0), window, dw.size(0), dw.size(1), call.input(0), dy, dw});
  };
}

Run first_supported(const Prepare& p, Run (*by_cudnn)(const Prepare&), Run (*plainly)(const Prepare&)) {
  try {
    return by_cudnn(p);
  } catch (const Unsupported& refusal) {
    log_warning(text(refusal.what(), " for a filter of ", p.input(1).shape(), " over ", p.input(0).shape(),
                     ", so a slower kernel runs"));
    return plainly(p);
  }
}

Run prepare_convolution(Prepare& p) {
  if (p.input(0).count() == 0) return fill_output(p, 2);
  return first_supported(p, convolve_by_cudnn, convolve_plainly);
}

Run prepare_filter_gradient(Prepare& p) {
  if (p.input(0).count() == 0 || p.input(2).count() == 0) return fill_output(p, p.input_count());
  return first_supported(p, filter_gradient_by_cudnn, filter_gradient_plainly);
}

}  // namespace

// The gradient of X is a convolution too, or a product and a Fold.
TENON_OPS(pack) {
  add_kernel(pack, "ai.tenon.ChannelsLastConv", DType::float32, prepare_convolution, {}, fits_cudnn);
  add_kernel(pack, "ai.tenon.ConvFilterGrad", DType::float32, prepare_filter_gradient, {}, fits_cudnn);
}

}  // namespace tenon::gpu
