#pragma once

// What one rank of the Llama computes: with cuBLAS and Thrust under nvcc, and with OpenBLAS otherwise.
// On a GPU all of it runs on the default stream, as tutti's calls do.

#include <cmath>
#include <concepts>
#include <cstddef>
#include <stdexcept>

#ifdef __CUDACC__
#include <cublas_v2.h>
#include <thrust/execution_policy.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#define ON_ANY_DEVICE __host__ __device__
#else
#include <cblas.h>
#define ON_ANY_DEVICE
#endif

namespace llama {

/// A row-major matrix, or a block of one.
struct Matrix {
  float* data;
  int rows, columns, stride = columns;

  ON_ANY_DEVICE float* operator[](std::ptrdiff_t row) const { return data + row * stride; }
  [[nodiscard]] Matrix rows_at(int first, int count) const {
    return {(*this)[first], count, columns, stride};
  }
  [[nodiscard]] Matrix columns_at(int first, int count) const { return {data + first, rows, count, stride}; }
};

/// Calls `function` with each index below `count`, in any order.
template <std::copy_constructible Function>
void for_each(int count, Function function) {
#ifdef __CUDACC__
  thrust::for_each_n(thrust::cuda::par_nosync, thrust::counting_iterator<int>{0}, count, function);
#else
  for (int index = 0; index < count; ++index) function(index);
#endif
}

enum class Use { as_is, transposed };

/// out = left * right. BLAS is column-major, so it is asked for out^T = right^T * left^T.
inline void multiply(Matrix left, Matrix right, Use use, Matrix out) {
  const float one = 1, zero = 0;
#ifdef __CUDACC__
  const auto check = [](cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error{cublasGetStatusString(status)};
  };
  static cublasHandle_t blas = nullptr;
  if (blas == nullptr) check(cublasCreate(&blas));
  check(cublasSgemm(blas, use == Use::transposed ? CUBLAS_OP_T : CUBLAS_OP_N, CUBLAS_OP_N, out.columns,
                    out.rows, left.columns, &one, right.data, right.stride, left.data, left.stride, &zero,
                    out.data, out.stride));
#else
  const auto operation = use == Use::transposed ? CblasTrans : CblasNoTrans;
  if (out.rows == 1) {  // sgemm would first copy `right`
    cblas_sgemv(CblasColMajor, operation, right.columns, right.rows, one, right.data, right.stride, left.data,
                1, zero, out.data, 1);
  } else {
    cblas_sgemm(CblasColMajor, operation, CblasNoTrans, out.columns, out.rows, left.columns, one, right.data,
                right.stride, left.data, left.stride, zero, out.data, out.stride);
  }
#endif
}

/// The rotary position embedding, on heads of `dim` columns. The first row has position `first`.
inline void rotate(Matrix heads, int dim, int first, float theta) {
  const int half = dim / 2;
  for_each(heads.rows * half, [=] ON_ANY_DEVICE(int index) {
    const int row = index / half, pair = index % half;
    const float frequency = 1 / powf(theta, static_cast<float>(pair) / static_cast<float>(half));
    const float angle = static_cast<float>(first + row) * frequency, cosine = cosf(angle), sine = sinf(angle);
    for (int column = pair; column < heads.columns; column += dim) {
      float* const at = heads[row] + column;
      const float low = at[0], high = at[half];
      at[0] = low * cosine - high * sine;
      at[half] = high * cosine + low * sine;
    }
  });
}

/// The softmax of each row times `scale`, with a causal mask: only the last row sees the last column.
inline void causal_softmax(Matrix scores, float scale) {
  for_each(scores.rows, [=] ON_ANY_DEVICE(int row) {
    float* const values = scores[row];
    const int seen = scores.columns - scores.rows + row + 1;
    float highest = values[0], total = 0;
    for (int i = 1; i < seen; ++i) highest = fmaxf(highest, values[i]);
    for (int i = 0; i < seen; ++i) total += values[i] = expf((values[i] - highest) * scale);
    for (int i = 0; i < scores.columns; ++i) values[i] = i < seen ? values[i] / total : 0;
  });
}

/// gate = silu(gate) * up
inline void swiglu(Matrix gate, Matrix up) {
  for_each(gate.rows * gate.columns, [=] ON_ANY_DEVICE(int index) {
    const int row = index / gate.columns, column = index % gate.columns;
    gate[row][column] *= up[row][column] / (1 + expf(-gate[row][column]));
  });
}

}  // namespace llama
