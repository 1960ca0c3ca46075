add_layer(control
          SOURCES ballot.c collective.c control.c hub.c id.c job_secret.c join.c launch.c links.c mail.c mailbox.c news.c
                  pmi.c pmix.c porter.c process.c registry.c relay.c lineage.c reconnect.c torch_store.c uplink.c watch.c wording.c
          USES sock base ${CMAKE_DL_LIBS})
