add_executable(test_sized_structs test_sized_structs.c)
target_include_directories(test_sized_structs PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(test_sized_structs PRIVATE tutti_internal cmocka)
add_test(NAME api.sized_structs COMMAND test_sized_structs)

# The sanitizers have locks of their own that a fork copies held, and need more address space than any cap allows.
if(NOT TUTTI_SANITIZE)
    add_executable(test_fork_locks test_fork_locks.c)
    target_link_libraries(test_fork_locks PRIVATE nccl tutti test_support)
    add_test(NAME api.fork_locks COMMAND test_fork_locks)

    find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)
    add_test(NAME api.large_files COMMAND Python3::Interpreter -B -m unittest test_large_files
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set(tests ${PROJECT_SOURCE_DIR}/tests)
    set_tests_properties(api.large_files PROPERTIES
                         ENVIRONMENT "TEST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${tests}/cli:${tests}/topo:${tests}/trace")
endif()
