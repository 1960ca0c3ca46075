#include "base/conf.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_FILE_BYTES = 1 << 20, MAX_BAD_LINES = 20 };

static const char blanks[] = " \t";
static const char name_letters[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";

static struct conf_entry *entries;
static struct conf_entry **tail;

static void add(const char *path, int line, const char *name, const char *value)
{
    char place[PATH_MAX + 16];
    snprintf(place, sizeof place, line ? "%s:%d" : "%s", path, line);
    struct conf_entry *entry = malloc(sizeof *entry + strlen(place) + strlen(value) + (name ? strlen(name) : 0) + 3);
    if (!entry)
        return;
    char *place_copy = (char *)(entry + 1);
    char *value_copy = stpcpy(place_copy, place) + 1;
    char *name_copy = stpcpy(value_copy, value) + 1;
    stpcpy(name_copy, name ? name : "");
    *entry = (struct conf_entry){.name = name ? name_copy : NULL, .value = value_copy, .place = place_copy};
    *tail = entry;
    tail = &entry->next;
}

/* Takes off the quotes, the blanks and a comment, as a shell would. */
static char *bare_value(char *value)
{
    char *start = value + strspn(value, blanks);
    char *quote = *start == '"' || *start == '\'' ? strchr(start + 1, *start) : NULL;
    const char *after = quote ? quote + 1 + strspn(quote + 1, blanks) : NULL;
    if (after && (*after == '\0' || *after == '#')) {
        *quote = '\0';
        return start + 1;
    }
    char *end = start;
    while (*end && !(*end == '#' && end > value && strchr(blanks, end[-1])))
        end++;
    while (end > start && strchr(blanks, end[-1]))
        end--;
    *end = '\0';
    return start;
}

/* False for a line that is neither a setting, a comment nor blank. */
static bool read_line(const char *path, int number, char *line)
{
    char *name = line + strspn(line, blanks);
    if (*name == '\0' || *name == '#')
        return true;
    char *end = name + strspn(name, name_letters);
    char *equals = end + strspn(end, blanks);
    if (end == name || *equals != '=')
        return false;
    *end = '\0';
    add(path, number, name, bare_value(equals + 1));
    return true;
}

static void read_lines(const char *path, char *text)
{
    static const char bom[] = "\xEF\xBB\xBF";
    if (strncmp(text, bom, strlen(bom)) == 0)
        text += strlen(bom);
    int bad_lines = 0;
    for (int number = 1; *text; number++) {
        char *end = text + strcspn(text, "\r\n");
        char *next = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        if (!read_line(path, number, text) && bad_lines++ < MAX_BAD_LINES)
            add(path, number, NULL, "the line is not NAME=VALUE");
        text = next;
    }
    if (bad_lines > MAX_BAD_LINES) {
        char summary[64];
        snprintf(summary, sizeof summary, "%d more lines are not NAME=VALUE", bad_lines - MAX_BAD_LINES);
        add(path, 0, NULL, summary);
    }
}

static void read_file(const char *path, bool must_exist)
{
    char reason[128];
    FILE *file = fopen(path, "re");
    if (!file) {
        if (must_exist || access(path, F_OK) == 0)
            add(path, 0, NULL, strerror_r(errno, reason, sizeof reason));
        return;
    }
    char *text = calloc(1, MAX_FILE_BYTES + 2);
    size_t bytes = text ? fread(text, 1, MAX_FILE_BYTES + 1, file) : 0;
    if (!text || ferror(file))
        add(path, 0, NULL, strerror_r(errno, reason, sizeof reason));
    else if (bytes > MAX_FILE_BYTES)
        add(path, 0, NULL, "the file is larger than 1 MiB");
    else if (strlen(text) != bytes)
        add(path, 0, NULL, "the file has zero bytes in it, as UTF-16 does; save it as UTF-8");
    else
        read_lines(path, text);
    free(text);
    fclose(file);
}

static void read_home_files(void)
{
    const char *home = getenv("HOME");
    struct passwd account;
    struct passwd *found = NULL;
    char strings[4096];
    if (!home && getpwuid_r(getuid(), &account, strings, sizeof strings, &found) == 0 && found)
        home = found->pw_dir;
    if (!home)
        return;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/.nccl.conf", home);
    read_file(path, false);
    snprintf(path, sizeof path, "%s/.rccl.conf", home);
    read_file(path, false);
}

/* glibc runs this again in a child that was forked while it ran. */
static void read_files(void)
{
    entries = NULL;
    tail = &entries;
    const char *chosen = getenv("NCCL_CONF_FILE");
    if (chosen && *chosen)
        read_file(chosen, true);
    else
        read_home_files();
    read_file("/etc/nccl.conf", false);
    read_file("/etc/rccl.conf", false);
}

const struct conf_entry *conf_entries(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_files);
    return entries;
}

const struct conf_entry *conf_find(const char *name)
{
    const struct conf_entry *entry = conf_entries();
    while (entry && !(entry->name && strcmp(entry->name, name) == 0))
        entry = entry->next;
    return entry;
}
