# The package `tutti`, whole in build/python. One build serves Python 3.9 and later, through the stable ABI.
find_package(Python 3.9 COMPONENTS Interpreter Development.Module)
if(NOT Python_Development.Module_FOUND)
    set(lack "Python.h of 3.9 or later was not found (python3-dev on Debian, python3-devel on Red Hat)")
    if(SKBUILD)
        message(FATAL_ERROR ${lack})
    endif()
    message(STATUS "Building without the Python module: ${lack}")
    return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/tutti)
add_library(tutti_python MODULE native/array.c native/calls.c native/module.c native/pair.c native/symmetric.c
                               native/memory.c native/moe.c native/operands.c native/plans.c native/uneven.c
                               native/wait.c native/window.c ${PROJECT_SOURCE_DIR}/src/base/global_lock.c)
target_include_directories(tutti_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(tutti_python PRIVATE Py_LIMITED_API=0x03090000)
# Python gives every function the module and an argument.
target_compile_options(tutti_python PRIVATE -Wno-unused-parameter)
target_link_libraries(tutti_python PRIVATE tutti Python::Module Threads::Threads)
set_target_properties(tutti_python PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib")

file(GLOB_RECURSE files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tutti CONFIGURE_DEPENDS tutti/*.py tutti/*.pyi tutti/*.typed)
foreach(file ${files})
    configure_file(tutti/${file} ${package}/${file} COPYONLY)
endforeach()
# As in a wheel, where the package holds the command and the headers.
file(CREATE_LINK ../../bin ${package}/bin SYMBOLIC)
file(GLOB_RECURSE headers RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/include/*.h)
foreach(header ${headers})
    configure_file(${PROJECT_SOURCE_DIR}/${header} ${package}/${header} COPYONLY)
endforeach()
