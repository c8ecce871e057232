suite_sources += files('buckets_test.cpp', 'objects_test.cpp')
double_sources += files('launch_counts_test.cpp')
suite_sources += files('context_test.cpp', 'layout_test.cpp', 'manual_test.cpp', 'mappings_test.cpp', 'parameters_test.cpp')
unit_sources += files('cost_test.cpp')
