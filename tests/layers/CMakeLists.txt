if(NOT TUTTI_SANITIZE)
    find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
    add_test(NAME layers COMMAND Python3::Interpreter -B -m unittest test_layers
             WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
endif()
