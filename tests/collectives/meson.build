suite_sources += files('arguments_test.cpp', 'moves_test.cpp')
suite_sources += files('reductions_test.cpp')
suite_sources += files('along_test.cpp', 'coalesced_test.cpp', 'uneven_along_test.cpp', 'uneven_test.cpp')
