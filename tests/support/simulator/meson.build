# The installed NCCL's host code over a simulated GPU: link simulator_dep in place of libcudart and libnccl.
# See control.hpp and docs/simulator.md.
twin_object = custom_target(
  input: double_lib,
  output: 'twin.o',
  command: [find_program('rename_twin.sh'), '@INPUT@', '@OUTPUT@'],
)

simulator_lib = static_library(
  'simulator',
  files(
    'address_space.cpp',
    'control.cpp',
    'cuda_devices.cpp',
    'cuda_memory.cpp',
    'cuda_streams.cpp',
    'cuda_virtual_memory.cpp',
    'environment.cpp',
    'heap.cpp',
    'library.cpp',
    'machine.cpp',
    'nccl_collectives.cpp',
    'nccl_communicators.cpp',
    'nccl_groups.cpp',
    'nccl_init.cpp',
    'nccl_memory.cpp',
    'nvml.cpp',
    'pair.cpp',
    'polling.cpp',
    'real.cpp',
  ),
  twin_object,
  cpp_args: '-DINSTALLED_NCCL="@0@"'.format(nccl_library),
  dependencies: double_needs,
  override_options: ['unity=on', 'unity_size=32', 'optimization=0'],
  build_by_default: false,
)

simulator_group_names = static_library(
  'simulator_group_names',
  'group_names.cpp',
  dependencies: cuda_headers_dep,
  build_by_default: false,
)

simulator_dep = declare_dependency(
  link_whole: simulator_lib,
  link_with: simulator_group_names,
  dependencies: [double_needs, cpp.find_library('dl', required: false)],
)

# For the sources of each Catch2 program that links simulator_dep.
simulator_listener = files('catch2_listener.cpp')
