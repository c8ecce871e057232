if json_dep.found()
  unit_sources += files('folder_test.cpp', 'read_test.cpp', 'replace_test.cpp', 'save_test.cpp')
  suite_sources += files('fused_test.cpp', 'memory_test.cpp')
endif
