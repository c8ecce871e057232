suite_sources += files('pipeline_test.cpp')
unit_sources += files('schedule_test.cpp')
kernel_sources += files('norm_test.cpp', 'state_test.cpp') + (json_dep.found() ? files('resume_test.cpp') : [])
gpu_kernel_sources += files('graph_test.cpp')
