# Python itself has no sanitizer, so the runtime is preloaded.
if(TUTTI_SANITIZE MATCHES "address|thread")
    string(SUBSTRING ${CMAKE_MATCH_0} 0 1 initial)
    execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=lib${initial}san.so
                    OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()

set(run ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR})
add_test(NAME python.calls COMMAND ${run} 3 test_calls)
add_test(NAME python.failures COMMAND ${run} 1 test_failures)
set_tests_properties(python.calls python.failures PROPERTIES
                     ENVIRONMENT "TUTTI_DEVICE=cpu;SANITIZER_RUNTIME=${runtime}" SKIP_RETURN_CODE 77)
if(NOT TUTTI_SANITIZE)
    add_test(NAME python.programs COMMAND ${run} 1 test_programs)
    set_tests_properties(python.programs PROPERTIES ENVIRONMENT TUTTI_DEVICE=cpu SKIP_RETURN_CODE 77)
    add_backend_test(python.moe ${run} 3 test_moe)
    add_backend_test(python.frameworks ${run} 2 test_frameworks)
    add_backend_test(python.torch_calls ${run} 1 test_torch_calls)
    add_backend_test(python.torch_training ${run} 1 test_torch_training)
endif()
