#include "sock/secret.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>

#include "base/error.h"

tutti_status secret_create(struct secret *secret)
{
    while (getrandom(secret, sizeof *secret, 0) < 0)
        if (errno != EINTR)
            return fail_system("cannot get random bytes for a communicator's secret");
    return TUTTI_OK;
}

bool secret_equals(struct secret a, struct secret b)
{
    return !((a.words[0] ^ b.words[0]) | (a.words[1] ^ b.words[1]));
}

static uint64_t rotate(uint64_t word, int bits)
{
    return word << bits | word >> (64 - bits);
}

static void sip_rounds(uint64_t v[4], int rounds)
{
    for (int round = 0; round < rounds; round++) {
        v[0] += v[1];
        v[2] += v[3];
        v[1] = rotate(v[1], 13) ^ v[0];
        v[3] = rotate(v[3], 16) ^ v[2];
        v[0] = rotate(v[0], 32) + v[3];
        v[2] += v[1];
        v[1] = rotate(v[1], 17) ^ v[2];
        v[3] = rotate(v[3], 21) ^ v[0];
        v[2] = rotate(v[2], 32);
    }
}

static void absorb(uint64_t v[4], uint64_t word)
{
    v[3] ^= word;
    sip_rounds(v, 2);
    v[0] ^= word;
}

static uint64_t squeeze(uint64_t v[4])
{
    sip_rounds(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}

/* SipHash-2-4. Its 128-bit form starts and ends with other constants, so the two forms are independent functions. */
static struct secret siphash(struct secret secret, const void *data, size_t bytes, bool wide)
{
    uint64_t v[4] = {secret.words[0] ^ 0x736f6d6570736575, secret.words[1] ^ 0x646f72616e646f6d ^ (wide ? 0xee : 0),
                     secret.words[0] ^ 0x6c7967656e657261, secret.words[1] ^ 0x7465646279746573};
    uint64_t word = 0;
    for (size_t i = 0; i < bytes; i++) {
        word |= (uint64_t)((const unsigned char *)data)[i] << i % 8 * 8;
        if (i % 8 == 7) {
            absorb(v, word);
            word = 0;
        }
    }
    absorb(v, word | (uint64_t)bytes << 56);
    v[2] ^= wide ? 0xee : 0xff;
    struct secret result = {{squeeze(v)}};
    if (wide) {
        v[1] ^= 0xdd;
        result.words[1] = squeeze(v);
    }
    return result;
}

uint64_t secret_hash(struct secret secret, const void *data, size_t bytes)
{
    return siphash(secret, data, bytes, false).words[0];
}

struct secret secret_derive(struct secret secret, const void *data, size_t bytes)
{
    return siphash(secret, data, bytes, true);
}

struct secret secret_derive_text(struct secret secret, const char *text)
{
    return secret_derive(secret, text, strlen(text));
}
