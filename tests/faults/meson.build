suite_sources += files('chaos_test.cpp', 'mismatches_test.cpp', 'missing_ranks_test.cpp', 'recovery_test.cpp')
suite_sources += files('order_test.cpp', 'random_order_test.cpp')
if json_dep.found()
  suite_sources += files('records_test.cpp')
endif
double_sources += files('nccl_faults_test.cpp')
