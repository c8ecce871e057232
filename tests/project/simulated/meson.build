# The suite and the commands of `./run`, on real NCCL's host code.
on_host_code = test_options + {'suite': 'simulated', 'timeout': 1200}

nccl_simulated_tests = executable('nccl_tests', dependencies: [nccl_suite, kernels_on_host, on_simulator], kwargs: on_request)
foreach mode, blocking : {'nccl-simulated': '1', 'nccl-nonblocking': '0'}
  foreach part, filter : {'': '~[faults]~[parallel]~[.]', '-parallel': '[parallel]~[faults]~[.]', '-faults': '[faults]~[.]'}
    environment = blocking == '1' ? {} : {'NCCL_COMM_BLOCKING': blocking}
    test(mode + part, nccl_simulated_tests, args: filter, env: environment, kwargs: on_host_code + {'priority': part == '-faults' ? 2 : 1})
  endforeach
endforeach

# These two call ./run, which builds in build/. With all that they need built first, no two ninjas write there at once.
simulated_kit = [
  tutti_run,
  nccl_simulated_tests,
  executable('nccl_bench', link_whole: gpu_bench, dependencies: [separate['tutti-nccl'], simulator_dep], kwargs: on_request),
  executable('mlp_gpu', top / 'examples/mlp.cpp', cpp_args: '-DTUTTI_SIMULATE', dependencies: [tutti_dep, simulator_dep], kwargs: on_request),
]
test('simulate', python, args: files('simulate.py'), depends: simulated_kit, kwargs: on_host_code)
test(
  'gpu-steps-simulated',
  find_program('gpu_steps.sh'),
  args: meson.current_build_dir() / 'gpu-steps',
  depends: simulated_kit,
  kwargs: on_host_code + {'priority': 2, 'timeout': 1800},
)
if nvcc.found()
  kit = [tutti_run, nccl_tests, nccl_bench, mlp_gpu, fast_path_test] + get_variable('kit_llamas', [])
  test('kit', find_program('../kit.sh'), depends: kit, kwargs: test_options + {'suite': 'world'})
endif
