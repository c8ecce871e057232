unit_sources += files('holds_address_test.cpp', 'types_test.cpp')
