# Tests that only real NCCL's host code can run.
simulated_options = test_options + {'suite': 'simulated'}

unusable = {'sources': 'unknown_call.cpp', 'dependencies': cuda_headers_dep, 'build_by_default': false}
unknown_call = shared_module('unknown_call', kwargs: unusable)
stripped = shared_module('stripped', link_args: '-s', kwargs: unusable)
simulator_tests = executable(
  'simulator_tests',
  'simulator_test.cpp',
  link_with: nccl_implementation,
  dependencies: [support_dep, on_simulator],
  kwargs: on_request,
)
test('simulator', simulator_tests, depends: [unknown_call, stripped], kwargs: simulated_options)

killed_tests = executable(
  'killed_tests',
  'killed_test.cpp',
  link_with: nccl_implementation,
  dependencies: [on_nccl, on_simulator],
  kwargs: on_request,
)
test('nccl-killed', killed_tests, kwargs: simulated_options + {'timeout': 1800})
