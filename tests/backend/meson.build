unit_sources += files(
  'host/containers_test.cpp',
  'host/host_test.cpp',
  'host/polling_test.cpp',
  'host/rounds_test.cpp',
  'host/senders_share_test.cpp',
  'host/zero_copy_test.cpp',
  'fast_path/kernel_test.cpp',
)
optimised_sources += files('cpu/kernels_test.cpp', 'cpu/row_kernels_test.cpp')
gpu_sources += files(
  'nccl/captures_test.cpp',
  'nccl/disagreements_test.cpp',
  'nccl/failure_spread_test.cpp',
  'nccl/first_contact_test.cpp',
  'nccl/freeing_test.cpp',
  'nccl/graphs_test.cpp',
  'nccl/leaving_test.cpp',
  'nccl/pool_streams_test.cpp',
  'nccl/raw_groups_test.cpp',
  'nccl/split_options_test.cpp',
  'nccl/symmetric_test.cpp',
  'nccl/threads_test.cpp',
  'nccl/variables_test.cpp',
)
double_sources += files(
  'nccl/agreement_test.cpp',
  'nccl/contexts_test.cpp',
  'nccl/costs_test.cpp',
  'nccl/deadlocks_test.cpp',
  'nccl/deaths_test.cpp',
  'nccl/registration_test.cpp',
  'nccl/teardown_test.cpp',
  'fast_path/fast_path_test.cpp',
)

# For the kit: only `./run gpu` runs it.
if has_cuda and nvcc.found() and get_option('tests') == 'all'
  fast_path_object = custom_target(
    input: 'fast_path/gpu_test.cu',
    output: 'fast_path_test.o',
    depfile: 'fast_path_test.d',
    command: [nvcc_compile_separately, '-I' + top / 'tests'],
  )
  fast_path_test = executable(
    'fast_path_test',
    fast_path_object,
    dependencies: separate_nccl_dep,
    link_language: 'cpp',
    build_by_default: false,
  )
endif

fast_math_kernels = static_library(
  'fast_math_kernels',
  'cpu/fast_math_kernels.cpp',
  cpp_args: ['-ffast-math', '-march=native'],
  dependencies: tutti_dep,
)
test(
  'fast-math',
  executable(
    'fast_math_test',
    'cpu/fast_math_test.cpp',
    link_with: fast_math_kernels,
    dependencies: tutti_dep,
    override_options: quickly,
  ),
)
