# What `cmake --install`, CPack and pip install. Every path inside is relative, so the prefix can be moved. The folder
# is lib on every system, as the command and the drop-ins count on it. In a wheel the prefix is the Python package.
include(CMakePackageConfigHelpers)

set(staging ${PROJECT_BINARY_DIR}/packaging)

# ---- The static library ----

set(objects $<TARGET_OBJECTS:tutti_objects>)
set(archives ${TUTTI_ARCHIVE_libexpat1-dev} ${TUTTI_ARCHIVE_libjson-c-dev} $<TARGET_FILE:hip_runtime>)
if(HAVE_CUDA)
    list(APPEND archives $<TARGET_FILE:cuda_loader>)
endif()

# It is one object in which only tutti_* is global, so neither our own names nor the parsers' clash with a program's.
add_custom_command(
    OUTPUT ${staging}/tutti.o DEPENDS tutti COMMAND_EXPAND_LISTS VERBATIM
    COMMAND ${CMAKE_LINKER} -r -o ${staging}/tutti.o ${objects} ${archives}
    COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=tutti_* ${staging}/tutti.o)
add_library(tutti_static STATIC ${staging}/tutti.o)
target_link_libraries(tutti_static INTERFACE -pthread ${CMAKE_DL_LIBS})
set_target_properties(tutti_static PROPERTIES OUTPUT_NAME tutti EXPORT_NAME static LINKER_LANGUAGE C
                      ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})

# ---- Files ----

# All that is installed, and no test.
add_custom_target(product)
add_dependencies(product tutti_static tutti_cli nccl rccl)

set(nccl_home share/tutti/nccl)
if(SKBUILD)
    # A wheel has no links, and a copy under another name could be loaded as a second Tutti.
    set(links NAMELINK_SKIP)
    set_target_properties(tutti PROPERTIES VERSION 1)
    file(WRITE ${staging}/libtutti.so "INPUT(libtutti.so.1)\n")
    install(FILES ${staging}/libtutti.so DESTINATION lib)
    install(TARGETS tutti_python LIBRARY DESTINATION .)
else()
    file(MAKE_DIRECTORY ${staging}/nccl)
    file(CREATE_LINK ../../../lib/tutti ${staging}/nccl/lib SYMBOLIC)
    install(DIRECTORY ${PROJECT_BINARY_DIR}/nccl/include ${staging}/nccl/ DESTINATION ${nccl_home})
    install(FILES LICENSE DESTINATION share/doc/tutti)
endif()

set_target_properties(tutti tutti_static PROPERTIES INTERFACE_INCLUDE_DIRECTORIES
                      "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>;$<INSTALL_INTERFACE:include>")
install(TARGETS tutti tutti_static EXPORT tutti LIBRARY DESTINATION lib ${links} ARCHIVE DESTINATION lib)
install(TARGETS tutti_cli RUNTIME DESTINATION bin)
install(DIRECTORY include/ DESTINATION include)
# No loader, compiler or linker looks in the drop-ins' folders unless it is told to.
install(TARGETS nccl rccl LIBRARY DESTINATION lib/tutti ${links})

install(EXPORT tutti NAMESPACE tutti:: FILE tuttiConfig.cmake DESTINATION lib/cmake/tutti)
write_basic_package_version_file(${staging}/tuttiConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${staging}/tuttiConfigVersion.cmake DESTINATION lib/cmake/tutti)

set(summary "Collective communication for GPUs and CPUs")
configure_file(cmake/tutti.pc.in ${staging}/tutti.pc @ONLY)
install(FILES ${staging}/tutti.pc DESTINATION lib/pkgconfig)

# ---- The .deb ----

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT Tutti)
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY ${summary})
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "The library, its headers, the tutti command, and drop-ins for NCCL and RCCL.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS ibverbs-providers)
set(CPACK_STRIP_FILES ON)
include(CPack)
