add_layer(base SOURCES clock.c conf.c global_lock.c log.c settings.c settings_choices.c settings_table.c status.c thread.c trace.c types.c
                       xml_text.c)
