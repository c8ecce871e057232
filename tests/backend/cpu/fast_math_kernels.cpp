// Compiled with -ffast-math -march=native, for fast_math_test.cpp.
#include "run_kernel.hpp"

kernel_checks::FloatKernels fast_math_kernels() { return kernel_checks::float_kernels(); }
