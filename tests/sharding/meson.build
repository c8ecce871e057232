unit_sources += files('digest_test.cpp', 'heads_test.cpp', 'split_config_test.cpp')
