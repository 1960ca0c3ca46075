#include "algo/links.h"

#include "abi/layout.h"

static const struct processor_model cpu = {
    .launch = 0.1,
    .block_rate = 8e3,
    .fold_weight = {1.5, 0.5},
    .step_time = {0.1, 0.1},
    .blocks = 1,
    .blocks_alone = 1,
    .block_teams = 1,
    .block_load = 64 * KIB,
    .packet_bytes = CPU_PACKET_BYTES,
    .packet_payload = CPU_PACKET_PAYLOAD,
    .share_grain = CPU_PACKET_PAYLOAD,
    .piece_grain = 256,
    .small_slot = 32 * KIB,
    .packet_half = 512 * KIB,
    .staging_half = 1 * MIB,
    .lane_budget = 16 * MIB,
    .remote_half = 4 * MIB,
    .remote_packet_rate = 8e3,
};

static const struct processor_model gpu = {
    .launch = 1.1,
    .block_rate = 47e3,
    .fold_weight = {7, 0.5},
    .step_time = {0.45, 0.15},
    .blocks = 16,
    .blocks_alone = MAX_BLOCKS,
    .blocks_across = 24,
    .block_teams = MAX_BLOCK_TEAMS,
    .block_threads = 128,
    .block_load = 4 * KIB,
    .packet_bytes = GPU_PACKET_BYTES,
    .packet_payload = GPU_PACKET_PAYLOAD,
    .share_grain = 128,
    .piece_grain = 512,
    .small_slot = 64 * KIB,
    .packet_half = 8 * MIB,
    .staging_half = 16 * MIB,
    .lane_budget = 36 * MIB,
    .remote_half = 16 * MIB,
    .remote_packet_rate = 1.4e3,
};

/* The first two and the last are fitted to measurements. NVLink's are published figures for an H100: 370 GB/s in a
 * ring, and a window that covers 5 us at that rate for each of a slot's copies. xGMI's and PCIe's are assumed, for an
 * MI300X and for 16 lanes of version 4. */
const struct link_model link_models[] = {
    [LINK_HOST_MEMORY] = {"host memory", &cpu, 0.8, 1.0, {0.4, 0.4}, .window = 512 * KIB},
    [LINK_SHARED_GPU] = {"a shared GPU",
                         &gpu,
                         1.1,
                         4.7,
                         {0.2, 0.4},
                         .fabric_rate = {1.3e6, 2.0e6},
                         .window = 16 * MIB,
                         .cache = 32 * MIB},
    [LINK_NVLINK] = {"NVLink", &gpu, 1.5, 4.0, .port_rate = 370e3, .window = 16 * MIB},
    [LINK_XGMI] = {"xGMI", &gpu, 2.0, 5.0, .port_rate = 315e3, .window = 16 * MIB, .blocks = MAX_BLOCKS},
    [LINK_PCIE] = {"PCIe", &gpu, 2.5, 6.0, .port_rate = 24e3, .window = 16 * MIB},
    [LINK_PINNED] = {"pinned host memory", &gpu, 3.5, 11.0, .port_rate = 24e3, .fabric_rate = {5e3}, .window = 16 * MIB,
                     .staged_load = 192 * KIB},
};

/* RDMA's are assumed, for one 400 Gb/s adapter for each rank. TCP's are fitted to loopback beside an H100. */
const struct network_model network_models[] = {
    [NETWORK_RDMA] = {8.0, 0.3, 48e3, 0, 8 * KIB, 20 * KIB, true},
    [NETWORK_TCP] = {18.0, 4.0, 3e3, 3e3, 64 * KIB, 256 * KIB, false},
};

const char *link_name(enum link_kind link)
{
    return link_models[link].name;
}
