unit_sources += files('digest_test.cpp', 'split_config_test.cpp')
