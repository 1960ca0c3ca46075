add_library(test_bootstrap_support STATIC launched.c party.c)
target_link_libraries(test_bootstrap_support PUBLIC tutti_internal test_capture)

foreach(name hosts join launch listen local membership messages secret servers tcp)
    add_executable(test_bootstrap_${name} test_${name}.c)
    target_link_libraries(test_bootstrap_${name} PRIVATE test_bootstrap_support)
    if(NOT name STREQUAL "hosts") # which is a part of the test `faults`
        add_test(NAME bootstrap.${name} COMMAND test_bootstrap_${name})
    endif()
endforeach()

# These let a rank play another release, and a process in another PID namespace.
target_link_options(test_bootstrap_join PRIVATE LINKER:--wrap=sendmsg,--wrap=recvmsg)
target_link_options(test_bootstrap_membership PRIVATE LINKER:--wrap=process_self)
target_link_options(test_bootstrap_hosts PRIVATE LINKER:--wrap=send)
# These show it the insides of a bootstrap.
target_link_options(test_bootstrap_hosts PRIVATE
                    LINKER:--wrap=session_create,--wrap=sequence_attach,--wrap=sequence_free,--wrap=agreement_receive)
# This shows what crosses the wire.
target_link_options(test_bootstrap_tcp PRIVATE LINKER:--wrap=send)

find_path(TUTTI_PMIX_INCLUDE pmix.h PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include)
if(TUTTI_PMIX_INCLUDE)
    add_executable(test_bootstrap_pmix test_pmix.c)
    target_include_directories(test_bootstrap_pmix PRIVATE ${PROJECT_SOURCE_DIR}/src)
    target_include_directories(test_bootstrap_pmix SYSTEM PRIVATE ${TUTTI_PMIX_INCLUDE})
    add_test(NAME bootstrap.pmix COMMAND test_bootstrap_pmix)
else()
    message(STATUS "Our view of PMIx will not be checked: pmix.h was not found")
endif()
