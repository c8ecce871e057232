kernel_sources += files(
  'elementwise_test.cpp',
  'experts_test.cpp',
  'manual_test.cpp',
  'rms_norm_test.cpp',
  'vocabulary_test.cpp',
)
gpu_kernel_sources += files('streams_test.cpp')

if is_variable('nvcc_compile')
  under_nvcc = custom_target(input: 'host_under_nvcc.cu', output: 'host_under_nvcc.o', depfile: 'host_under_nvcc.d', command: nvcc_compile_separately)
  test(
    'host-under-nvcc',
    executable('host_under_nvcc', under_nvcc, dependencies: [separate['tutti'], cudart], link_language: 'cpp', build_by_default: false),
    suite: 'world',
  )
endif
