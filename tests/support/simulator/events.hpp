// The simulator's side of control.hpp.
#pragma once

#include <string_view>

namespace simulator {

void report_cuda_call(const char* name, const void* return_address);
void report_warning(std::string_view line);
void report_idle_poll();

}  // namespace simulator
