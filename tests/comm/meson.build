suite_sources += files(
  'communicator_test.cpp',
  'group_test.cpp',
  'manual_test.cpp',
  'process_test.cpp',
  'streams_test.cpp',
  'unwaited_test.cpp',
)
unit_sources += files('regions_test.cpp')
