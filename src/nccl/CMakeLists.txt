# The drop-ins. They have a folder of their own, so that having libtutti on a library path replaces nobody's NCCL.
set(drop_in_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/tutti)

function(add_drop_in name soversion)
    add_library(${name} SHARED call_config.c collectives.c comm.c config.c errors.c init.c memory.c one_sided.c
                               parameters.c refused.c suspend.c vendor.c ../base/global_lock.c)
    target_include_directories(${name} PUBLIC include PRIVATE ..)
    target_link_libraries(${name} PRIVATE tutti Threads::Threads)
    target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
    set_target_properties(${name} PROPERTIES SOVERSION ${soversion} LIBRARY_OUTPUT_DIRECTORY ${drop_in_folder}
                          LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                          BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN/..")
endfunction()

add_drop_in(nccl 2)
add_drop_in(rccl 1)
target_sources(rccl PRIVATE msccl.c)
target_compile_definitions(rccl PRIVATE FRONT_RCCL)

# A folder that serves as NCCL_HOME. Its lib is a link to the drop-ins' folder, so $ORIGIN/.. still holds libtutti.
set(home ${PROJECT_BINARY_DIR}/nccl)
foreach(header nccl.h nccl_device.h nccl_newer.h rccl.h)
    configure_file(include/${header} ${home}/include/${header} COPYONLY)
endforeach()
# ROCm programs say <rccl/rccl.h>.
configure_file(include/rccl.h ${home}/include/rccl/rccl.h COPYONLY)
configure_file(include/nccl.h ${home}/include/rccl/nccl.h COPYONLY)
file(RELATIVE_PATH home_to_drop_ins ${home} ${drop_in_folder})
file(CREATE_LINK ${home_to_drop_ins} ${home}/lib SYMBOLIC)
