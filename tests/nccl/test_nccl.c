/* What NCCL's clients depend on, through libnccl.so.2. An argument picks tests by name, as in '*split*'. */
#include "job.h"

extern const struct test init_tests[], ending_tests[], group_tests[], data_tests[], memory_tests[], stream_tests[],
    sequence_tests[], setting_tests[], call_config_tests[], suspend_tests[], grow_tests[], one_sided_tests[],
    pytorch_tests[];

int main(int argc, char **argv)
{
    const struct test *const lists[] = {
        init_tests,    ending_tests,      group_tests,   data_tests, memory_tests,    stream_tests,  sequence_tests,
        setting_tests, call_config_tests, suspend_tests, grow_tests, one_sided_tests, pytorch_tests, NULL};
    return job_main(lists, argc > 1 ? argv[1] : NULL);
}
