project('consumer', 'cpp', default_options: ['cpp_std=c++17', 'debug=false', 'warning_level=3', 'werror=true'])

which_nccl = 'which_nccl.cpp'
if get_option('nvcc')
  add_languages('cuda', native: false)
  which_nccl = configure_file(input: which_nccl, output: 'which_nccl.cu', copy: true)
endif

tutti_run = find_program('tutti-run')
foreach back_end, name : {'host': 'tutti', 'nccl': 'tutti-nccl', 'mpi': 'tutti-mpi'}
  tutti = dependency(name, required: back_end == 'host')
  if tutti.found()
    program = executable(
      'on_' + back_end,
      'all_reduce.cpp',
      cpp_args: '-DON_' + back_end.to_upper(),
      dependencies: tutti,
      override_options: 'cpp_std=c++20',
    )
    if back_end != 'mpi'
      test(back_end, tutti_run, args: ['-n', '3', program])
    endif
    if back_end == 'nccl'
      executable('which_nccl', which_nccl, dependencies: tutti, install: true)
    endif
  endif
endforeach
