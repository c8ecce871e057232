top = meson.project_source_root()
test_includes = include_directories('.', '../tools')

# `./run simulate` needs these where there is no Catch2.
if has_cuda
  subdir('support/double')
  subdir('support/simulator')
endif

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

# Test bodies are compiled without optimisation, which would triple the time to build them.
quickly = ['optimization=0']
on_request = {'override_options': quickly, 'build_by_default': false}

# Test programs use separate compilation. Their implementation file is suite.cpp, compiled once for each back end.
support_dep = declare_dependency(
  compile_args: '-DTUTTI_SEPARATE_COMPILATION',
  link_with: static_library('support', 'support/table.cpp'),
  include_directories: test_includes,
  dependencies: [tutti_dep, catch2_dep, json_dep],
)
implements = '-DTUTTI_IMPLEMENTATION'
suite_start = files('support/suite.cpp')
as_implementation = on_request + {'sources': suite_start, 'cpp_args': implements}
checkpoint_lib = static_library('checkpoint', 'support/checkpoint.cpp', dependencies: support_dep, kwargs: on_request)

# Joins a program's files into one, as in custom_target(input: files, output: 'name.cpp', kwargs: batch).
batch = {'command': [find_program('support/batch.py'), '@OUTPUT@', '@INPUT@']}

# Three suites run only when asked for, and their programs say `build_by_default: false`. `world` has the slow tests,
# `simulated` those on real NCCL's host code, and `file` has each test file again as a program of its own.
add_test_setup('default', exclude_suites: ['world', 'simulated', 'file'], is_default: true)
add_test_setup('any')

# Each folder adds its files to these lists, or to suite_sources: the one suite, which is compiled for each back end.
unit_sources = []  # need no back end, or only Host
optimised_sources = files('support/harness_test.cpp')  # compiled with Host's implementation, which is optimised
double_sources = []  # look into the double of CUDA and NCCL
gpu_sources = []  # particular to Nccl, and run on the double and on real GPUs alike
kernel_sources = []  # launch row kernels, which on Nccl run on host threads, and in the GPU kit on a GPU
gpu_kernel_sources = []  # the same, particular to Nccl

# The suite's translation units. Each further one parses the headers and instantiates the templates again.
suite_units = {}
whole_suite = []
foreach unit, folders : {
  'comm': ['core', 'sharding', 'launch', 'comm', 'memory', 'backend', 'faults'],
  'collectives': ['collectives', 'tensors'],
  'parallel': ['parallel', 'layers', 'training', 'checkpoint'],
}
  suite_sources = []
  foreach folder : folders
    subdir(folder)
  endforeach
  suite_units += {unit: suite_sources}
  whole_suite += suite_sources
endforeach
cpu_units = suite_units + {'kernels': kernel_sources}

test_options = {'workdir': top, 'timeout': 600, 'priority': 1}  # the long ones start first

# The tests of faults mostly wait, so they run beside the others.
suite_parts = {'': {'args': '~[faults]~[.]'}, '-faults': {'args': '[faults]~[.]', 'priority': 2}}

# For each back end: its test files, how to compile one, its implementation, and for each leg what to link it with and how to run it.
back_ends = {}

host_units = [custom_target(input: unit_sources, output: 'host_own.cpp', kwargs: batch)]
foreach unit, sources : cpu_units
  host_units += custom_target(input: sources, output: 'host_' + unit + '.cpp', kwargs: batch)
endforeach
host_start = static_library(
  'host_start',
  custom_target(input: suite_start + optimised_sources, output: 'host_start.cpp', kwargs: batch),
  cpp_args: implements,
  dependencies: support_dep,
)
host_tests = executable(
  'host_tests',
  host_units,
  link_whole: host_start,
  link_with: checkpoint_lib,
  dependencies: support_dep,
  override_options: quickly,
)
host_run = {'depends': tutti_run, 'env': {'TUTTI_RUN': tutti_run.full_path()}}
foreach part, options : suite_parts
  test('host' + part, host_tests, kwargs: test_options + options + host_run)
endforeach
back_ends += {
  'host': {
    'sources': unit_sources + optimised_sources + whole_suite + kernel_sources,
    'dependency': support_dep,
    # Not the optimised one, so that one test file is quick to rebuild after a change to the library.
    'implementation': static_library('host_implementation', dependencies: support_dep, kwargs: as_implementation),
    'legs': {'host': {'link': [], 'run': host_run}},
  },
}

if has_cuda
  on_nccl = declare_dependency(compile_args: '-DSUITE_ON_NCCL', dependencies: [support_dep, cuda_headers_dep])
  host_kernel = declare_dependency(include_directories: 'support/variants/host-kernel')
  nccl_implementation = static_library('nccl_implementation', dependencies: on_nccl, kwargs: as_implementation)
  nccl_units = []
  foreach unit, sources : suite_units
    nccl_units += custom_target(
      input: sources + (unit == 'comm' ? gpu_sources : []),
      output: 'nccl_' + unit + '.cpp',
      kwargs: batch,
    )
  endforeach
  # The same objects are linked with the double, with the simulator, and with the real libraries.
  nccl_suite = declare_dependency(
    link_whole: static_library('nccl_suite', nccl_units, dependencies: on_nccl, override_options: quickly),
    link_with: [nccl_implementation, checkpoint_lib],
    dependencies: on_nccl,
  )
  # Not with the real libraries, for which nvcc compiles the tests that launch kernels.
  kernel_unit = custom_target(input: kernel_sources + gpu_kernel_sources, output: 'nccl_kernels.cpp', kwargs: batch)
  kernels_on_host = declare_dependency(
    link_whole: static_library('nccl_kernels', kernel_unit, dependencies: [host_kernel, on_nccl], override_options: quickly),
  )
  nccl_double_tests = executable(
    'nccl_double_tests',
    custom_target(input: double_sources + double_tests, output: 'nccl_double_tests.cpp', kwargs: batch),
    dependencies: [host_kernel, nccl_suite, kernels_on_host, double_dep],
    override_options: quickly,
  )
  foreach part, options : suite_parts
    test('nccl-double' + part, nccl_double_tests, kwargs: test_options + options)
  endforeach
  kernels_on_gpu = []
  if is_variable('nvcc_compile')
    kernels_on_gpu = custom_target(
      input: kernel_unit,
      output: 'nccl_kernels.o',
      depfile: 'nccl_kernels.d',
      command: [nvcc_compile_separately, '-DSUITE_ON_NCCL', '-I' + top / 'tests', '-I' + top / 'tools'],
      build_by_default: false,
    )
  endif
  nccl_tests = executable('nccl_tests', kernels_on_gpu, dependencies: [nccl_suite, tutti_nccl_dep], build_by_default: false)

  # Ranks of one machine then compare their calls over sockets, as those of several do.
  over_sockets = ['[faults]~[.]']
  foreach source : gpu_sources + double_sources
    over_sockets += fs.stem(source).startswith('agreement') ? '[#@0@]~[.]'.format(fs.stem(source)) : []
  endforeach
  test(
    'nccl-double-sockets',
    nccl_double_tests,
    args: ['--filenames-as-tags', ','.join(over_sockets)],
    env: {'TUTTI_SHM_DISABLE': '1'},
    suite: 'world',
    kwargs: test_options,
  )

  listener = static_library('simulator_listener', simulator_listener, dependencies: on_nccl, kwargs: on_request)
  on_simulator = declare_dependency(link_whole: listener, dependencies: simulator_dep)
  simulated_leg = {'nccl-simulated': {'link': on_simulator, 'run': {}}}
  double_leg = {'nccl-double': {'link': double_dep, 'run': {}}}
  back_ends += {
    'nccl': {
      'sources': whole_suite + gpu_sources,
      'dependency': on_nccl,
      'implementation': nccl_implementation,
      'legs': double_leg + simulated_leg,
    },
    'kernels': {
      'sources': kernel_sources + gpu_kernel_sources,
      'dependency': [host_kernel, on_nccl],
      'implementation': nccl_implementation,
      'legs': double_leg + simulated_leg,
    },
    'double': {
      'sources': double_sources + double_tests,
      'dependency': [host_kernel, on_nccl],
      'implementation': nccl_implementation,
      'legs': double_leg,
    },
  }
endif

if get_option('tests') == 'all'
  subdir('backend/mpi')  # first, since ninja starts in this order and this one takes longest
  subdir('project')
  subdir('bench')
  subdir('tensors/world')
  if has_cuda
    subdir('launch/end_to_end')
    subdir('simulated')
    subdir('project/simulated')
  else
    test('nccl-simulated', find_program('sh'), args: ['-c', 'echo "$0" >&2; exit 77', without_cuda], suite: 'simulated')
  endif
  subdir('files')
endif
