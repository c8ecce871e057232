tutti_run = executable(
  'tutti-run',
  'tutti-run.cpp',
  dependencies: tutti_dep,
  override_options: 'cpp_std=c++20',  # whatever a parent project's is
  install: true,
)
meson.override_find_program('tutti-run', tutti_run)

subdir('package')
