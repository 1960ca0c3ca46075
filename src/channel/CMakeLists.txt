add_layer(channel SOURCES dock.c proxy.c ring.c USES base device net)
