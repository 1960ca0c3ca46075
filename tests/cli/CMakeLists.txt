set(cli ${PROJECT_SOURCE_DIR}/cli)
add_executable(test_pattern test_pattern.c  ${cli}/cli.c ${cli}/bench/pattern.c)
target_include_directories(test_pattern PRIVATE .. ${cli} ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_pattern PRIVATE tutti shim test_reference_code cmocka)
add_test(NAME cli.pattern COMMAND test_pattern)

add_library(faulty_nccl MODULE faulty_nccl.c)
target_link_libraries(faulty_nccl PRIVATE tutti)

# It is preloaded into the shell, which has no sanitizer's runtime.
add_library(fake_gpus MODULE fake_gpus.c)
target_include_directories(fake_gpus PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(fake_gpus PRIVATE -fno-sanitize=all)
target_link_options(fake_gpus PRIVATE -fno-sanitize=all)

add_library(fake_links MODULE fake_links.c)
target_include_directories(fake_links PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fake_links PRIVATE ${CMAKE_DL_LIBS})
add_library(other_nccl MODULE other_nccl.c)
add_library(lost_sums MODULE lost_sums.c)
target_include_directories(lost_sums PRIVATE ${PROJECT_SOURCE_DIR}/include)

set_target_properties(faulty_nccl fake_gpus fake_links other_nccl lost_sums PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set(commands bench log run)
# The doctor starts hundreds of processes, which is slow under TSan, and no thread.
if(NOT TUTTI_SANITIZE STREQUAL "thread")
    list(APPEND commands doctor)
endif()
if(NOT TUTTI_SANITIZE)
    list(APPEND commands compare)
endif()
foreach(name ${commands})
    add_test(NAME cli.${name} COMMAND Python3::Interpreter -B -m unittest test_${name}
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(cli.${name} PROPERTIES ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR})
endforeach()
