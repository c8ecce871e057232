top = meson.project_source_root()
test_includes = include_directories('.')

catch2_dep = dependency('catch2-with-main', required: false, include_type: 'system')
if not catch2_dep.found()
  catch2_headers = dependency('catch2', required: false, include_type: 'system')
  if not catch2_headers.found()
    warning('Catch2 was not found, so the tests are not built.')
    subdir_done()
  endif
  catch2_main = static_library(
    'catch2_main',
    'support/catch2_main.cpp',
    dependencies: catch2_headers,
    override_options: ['optimization=0'],
  )
  catch2_dep = declare_dependency(link_with: catch2_main, dependencies: catch2_headers)
endif

support_dep = declare_dependency(
  link_with: static_library('support', 'support/table.cpp'),
  include_directories: test_includes,
  dependencies: [tutti_dep, catch2_dep, json_dep],
)

# Test bodies are compiled without optimisation, which would triple the time to build them. The back end
# is compiled where `init` is called, in suite.cpp, and is optimised.
quickly = ['optimization=0']

# Joins a program's files into one, as in custom_target(input: files, output: 'name.cpp', kwargs: batch).
batch = {'command': [find_program('support/batch.py'), '@OUTPUT@', '@INPUT@']}

# The suite `world` installs and compiles much, so it runs only when asked for: meson test --suite world.
# Its programs say `build_by_default: false`.
add_test_setup('default', exclude_suites: 'world', is_default: true)

# Each folder adds its files to these lists.
unit_sources = []  # need no back end, or only Host
unit_libraries = []
optimised_sources = files('support/suite.cpp', 'support/harness_test.cpp')  # all that call init<Host>
suite_sources = []  # the one suite, compiled for each back end
double_sources = []  # look into the double of CUDA and NCCL
gpu_sources = []  # particular to Nccl, and run on the double and on real GPUs alike
foreach folder : ['core', 'sharding', 'launch', 'comm', 'memory', 'collectives', 'tensors', 'parallel', 'checkpoint', 'backend', 'faults']
  subdir(folder)
endforeach

test_options = {'workdir': top, 'timeout': 600, 'priority': 1}  # the long ones start first

host_start = static_library(
  'host_start',
  custom_target(input: optimised_sources, output: 'host_start.cpp', kwargs: batch),
  dependencies: support_dep,
)
host_tests = executable(
  'host_tests',
  custom_target(input: unit_sources + suite_sources, output: 'host_tests.cpp', kwargs: batch),
  link_whole: host_start,
  link_with: unit_libraries,
  dependencies: support_dep,
  override_options: quickly,
)
test('host', host_tests, depends: tutti_run, env: {'TUTTI_RUN': tutti_run.full_path()}, kwargs: test_options)

if has_cuda
  subdir('support/double')
  on_nccl = declare_dependency(compile_args: '-DSUITE_ON_NCCL', dependencies: [support_dep, cuda_headers_dep])
  nccl_suite = static_library(
    'nccl_suite',
    custom_target(input: [suite_sources, gpu_sources, 'support/suite.cpp'], output: 'nccl_suite.cpp', kwargs: batch),
    dependencies: on_nccl,
    override_options: quickly,
  )
  # The same objects are linked twice: with the double, and with the real libraries.
  nccl_double_tests = executable(
    'nccl_double_tests',
    custom_target(input: double_sources + double_tests, output: 'nccl_double_tests.cpp', kwargs: batch),
    include_directories: 'support/variants/host-kernel',
    link_whole: nccl_suite,
    dependencies: [on_nccl, double_dep],
    override_options: quickly,
  )
  test('nccl-double', nccl_double_tests, kwargs: test_options)
  nccl_tests = executable('nccl_tests', link_whole: nccl_suite, dependencies: [on_nccl, tutti_nccl_dep])
endif

if get_option('tests') == 'all'
  subdir('backend/mpi')  # first, since ninja starts in this order and this one takes longest
  subdir('project')
  subdir('bench')
  subdir('tensors/world')
  if has_cuda
    subdir('launch/end_to_end')
  endif
endif
