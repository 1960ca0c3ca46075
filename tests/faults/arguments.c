#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "faults/faults.h"

#include <cmocka.h>

bool run_in_full;
uint64_t first_seed;

void read_arguments(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        if (strcmp(argv[i], "--full") == 0)
            run_in_full = true;
        else if (argv[i][0] == '-')
            cmocka_set_skip_filter(argv[i] + 1);
        else
            cmocka_set_test_filter(argv[i]);
    }
    const char *seed = getenv("TEST_SEED");
    first_seed = seed ? strtoull(seed, NULL, 0) : 0;
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}
