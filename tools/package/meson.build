# The files through which pkg-config and CMake find an installed tutti. They name its folders relative to their own, so
# that the installation can be moved.
datadir = get_option('datadir')
up_from_datadir = []
foreach folder : datadir.split('/')
  up_from_datadir += '..'
endforeach
prefix_from_datadir = fs.is_absolute(datadir) ? get_option('prefix') : '/'.join(up_from_datadir)

# The implementation files are installed as source, to be compiled with the flags of the project that uses them.
source_dir = datadir / 'tutti/src'
install_subdir(meson.project_source_root() / 'src', install_dir: datadir / 'tutti')

# nvcc takes these flags too, which rules out -pthread and -Wl. pkg-config would not quote the folder of an -isystem.
modules = {
  'tutti': {
    'description': 'Collective communication for C++20, with the Host back end',
    'requires': '',
    'implementation': 'host.cpp',
    'cflags': ['-I' + '${prefix}' / get_option('includedir')],
    'libs': ['-lpthread'],
  },
}
if has_cuda
  install_subdir(nccl_include_dir, install_dir: datadir / 'tutti')
  cflags = ['-I' + '${prefix}' / datadir / 'tutti/nccl-include']
  foreach folder : cuda_include_dirs
    cflags += '-I' + folder
  endforeach
  modules += {
    'tutti-nccl': {
      'description': 'tutti with the Nccl back end',
      'implementation': 'nccl.cpp',
      'cflags': cflags,
      'libs': cuda_link_flags + ['-Xlinker', '-rpath=' + cuda_run_path],
    },
  }
endif
if has_mpi
  cflags = mpi_defines
  foreach folder : mpi_include_dirs
    cflags += '-I' + folder
  endforeach
  modules += {
    'tutti-mpi': {
      'description': 'tutti with the Mpi back end',
      'implementation': 'mpi.cpp',
      'cflags': cflags,
      'libs': mpi_link_flags,
    },
  }
endif

foreach name, module : modules
  values = {
    'name': name,
    'version': meson.project_version(),
    'description': module['description'],
    'requires': module.get('requires', 'tutti = ' + meson.project_version()),
    'prefix': ('${pcfiledir}/..' / prefix_from_datadir).replace(' ', '\\ '),
    'implementation': ('${prefix}' / source_dir / module['implementation']).replace(' ', '\\ '),
    'bindir': ('${prefix}' / get_option('bindir')).replace(' ', '\\ '),
  }
  foreach key : ['cflags', 'libs']
    values += {key: '\n'.join(module[key]).replace(' ', '\\ ').replace('\n', ' ')}
  endforeach
  configure_file(input: 'tutti.pc.in', output: name + '.pc', configuration: values, install_dir: datadir / 'pkgconfig')
endforeach

# CMake's package looks for CUDA, NCCL and MPI on the machine of the project that uses it.
install_data('find-nccl.sh', 'tutti-targets.cmake', install_dir: datadir / 'cmake/tutti')
foreach name : ['tutti-config.cmake', 'tutti-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: {
      'version': meson.project_version(),
      'prefix': '${CMAKE_CURRENT_LIST_DIR}/../..' / prefix_from_datadir,
      'includedir': '${_tutti_prefix}' / get_option('includedir'),
      'sourcedir': '${_tutti_prefix}' / source_dir,
      'bindir': '${_tutti_prefix}' / get_option('bindir'),
    },
    install_dir: datadir / 'cmake/tutti',
  )
endforeach
