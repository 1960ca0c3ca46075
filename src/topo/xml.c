#include "topo/xml.h"

#include <expat.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/error.h"
#include "base/xml_text.h"

enum { MAX_MIB = 4, MAX_ELEMENTS = 16384, MAX_EACH = 1024, MAX_DEPTH = 64, MAX_ATTRIBUTES = 32, MAX_VALUE = 4096 };

static const struct {
    const char *name;
    unsigned parents;
    const char *required;
} tags[TAG_COUNT] = {
    [TAG_SYSTEM] = {"system", 1 << TAG_TOP, NULL},
    [TAG_CPU] = {"cpu", 1 << TAG_SYSTEM, "numaid"},
    [TAG_PCI] = {"pci", 1 << TAG_CPU | 1 << TAG_PCI, "busid"},
    [TAG_GPU] = {"gpu", 1 << TAG_PCI, NULL},
    [TAG_NVLINK] = {"nvlink", 1 << TAG_GPU, "target"},
    [TAG_XGMI] = {"xgmi", 1 << TAG_GPU, "target"},
    [TAG_C2C] = {"c2c", 1 << TAG_GPU, NULL},
    [TAG_PCILINK] = {"pcilink", 1 << TAG_PCI, "target"},
    [TAG_NIC] = {"nic", 1 << TAG_CPU | 1 << TAG_PCI, NULL},
    [TAG_NET] = {"net", 1 << TAG_NIC, NULL},
};

static const struct {
    const char *name;
    long long least, most;
} integers[] = {
    {"version", 1, 2},      {"numaid", -1, INT32_MAX}, {"class", 0, 0xffffff},       {"tclass", 0, 0xffffff},
    {"link_width", 0, 255}, {"dev", -1, INT32_MAX},    {"sm", 0, INT32_MAX},         {"count", 0, 1024},
    {"bw", 0, INT32_MAX},   {"speed", -1, INT32_MAX},  {"clique_id", 0, UINT32_MAX},
};

struct topo_reader {
    struct tree *tree;
    const char *path;
    bool may_be_empty;
    XML_Parser parser;
    tutti_status status;
    struct element *at, *first_host;
    int depth, skipped_depth; /* the latter counts levels inside an unknown element */
    int elements;
    int hashed_hosts;
    struct {
        uint64_t hash;
        struct element *system;
    } hosts[MAX_EACH];
};

__attribute__((format(printf, 3, 4))) static void refuse(struct topo_reader *reader, int line, const char *format, ...)
{
    if (reader->status != TUTTI_OK)
        return;
    char cause[512];
    FORMAT_ARGUMENTS(cause, format);
    reader->status = fail(TUTTI_ERROR_ARGUMENT, "%s:%d: %s", reader->path, line, cause);
    XML_StopParser(reader->parser, XML_FALSE);
}

static int line_now(const struct topo_reader *reader)
{
    return (int)XML_GetCurrentLineNumber(reader->parser);
}

static bool is_mask(const char *text)
{
    for (;; text++) {
        size_t digits = strspn(text, "0123456789abcdefABCDEF");
        text += digits;
        if (digits < 1 || digits > 8 || *text != ',')
            return digits >= 1 && digits <= 8 && !*text;
    }
}

static void check_value(struct topo_reader *reader, const char *name, const char *value)
{
    int line = line_now(reader);
    for (size_t i = 0; i < sizeof integers / sizeof *integers; i++) {
        if (strcmp(name, integers[i].name) != 0)
            continue;
        char *end;
        long long number = strtoll(value, &end, strpbrk(value, "xX") ? 16 : 10);
        if (*end || number < integers[i].least || number > integers[i].most)
            refuse(reader, line, "%s=\"%.64s\" is not a whole number from %lld to %lld", name, value, integers[i].least,
                   integers[i].most);
    }
    if (strcmp(name, "class") == 0 || strcmp(name, "tclass") == 0) {
        if (strncasecmp(value, "0x", 2) != 0 || strlen(value) != 8)
            refuse(reader, line, "%s=\"%.64s\" is not a PCI class such as 0x030200", name, value);
    }
    /* The target of an unseen switch has had several spellings. */
    if (strcmp(name, "busid") == 0 || (strcmp(name, "target") == 0 && strncasecmp(value, UNSEEN_SWITCH, 7) != 0)) {
        if (bus_parse(value) == NO_BUS)
            refuse(reader, line, "%s=\"%.64s\" is not a bus id such as 0000:3b:00.0", name, value);
    }
    if (strcmp(name, "affinity") == 0 && !is_mask(value))
        refuse(reader, line, "affinity=\"%.64s\" is not a mask of cores such as 0000ffff,00000000", value);
}

static void read_attributes(struct topo_reader *reader, struct element *element, const char **pairs)
{
    for (int i = 0; pairs[i] && reader->status == TUTTI_OK; i += 2) {
        const char *name = pairs[i], *value = pairs[i + 1] + strspn(pairs[i + 1], " ");
        size_t length = strlen(value);
        while (length && value[length - 1] == ' ')
            length--;
        if (i / 2 == MAX_ATTRIBUTES)
            refuse(reader, element->line, "an element may have at most %d attributes", MAX_ATTRIBUTES);
        if (length > MAX_VALUE)
            refuse(reader, element->line, "%.64s is longer than the limit of %d bytes", name, MAX_VALUE);
        tree_fill(reader->tree, element, name, "%.*s", (int)length, value);
        if (length)
            check_value(reader, name, tree_text(element, name));
    }
    const char *required = tags[element->tag].required;
    if (required && !*tree_text(element, required))
        refuse(reader, element->line, "<%s> has no %s", tags[element->tag].name, required);
    if (!*tree_text(element, "cluster_uuid") != !*tree_text(element, "clique_id"))
        refuse(reader, element->line, "cluster_uuid and clique_id go together, and one is missing");
}

/* NCCL's dump of a multi-node NVLink clique holds the CPUs of all its hosts, told apart by host_hash. */
static struct element *host_of_cpu(struct topo_reader *reader, const char **pairs)
{
    const char *hash = "";
    for (int i = 0; pairs[i]; i += 2)
        if (strcmp(pairs[i], "host_hash") == 0)
            hash = pairs[i + 1];
    if (!*hash || (reader->first_host->child && !reader->hashed_hosts))
        return reader->first_host;
    const uint64_t number = strtoull(hash, NULL, 16);
    const int count = reader->hashed_hosts;
    for (int i = 0; i < count; i++)
        if (reader->hosts[i].hash == number)
            return reader->hosts[i].system;
    if (count == MAX_EACH) {
        refuse(reader, line_now(reader), "a file may have at most %d hosts", MAX_EACH);
        return NULL;
    }
    struct element *host = count ? tree_add(reader->tree, &reader->tree->top, TAG_SYSTEM) : reader->first_host;
    if (host && count)
        host->label = tree_print(reader->tree, "%s#%d", reader->path, count);
    reader->hosts[count].hash = number;
    reader->hosts[reader->hashed_hosts++].system = host;
    return host;
}

static void on_start(void *data, const char *name, const char **pairs)
{
    struct topo_reader *reader = data;
    int line = line_now(reader);
    if (++reader->depth > MAX_DEPTH)
        refuse(reader, line, "elements may nest at most %d deep", MAX_DEPTH);
    if (++reader->elements > MAX_ELEMENTS)
        refuse(reader, line, "a file may have at most %d elements", MAX_ELEMENTS);
    if (reader->depth == 1 && strcmp(name, "system") != 0)
        refuse(reader, line, "this is no topology: it begins with <%.64s>, not <system>", name);

    enum tag tag = TAG_SYSTEM;
    while (tag < TAG_COUNT && strcasecmp(name, tags[tag].name) != 0)
        tag++;
    if (reader->skipped_depth || tag == TAG_COUNT) {
        if (tag != TAG_COUNT)
            refuse(reader, line, "<%s> is inside an element that is not part of the format", name);
        reader->skipped_depth++;
        return;
    }
    if (strcmp(name, tags[tag].name) != 0)
        refuse(reader, line, "<%s> must be written <%s>", name, tags[tag].name);
    if (!(tags[tag].parents >> reader->at->tag & 1))
        refuse(reader, line, "<%s> cannot be inside <%s>", name, tags[reader->at->tag].name);
    if (reader->status != TUTTI_OK)
        return;

    struct element *element = tree_add(reader->tree, tag == TAG_CPU ? host_of_cpu(reader, pairs) : reader->at, tag);
    if (!element) {
        refuse(reader, line, "out of memory");
        return;
    }
    element->line = line;
    read_attributes(reader, element, pairs);
    if (tag == TAG_PCI)
        tree_set_bus(reader->tree, element, bus_parse(tree_text(element, "busid")));
    if (tag == TAG_SYSTEM) {
        element->label = tree_print(reader->tree, "%s", reader->path);
        reader->first_host = element;
    }
    reader->at = element;
}

static void on_end(void *data, const char *name)
{
    struct topo_reader *reader = data;
    (void)name;
    reader->depth--;
    if (reader->skipped_depth)
        reader->skipped_depth--;
    else if (reader->status == TUTTI_OK)
        reader->at = reader->at->parent;
}

static void on_doctype(void *data, const char *name, const char *system, const char *public, int has_subset)
{
    (void)system, (void)public, (void)has_subset;
    refuse(data, line_now(data), "NCCL's topology XML has no DOCTYPE, and this file has one for <%.64s>", name);
}

static void parse(struct topo_reader *reader, FILE *file)
{
    /* In one piece, since expat starts a token afresh with each. */
    enum { LIMIT = MAX_MIB << 20 };
    char *text = XML_GetBuffer(reader->parser, LIMIT + 1);
    size_t length = text ? fread(text, 1, LIMIT + 1, file) : 0;
    if (!text || ferror(file)) {
        reader->status = fail_system("cannot read %s", reader->path);
    } else if (length > LIMIT) {
        reader->status = fail(TUTTI_ERROR_ARGUMENT, "%s: larger than the limit of %d MiB", reader->path, MAX_MIB);
    } else {
        xml_blank_comments(text, length);
        if (XML_ParseBuffer(reader->parser, (int)length, XML_TRUE) == XML_STATUS_OK)
            return;
        enum XML_Error error = XML_GetErrorCode(reader->parser);
        if (error == XML_ERROR_NO_ELEMENTS && !reader->elements) {
            if (!reader->may_be_empty)
                refuse(reader, 1, "the file is empty");
            return;
        }
        if (reader->depth && !reader->skipped_depth &&
            (error == XML_ERROR_TAG_MISMATCH || error == XML_ERROR_NO_ELEMENTS))
            refuse(reader, line_now(reader), "the <%s> of line %d is not closed", tags[reader->at->tag].name,
                   reader->at->line ? reader->at->line : reader->first_host->line);
        refuse(reader, line_now(reader), "not XML: %s", XML_ErrorString(error));
    }
}

/* What only the whole file shows. */
static void finish(struct topo_reader *reader)
{
    struct element *first = reader->first_host;
    if (!first->child && !reader->may_be_empty)
        refuse(reader, first->line, "<system> has no <cpu>");
    /* NCCL puts hosts into one file only if they share a clique, and does not say which. */
    bool one_clique = first->next && !*tree_text(first, "cliques");
    int gpus = 0, adapters = 0;
    for (struct element *host = first; host; host = host->next) {
        for (struct element *at = host; at && reader->status == TUTTI_OK; at = tree_next(host, at)) {
            if (one_clique && tree_child(at, TAG_NVLINK)) {
                tree_fill(reader->tree, at, "cluster_uuid", "%s", tree_text(first->child, "host_hash"));
                tree_fill(reader->tree, at, "clique_id", "0");
            }
            bool is_gpu = at->tag == TAG_PCI && tree_is_gpu(at);
            gpus += at->tag == TAG_GPU || (is_gpu && !tree_child(at, TAG_GPU));
            adapters += at->tag == TAG_NET || (at->tag == TAG_NIC && !at->child) ||
                        (at->tag == TAG_PCI && tree_is_adapter(at) && !tree_child(at, TAG_NIC));
            if (gpus > MAX_EACH || adapters > MAX_EACH)
                refuse(reader, at->line, "a file may have at most %d %s", MAX_EACH,
                       gpus > MAX_EACH ? "GPUs" : "adapters");
            const struct element *twin = is_gpu ? tree_find_pci(reader->tree, host, at->bus) : NULL;
            if (twin && twin != at)
                refuse(reader, at->line, "this GPU's bus id, %s, is already on line %d", tree_text(at, "busid"),
                       twin->line);
        }
    }
    if (first->next)
        first->label = tree_print(reader->tree, "%s#0", reader->path);
}

tutti_status xml_read(struct tree *tree, const char *path, bool may_be_empty)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_system("cannot open %s", path);
    struct topo_reader reader = {
        .tree = tree, .path = path, .may_be_empty = may_be_empty, .parser = XML_ParserCreate(NULL), .at = &tree->top};
    if (reader.parser) {
        XML_SetUserData(reader.parser, &reader);
        XML_SetElementHandler(reader.parser, on_start, on_end);
        XML_SetStartDoctypeDeclHandler(reader.parser, on_doctype);
        parse(&reader, file);
        if (reader.status == TUTTI_OK && reader.first_host)
            finish(&reader);
        XML_ParserFree(reader.parser);
    } else {
        reader.status = fail(TUTTI_ERROR_SYSTEM, "out of memory for reading %s", path);
    }
    fclose(file);
    return reader.status;
}

/* ---- Writing. NCCL's own parser takes no declaration and no single quotes. ---- */

static void write_value(FILE *file, const char *value)
{
    for (; *value; value++) {
        if (strchr("&<>\"", *value))
            fprintf(file, "&#%d;", *value);
        else
            fputc((unsigned char)*value < ' ' ? ' ' : *value, file);
    }
}

/* A `host` above 0 replaces host_hash, since two files may have the same. */
static void write_element(FILE *file, const struct element *element, int depth, int host)
{
    fprintf(file, "%*s<%s", 2 * depth, "", tags[element->tag].name);
    if (host)
        fprintf(file, " host_hash=\"%#x\"", host);
    for (const struct topo_attribute *at = element->attributes; at; at = at->next) {
        if (host && strcmp(at->name, "host_hash") == 0)
            continue;
        fprintf(file, " %s=\"", at->name);
        write_value(file, at->value);
        fputc('"', file);
    }
    fputs(element->child ? ">\n" : "/>\n", file);
    for (const struct element *child = element->child; child; child = child->next)
        write_element(file, child, depth + 1, 0);
    if (element->child)
        fprintf(file, "%*s</%s>\n", 2 * depth, "", tags[element->tag].name);
}

tutti_status xml_write(const struct tree *tree, const char *path)
{
    FILE *file = fopen(path, "we");
    if (!file)
        return fail_system("cannot write %s", path);
    const struct element *first = tree->top.child;
    fprintf(file, "<system version=\"%d\"%s>\n", (int)tree_integer(first, "version", 1),
            first->next ? " cliques=\"stated\"" : "");
    int number = 1;
    for (const struct element *host = first; host; host = host->next, number++)
        for (const struct element *cpu = host->child; cpu; cpu = cpu->next)
            write_element(file, cpu, 1, first->next ? number : 0);
    fputs("</system>\n", file);
    bool failed = ferror(file);
    if (fclose(file) != 0 || failed)
        return fail_system("cannot write %s", path);
    return TUTTI_OK;
}
