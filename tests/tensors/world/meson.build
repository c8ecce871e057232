test(
  'standard-mdspan',
  find_program('standard_mdspan.sh'),
  args: meson.current_build_dir() / 'standard_mdspan',
  kwargs: test_options,
  suite: 'world',
)

if has_cuda and nvcc.found()
  thrust_object = custom_target(input: 'thrust.cu', output: 'thrust.o', depfile: 'thrust.d', command: nvcc_compile_separately)
  # The real runtime supplies only what nvcc calls to register kernels, none of which is launched.
  thrust_tests = executable(
    'thrust_tests',
    thrust_object,
    link_whole: double_lib,
    dependencies: [separate['tutti-nccl'], double_needs, cudart],
    link_language: 'cpp',
    build_by_default: false,
  )
  test('thrust', thrust_tests, kwargs: test_options, suite: 'world')
endif
