# A strict stand-in for libcudart and libnccl: link it in their place. See control.hpp.
double_needs = [cuda_headers_dep, dependency('threads')]

double_lib = static_library(
  'double',
  files(
    'arithmetic.cpp',
    'collectives.cpp',
    'connections.cpp',
    'control.cpp',
    'cuda_devices.cpp',
    'cuda_driver.cpp',
    'cuda_graphs.cpp',
    'cuda_memory.cpp',
    'cuda_peers.cpp',
    'cuda_streams.cpp',
    'cuda_user_objects.cpp',
    'fabric.cpp',
    'graph.cpp',
    'group.cpp',
    'memory.cpp',
    'nccl_call.cpp',
    'nccl_collectives.cpp',
    'nccl_communicators.cpp',
    'nccl_init.cpp',
    'nccl_memory.cpp',
    'process.cpp',
    'registrations.cpp',
    'rendezvous.cpp',
    'streams.cpp',
    'task.cpp',
    'transfers.cpp',
  ),
  dependencies: double_needs,
  override_options: ['unity=on', 'unity_size=64'],  # most of each file's time goes to the same headers
)

double_dep = declare_dependency(link_with: double_lib, dependencies: double_needs)

# The double's own tests, for a Catch2 program that links double_dep.
double_tests = files('../double_test.cpp', 'nccl_connections_test.cpp', 'nccl_lifetimes_test.cpp', 'nccl_mismatches_test.cpp', 'nccl_test.cpp')
