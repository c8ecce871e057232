mlp = executable('mlp', 'mlp.cpp', dependencies: tutti_dep)
test('example-mlp', tutti_run, args: ['-n', '3', mlp], timeout: 120)

if has_cuda and get_option('tests') == 'all'
  separate_nccl_dep = [separate['tutti-nccl'], tutti_nccl_dep]
  executable('average_with_tutti', 'average_with_tutti.cpp', dependencies: separate_nccl_dep, override_options: 'optimization=0')
  if openmpi_dep.found()
    executable('average_with_nccl', 'average_with_nccl.cpp', cpp_args: '-DOMPI_SKIP_MPICXX', dependencies: [tutti_nccl_dep, openmpi_dep])
  endif
  if nvcc.found()
    nvcc_flags = ['-std=c++20', '-Xcompiler=-Wall,-Wextra', '-DTUTTI_WARN_OF_HOST_CALLS', '-I' + meson.project_source_root() / 'include']
    nvcc_flags += get_option('werror') ? ['-Werror=all-warnings'] : []
    nvcc_flags += '-I' + nccl_include_dir
    # The fast path needs compute capability 7, which is not the default before CUDA 13.
    if cpp.get_define('CUDART_VERSION', prefix: '#include <cuda_runtime_api.h>', args: cuda_flags).to_int() < 13000
      nvcc_flags += ['-arch=sm_70', '-Wno-deprecated-gpu-targets']
    endif
    nvcc_compile = [nvcc, nvcc_flags, '-Xcompiler=-fPIC', '-x', 'cu', '-MD', '-MF', '@DEPFILE@', '-c', '@INPUT@', '-o', '@OUTPUT@']
    nvcc_compile_separately = nvcc_compile + '-DTUTTI_SEPARATE_COMPILATION'
    mlp_object = custom_target(input: 'mlp.cpp', output: 'mlp_gpu.o', depfile: 'mlp_gpu.d', command: [nvcc_compile, '-O2'])
    mlp_gpu = executable('mlp_gpu', mlp_object, dependencies: tutti_nccl_dep, link_language: 'cpp', build_by_default: false)
  endif
endif

# Its rank 0 fails on purpose, so the test is that the others reach the last step.
test(
  'example-recover',
  find_program('sh'),
  args: [
    '-c', '"$0" --keep-going -n 4 "$1" | grep "step 4 ran on 3 ranks"',
    tutti_run,
    executable('recover', 'recover.cpp', dependencies: tutti_dep, override_options: ['optimization=0']),
  ],
)

if json_dep.found()
  checkpoint = executable('checkpoint', 'checkpoint.cpp', dependencies: [tutti_dep, json_dep], override_options: 'optimization=0')
  test('example-checkpoint', tutti_run, args: ['-n', '5', checkpoint, meson.current_build_dir() / 'saved'], timeout: 120)
  openblas_dep = dependency(get_option('tests') == 'all' ? 'openblas' : '', required: false, include_type: 'system')
  if get_option('tests') == 'all'
    subdir('training')
  endif
  subdir('gpt2')
  subdir('llama')
endif
