if openblas_dep.found()
  test(
    'example-gpt2-config',
    find_program('sh'),
    args: [
      '-c', '"$0" "$1" 2>&1 | grep "has scale_attn_by_inverse_layer_idx true"',
      executable('gpt2', 'gpt2.cpp', dependencies: [separate['tutti'], json_dep, openblas_dep], build_by_default: false),
      meson.project_source_root() / 'tests/data/gpt2-variant',
    ],
    suite: 'world',
  )
endif
executable('load_shards', 'load_shards.cpp', dependencies: [tutti_dep, json_dep], build_by_default: false)
