if openblas_dep.found()
  llama = executable('llama', 'llama.cpp', dependencies: [separate['tutti'], json_dep, openblas_dep], build_by_default: false)
  test(
    'example-llama',
    find_program('python3'),
    args: [meson.project_source_root() / 'tests/project/llama_example.py', tutti_run, llama],
    suite: 'world',
    timeout: 300,
  )
endif

if openblas_dep.found() and is_variable('nvcc_compile') and cpp.has_header('cublas_v2.h', args: cuda_flags)
  llama_gpu = executable(
    'llama_gpu',
    custom_target(
      input: 'llama.cpp',
      output: 'llama_gpu.o',
      depfile: 'llama_gpu.d',
      command: [nvcc_compile_separately, '--extended-lambda'],
      build_by_default: false,
    ),
    link_args: '-lcublas',
    dependencies: separate_nccl_dep,
    link_language: 'cpp',
    build_by_default: false,
  )
  kit_llamas = [llama, llama_gpu]
endif
