# The tests use it too.
add_library(shim STATIC shim.c)
target_include_directories(shim PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(shim PUBLIC cuda_driver hip_runtime)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.c)
list(REMOVE_ITEM sources shim.c)
add_executable(tutti_cli ${sources} ../src/health/survey.c ../src/health/verdict.c)
# The path that CMake would give the build ends in an empty entry, which stands for the working folder.
set_target_properties(tutti_cli PROPERTIES OUTPUT_NAME tutti INSTALL_RPATH "$ORIGIN/../lib" BUILD_WITH_INSTALL_RPATH ON)
target_include_directories(tutti_cli PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tutti_cli PRIVATE tutti shim ${TUTTI_ARCHIVE_libjson-c-dev} Threads::Threads ${CMAKE_DL_LIBS} m)
