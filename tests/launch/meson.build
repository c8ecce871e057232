unit_sources += files('control_plane_test.cpp', 'launcher_test.cpp', 'placement_test.cpp', 'start_test.cpp', 'store_test.cpp')

unit_sources += files('admission_test.cpp', 'binding_test.cpp', 'key_test.cpp', 'threads_as_ranks_test.cpp')
suite_sources += files('embedding_test.cpp')
