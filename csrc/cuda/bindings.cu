// Launches the CUDA kernels on the caller's device and stream. Tensors cross as addresses, as on the CPU.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <pybind11/pybind11.h>

#include <stdexcept>

#include "group_normalise.cuh"
#include "sampling.cuh"

namespace mage {
namespace {

constexpr int kSampleThreads = 1024;  // a row has a multiprocessor to itself

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// This module has a CUDA runtime of its own, which is not told of torch's current device.
cudaStream_t enter(int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  return reinterpret_cast<cudaStream_t>(stream);
}

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

void launch_group_normalise(int device, uintptr_t stream, uintptr_t values, uintptr_t order,
                            uintptr_t group_start, int groups, bool divide_by_std, double epsilon,
                            uintptr_t out) {
  const cudaStream_t queue = enter(device, stream);
  group_normalise_kernel<<<groups, kGroupThreads, 0, queue>>>(
      at<double>(values), at<int64_t>(order), at<int64_t>(group_start), divide_by_std, epsilon,
      at<double>(out));
  check(cudaGetLastError());
}

void launch_sample_rows(int device, uintptr_t stream, uintptr_t logits, int float_code, int64_t stride,
                        int rows, int64_t columns, float scale, float softcap, float temperature,
                        uintptr_t keys, uintptr_t column_ids, uintptr_t allowed, uintptr_t tokens,
                        uintptr_t logps) {
  if (rows == 0) return;
  const cudaStream_t queue = enter(device, stream);
  const auto launch = [&](const auto* typed_logits) {
    sample_kernel<kSampleThreads><<<rows, kSampleThreads, 0, queue>>>(
        typed_logits, stride, columns, LogitTransform{scale, softcap, temperature}, at<int64_t>(keys),
        at<int64_t>(column_ids), at<bool>(allowed), at<int64_t>(tokens), at<float>(logps));
  };
  if (float_code == 0) launch(at<float>(logits));
  if (float_code == 1) launch(at<__half>(logits));
  if (float_code == 2) launch(at<__nv_bfloat16>(logits));
  check(cudaGetLastError());
}

}  // namespace
}  // namespace mage

PYBIND11_MODULE(_cuda, module) {
  module.def("group_normalise", mage::launch_group_normalise);
  module.def("sample_rows", mage::launch_sample_rows);
}
