unit_sources += files('launcher_test.cpp', 'placement_test.cpp', 'start_test.cpp', 'store_test.cpp')
