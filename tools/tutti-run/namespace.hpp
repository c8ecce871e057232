#pragma once

#include <tutti/core/error.hpp>

// tutti-run is built from the same tree as the library, and uses its insides.
namespace tutti_run {

using namespace tutti;
using namespace tutti::detail;

}  // namespace tutti_run
