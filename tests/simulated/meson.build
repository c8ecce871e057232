# Tests that only real NCCL's host code can run.
simulated_options = test_options + {'suite': 'simulated'}

unknown_call = shared_module('unknown_call', 'unknown_call.cpp', build_by_default: false)
stripped = shared_module('stripped', 'unknown_call.cpp', link_args: '-s', build_by_default: false)
simulator_tests = executable(
  'simulator_tests',
  'simulator_test.cpp',
  cpp_args: [
    '-DUNKNOWN_CALL_LIBRARY="@0@"'.format(unknown_call.full_path()),
    '-DSTRIPPED_LIBRARY="@0@"'.format(stripped.full_path()),
  ],
  dependencies: [support_dep, on_simulator],
  kwargs: on_request,
)
test('simulator', simulator_tests, depends: [unknown_call, stripped], kwargs: simulated_options)

killed_tests = executable('killed_tests', 'killed_test.cpp', dependencies: [on_nccl, on_simulator], kwargs: on_request)
test('nccl-killed', killed_tests, kwargs: simulated_options + {'timeout': 1800})
