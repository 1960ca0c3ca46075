#include "topo/tree.h"

#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct tree_block {
    struct tree_block *next;
    max_align_t data[];
};

struct tree *tree_create(void)
{
    return calloc(1, sizeof(struct tree));
}

static void keep_element(void *element)
{
    (void)element;
}

void tree_destroy(struct tree *tree)
{
    tdestroy(tree->by_bus, keep_element);
    for (struct tree_block *block = tree->blocks, *next; block; block = next) {
        next = block->next;
        free(block);
    }
    free(tree);
}

void *tree_alloc(struct tree *tree, size_t count, size_t size)
{
    struct tree_block *block = calloc(1, sizeof *block + count * size);
    if (!block) {
        tree->exhausted = true;
        return NULL;
    }
    block->next = tree->blocks;
    tree->blocks = block;
    return block->data;
}

__attribute__((format(printf, 2, 0))) static const char *print(struct tree *tree, const char *format, va_list arguments)
{
    va_list again;
    va_copy(again, arguments);
    size_t size = (size_t)vsnprintf(NULL, 0, format, again) + 1;
    va_end(again);
    char *text = tree_alloc(tree, size, 1);
    if (!text)
        return "";
    vsnprintf(text, size, format, arguments);
    return text;
}

const char *tree_print(struct tree *tree, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *text = print(tree, format, arguments);
    va_end(arguments);
    return text;
}

struct element *tree_add(struct tree *tree, struct element *parent, enum tag tag)
{
    struct element *element = parent ? tree_alloc(tree, 1, sizeof *element) : NULL;
    if (!element)
        return NULL;
    *element = (struct element){.tag = tag, .node = -1, .bus = NO_BUS, .label = "", .parent = parent};
    element->host = tag == TAG_SYSTEM ? element : parent->host;
    *(parent->last_child ? &parent->last_child->next : &parent->child) = element;
    parent->last_child = element;
    tree->element_count++;
    return element;
}

static int by_host_and_bus(const void *left, const void *right)
{
    const struct element *a = left, *b = right;
    if (a->host != b->host)
        return (uintptr_t)a->host < (uintptr_t)b->host ? -1 : 1;
    return (a->bus > b->bus) - (a->bus < b->bus);
}

void tree_remove(struct tree *tree, struct element *element)
{
    if (!element)
        return;
    for (const struct element *at = element; at; at = tree_next(element, at))
        if (tree_find_pci(tree, at->host, at->bus) == at)
            tdelete(at, &tree->by_bus, by_host_and_bus);
    struct element *parent = element->parent, *before = NULL;
    for (struct element *at = parent->child; at != element; at = at->next)
        before = at;
    *(before ? &before->next : &parent->child) = element->next;
    if (parent->last_child == element)
        parent->last_child = before;
}

struct element *tree_next(const struct element *root, const struct element *at)
{
    if (at && at->child)
        return at->child;
    for (; at && at != root; at = at->parent)
        if (at->next)
            return at->next;
    return NULL;
}

struct element *tree_child(const struct element *parent, enum tag tag)
{
    struct element *child = parent ? parent->child : NULL;
    while (child && child->tag != tag)
        child = child->next;
    return child;
}

void tree_set_bus(struct tree *tree, struct element *pci, int64_t bus)
{
    if (!pci || bus == NO_BUS)
        return;
    pci->bus = bus;
    tree->exhausted |= !tsearch(pci, &tree->by_bus, by_host_and_bus);
}

struct element *tree_find_pci(const struct tree *tree, const struct element *host, int64_t bus)
{
    struct element **found = tfind(&(struct element){.host = host, .bus = bus}, &tree->by_bus, by_host_and_bus);
    return found ? *found : NULL;
}

bool tree_is_gpu(const struct element *pci)
{
    enum { DISPLAY = 0x03, ACCELERATOR = 0x12 };
    if (tree_child(pci, TAG_GPU))
        return true;
    int64_t class = tree_integer(pci, "class", 0) >> 16;
    return !tree_child(pci, TAG_PCI) &&
           (class == DISPLAY || (class == ACCELERATOR && tree_integer(pci, "vendor", VENDOR_AMD) == VENDOR_AMD));
}

bool tree_is_adapter(const struct element *pci)
{
    enum { NETWORK = 0x02 };
    return tree_child(pci, TAG_NIC) || tree_integer(pci, "class", 0) >> 16 == NETWORK;
}

const char *tree_text(const struct element *element, const char *name)
{
    for (const struct topo_attribute *at = element ? element->attributes : NULL; at; at = at->next)
        if (strcmp(at->name, name) == 0)
            return at->value;
    return "";
}

int64_t tree_integer(const struct element *element, const char *name, int64_t fallback)
{
    const char *text = tree_text(element, name);
    return *text ? strtoll(text, NULL, strpbrk(text, "xX") ? 16 : 10) : fallback;
}

void tree_set(struct tree *tree, struct element *element, const char *name, const char *value)
{
    if (!element)
        return;
    struct topo_attribute **place = &element->attributes;
    while (*place && strcmp((*place)->name, name) != 0)
        place = &(*place)->next;
    if (!*place && !(*place = tree_alloc(tree, 1, sizeof **place)))
        return;
    (*place)->name = tree_print(tree, "%s", name);
    (*place)->value = value;
}

void tree_fill(struct tree *tree, struct element *element, const char *name, const char *format, ...)
{
    if (*tree_text(element, name))
        return;
    va_list arguments;
    va_start(arguments, format);
    tree_set(tree, element, name, print(tree, format, arguments));
    va_end(arguments);
}

int64_t bus_parse(const char *text)
{
    unsigned domain, bus, device, function;
    int length = 0;
    if (text[strspn(text, "0123456789abcdefABCDEF:.")] ||
        sscanf(text, "%8x:%2x:%2x.%1x%n", &domain, &bus, &device, &function, &length) != 4 || text[length])
        return NO_BUS;
    return bus_number(domain, bus, device, function);
}

const char *bus_text(struct tree *tree, int64_t bus)
{
    return tree_print(tree, "%04x:%02x:%02x.%x", (unsigned)(bus >> 20), (unsigned)(bus >> 12 & 0xff),
                      (unsigned)(bus >> 4 & 0xff), (unsigned)(bus & BUS_FUNCTION_MASK));
}
