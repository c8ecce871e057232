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

on_request = {'override_options': 'cpp_std=c++20', 'build_by_default': false}
tutti = dependency('tutti')
if tutti.type_name() == 'pkgconfig'
  mode = declare_dependency(compile_args: '-DTUTTI_SEPARATE_COMPILATION', dependencies: tutti)
  source = tutti.get_variable('implementation').replace('\\ ', ' ')
  separate = declare_dependency(link_with: static_library('tutti', source, dependencies: mode, kwargs: on_request), dependencies: mode)
  executable('separate', 'separate.cpp', dependencies: separate, kwargs: on_request)
else
  back_ends = []
  foreach name : ['tutti-separate', 'tutti-nccl-separate', 'tutti-mpi-separate']
    back_ends += dependency(name, required: false)
  endforeach
  executable('separate_all', 'separate.cpp', cpp_args: '-DALL_BACK_ENDS', dependencies: back_ends, kwargs: on_request)
endif
