if cpp.has_header('dlpack/dlpack.h')
  suite_sources += files('dlpack_test.cpp')
endif
double_sources += files('cuda_mdspan_test.cpp')
