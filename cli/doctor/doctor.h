/* What the checks of `tutti doctor` share. Each runs in a process of its own, under a deadline, so it may hang, die, or
 * change its environment. Its stdout and stderr go to a file that output_so_far() reads. */
#ifndef TUTTI_CLI_DOCTOR_DOCTOR_H
#define TUTTI_CLI_DOCTOR_DOCTOR_H

#include <dirent.h>
#include <stdbool.h>
#include <unistd.h>

#include "json.h"
#include "text.h"

struct doctor {
    const char *root;  /* holds sys, proc and dev; "" for this machine's */
    int seconds;       /* from a check's start, or its latest finding, to the next */
    size_t most_bytes; /* of the calls of --full; 0 for the usual */
};

extern struct doctor doctor;

enum level { LEVEL_OK, LEVEL_NOTE, LEVEL_UNCHECKED, LEVEL_WARNING, LEVEL_PROBLEM, LEVEL_COUNT };

/* `remedy` may be NULL. */
#define found(level, remedy, ...) add_finding(level, remedy, sprint(__VA_ARGS__))
void add_finding(enum level level, const char *remedy, struct string text);
int found_so_far(void);

/* Takes over what a command gave, for the report. */
void attach(json_object *run);

/* For free(). */
char *output_so_far(void);

void check_versions(void);
void check_nccl(void);
void check_settings(void);
void check_limits(void);
void check_transfers(void);
void check_pci_tree(void);
void check_iommu(void);
void check_acs(void);
void check_bar(void);
void check_fine_grain(void);
void check_gpudirect(void);
void check_imex(void);
void check_interfaces(void);
void check_adapters(void);
void check_topology(void);
void check_sweep(void);
void check_speed(void);

/* ---- files.c. Paths begin with a slash, and lie under the root. ---- */

__attribute__((format(printf, 1, 2))) struct string root_path(const char *format, ...);

/* As file_text(), and as access(). */
#define root_text(...) file_text(root_path(__VA_ARGS__).text)
#define root_allows(mode, ...) (access(root_path(__VA_ARGS__).text, mode) == 0)

/* Gives a folder's names in order: for (struct folder f = folder_open(...); folder_next(&f);) use(f.name). */
struct folder {
    int count; /* -1 if it cannot be read */
    int next;
    struct dirent **entries;
    const char *name;
};

#define folder_open(...) folder_at(root_path(__VA_ARGS__).text)
struct folder folder_at(const char *path);
bool folder_next(struct folder *folder);
bool folder_is_empty(struct folder folder);

/* ---- pci.c ---- */

enum vendor { ANY_VENDOR = 0, AMD = 0x1002, NVIDIA = 0x10de };

/* Those on the PCI bus, whether or not this process may use them. */
int gpus_on_bus(enum vendor vendor);

/* Says so if it cannot. */
bool can_read_bus(void);

/* ---- network.c ---- */

bool has_adapters(void);

#endif
