python = find_program('python3')
test('tree', python, args: files('tree.py'), workdir: top)
test('manual', python, args: files('manual.py'), workdir: top)
test(
  'must-not-compile',
  python,
  args: [files('../must_not_compile/check.py'), cpp.cmd_array(), '-Iinclude', has_cuda ? ['-DWITH_CUDA', cuda_flags] : []],
  workdir: top,
  timeout: 300,
  suite: 'compiler',
)

if has_cuda
  # Parts of the suite, built against variants of the back end. Each program is one file, with its own implementation.
  oldest_nccl_tests = executable(
    'oldest_nccl_tests',
    custom_target(
      input: ['../collectives/moves_test.cpp', '../backend/nccl/deaths_test.cpp', '../backend/nccl/registration_test.cpp', '../support/suite.cpp'],
      output: 'oldest_nccl_tests.cpp',
      kwargs: batch,
    ),
    cpp_args: implements,
    include_directories: '../support/variants/nccl-2.18',
    dependencies: [on_nccl, double_dep],
    override_options: quickly,
    build_by_default: false,
  )
  test('nccl-2.18', oldest_nccl_tests, env: {'TUTTI_DOUBLE_NCCL_VERSION': '21805'}, suite: 'world', kwargs: test_options)

  dropped_wait_tests = executable(
    'dropped_wait_tests',
    custom_target(input: ['../comm/streams_test.cpp', '../support/suite.cpp'], output: 'dropped_wait_tests.cpp', kwargs: batch),
    cpp_args: [implements, '-include', top / 'tests/support/variants/drop_wait.hpp'],
    dependencies: [on_nccl, double_dep],
    override_options: quickly,
    build_by_default: false,
  )
  test('dropped-waits', python, args: [files('teeth.py'), dropped_wait_tests], suite: 'world', kwargs: test_options)
endif

test('gpu-steps', python, args: files('gpu_steps.py'), timeout: 300)
test('run-tests', python, args: files('run_tests.py'), timeout: 120)
test('build-modes', python, args: [files('build_modes.py'), cpp.cmd_array()], timeout: 120)
test('find-nccl', python, args: [files('find_nccl.py'), cpp.cmd_array()], workdir: top)

if has_cuda and has_mpi and nvcc.found()
  # Only where a consumer loads this copy of the double, and not the toolkit's NCCL, does it run without a GPU.
  double_as_nccl = shared_library('nccl', link_whole: double_lib, dependencies: double_needs, soversion: 2, build_by_default: false)
  foreach route : ['include', 'subproject', 'fetched', 'installed']
    test(
      'builds-' + route,
      python,
      args: [files('builds.py'), route, tutti_run, double_as_nccl, nccl_include_dir / 'nccl.h', toolkit],
      timeout: 900,
      suite: 'world',
    )
  endforeach
endif
