suite_sources += files('pool_test.cpp')
unit_sources += files('ranks_test.cpp')

plugin = shared_library(
  'plugin',
  'plugin.cpp',
  dependencies: tutti_dep,
  gnu_symbol_visibility: 'inlineshidden',
  override_options: quickly,
)
test(
  'plugin',
  executable('plugin_test', 'plugin_test.cpp', link_with: plugin, dependencies: [tutti_dep, catch2_dep], override_options: quickly),
  timeout: 120,
)
