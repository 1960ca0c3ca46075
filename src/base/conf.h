/* NCCL's and RCCL's conf files. They are read once, at first use, and the entries last as long as the process. Nothing
 * here writes to the log, whose own settings come from these files. */
#ifndef TUTTI_BASE_CONF_H
#define TUTTI_BASE_CONF_H

struct conf_entry {
    struct conf_entry *next;
    const char *name;  /* NULL for a line or a file that could not be read */
    const char *value; /* or what is wrong */
    const char *place; /* "file:line", or "file" */
};

/* In order of precedence: the first entry with a name is the one that counts. */
const struct conf_entry *conf_entries(void);

/* That first entry, or NULL. */
const struct conf_entry *conf_find(const char *name);

#endif
