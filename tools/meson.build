# It links neither CUDA nor NCCL, but --check loads those that programs of this build get.
for_check = {}
if has_cuda
  nccl_header_version = cpp.get_define('NCCL_VERSION_CODE', prefix: '#include <nccl.h>', args: cuda_flags)
  for_check = {
    'cpp_args': '-DTUTTI_NCCL_HEADER_VERSION=' + nccl_header_version,
    'link_args': '-Wl,--enable-new-dtags,-rpath,' + cuda_run_path,
  }
endif

tutti_run = executable(
  'tutti-run',
  'tutti-run/main.cpp',
  dependencies: [tutti_dep, dependency('dl')],
  override_options: 'cpp_std=c++20',  # whatever a parent project's is
  install: true,
  kwargs: for_check,
)
meson.override_find_program('tutti-run', tutti_run)

subdir('package')
