# For FetchContent and add_subdirectory. It defines the same targets as the installed package; see docs/building.md.
# tutti's own tests and its installation use Meson.
cmake_minimum_required(VERSION 3.18...3.25)

file(STRINGS meson.build version_line REGEX "^  version: ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(tutti VERSION ${version} LANGUAGES CXX)

set(_tutti_include_dir "${PROJECT_SOURCE_DIR}/include")
set(_tutti_source_dir "${PROJECT_SOURCE_DIR}/src")
include(tools/package/tutti-targets.cmake)

add_executable(tutti-run tools/tutti-run/main.cpp)
add_executable(tutti::tutti-run ALIAS tutti-run)
target_link_libraries(tutti-run PRIVATE tutti::tutti ${CMAKE_DL_LIBS})

# tutti-run links neither CUDA nor NCCL, but --check loads those that programs of this build get.
if(TARGET tutti::nccl)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE cuda_flags)
  execute_process(COMMAND ${_tutti_compiler} ${cuda_flags} -xc++ -E -dM "${_tutti_nccl_headers}/nccl.h" OUTPUT_VARIABLE macros)
  if(macros MATCHES "#define NCCL_VERSION_CODE ([0-9]+)")
    target_compile_definitions(tutti-run PRIVATE TUTTI_NCCL_HEADER_VERSION=${CMAKE_MATCH_1})
  endif()
  target_link_options(tutti-run PRIVATE "LINKER:--enable-new-dtags,-rpath=${_tutti_nccl_run_path}")
endif()
