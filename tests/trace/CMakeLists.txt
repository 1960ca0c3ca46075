add_executable(trace_actor actor.c)
target_link_libraries(trace_actor PRIVATE tutti test_support Threads::Threads ${CMAKE_DL_LIBS})

if(TUTTI_NVTX_INCLUDE)
    add_library(trace_profiler MODULE profiler.c)
    target_include_directories(trace_profiler SYSTEM PRIVATE ${TUTTI_NVTX_INCLUDE})
    set_target_properties(trace_profiler PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endif()

find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
set(names jobs status culprits)
# The command has no threads.
if(NOT TUTTI_SANITIZE STREQUAL "thread")
    list(APPEND names reader damage verdicts)
endif()
foreach(name ${names})
    add_test(NAME trace.${name} COMMAND Python3::Interpreter -B -m unittest test_${name}
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(trace.${name} PROPERTIES
                         ENVIRONMENT "TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli")
endforeach()
