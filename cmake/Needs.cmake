# Names all the system's packages that are missing, at once.
function(need package header)
    find_path(TUTTI_INCLUDE_${package} ${header})
    if(ARGN)
        find_library(TUTTI_ARCHIVE_${package} ${ARGN})
    endif()
    if(TUTTI_INCLUDE_${package} AND (NOT ARGN OR TUTTI_ARCHIVE_${package}))
        include_directories(SYSTEM ${TUTTI_INCLUDE_${package}})
    else()
        set(missing "${missing}\n  ${package}: ${header} ${ARGN}" PARENT_SCOPE)
    endif()
endfunction()

set(missing "")
need(libexpat1-dev expat.h libexpat.a)
need(libjson-c-dev json-c/json.h libjson-c.a)
need(libibverbs-dev infiniband/verbs.h)
if(missing)
    message(FATAL_ERROR "Install these packages (the names are Debian's), or put the prefix that holds their files in "
                        "CMAKE_PREFIX_PATH:${missing}\n")
endif()

# Where pip puts the nvcc that pyproject.toml may ask for.
if(SKBUILD AND TUTTI_CUDA)
    execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
                    OUTPUT_VARIABLE python_path)
    find_program(TUTTI_NVCC nvcc PATHS ${python_path} PATH_SUFFIXES nvidia/cu13/bin NO_DEFAULT_PATH)
endif()
