# What `tutti-run --check` loads in place of NVIDIA's libraries. The double is a library of its own, so that its
# entry points can be overridden.
faulty_machine = shared_module(
  'faulty_machine',
  'faulty_machine.cpp',
  link_with: shared_library('shared_double', link_whole: double_lib, dependencies: double_needs),
  include_directories: test_includes,
  dependencies: double_needs,
  override_options: quickly,
)
test('check', find_program('check.sh'), args: [tutti_run, faulty_machine], timeout: 300)

for_world = {'override_options': quickly, 'build_by_default': false}
rank = executable('rank', 'rank.cpp', dependencies: [separate['tutti-nccl'], separate['tutti'], double_dep], kwargs: for_world)
# Optimised, as each of 1,000 ranks decrypts the table of all.
rendezvous_only = executable('rendezvous_only', 'rendezvous_only.cpp', dependencies: tutti_dep, build_by_default: false)
foreach name, arguments : {
  'machines': [files('machines.sh'), tutti_run, rank, rendezvous_only, faulty_machine],
  'torchrun': [files('torchrun.sh'), rank, tutti_run],
  'openmpi': [files('mpirun.sh'), rank, tutti_run, 'openmpi'],
  'mpich': [files('mpirun.sh'), rank, tutti_run, 'mpich'],
  'slurm': [files('slurm.sh'), rank, tutti_run],
}
  test('launch-' + name, find_program('../../support/two_machines.sh'), args: arguments, timeout: 600, suite: 'world')
endforeach
