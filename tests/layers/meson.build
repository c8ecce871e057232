kernel_sources += files(
  'elementwise_test.cpp',
  'experts_test.cpp',
  'manual_test.cpp',
  'rms_norm_test.cpp',
  'vocabulary_test.cpp',
)
gpu_kernel_sources += files('streams_test.cpp')
