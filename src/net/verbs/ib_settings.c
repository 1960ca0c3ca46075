#include "net/verbs/ib_settings.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/settings.h"

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

bool ib_port_is_allowed(const char *adapter, int port)
{
    const char *text = setting_text(SETTING_IB_HCA);
    if (!text)
        return true;
    const bool excludes = *text == '^', exact = text[excludes] == '=';
    for (text += excludes + exact; *(text += strspn(text, ", ")); text += strcspn(text, ", ")) {
        const size_t length = strcspn(text, ":, ");
        const bool any_port = text[length] != ':' || strchr(":, ", text[length + 1]);
        if (strncmp(adapter, text, length) == 0 && !(exact && adapter[length]) &&
            (any_port || strtol(text + length + 1, NULL, 10) == port))
            return !excludes;
    }
    return excludes;
}

static bool read_subnet(const char *text, struct gid_preferences *preferences)
{
    char address[INET6_ADDRSTRLEN], *end = NULL;
    const size_t length = strcspn(text, "/");
    snprintf(address, sizeof address, "%.*s", (int)length, text);
    const long bits = text[length] && text[length + 1] ? strtol(text + length + 1, &end, 10) : -1;
    preferences->ipv4 = !strchr(address, ':');
    memcpy(preferences->subnet, ipv4_prefix, sizeof ipv4_prefix);
    if (bits < 0 || *end || bits > (preferences->ipv4 ? 32 : 128))
        return false;
    preferences->subnet_bits = (int)bits + (preferences->ipv4 ? 96 : 0);
    return inet_pton(preferences->ipv4 ? AF_INET : AF_INET6, address,
                     preferences->subnet + (preferences->ipv4 ? 12 : 0)) == 1;
}

tutti_status gid_read_preferences(struct gid_preferences *preferences)
{
    const char *family = setting_text(SETTING_IB_ADDR_FAMILY), *range = setting_text(SETTING_IB_ADDR_RANGE);
    *preferences = (struct gid_preferences){.version = (int)setting_integer(SETTING_IB_ROCE_VERSION),
                                            .ipv4 = !family || strcmp(family, "AF_INET6") != 0};
    if (family && preferences->ipv4 && strcmp(family, "AF_INET") != 0)
        setting_complain(SETTING_IB_ADDR_FAMILY);
    if (range && !read_subnet(range, preferences))
        return fail(TUTTI_ERROR_USAGE, "NCCL_IB_ADDR_RANGE=%.100s: it must be a subnet, such as 10.1.0.0/16", range);
    return TUTTI_OK;
}

int gid_score(const struct gid_preferences *preferences, const uint8_t gid[16], int version)
{
    static const uint8_t zeros[16];
    const bool link_local = gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
    if (memcmp(gid, zeros, 16) == 0 || (link_local && memcmp(gid + 8, zeros, 8) == 0))
        return 0;
    for (int bit = 0; bit < preferences->subnet_bits; bit++)
        if ((gid[bit / 8] ^ preferences->subnet[bit / 8]) & 0x80 >> bit % 8)
            return 0;
    const bool ipv4 = memcmp(gid, ipv4_prefix, sizeof ipv4_prefix) == 0;
    return 1 + 4 * !link_local + 2 * (ipv4 == preferences->ipv4) + (version == preferences->version);
}
