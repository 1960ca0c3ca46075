# Programs for launchers. test_cluster.py runs them, as a part of the test `faults`.

# It has its own stand-in for ranks.c, so the linker takes only the back ends from test_support.
get_target_property(sources test_collectives SOURCES)
list(FILTER sources INCLUDE REGEX "^(team|call|reference|sweeps|messages|groups|sequences|communicators|streams)\\.c$")
list(TRANSFORM sources PREPEND ../collectives/)
add_executable(test_launched launched.c ${sources})
target_compile_definitions(test_launched PRIVATE SANITIZED=${SANITIZED})
target_link_libraries(test_launched PRIVATE tutti test_support m)

foreach(name endure last_word scale)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE tutti)
endforeach()

find_package(MPI QUIET COMPONENTS C)
if(MPI_C_FOUND AND NOT TUTTI_SANITIZE)
    add_executable(beside_mpi beside_mpi.c)
    target_link_libraries(beside_mpi PRIVATE tutti MPI::MPI_C)
endif()
