#define TUTTI_IMPLEMENTATION
#include <tutti/checkpoint.hpp>
#include <tutti/tutti.hpp>
