add_executable(test_plan test_plan.c interpreter.c fuzz.c)
target_link_libraries(test_plan PRIVATE tutti_internal cmocka)
add_executable(test_store test_store.c interpreter.c)
target_link_libraries(test_store PRIVATE tutti_internal cmocka)
target_link_options(test_store PRIVATE LINKER:--wrap=tsearch)
add_executable(test_cluster test_cluster.c interpreter.c)
target_link_libraries(test_cluster PRIVATE tutti_internal cmocka)
# They have one thread.
if(NOT TUTTI_SANITIZE STREQUAL thread)
    add_test(NAME plan.checker COMMAND test_plan)
    add_test(NAME plan.cluster COMMAND test_cluster)
    add_test(NAME plan.store COMMAND test_store)
endif()

add_executable(test_credits test_credits.c)
target_link_libraries(test_credits PRIVATE tutti_internal cmocka)
add_test(NAME plan.credits COMMAND test_credits)

# One plugin for each version of NCCL's tuner interface.
foreach(version 2 3 4 5 6)
    add_library(tuner_v${version} MODULE tuner_plugin.c)
    target_compile_definitions(tuner_v${version} PRIVATE VERSION=${version})
    set_target_properties(tuner_v${version} PROPERTIES OUTPUT_NAME nccl-tuner-v${version}
                          LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
endforeach()

find_package(Python3 3.8 REQUIRED COMPONENTS Interpreter)
foreach(name files choice limits)
    add_test(NAME plan.${name} COMMAND Python3::Interpreter -B -m unittest test_${name}
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_property(TEST plan.${name} PROPERTY ENVIRONMENT TEST_BUILD=${PROJECT_BINARY_DIR}
                 PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/cli "SANITIZERS=${TUTTI_SANITIZE}")
endforeach()

# See docs/plans.md.
if(TUTTI_SANITIZE MATCHES fuzzer-no-link)
    add_executable(fuzz_plan fuzz.c)
    target_link_libraries(fuzz_plan PRIVATE tutti_internal)
    target_link_options(fuzz_plan PRIVATE -fsanitize=fuzzer)
endif()
