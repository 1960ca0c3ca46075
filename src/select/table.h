/* What `tutti tune` measured: the fastest algorithm for each collective and size, on one kind of machine. */
#ifndef TUTTI_SELECT_TABLE_H
#define TUTTI_SELECT_TABLE_H

#include "algo/machine.h"
#include "device/device.h"

enum { TUNING_VERSION = 1, HARDWARE_BYTES = 256 };

struct tuning_row {
    uint64_t min_bytes, max_bytes; /* of the larger buffer. The first row that a call fits is its own */
    int collective, id;
};

struct tuning_table {
    char hardware[HARDWARE_BYTES];
    int ranks;
    size_t count;
    struct tuning_row *rows;
};

/* Clear the table in any case. Its hash is 0 only if it has no rows. */
tutti_status table_read(const char *path, struct tuning_table *table);
void table_clear(struct tuning_table *table);
uint64_t table_hash(const struct tuning_table *table);

/* Gives -1 if no row fits. */
int table_find(const struct tuning_table *table, tutti_collective collective, uint64_t bytes);

/* What a table must have been measured on. `device` is NULL for one that is not there. */
void table_name_hardware(const struct domain *domain, const struct device *device, char text[HARDWARE_BYTES]);

#endif
