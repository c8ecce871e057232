// The implementation file of Nccl, for a program that defines TUTTI_SEPARATE_COMPILATION.
#define TUTTI_IMPLEMENTATION

#include <tutti/nccl.hpp>

#if __has_include(<nlohmann/json.hpp>)
#include <tutti/checkpoint.hpp>
#endif
