add_executable(test_nccl test_nccl.c job.c call_config.c data.c ending.c groups.c grow.c init.c memory.c one_sided.c
                         pytorch.c sequences.c settings.c streams.c suspend.c)
target_link_libraries(test_nccl PRIVATE nccl tutti test_support ${CMAKE_DL_LIBS})
add_backend_test(nccl test_nccl)

add_executable(test_rccl test_rccl.c job.c)
target_compile_definitions(test_rccl PRIVATE TEST_RCCL)
target_link_libraries(test_rccl PRIVATE rccl tutti test_support test_reference_code)
add_backend_test(rccl test_rccl)

set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(home ${PROJECT_BINARY_DIR}/nccl)

add_executable(test_nccl_abi test_abi.c)
target_link_libraries(test_nccl_abi PRIVATE cmocka ${CMAKE_DL_LIBS})
add_dependencies(test_nccl_abi nccl rccl)
add_test(NAME nccl_abi COMMAND test_nccl_abi $<TARGET_FILE:nccl> $<TARGET_FILE:rccl> ${here}/exports.txt)

add_test(NAME nccl_exports COMMAND ${here}/exports.sh $<TARGET_FILE_DIR:nccl>)
add_test(NAME nccl_layout COMMAND ${here}/layout.sh ${CMAKE_C_COMPILER} ${home}/include)
if(TUTTI_SANITIZE)
    set(home_flags -fsanitize=${TUTTI_SANITIZE})
endif()
add_test(NAME nccl_home COMMAND ${here}/home.sh ${CMAKE_C_COMPILER} ${home} ${home_flags})
set_tests_properties(nccl_layout nccl_home PROPERTIES SKIP_RETURN_CODE 77)

# The scripts compile these two themselves. This puts them under the build's warnings and the linter.
add_library(nccl_script_sources OBJECT home.c layout.c)
target_link_libraries(nccl_script_sources PRIVATE nccl)
