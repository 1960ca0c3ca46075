add_library(test_capture STATIC capture.c)
target_link_libraries(test_capture PUBLIC test_support)

foreach(name log settings thread)
    add_executable(test_base_${name} test_${name}.c)
    target_link_libraries(test_base_${name} PRIVATE tutti_internal test_capture)
    add_test(NAME base.${name} COMMAND test_base_${name})
endforeach()

add_executable(test_log_lines test_log_lines.c)
target_link_libraries(test_log_lines PRIVATE tutti_internal test_capture)
add_test(NAME base.log_lines COMMAND test_log_lines)

add_executable(write_settings_doc write_settings_doc.c)
target_link_libraries(write_settings_doc PRIVATE tutti_internal)
set(doc ${PROJECT_SOURCE_DIR}/docs/settings.md)
add_custom_target(settings_doc COMMAND write_settings_doc > ${doc} VERBATIM)
add_test(NAME base.settings_doc_is_current
         COMMAND sh -c "\"$0\" | diff -u \"$1\" -" $<TARGET_FILE:write_settings_doc> ${doc})
