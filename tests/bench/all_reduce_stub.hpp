// The linker sends overhead_bench's calls of ncclAllReduce, and tutti's, to one of two stubs.
#pragma once

namespace bench {

/// False if the stub does nothing.
extern const bool stub_calls_real_nccl;

}  // namespace bench
