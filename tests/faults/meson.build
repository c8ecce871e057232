suite_sources += files('chaos_test.cpp', 'mismatches_test.cpp', 'missing_ranks_test.cpp', 'order_test.cpp', 'records_test.cpp', 'recovery_test.cpp')
double_sources += files('nccl_faults_test.cpp')
