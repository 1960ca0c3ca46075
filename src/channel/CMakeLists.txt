add_layer(channel SOURCES carrier.c dock.c proxy.c ring.c staging.c USES base device net)
