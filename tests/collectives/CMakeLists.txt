add_library(test_reference_code STATIC reference.c)
target_include_directories(test_reference_code PUBLIC ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(test_reference_code PUBLIC m)

add_executable(test_reference test_reference.c)
target_link_libraries(test_reference PRIVATE test_reference_code cmocka)
add_test(NAME reference COMMAND test_reference)

add_executable(test_collectives main.c team.c call.c reference.c arguments.c communicators.c domains.c failures.c groups.c memory.c
                                cpu_stream.c messages.c moe.c moe_model.c norm.c plans.c resources.c sequences.c
                                streams.c sweeps.c timeouts.c uneven.c)
target_compile_definitions(test_collectives PRIVATE SANITIZED=${SANITIZED})
target_link_libraries(test_collectives PRIVATE tutti_testing test_support m)
add_backend_test(collectives test_collectives)

if(NOT TUTTI_SANITIZE)
    add_test(NAME library COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check_library.sh $<TARGET_FILE:tutti>
                                  ${PROJECT_SOURCE_DIR}/include)
endif()
