add_layer(net SOURCES adapters.c atlas.c binding.c crew.c link.c net.c plugin.c porter.c region.c tcp.c
          USES base sock ${CMAKE_DL_LIBS})
