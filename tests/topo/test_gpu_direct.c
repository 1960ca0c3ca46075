/* Whether an adapter may address a GPU's memory, and the warning when only ignorance forbids it. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/capture.h"

#include "init/paths.h"
#include "topo/topo.h"

#define GPU(more) "<pci busid='0000:03:00.0' class='0x030200' " more "/>"
#define ADAPTER(more) "<pci busid='0000:04:00.0' " more "><nic><net name='mlx5_0' speed='400000'/></nic></pci>"
#define SWITCH(devices) "<pci busid='0000:01:00.0'>" devices "</pci>"

static bool has_gpu_direct(const char *devices)
{
    FILE *file = fopen("host.xml", "w");
    CHECK(file);
    fprintf(file, "<system><cpu numaid='0'>%s</cpu></system>", devices);
    fclose(file);
    tutti_topo *topo = NULL;
    CHECK_EQUAL(topo_load((const char *[]){"host.xml"}, 1, &topo), TUTTI_OK);
    unlink("host.xml");
    struct paths paths = {&(struct device){.rdma = true}, .topo = topo, .gpu = topo_find_gpu(topo, 0x3000)};
    const bool direct = paths_nearness(&paths, "mlx5_0", "/sys/devices/pci0000:00/0000:04:00.0").gpu_direct;
    tutti_topo_destroy(topo);
    return direct;
}

static void a_known_distance_and_a_setting_need_no_warning(void)
{
    capture_start(STDERR_FILENO);
    CHECK(has_gpu_direct(SWITCH(GPU("") ADAPTER(""))));
    CHECK(!has_gpu_direct(GPU("") ADAPTER("")));
    setenv("NCCL_NET_GDR_LEVEL", "SYS", 1);
    CHECK(has_gpu_direct(GPU("hidden='1'") ADAPTER("hidden='1'")));
    CHECK_MATCHES(capture_take(STDERR_FILENO), "^$");
}

static void check_one_warning(const char *devices)
{
    capture_start(STDERR_FILENO);
    CHECK(!has_gpu_direct(devices) && !has_gpu_direct(devices));
    CHECK_EQUAL(count_occurrences(capture_take(STDERR_FILENO), "GPUDirect RDMA is off between GPU 0 and mlx5_0"), 1);
}

static void a_hidden_gpu_gets_a_warning(void)
{
    check_one_warning(GPU("hidden='1'") ADAPTER(""));
}

static void an_absent_gpu_gets_a_warning(void)
{
    check_one_warning(ADAPTER(""));
}

static void an_absent_adapter_gets_a_warning(void)
{
    check_one_warning(GPU(""));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ISOLATED_TEST(a_known_distance_and_a_setting_need_no_warning),
        ISOLATED_TEST(a_hidden_gpu_gets_a_warning),
        ISOLATED_TEST(an_absent_gpu_gets_a_warning),
        ISOLATED_TEST(an_absent_adapter_gets_a_warning),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
