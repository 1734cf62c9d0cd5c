// cuDNN's convolution of channels-last float32 images. It rounds to TF32 unless it is told not to.
#include <cudnn.h>

#include <algorithm>
#include <cstring>

#include "tests/gpu/stand_in/gpu.hpp"

using namespace stand_in;

struct cudnnContext {
  CUcontext context = current_context();
  CUstream stream = nullptr;
};

struct cudnnTensorStruct {
  long count() const { return n * c * h * w; }

  long n, c, h, w;
};

struct cudnnFilterStruct : cudnnTensorStruct {};

struct cudnnConvolutionStruct {
  struct Axis {
    long positions(long size, long taps) const { return 1 + (size + 2 * pad - (taps - 1) * dilation - 1) / stride; }
    long pixel(long position, long tap) const { return position * stride - pad + tap * dilation; }

    int pad, stride, dilation;
  };

  Axis down, across;
  int groups = 1;
  cudnnMathType_t math = CUDNN_DEFAULT_MATH;
};

namespace {

constexpr size_t workspace_bytes = 1000;

struct Problem {
  void check() const {
    expect(x.c == w.c * settings.groups && y.c == w.n && x.n == y.n && w.n % settings.groups == 0, "channels agree");
    expect(y.h == settings.down.positions(x.h, w.h) && y.w == settings.across.positions(x.w, w.w), "sizes agree");
    expect(settings.math != CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION, "float32 is not converted to float16");
  }

  double product(float a, float b) const {
    const int bits = settings.math == CUDNN_FMA_MATH ? float32_bits : tf32_bits;
    return static_cast<double>(rounded(a, bits)) * rounded(b, bits);
  }

  /// Calls f with the places in x, w and y of each term.
  void for_each_term(const std::function<void(long, long, long)>& f) const {
    for (long position = 0; position < y.n * y.h * y.w; ++position) {
      for (long tap = 0; tap < w.h * w.w; ++tap) {
        const long row = settings.down.pixel(position / y.w % y.h, tap / w.w);
        const long column = settings.across.pixel(position % y.w, tap % w.w);
        if (row < 0 || row >= x.h || column < 0 || column >= x.w) continue;
        const long pixel = (position / y.w / y.h * x.h + row) * x.w + column;
        for (long filter = 0; filter < y.c; ++filter) {
          const long first = pixel * x.c + filter / (y.c / settings.groups) * w.c;
          for (long i = 0; i < w.c; ++i) f(first + i, (filter * w.h * w.w + tap) * w.c + i, position * y.c + filter);
        }
      }
    }
  }

  /// The fastest are the ones that Tenon must pass over.
  template <class Suggestion>
  cudnnStatus_t suggest(int capacity, int* count, Suggestion* suggestions) const {
    check();
    const char* lack = std::getenv("STAND_IN_CUDNN_LACKS");
    if (lack != nullptr && std::strcmp(lack, "support") == 0) return CUDNN_STATUS_NOT_SUPPORTED;
    const cudnnMathType_t math = settings.math == CUDNN_FMA_MATH ? CUDNN_FMA_MATH : CUDNN_TENSOR_OP_MATH;
    const Suggestion all[] = {
        {.determinism = CUDNN_DETERMINISTIC, .mathType = CUDNN_TENSOR_OP_MATH_ALLOW_CONVERSION},
        {.determinism = CUDNN_NON_DETERMINISTIC, .mathType = math},
        {.algo = static_cast<decltype(Suggestion::algo)>(1), .determinism = CUDNN_DETERMINISTIC, .mathType = math}};
    *count = std::min(capacity, lack != nullptr ? 2 : 3);
    std::copy_n(all, *count, suggestions);
    return CUDNN_STATUS_SUCCESS;
  }

  cudnnTensorStruct x, w, y;
  cudnnConvolutionStruct settings;
};

cudnnStatus_t launch(cudnnHandle_t handle, std::initializer_list<const void*> operands, std::function<void()> work) {
  expect(handle->context == current_context(), "the handle's context is current");
  for (const void* operand : operands) expect(reinterpret_cast<uintptr_t>(operand) % 16 == 0, "operands are aligned");
  return enqueue(handle->stream, std::move(work)) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

void use_workspace(int algorithm, void* workspace, size_t bytes) {
  expect(algorithm == 1 && bytes >= workspace_bytes, "the algorithm is the sound one, and has its workspace");
  std::memset(host_address(workspace, bytes), 0xFF, bytes);
}

template <class Object>
cudnnStatus_t make(Object** made) {
  *made = new Object{};
  return CUDNN_STATUS_SUCCESS;
}

template <class Object>
cudnnStatus_t destroy(Object* object) {
  delete object;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t describe(cudnnTensorStruct* tensor, cudnnTensorFormat_t format, cudnnDataType_t type,
                       const cudnnTensorStruct& sizes) {
  expect(format == CUDNN_TENSOR_NHWC && type == CUDNN_DATA_FLOAT, "the stand-in knows channels-last float32");
  expect(std::min({sizes.n, sizes.c, sizes.h, sizes.w}) > 0, "sizes are positive");
  *tensor = sizes;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

const char* cudnnGetErrorString(cudnnStatus_t) { return "an error of the stand-in"; }

cudnnStatus_t cudnnCreate(cudnnHandle_t* made) {
  expect(current_context() != nullptr && !is_capturing(), "it has a context and no capture");
  return make(made);
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  expect(handle->context == current_context(), "the handle's context is current");
  return destroy(handle);
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* made) { return make(made); }
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* made) { return make(made); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* made) { return make(made); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) { return destroy(tensor); }
cudnnStatus_t cudnnDestroyFilterDescriptor(cudnnFilterDescriptor_t filter) { return destroy(filter); }
cudnnStatus_t cudnnDestroyConvolutionDescriptor(cudnnConvolutionDescriptor_t settings) { return destroy(settings); }

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return describe(tensor, format, type, {n, c, h, w});
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int n, int c, int h, int w) {
  return describe(filter, format, type, {n, c, h, w});
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t settings, int pad_h, int pad_w, int stride_h,
                                              int stride_w, int dilation_h, int dilation_w, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t) {
  expect(std::min(pad_h, pad_w) >= 0 && std::min({stride_h, stride_w, dilation_h, dilation_w}) > 0, "a sound window");
  expect(mode == CUDNN_CROSS_CORRELATION, "the stand-in does not mirror filters");
  *settings = {{pad_h, stride_h, dilation_h}, {pad_w, stride_w, dilation_w}};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionGroupCount(cudnnConvolutionDescriptor_t settings, int groups) {
  settings->groups = groups;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t settings, cudnnMathType_t math) {
  settings->math = math;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionForwardAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t x,
                                                     cudnnFilterDescriptor_t w, cudnnConvolutionDescriptor_t settings,
                                                     cudnnTensorDescriptor_t y, int capacity, int* count,
                                                     cudnnConvolutionFwdAlgoPerf_t* suggestions) {
  return Problem{*x, *w, *y, *settings}.suggest(capacity, count, suggestions);
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterAlgorithm_v7(cudnnHandle_t, cudnnTensorDescriptor_t x,
                                                            cudnnTensorDescriptor_t y,
                                                            cudnnConvolutionDescriptor_t settings,
                                                            cudnnFilterDescriptor_t w, int capacity, int* count,
                                                            cudnnConvolutionBwdFilterAlgoPerf_t* suggestions) {
  return Problem{*x, *w, *y, *settings}.suggest(capacity, count, suggestions);
}

cudnnStatus_t cudnnGetConvolutionForwardWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t, cudnnFilterDescriptor_t,
                                                      cudnnConvolutionDescriptor_t, cudnnTensorDescriptor_t,
                                                      cudnnConvolutionFwdAlgo_t, size_t* bytes) {
  *bytes = workspace_bytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetConvolutionBackwardFilterWorkspaceSize(cudnnHandle_t, cudnnTensorDescriptor_t,
                                                             cudnnTensorDescriptor_t, cudnnConvolutionDescriptor_t,
                                                             cudnnFilterDescriptor_t, cudnnConvolutionBwdFilterAlgo_t,
                                                             size_t* bytes) {
  *bytes = workspace_bytes;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnConvolutionForward(cudnnHandle_t handle, const void*, cudnnTensorDescriptor_t x_sizes, const void* x,
                                      cudnnFilterDescriptor_t w_sizes, const void* w,
                                      cudnnConvolutionDescriptor_t settings, cudnnConvolutionFwdAlgo_t algorithm,
                                      void* workspace, size_t bytes, const void*, cudnnTensorDescriptor_t y_sizes,
                                      void* y) {
  const Problem p{*x_sizes, *w_sizes, *y_sizes, *settings};
  p.check();
  return launch(handle, {x, w, y, workspace}, [=] {
    use_workspace(algorithm, workspace, bytes);
    const float* image = on_host<float>(x, p.x.count());
    const float* filter = on_host<float>(w, p.w.count());
    std::vector<double> sums(p.y.count());
    p.for_each_term([&](long i, long j, long k) { sums[k] += p.product(image[i], filter[j]); });
    std::copy(sums.begin(), sums.end(), on_host<float>(y, sums.size()));
  });
}

cudnnStatus_t cudnnConvolutionBackwardFilter(cudnnHandle_t handle, const void*, cudnnTensorDescriptor_t x_sizes,
                                             const void* x, cudnnTensorDescriptor_t y_sizes, const void* dy,
                                             cudnnConvolutionDescriptor_t settings,
                                             cudnnConvolutionBwdFilterAlgo_t algorithm, void* workspace, size_t bytes,
                                             const void*, cudnnFilterDescriptor_t w_sizes, void* dw) {
  const Problem p{*x_sizes, *w_sizes, *y_sizes, *settings};
  p.check();
  return launch(handle, {x, dy, dw, workspace}, [=] {
    use_workspace(algorithm, workspace, bytes);
    const float* image = on_host<float>(x, p.x.count());
    const float* slopes = on_host<float>(dy, p.y.count());
    std::vector<double> sums(p.w.count());
    p.for_each_term([&](long i, long j, long k) { sums[j] += p.product(image[i], slopes[k]); });
    std::copy(sums.begin(), sums.end(), on_host<float>(dw, sums.size()));
  });
}

cudnnStatus_t cudnnAddTensor(cudnnHandle_t handle, const void*, cudnnTensorDescriptor_t bias_sizes, const void* bias,
                             const void*, cudnnTensorDescriptor_t y_sizes, void* y) {
  expect(bias_sizes->count() == y_sizes->c, "the stand-in adds only a bias");
  return launch(handle, {y}, [=, sizes = *y_sizes] {
    const float* added = on_host<float>(bias, sizes.c);
    auto* sums = on_host<float>(y, sizes.count());
    for (long i = 0; i < sizes.count(); ++i) sums[i] += added[i % sizes.c];
  });
}
