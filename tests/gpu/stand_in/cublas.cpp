// cuBLAS's batched products. One that may round its operands does.
#include <cublas_v2.h>

#include <algorithm>
#include <numeric>

#include "tests/gpu/stand_in/gpu.hpp"

using namespace stand_in;

struct cublasContext {
  CUcontext context;
  CUstream stream;
};

namespace {

/// A batch of column-major matrices, seen as lines of `depth` elements along the axis that a product sums over.
struct Operand {
  template <class T>
  std::vector<double> lines(long matrix, long count, long depth, int fraction_bits) const {
    const long across = runs_along_sum ? leading : 1;
    const long along = runs_along_sum ? 1 : leading;
    const T* first = static_cast<const T*>(address) + matrix * stride;
    const T* elements = on_host<T>(first, (count - 1) * across + (depth - 1) * along + 1);
    std::vector<double> all(count * depth);
    for (long i = 0; i < count * depth; ++i) {
      const T x = elements[i / depth * across + i % depth * along];
      all[i] = fraction_bits < float32_bits ? rounded(static_cast<float>(x), fraction_bits) : x;
    }
    return all;
  }

  const void* address;
  bool runs_along_sum;
  long leading;
  long stride;
};

template <class T>
cublasStatus_t gemm(cublasHandle_t handle, int m, int n, int k, const T* alpha, const Operand& a, const Operand& b,
                    const T* beta, T* c, long leading, long stride, int batch, int fraction_bits = float32_bits) {
  expect(handle->context == current_context(), "the handle's context is current");
  expect(a.leading >= (a.runs_along_sum ? k : m) && b.leading >= (b.runs_along_sum ? k : n) && leading >= m,
         "each leading dimension holds a column");
  expect(std::min({m, n, k, batch}) > 0 && *alpha == 1 && *beta == 0, "the stand-in knows only plain products");
  const auto multiply = [=] {
    for (long matrix = 0; matrix < batch; ++matrix) {
      const std::vector<double> rows = a.lines<T>(matrix, m, k, fraction_bits);
      const std::vector<double> columns = b.lines<T>(matrix, n, k, fraction_bits);
      T* result = on_host<T>(c + matrix * stride, leading * (n - 1) + m);
      for (long j = 0; j < n; ++j) {
        for (long i = 0; i < m; ++i) {
          const double* row = &rows[i * k];
          result[i + j * leading] = static_cast<T>(std::transform_reduce(row, row + k, &columns[j * k], 0.0));
        }
      }
    }
  };
  return enqueue(handle->stream, multiply) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // namespace

const char* cublasGetStatusString(cublasStatus_t) { return "an error of the stand-in"; }

cublasStatus_t cublasCreate(cublasHandle_t* made) {
  expect(current_context() != nullptr && !is_capturing(), "it has a context and no capture");
  *made = new cublasContext{current_context()};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  expect(handle->context == current_context(), "the handle's context is current");
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, size_t) {
  expect(reinterpret_cast<uintptr_t>(workspace) % 256 == 0, "a workspace is aligned to 256 bytes");
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                         int n, int k, const float* alpha, const float* a, int lda, long long stride_a,
                                         const float* b, int ldb, long long stride_b, const float* beta, float* c,
                                         int ldc, long long stride_c, int batch) {
  return gemm(handle, m, n, k, alpha, {a, op_a != CUBLAS_OP_N, lda, stride_a}, {b, op_b == CUBLAS_OP_N, ldb, stride_b},
              beta, c, ldc, stride_c, batch);
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                         int n, int k, const double* alpha, const double* a, int lda,
                                         long long stride_a, const double* b, int ldb, long long stride_b,
                                         const double* beta, double* c, int ldc, long long stride_c, int batch) {
  return gemm(handle, m, n, k, alpha, {a, op_a != CUBLAS_OP_N, lda, stride_a}, {b, op_b == CUBLAS_OP_N, ldb, stride_b},
              beta, c, ldc, stride_c, batch);
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void* alpha, const void* a, cudaDataType type_a, int lda,
                                          long long stride_a, const void* b, cudaDataType type_b, int ldb,
                                          long long stride_b, const void* beta, void* c, cudaDataType type_c, int ldc,
                                          long long stride_c, int batch, cublasComputeType_t mode, cublasGemmAlgo_t) {
  const bool is_bf16 = mode == CUBLAS_COMPUTE_32F_FAST_16BF;
  expect(is_bf16 || mode == CUBLAS_COMPUTE_32F_FAST_TF32, "the stand-in knows two modes");
  expect(type_a == CUDA_R_32F && type_b == CUDA_R_32F && type_c == CUDA_R_32F, "these modes take float32");
  tally(is_bf16 ? "bf16 products" : "tf32 products");
  return gemm(handle, m, n, k, static_cast<const float*>(alpha), {a, op_a != CUBLAS_OP_N, lda, stride_a},
              {b, op_b == CUBLAS_OP_N, ldb, stride_b}, static_cast<const float*>(beta), static_cast<float*>(c), ldc,
              stride_c, batch, is_bf16 ? bf16_bits : tf32_bits);
}
