project(
  'tutti',
  'cpp',
  version: '0.1.0',
  meson_version: '>=1.0.0',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'optimization=2', 'debug=false'],
)

cpp = meson.get_compiler('cpp')
fs = import('fs')

# The headers, which are all that the Host back end needs.
tutti_dep = declare_dependency(
  include_directories: include_directories('include'),
  dependencies: dependency('threads'),
)
meson.override_dependency('tutti', tutti_dep)
implementations = {'tutti': ['src/host.cpp', tutti_dep]}

# The same with CUDA's runtime and NCCL, for <tutti/nccl.hpp>.
nvcc = find_program(
  get_option('toolkit') == '' ? ['nvcc', '/usr/local/cuda/bin/nvcc'] : get_option('toolkit') / 'bin/nvcc',
  required: false,
)
toolkit = get_option('toolkit')
if toolkit == '' and nvcc.found()
  toolkit = fs.parent(fs.parent(nvcc.full_path()))
endif
cuda_include_dirs = []
cuda_library_dirs = []
foreach top : [toolkit, get_option('nccl_path')]
  if top not in ['', '/usr']
    # conda's toolkit has its headers only under targets.
    foreach root : [top, top / 'targets' / host_machine.cpu_family() + '-linux', top / 'targets/sbsa-linux']
      if cuda_include_dirs.length() == 0 and fs.is_file(root / 'include/cuda_runtime_api.h')
        cuda_include_dirs = [root / 'include'] + (fs.is_dir(root / 'include/cccl') ? [root / 'include/cccl'] : [])
        cuda_library_dirs = [fs.is_file(root / 'lib64/libcudart.so') ? root / 'lib64' : root / 'lib']
      endif
    endforeach
  endif
endforeach
nccl_include_dir = meson.current_build_dir() / 'nccl-include'
cuda_flags = []
foreach folder : cuda_include_dirs
  cuda_flags += '-isystem' + folder
endforeach

cudart = cpp.find_library('cudart', dirs: cuda_library_dirs, required: false)
if get_option('cuda').disabled()
  without_cuda = 'The option cuda is disabled.'
elif not cudart.found() or not cpp.has_header('cuda_runtime_api.h', args: cuda_flags)
  without_cuda = 'CUDA\'s runtime was not found. Put nvcc on the PATH, or name the CUDA toolkit with the option toolkit.'
else
  nccl_search = run_command(
    'sh', files('tools/package/find-nccl.sh'), nccl_include_dir, 'the option nccl_path', get_option('nccl_path'),
    get_option('toolkit'), toolkit, cpp.cmd_array(), get_option('cpp_args'),
    check: false,
  )
  nccl_remarks = nccl_search.stderr().strip()
  without_cuda = nccl_search.returncode() == 0 ? '' : nccl_remarks
  if nccl_search.returncode() not in [0, 1]
    error(nccl_remarks)
  elif nccl_remarks != without_cuda
    message(nccl_remarks)
  endif
endif
has_cuda = without_cuda == ''
if has_cuda
  nccl_library = nccl_search.stdout().strip()
  # NCCL's folder comes first, since the toolkit may hold another NCCL. For a library that Meson knows of and whose name
  # ends in .so it would put the toolkit's first, so the runtime is linked by flags, and by its full name.
  cuda_run_path = ':'.join([fs.parent(nccl_library)] + cuda_library_dirs)
  cudart_flags = ['-lcudart']
  foreach folder : cuda_library_dirs
    cudart_version = cpp.get_define('CUDART_VERSION', prefix: '#include <cuda_runtime_api.h>', args: cuda_flags)
    cudart_name = 'libcudart.so.@0@'.format(cudart_version.to_int() / 1000)
    cudart_flags = ['-L' + folder, fs.is_file(folder / cudart_name) ? '-l:' + cudart_name : '-lcudart']
  endforeach
  cuda_link_flags = ['-L' + fs.parent(nccl_library), '-l:' + fs.name(nccl_library)] + cudart_flags
  # Not as a flag, which Meson would quote wrongly for nvcc if the path had a space.
  cuda_headers_dep = declare_dependency(include_directories: include_directories('nccl-include'), compile_args: cuda_flags)
  cuda_flags += '-I' + nccl_include_dir
  tutti_nccl_dep = declare_dependency(
    link_args: cuda_link_flags + ['-Wl,-rpath,' + cuda_run_path],
    dependencies: [tutti_dep, cuda_headers_dep],
  )
  meson.override_dependency('tutti-nccl', tutti_nccl_dep)
  implementations += {'tutti-nccl': ['src/nccl.cpp', tutti_nccl_dep]}
elif get_option('cuda').enabled()
  error(without_cuda)
else
  message('There is no tutti-nccl. ' + without_cuda)
endif
summary('CUDA and NCCL', has_cuda ? nccl_library : false, bool_yn: true)

# The same with MPI, for <tutti/mpi.hpp>. The compiler wrapper is asked, so that the MPI is that of the user's mpirun.
# Meson's own search prefers any Open MPI to it, and misses MPICH.
mpicc = find_program(get_option('mpicc') == '' ? 'mpicc' : get_option('mpicc'), required: get_option('mpicc') != '')
has_mpi = false
if mpicc.found()
  mpi_command = run_command(mpicc, '-show', check: get_option('mpicc') != '')
  mpi_include_dirs = []
  mpi_link_flags = []
  foreach word : mpi_command.stdout().replace('"', '').split()
    if word.startswith('-I') and word != '-I/usr/include'
      mpi_include_dirs += word.substring(2)
    elif word.startswith('-L') and mpi_command.stdout().contains('rpath')
      mpi_link_flags += [word, '-Wl,-rpath,' + word.substring(2)]
    elif word.startswith('-L') or word.startswith('-l')
      mpi_link_flags += word
    endif
  endforeach
  # Otherwise <mpi.h> declares the C++ bindings, which MPI 3 removed and which need another library.
  mpi_defines = ['-DOMPI_SKIP_MPICXX', '-DMPICH_SKIP_MPICXX']
  mpi_flags = mpi_defines
  foreach folder : mpi_include_dirs
    mpi_flags += '-isystem' + folder
  endforeach
  has_mpi = cpp.has_function('MPI_Init', prefix: '#include <mpi.h>', args: mpi_flags + mpi_link_flags)
endif
if has_mpi
  tutti_mpi_dep = declare_dependency(compile_args: mpi_flags, link_args: mpi_link_flags, dependencies: tutti_dep)
  meson.override_dependency('tutti-mpi', tutti_mpi_dep)
  implementations += {'tutti-mpi': ['src/mpi.cpp', tutti_mpi_dep]}
elif get_option('mpicc') != ''
  error('The flags that `@0@ -show` prints do not link an MPI program.'.format(get_option('mpicc')))
else
  message('There is no tutti-mpi. Put a working mpicc on the PATH, or name one with the option mpicc.')
endif
summary('MPI', has_mpi ? mpicc.full_path() : false, bool_yn: true)

developing = not meson.is_subproject() and get_option('tests') != 'none'
if developing
  add_project_arguments('-Wconversion', language: 'cpp')
endif

# Each of the three again for separate compilation. Its implementation file is built only if a target links it.
json_dep = dependency('nlohmann_json', required: false, allow_fallback: true, include_type: 'system')
separate = {}  # without the back end's own libraries, for which tests substitute others
foreach name, parts : implementations
  flags = declare_dependency(compile_args: '-DTUTTI_SEPARATE_COMPILATION', dependencies: tutti_dep)
  implementation = static_library(
    name + '-separate',
    parts[0],
    dependencies: [flags, parts[1], json_dep],
    override_options: 'cpp_std=c++20',  # whatever a parent project's is
    build_by_default: false,
  )
  separate += {name: declare_dependency(link_with: implementation, dependencies: flags)}
  meson.override_dependency(name + '-separate', declare_dependency(dependencies: [separate[name], parts[1]]))
endforeach

install_subdir('include/tutti', install_dir: get_option('includedir'))

subdir('tools')
if developing
  openmpi_dep = dependency('ompi-c', required: false, include_type: 'system')
  subdir('examples')
  subdir('tests')
endif
