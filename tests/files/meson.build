# Each test file as a program of its own on each of its legs, named as in faults/mismatches@host.
foreach back_end, parts : back_ends
  compile = on_request + {'dependencies': parts['dependency']}
  foreach source : parts['sources']
    folder = fs.name(fs.parent(source))
    name = (folder == '..' ? '' : folder) / fs.stem(source).replace('_test', '')
    optimise = source in optimised_sources ? {'override_options': []} : {}
    object = static_library(name.underscorify() + '.' + back_end, source, kwargs: compile + optimise)
    foreach leg, setup : parts['legs']
      program = executable(
        name.underscorify() + '.' + leg,
        link_whole: object,
        link_with: [parts['implementation'], folder in ['checkpoint', 'nccl', 'training'] ? checkpoint_lib : []],
        dependencies: [parts['dependency'], setup['link']],
        build_by_default: false,
      )
      test(name + '@' + leg, program, suite: 'file', kwargs: test_options + setup['run'])
    endforeach
  endforeach
endforeach
