if openblas_dep.found()
  executable('gpt2', 'gpt2.cpp', dependencies: [tutti_dep, json_dep, openblas_dep], build_by_default: false)
endif
executable('load_shards', 'load_shards.cpp', dependencies: [tutti_dep, json_dep], build_by_default: false)

test(
  'example-gpt2-config',
  find_program('sh'),
  args: [
    '-c', 'python3 "$0" gpt2 --model "$1" prompt 2>&1 | grep "has scale_attn_by_inverse_layer_idx true"',
    files('../driver.py'),
    meson.project_source_root() / 'tests/data/gpt2-variant',
  ],
)
