train = executable('train', 'train.cpp', dependencies: separate['tutti'])
check_gradients = executable('check_gradients', 'check_gradients.cpp', dependencies: separate['tutti'])
test(
  'example-train',
  find_program('python3'),
  args: [files('demo.py'), '--build', meson.project_build_root(), '--steps', '40'],
  depends: [tutti_run, train, check_gradients],
  timeout: 600,
)
