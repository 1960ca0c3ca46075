# Static, so that the library and the command run on machines without json-c.
find_library(TUTTI_JSON_C libjson-c.a REQUIRED)
find_path(TUTTI_JSON_C_INCLUDE json-c/json.h REQUIRED)

add_layer(plan SOURCES check.c cost.c cost_mesh.c document.c generate.c handle.c json.c links.c lower.c order.c plan.c read.c
                       read_msccl.c read_mscclpp.c read_own.c route.c store.c switched.c table.c trees.c ways.c write.c
          USES base ${TUTTI_EXPAT} ${TUTTI_JSON_C})
target_include_directories(plan_objects SYSTEM PUBLIC ${TUTTI_JSON_C_INCLUDE})
target_link_options(tutti PRIVATE LINKER:--exclude-libs,libjson-c.a)
