/* Hosts as NCCL's topology XML has them: elements with attributes. Attributes that mean nothing to us are kept, so that
 * a dump loses none. The tree owns all that these functions return.
 *
 * When memory runs out, `exhausted` is set and NULL comes back. Every function takes NULL for an element and does
 * nothing, so a builder checks once, at its end. */
#ifndef TUTTI_TOPO_TREE_H
#define TUTTI_TOPO_TREE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum tag {
    TAG_TOP, /* holds a system for each host */
    TAG_SYSTEM,
    TAG_CPU,
    TAG_PCI,
    TAG_GPU,
    TAG_NVLINK,
    TAG_XGMI,
    TAG_C2C,
    TAG_PCILINK,
    TAG_NIC,
    TAG_NET,
    TAG_COUNT
};

enum { CLASS_BRIDGE = 0x060400, CLASS_NVSWITCH = 0x068000, CLASS_NVLINK_CPU = 0x068001, CLASS_GPU = 0x030200 };
enum { VENDOR_AMD = 0x1002, VENDOR_NVIDIA = 0x10de };

struct topo_attribute {
    const char *name, *value;
    struct topo_attribute *next;
};

struct element {
    enum tag tag;
    int line;          /* in its file, or 0 */
    int node;          /* that was made of it, or -1 */
    bool found;        /* a pci in which a driver reported a GPU */
    int64_t bus;       /* a pci's busid, or NO_BUS */
    const char *label; /* a system's name */
    struct topo_attribute *attributes;
    struct element *parent, *child, *last_child, *next;
    const struct element *host; /* the system that it is in, or is */
};

struct tree {
    struct element top;
    int element_count;
    bool exhausted;
    struct tree_block *blocks;
    void *by_bus; /* for tsearch(): the first pci with each host and bus id */
};

struct tree *tree_create(void);
void tree_destroy(struct tree *tree);

/* Zeroed. */
void *tree_alloc(struct tree *tree, size_t count, size_t size);

/* Never NULL: "" when memory runs out. */
__attribute__((format(printf, 2, 3))) const char *tree_print(struct tree *tree, const char *format, ...);

struct element *tree_add(struct tree *tree, struct element *parent, enum tag tag);
void tree_remove(struct tree *tree, struct element *element);

/* The element after `at` in document order, among those under `root`. */
struct element *tree_next(const struct element *root, const struct element *at);

/* The first child with that tag, or NULL. */
struct element *tree_child(const struct element *parent, enum tag tag);

/* Gives a pci its bus id, by which tree_find_pci() then finds it, unless an earlier pci of its host has the same. */
void tree_set_bus(struct tree *tree, struct element *pci, int64_t bus);
struct element *tree_find_pci(const struct tree *tree, const struct element *host, int64_t bus);

/* Whether a pci holds a GPU or an adapter, or is one by its class. */
bool tree_is_gpu(const struct element *pci);
bool tree_is_adapter(const struct element *pci);

/* "" if it is absent. */
const char *tree_text(const struct element *element, const char *name);

/* Decimal, or hexadecimal after 0x. */
int64_t tree_integer(const struct element *element, const char *name, int64_t fallback);

/* `value` must last as long as the tree. */
void tree_set(struct tree *tree, struct element *element, const char *name, const char *value);

/* Sets an attribute only if it is absent or empty: what a file says stands. */
__attribute__((format(printf, 4, 5))) void tree_fill(struct tree *tree, struct element *element, const char *name,
                                                     const char *format, ...);

/* A bus id as a number: the domain, then 8 bits of bus, 8 of device and 4 of function. */
enum { NO_BUS = -1, BUS_FUNCTION_MASK = 0xf };

static inline int64_t bus_number(unsigned domain, unsigned bus, unsigned device, unsigned function)
{
    return (int64_t)domain << 20 | bus << 12 | device << 4 | function;
}

/* NO_BUS unless all of `text` is a bus id. */
int64_t bus_parse(const char *text);
const char *bus_text(struct tree *tree, int64_t bus);

#endif
