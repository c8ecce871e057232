// The implementation file of Mpi, for a program that defines TUTTI_SEPARATE_COMPILATION.
#define TUTTI_IMPLEMENTATION

#include <tutti/mpi.hpp>

#if __has_include(<nlohmann/json.hpp>)
#include <tutti/checkpoint.hpp>
#endif
