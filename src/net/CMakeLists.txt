add_layer(net SOURCES crew.c link.c net.c porter.c region.c tcp.c USES base sock)
