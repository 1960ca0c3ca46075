add_layer(sock SOURCES door.c endpoint.c line.c polls.c secret.c sock.c stream.c tcp.c tcp_dial.c tcp_door.c USES base)
