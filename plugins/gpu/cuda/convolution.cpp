// Convolution by cuDNN. What it does not take is expanded into windows and a matrix product, as on OpenCL.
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
  static const Library library = toolkit_library("cuDNN", "cudnn", CUDNN_MAJOR);
  return library;
}

void check(cudnnStatus_t status, const char* function) {
  if (status != CUDNN_STATUS_SUCCESS) fail(function, " failed: ", TENON_IMPORT(cudnn, cudnnGetErrorString)(status));
}

#define CUDNN(function, ...) check(TENON_IMPORT(cudnn, function)(__VA_ARGS__), #function)
#define CUDNN_CREATE(kind) create(TENON_IMPORT(cudnn, cudnnCreate##kind), TENON_IMPORT(cudnn, cudnnDestroy##kind))

template <class Handle>
Owned<Handle> create(cudnnStatus_t (*make)(Handle*), cudnnStatus_t (*destroy)(Handle)) {
  Handle made = nullptr;
  check(make(&made), "creating an object of cuDNN's");
  return {made, destroy};
}

cudnnHandle_t handle_of(void* opened) {
  auto& stream = *static_cast<CudaStream*>(opened);
  CUstream queue = stream.enter();
  if (!stream.cudnn) {
    const Owned<cudnnHandle_t> made = CUDNN_CREATE();
    CUDNN(cudnnSetStream, made.get(), queue);
    stream.cudnn = made;
  }
  return static_cast<cudnnHandle_t>(stream.cudnn.get());
}

/// cuDNN pads both ends of an axis alike. One spatial axis is run as two.
bool fits_cudnn(const Node& node) {
  const Value x = node.input(0);
  if (!x.has_rank() || x.rank() > 4 || node.attribute<std::string_view>("auto_pad").starts_with("SAME")) return false;
  const Ints pads = node.attribute_or("pads", Ints());
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return std::equal(pads.begin(), middle, middle, pads.end());
}

/// The first of cuDNN's suggestions that gives the same result in every run, and does not round to TF32.
template <class Suggestion, size_t capacity, class Suggest>
Suggestion choose(const Suggest& suggest) {
  Suggestion suggestions[capacity];
  int count = 0;
  suggest(static_cast<int>(capacity), &count, suggestions);
  for (const Suggestion& found : std::span(suggestions, count)) {
    const bool is_exact = found.mathType == CUDNN_FMA_MATH || found.mathType == CUDNN_DEFAULT_MATH;
    if (found.status == CUDNN_STATUS_SUCCESS && found.determinism == CUDNN_DETERMINISTIC && is_exact &&
        found.memory <= most_workspace_bytes) {
      return found;
    }
  }
  fail("cuDNN offers no deterministic algorithm for this convolution");
}

/// cuDNN's description of a node with the input X, the filter W and the result, or its gradient, `result`.
struct Convolution {
  Convolution(const Prepare& p, TypeView result) {
    const Shape filter = p.input(1).shape();
    const Window window =
        make_window(p, spatial_shape(p.input(0)), spatial_shape(result), filter.slice(2), p.input(0).size(-1));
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
    CUDNN(cudnnSetConvolutionMathType, settings.get(), CUDNN_FMA_MATH);
  }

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

Run prepare_convolution(Prepare& p) {
  if (p.input(0).count() == 0) return fill_output(p, 2);
  cudnnHandle_t handle = handle_of(p.stream());
  const Convolution c(p, p.output(0));
  const auto algorithm =
      choose<cudnnConvolutionFwdAlgoPerf_t, 2 * CUDNN_CONVOLUTION_FWD_ALGO_COUNT>([&](auto... results) {
        CUDNN(cudnnGetConvolutionForwardAlgorithm_v7, handle, c.x.get(), c.w.get(), c.settings.get(), c.y.get(),
              results...);
      }).algo;
  size_t bytes = 0;
  CUDNN(cudnnGetConvolutionForwardWorkspaceSize, handle, c.x.get(), c.w.get(), c.settings.get(), c.y.get(), algorithm,
        &bytes);
  const Workspace workspace(p, DType::uint8, static_cast<int64_t>(bytes));
  const Workspace filter(p, DType::float32, p.input(1).count());
  const BoxCopy to_channels_last = filter_transposition(p, p.input(1).size(1), p.input(1).shape().product(2));
  return [=, x = AlignedInput(p, 0)](Call& call) {
    void* y = address(call.output(0).device_pointer());
    to_channels_last(filter(call), call.input(1));
    CUDNN(cudnnConvolutionForward, handle_of(call.stream()), &one, c.x.get(), x(call), c.w.get(),
          address(filter(call).pointer), c.settings.get(), algorithm, address(workspace(call).pointer), bytes, &zero,
          c.y.get(), y);
    if (!call.input(2)) return;
    CUDNN(cudnnAddTensor, handle, &one, c.bias.get(), address(call.input(2).device_pointer()), &one, c.y.get(), y);
  };
}

Run prepare_filter_gradient(Prepare& p) {
  if (p.input(0).count() == 0 || p.input(2).count() == 0) return fill_output(p, p.input_count());
  cudnnHandle_t handle = handle_of(p.stream());
  const Convolution c(p, p.input(2));
  const auto algorithm =
      choose<cudnnConvolutionBwdFilterAlgoPerf_t, 2 * CUDNN_CONVOLUTION_BWD_FILTER_ALGO_COUNT>([&](auto... results) {
        CUDNN(cudnnGetConvolutionBackwardFilterAlgorithm_v7, handle, c.x.get(), c.y.get(), c.settings.get(), c.w.get(),
              results...);
      }).algo;
  size_t bytes = 0;
  CUDNN(cudnnGetConvolutionBackwardFilterWorkspaceSize, handle, c.x.get(), c.y.get(), c.settings.get(), c.w.get(),
        algorithm, &bytes);
  const Workspace workspace(p, DType::uint8, static_cast<int64_t>(bytes));
  const Workspace gradient(p, DType::float32, p.output(0).count());
  const BoxCopy to_channels_first = filter_transposition(p, p.input(1).shape().product(2), p.input(1).size(1));
  return [=, x = AlignedInput(p, 0), dy = AlignedInput(p, 2)](Call& call) {
    CUDNN(cudnnConvolutionBackwardFilter, handle_of(call.stream()), &one, c.x.get(), x(call), c.y.get(), dy(call),
          c.settings.get(), algorithm, address(workspace(call).pointer), bytes, &zero, c.w.get(),
          address(gradient(call).pointer));
    to_channels_first(call.output(0), gradient(call));
  };
}

}  // namespace

// The gradient of X is a convolution too, or a product and a Fold.
TENON_OPS(pack) {
  add_kernel(pack, "ai.tenon.ChannelsLastConv", DType::float32, prepare_convolution, {}, fits_cudnn);
  add_kernel(pack, "ai.tenon.ConvFilterGrad", DType::float32, prepare_filter_gradient, {}, fits_cudnn);
}

}  // namespace tenon::gpu
