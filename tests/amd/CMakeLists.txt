# A program finds it through LD_LIBRARY_PATH=<build>/lib/standin_hip.
set(standin_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/standin_hip)
add_library(standin_hip SHARED standin_hip.c standin_hip_memory.c standin_hip_streams.c)
target_include_directories(standin_hip PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(standin_hip PRIVATE standin_core)
set_target_properties(standin_hip PROPERTIES OUTPUT_NAME amdhip64 SOVERSION 7 LIBRARY_OUTPUT_DIRECTORY ${standin_folder})
