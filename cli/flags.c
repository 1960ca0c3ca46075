#include "flags.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli.h"
#include "text.h"

/* getopt_long() gives a flag's letter, or else LONG_ONLY plus its place in the table. */
enum { MAX_FLAGS = 48, LONG_ONLY = 256 };

static void print_flag(const struct flag *flag)
{
    const struct string letter = flag->letter ? sprint("-%c,", flag->letter) : sprint("   ");
    printf("  %s %-22s %s\n", letter.text, sprint("--%s %s", flag->name, flag->value ? flag->value : "").text,
           flag->help);
}

static _Noreturn void serve_help(const char *usage, const struct flag *flags)
{
    printf("%s\n", usage);
    for (; flags->name; flags++)
        print_flag(flags);
    print_flag(&(struct flag){'h', "help", .help = "print this"});
    exit(EXIT_SUCCESS);
}

static void store(const struct flag *flag)
{
    if (flag->integer.to)
        *flag->integer.to = flag_integer(flag, flag->integer.least, flag->integer.most);
    else if (flag->bytes)
        *flag->bytes = flag_bytes(flag);
    else if (flag->text)
        *flag->text = optarg;
    else if (flag->read)
        flag->read(flag);
    if (flag->given)
        *flag->given = true;
}

void flags_parse(const char *usage, const struct flag *flags, enum flag_order order, int argc, char **argv)
{
    struct option names[MAX_FLAGS + 2] = {{"help", no_argument, NULL, 'h'}}, *name = names;
    char letters[2 * MAX_FLAGS + 4], *end = stpcpy(letters, order == FLAGS_FIRST ? "+:h" : ":h");
    for (int i = 0; flags[i].name && i < MAX_FLAGS; i++) {
        const int key = flags[i].letter ? flags[i].letter : LONG_ONLY + i;
        *++name = (struct option){flags[i].name, flags[i].value ? required_argument : no_argument, NULL, key};
        if (flags[i].letter)
            end += sprintf(end, "%c%s", key, flags[i].value ? ":" : "");
    }
    for (int key; (key = getopt_long(argc, argv, letters, names, NULL)) != -1;) {
        if (key == 'h')
            serve_help(usage, flags);
        if (key == ':')
            cli_die(EXIT_USAGE, "%s needs a value; --help says which", argv[optind - 1]);
        if (key == '?')
            cli_die(EXIT_USAGE, "there is no flag %s; --help lists them",
                    optopt > 0 && optopt < LONG_ONLY ? sprint("-%c", optopt).text : argv[optind - 1]);
        for (name = names + 1; name->val != key;)
            name++;
        store(&flags[name - names - 1]);
    }
}

void flag_refuse(const struct flag *flag, const char *accepted)
{
    if (flag->letter)
        cli_die(EXIT_USAGE, "-%c (--%s) takes %s, not '%s'", flag->letter, flag->name, accepted, optarg);
    cli_die(EXIT_USAGE, "--%s takes %s, not '%s'", flag->name, accepted, optarg);
}

int flag_integer(const struct flag *flag, int least, int most)
{
    char *end;
    long value = strtol(optarg, &end, 0);
    if (end == optarg || *end || value < least || value > most)
        flag_refuse(flag, sprint("a whole number from %d to %d", least, most).text);
    return (int)value;
}

size_t flag_bytes(const struct flag *flag)
{
    char *end;
    double bytes = strtod(optarg, &end);
    bool is_number = end != optarg;
    for (int i = 0; i < 3; i++) {
        if (*end == "KMG"[i] || *end == "kmg"[i]) {
            bytes *= (double)(1L << (10 * (i + 1)));
            end += strcasecmp(end + 1, "iB") == 0 ? 2 : 1;
            break;
        }
    }
    if (!is_number || (*end && strcasecmp(end, "B") != 0) || !(bytes >= 0 && bytes <= 0x1p40))
        flag_refuse(flag, "a size in bytes such as 4096, 1K, 3m or 1.5G, up to 1024G");
    return (size_t)bytes;
}

static bool is_spelling_of(const char *word, const char *name)
{
    for (;; word++, name++) {
        word += strspn(word, "_-");
        name += strspn(name, "_");
        if (!*word || tolower((unsigned char)*word) != *name)
            return !*word && !*name;
    }
}

tutti_collective parse_collective(const char *word, bool or_messages)
{
    struct string known = {""};
    for (tutti_collective collective = 0; collective <= (or_messages ? TUTTI_RECV : TUTTI_ALL_TO_ALL); collective++) {
        if (collective == TUTTI_BARRIER)
            continue;
        if (is_spelling_of(word, tutti_collective_name(collective)))
            return collective;
        list_add(&known, tutti_collective_name(collective));
    }
    cli_die(EXIT_USAGE, "'%s' is none of the collectives %s", word, known.text);
}
