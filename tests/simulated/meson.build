# Tests that only real NCCL's host code can run.
simulated_options = test_options + {'suite': 'simulated'}

unknown_call = shared_module('unknown_call', 'unknown_call.cpp', build_by_default: false)
stripped = shared_module('stripped', 'unknown_call.cpp', link_args: '-s', build_by_default: false)
simulator_tests = executable(
  'simulator_tests',
  custom_target(input: files('simulator_test.cpp') + simulator_listener, output: 'simulator_tests.cpp', kwargs: batch),
  cpp_args: [
    '-DUNKNOWN_CALL_LIBRARY="@0@"'.format(unknown_call.full_path()),
    '-DSTRIPPED_LIBRARY="@0@"'.format(stripped.full_path()),
  ],
  dependencies: [support_dep, simulator_dep],
  override_options: quickly,
  build_by_default: false,
)
test('simulator', simulator_tests, depends: [unknown_call, stripped], kwargs: simulated_options)
