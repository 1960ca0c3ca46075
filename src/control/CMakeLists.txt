add_layer(control
          SOURCES ballot.c collective.c control.c hub.c id.c join.c launch.c lineage.c links.c mail.c mailbox.c news.c pmix.c
                  porter.c process.c reconnect.c registry.c relay.c uplink.c watch.c wording.c
          USES sock base ${CMAKE_DL_LIBS})
