add_layer(net SOURCES adapters.c atlas.c binding.c crew.c gpu_region.c link.c net.c plugin.c port_choice.c porter.c
                      ports.c region.c tcp.c verbs.c
          USES base sock ${CMAKE_DL_LIBS})
