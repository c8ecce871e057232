# Each test's ranks get an mpirun of their own (see support/mpirun.hpp), so these leave out what slows its start.
quick_start = {
  'HWLOC_COMPONENTS': '-gl,-opencl,-pci,-linuxio',
  'HWLOC_PLUGINS_PATH': '/nonexistent',
  'OMPI_MCA_btl': 'self,vader',
  'OMPI_MCA_coll': 'basic,libnbc,self,tuned',
  'OMPI_MCA_osc': 'pt2pt',
  'OMPI_MCA_plm': 'isolated',
  'OMPI_MCA_pml': 'ob1',
}
as_root = {'OMPI_ALLOW_RUN_AS_ROOT': '1', 'OMPI_ALLOW_RUN_AS_ROOT_CONFIRM': '1'}
own_session = find_program('../../support/own_mpi_session.sh')
two_machines = find_program('../../support/two_machines.sh')
rank_proxy = executable('rank_proxy', '../../support/rank_proxy.cpp', override_options: quickly)
own_sources = files('machines_test.cpp', 'mpi_test.cpp', 'shared_memory_test.cpp', 'tree_test.cpp')

mpis = {
  'openmpi': {
    'dependency': openmpi_dep,
    'flags': '--oversubscribe --bind-to none --mca orte_allowed_exit_without_sync 1',
    'units': cpu_units,
    'suite': [],
    'on_messages': '-faults',
  },
  'mpich': {
    'dependency': dependency('mpich', required: false, include_type: 'system'),
    'flags': '-disable-auto-cleanup',
    # What reaches MPI in a way of its own. The rest of the suite is built on these calls.
    'units': {
      'comm': files(
        '../../collectives/moves_test.cpp',
        '../../comm/communicator_test.cpp',
        '../../comm/group_test.cpp',
        '../../faults/mismatches_test.cpp',
        '../../faults/missing_ranks_test.cpp',
      ),
    },
    'suite': 'world',
    'on_messages': '',
  },
}
foreach name, mpi : mpis
  mpirun = find_program('mpirun.' + name, required: false)
  if not mpi['dependency'].found() or not mpirun.found()
    message('The tests of Mpi on ' + name + ' are not built.')
    continue
  endif
  in_full = name == 'openmpi'
  on_mpi = declare_dependency(compile_args: '-DSUITE_ON_MPI', dependencies: [support_dep, mpi['dependency']])
  units = []
  foreach unit, sources : mpi['units']
    units += custom_target(
      input: sources + (unit == 'comm' ? own_sources : []),
      output: '@0@_@1@.cpp'.format(name, unit),
      kwargs: batch,
    )
  endforeach
  implementation = static_library(name + '_implementation', dependencies: on_mpi, kwargs: as_implementation)
  program = executable(
    name + '_tests',
    units,
    link_with: [implementation, checkpoint_lib],
    dependencies: on_mpi,
    override_options: quickly,
    build_by_default: in_full,
  )
  launch = {
    'depends': rank_proxy,
    'env': quick_start + as_root + {
      'GLIBC_TUNABLES': 'glibc.malloc.tcache_count=0',  # or what MPI has freed would count as in use
      'TUTTI_TEST_MPIRUN': ' '.join(own_session.full_path(), mpirun.full_path(), mpi['flags']),
      'TUTTI_TEST_RANK_PROXY': rank_proxy.full_path(),
    },
  }
  # One part of each MPI's suite sends messages, as on several machines, and the other shares memory.
  on_messages = launch + {'env': launch['env'] + {'TUTTI_SHM_DISABLE': '1'}}
  foreach part, options : suite_parts
    setup = part == mpi['on_messages'] ? on_messages : launch
    test(name + part, program, suite: mpi['suite'], kwargs: test_options + options + setup)
  endforeach

  plain = {'dependencies': [tutti_dep, mpi['dependency']], 'build_by_default': false}
  executable('mpi_bench_' + name, '../../bench/mpi_bench.cpp', kwargs: plain)
  if in_full
    back_ends += {
      'mpi': {
        'sources': whole_suite + kernel_sources + own_sources,
        'dependency': on_mpi,
        'implementation': implementation,
        'legs': {name: {'link': [], 'run': launch}},
      },
    }
    # The algorithms on messages that neither of those parts reaches.
    files_as_tags = '[#reductions_test]~[.],[#along_test]~[.],[#rms_norm_test]~[.],[#experts_test]~[.]'
    test(name + '-messages', program, args: ['--filenames-as-tags', files_as_tags], kwargs: test_options + on_messages)
    # It takes over 10 GB, so it runs alone, and first, when no other test must be waited for.
    test('mpi-huge', program, args: '[huge]', suite: 'world', kwargs: test_options + launch + {'is_parallel': false, 'priority': 3})
    example = executable('with_mpi', top / 'examples/with_mpi.cpp', override_options: quickly, kwargs: plain)
    test('mpi-launchers', own_session, args: [files('launchers.sh'), example, tutti_run], env: as_root, suite: 'world', timeout: 120)
    spread = executable('mpi_on_two_machines', 'two_machines.cpp', override_options: quickly, kwargs: plain)
    test('mpi-on-two-machines', two_machines, args: [files('spread.sh'), '4', spread], env: as_root, suite: 'world', timeout: 120)
  endif

  if has_cuda
    with_nccl = executable(
      name + '_with_nccl',
      'with_nccl.cpp',
      cpp_args: in_full ? [] : ['-include', 'tutti/nccl.hpp'],  # the two headers in the other order
      dependencies: [tutti_dep, mpi['dependency'], double_dep],
      override_options: quickly,
      build_by_default: false,
    )
    world = {'env': as_root, 'suite': 'world', 'timeout': 120}
    test(name + '-with-nccl', own_session, args: [mpirun.full_path(), in_full ? '--oversubscribe' : [], '-n', '4', with_nccl], kwargs: world)
    if in_full
      test('mpi-with-nccl-on-two-machines', two_machines, args: [files('spread.sh'), '2', with_nccl, '2'], kwargs: world)
    endif
  endif
endforeach
