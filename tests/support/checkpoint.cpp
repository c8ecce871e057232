// The implementation of checkpoints, for the test programs of all back ends.
#define TUTTI_IMPLEMENTATION

#if __has_include(<nlohmann/json.hpp>)
#include <tutti/checkpoint.hpp>
#endif
