add_executable(test_fold test_fold.c )
target_link_libraries(test_fold PRIVATE tutti_internal test_reference_code cmocka)
add_test(NAME fold COMMAND test_fold)

add_executable(test_floats test_floats.c )
target_link_libraries(test_floats PRIVATE tutti_internal test_reference_code cmocka)
add_test(NAME floats COMMAND test_floats)
