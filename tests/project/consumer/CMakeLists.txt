cmake_minimum_required(VERSION 3.18)
project(consumer LANGUAGES ${LANGUAGES})
enable_testing()

find_package(tutti ${REQUEST} REQUIRED)

add_executable(on_host all_reduce.cpp)
target_link_libraries(on_host PRIVATE tutti::tutti)
add_test(NAME host COMMAND tutti::tutti-run -n 3 $<TARGET_FILE:on_host>)

if(TARGET tutti::nccl)
  add_executable(which_nccl which_nccl.cpp)
  target_link_libraries(which_nccl PRIVATE tutti::nccl)
  install(TARGETS which_nccl)
endif()

if(TARGET tutti::nccl AND "CUDA" IN_LIST LANGUAGES)
  configure_file(all_reduce.cpp all_reduce.cu COPYONLY)
  add_executable(on_nccl ${CMAKE_CURRENT_BINARY_DIR}/all_reduce.cu)
  target_compile_definitions(on_nccl PRIVATE ON_NCCL)
  target_link_libraries(on_nccl PRIVATE tutti::nccl)
  add_test(NAME nccl COMMAND tutti::tutti-run -n 3 $<TARGET_FILE:on_nccl>)
endif()

if(TARGET tutti::mpi)
  add_executable(on_mpi all_reduce.cpp)
  target_compile_definitions(on_mpi PRIVATE ON_MPI)
  target_link_libraries(on_mpi PRIVATE tutti::mpi)
endif()
