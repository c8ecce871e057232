unit_sources += files('copy_test.cpp', 'holds_address_test.cpp', 'types_test.cpp')
