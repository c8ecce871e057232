# The same benchmark, once for each MPI that is installed.
foreach name, mpi : {'openmpi': openmpi_dep, 'mpich': dependency('mpich', required: false, include_type: 'system')}
  if mpi.found()
    executable(
      'host_bench_' + name,
      'host_bench.cpp',
      cpp_args: ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX'],
      dependencies: [tutti_dep, mpi],
      build_by_default: name == 'openmpi',
    )
  endif
endforeach

layers_bench = executable('layers_bench', 'layers_bench.cpp', dependencies: tutti_dep, override_options: 'optimization=3', build_by_default: false)
test(
  'layers-bench',
  tutti_run,
  args: ['-n', '3', layers_bench, '--sizes', '8,256K', '--collectives', 'all', '--dtypes', 'all', '--rounds', '1'],
  suite: 'world',
  timeout: 300,
)

if has_cuda
  gpu_bench = static_library('gpu_bench', 'nccl_bench.cpp', include_directories: test_includes, dependencies: [separate['tutti-nccl'], cuda_headers_dep])
  if nvcc.found()
    bench_object = custom_target(
      input: 'nccl_bench.cpp',
      output: 'nccl_bench.o',
      depfile: 'nccl_bench.d',
      command: [nvcc_compile_separately, '-O2', '-I' + top / 'tests'],
      build_by_default: false,
    )
    nccl_bench = executable('nccl_bench', bench_object, dependencies: separate_nccl_dep, link_language: 'cpp', build_by_default: false)
  else
    executable('nccl_bench', link_whole: gpu_bench, dependencies: separate_nccl_dep)
  endif
  test(
    'nccl-bench-on-double',
    tutti_run,
    args: ['-n', '2', executable('nccl_bench_on_double', link_whole: gpu_bench, dependencies: [separate['tutti-nccl'], double_dep]),
           '--sizes', '8,64K', '--collectives', 'all', '--rounds', '1'],
    timeout: 120,
  )

  overhead_dep = declare_dependency(
    link_whole: static_library('overhead', 'overhead_bench.cpp', dependencies: [tutti_dep, double_needs], pic: false),
    link_args: '-Wl,--wrap=ncclAllReduce',
    include_directories: test_includes,
  )
  overhead_bench = executable('overhead_bench', 'all_reduce_stub_empty.cpp', dependencies: [overhead_dep, double_dep])
  test('nccl-call-allocates-nothing', tutti_run, args: ['-n', '2', overhead_bench], timeout: 120)
  overhead_bench_simulated = executable(
    'overhead_bench_simulated',
    'all_reduce_stub_simulated.cpp',
    dependencies: [overhead_dep, simulator_dep],
    build_by_default: false,
  )
  test('nccl-overhead-simulated', tutti_run, args: ['-n', '2', overhead_bench_simulated], suite: 'simulated', timeout: 120)

  scale = executable(
    'scale',
    '../backend/nccl/scale.cpp',
    link_args: '-Wl,--wrap=send,--wrap=connect',
    dependencies: [tutti_dep, double_dep],
    kwargs: on_request,
  )
  test('nccl-scale', scale, suite: 'world', is_parallel: false, timeout: 600)
endif
