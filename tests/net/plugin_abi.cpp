/* Compiles only if net/plugin/abi.h and select/tuner_abi.h agree with NCCL's own headers. */
#include <nccl_net.h>
#include <nccl_tuner.h>

#include <cstddef>
#include <type_traits>

#include "net/plugin/abi.h"
#include "select/tuner_abi.h"

/* Whether two types are passed alike. Enums are ints, and structs behind pointers are compared further down. */
template <class Ours, class Theirs>
struct alike
    : std::bool_constant<sizeof(Ours) == sizeof(Theirs) && std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
                         std::is_floating_point_v<Ours> == std::is_floating_point_v<Theirs>> {
};

template <class Ours, class Theirs>
constexpr bool pointees_are_alike()
{
    if constexpr (std::is_scalar_v<Ours> && std::is_scalar_v<Theirs>)
        return alike<Ours, Theirs>::value;
    else
        return std::is_scalar_v<Ours> == std::is_scalar_v<Theirs> &&
               std::is_function_v<Ours> == std::is_function_v<Theirs>;
}

template <class Ours, class Theirs>
struct alike<Ours *, Theirs *> : std::bool_constant<pointees_are_alike<Ours, Theirs>()> {
};

template <class Result, class... Ours, class... Theirs>
struct alike<Result (*)(Ours...), ncclResult_t (*)(Theirs...)>
    : std::conjunction<alike<Result, ncclResult_t>, alike<Ours, Theirs>...> {
};

template <class... Ours, class... Theirs>
struct alike<void (*)(Ours..., ...), void (*)(Theirs..., ...)> : std::conjunction<alike<Ours, Theirs>...> {
};

#define SAME_PLACE(ours, our_member, theirs, their_member) \
    static_assert(offsetof(ours, our_member) == offsetof(theirs, their_member), #theirs "." #their_member)

#define SAME(ours, our_member, theirs, their_member)    \
    SAME_PLACE(ours, our_member, theirs, their_member); \
    static_assert(alike<decltype(ours().our_member), decltype(theirs().their_member)>::value, #theirs "." #their_member)

static_assert(ncclSuccess == 0);
static_assert(alike<abi_logger *, ncclDebugLogger_t>::value && alike<tuner_logger *, ncclDebugLogger_t>::value);
static_assert(alike<abi_profiler *, ncclProfilerCallback_t>::value);

/* ---- Net plugins ---- */

static_assert(ABI_HANDLE_BYTES == NCCL_NET_HANDLE_MAXSIZE && ABI_MAX_REQUESTS == NCCL_NET_MAX_REQUESTS);
static_assert(ABI_HOST == NCCL_PTR_HOST && ABI_GPU == NCCL_PTR_CUDA && ABI_DMA_BUF == NCCL_PTR_DMABUF);
static_assert(NCCL_NET_DEVICE_HOST == 0 && NCCL_NET_TRAFFIC_CLASS_UNDEF == -1);

/* The arguments name the member of each union that serves this version. */
#define NET_CALLS(theirs, init_as, listen_as, connect_as, accept_as, pin_as, transfer_as) \
    static_assert(sizeof(abi_plugin) >= sizeof(theirs));                                  \
    SAME(abi_plugin, name, theirs, name);                                                 \
    SAME(abi_plugin, init.init_as, theirs, init);                                         \
    SAME(abi_plugin, devices, theirs, devices);                                           \
    SAME(abi_plugin, properties, theirs, getProperties);                                  \
    SAME(abi_plugin, listen.listen_as, theirs, listen);                                   \
    SAME(abi_plugin, connect.connect_as, theirs, connect);                                \
    SAME(abi_plugin, accept.accept_as, theirs, accept);                                   \
    SAME(abi_plugin, pin.pin_as, theirs, regMr);                                          \
    SAME(abi_plugin, pin_dma_buf, theirs, regMrDmaBuf);                                   \
    SAME(abi_plugin, unpin, theirs, deregMr);                                             \
    SAME(abi_plugin, send.transfer_as, theirs, isend);                                    \
    SAME(abi_plugin, receive.transfer_as, theirs, irecv);                                 \
    SAME(abi_plugin, flush, theirs, iflush);                                              \
    SAME(abi_plugin, test, theirs, test);                                                 \
    SAME(abi_plugin, close_send, theirs, closeSend);                                      \
    SAME(abi_plugin, close_receive, theirs, closeRecv);                                   \
    SAME(abi_plugin, close_listener, theirs, closeListen)

NET_CALLS(ncclNet_v6_t, v5, v5, v5, v5, v5, v5);
NET_CALLS(ncclNet_v7_t, v5, v5, v7, v7, v5, v5);
NET_CALLS(ncclNet_v8_t, v5, v5, v7, v7, v8, v5);
NET_CALLS(ncclNet_v9_t, v5, v5, v7, v7, v8, v9);
NET_CALLS(ncclNet_v10_t, v10, v5, v10, v7, v8, v10);
NET_CALLS(ncclNet_v11_t, v11, v11, v11, v7, v8, v10);
NET_CALLS(ncclNet_v12_t, v11, v11, v11, v7, v8, v10);
SAME(abi_plugin, finalize, ncclNet_v11_t, finalize);
SAME(abi_plugin, finalize, ncclNet_v12_t, finalize);

#define CONFIG(theirs)                                   \
    static_assert(sizeof(abi_config) == sizeof(theirs)); \
    SAME(abi_config, traffic_class, theirs, trafficClass)

CONFIG(ncclNetCommConfig_v10_t);
CONFIG(ncclNetCommConfig_v11_t);
CONFIG(ncclNetCommConfig_v12_t);

/* The first three are read through the layout of version 8, whatever the version. */
#define PROPERTIES(ours, theirs)                           \
    static_assert(sizeof(ours) >= sizeof(theirs));         \
    SAME(abi_properties_v8, name, theirs, name);           \
    SAME(abi_properties_v8, pci_path, theirs, pciPath);    \
    SAME(abi_properties_v8, memories, theirs, ptrSupport); \
    SAME(ours, guid, theirs, guid);                        \
    SAME(ours, global_pins, theirs, regIsGlobal);          \
    SAME(ours, megabits, theirs, speed);                   \
    SAME(ours, port, theirs, port);                        \
    SAME(ours, latency, theirs, latency);                  \
    SAME(ours, max_comms, theirs, maxComms);               \
    SAME(ours, max_receives, theirs, maxRecvs);            \
    SAME(ours, offload, theirs, netDeviceType)

#define LATER_PROPERTIES(ours, theirs)                        \
    PROPERTIES(ours, theirs);                                 \
    SAME(abi_properties_v9, force_flush, theirs, forceFlush); \
    SAME(ours, max_message_bytes, theirs, maxP2pBytes)

SAME(abi_properties_v8, memories, ncclNetProperties_v6_t, ptrSupport);
SAME(abi_properties_v5, megabits, ncclNetProperties_v6_t, speed);
SAME(abi_properties_v5, megabits, ncclNetProperties_v7_t, speed);
SAME(abi_properties_v5, offload, ncclNetProperties_v7_t, netDeviceType);
static_assert(offsetof(abi_properties_v5, offload) >= offsetof(ncclNetProperties_v6_t, maxRecvs) + sizeof(int));
PROPERTIES(abi_properties_v8, ncclNetProperties_v8_t);
LATER_PROPERTIES(abi_properties_v9, ncclNetProperties_v9_t);
LATER_PROPERTIES(abi_properties_v9, ncclNetProperties_v10_t);
LATER_PROPERTIES(abi_properties_v9, ncclNetProperties_v11_t);
LATER_PROPERTIES(abi_properties_v12, ncclNetProperties_v12_t);
SAME(abi_properties_v12, rail, ncclNetProperties_v12_t, railId);
SAME(abi_properties_v12, plane, ncclNetProperties_v12_t, planeId);

/* ---- Tuner plugins ---- */

static_assert(ROWS == NCCL_NUM_ALGORITHMS && COLUMNS == NCCL_NUM_PROTOCOLS);

/* The tuner's tables are in these orders. */
static_assert(NCCL_ALGO_TREE == 0 && NCCL_ALGO_RING == 1 && NCCL_ALGO_PAT == 6 && NCCL_PROTO_SIMPLE == 2);
static_assert(ncclFuncBroadcast == 0 && ncclFuncReduce == 1 && ncclFuncAllGather == 2 && ncclFuncReduceScatter == 3 &&
              ncclFuncAllReduce == 4);

#define TUNER_CALLS(theirs, init_as, advise_as, their_finalize) \
    SAME(tuner_plugin, name, theirs, name);                     \
    SAME(tuner_plugin, init.init_as, theirs, init);             \
    SAME(tuner_plugin, advise.advise_as, theirs, getCollInfo);  \
    SAME(tuner_plugin, finalize, theirs, their_finalize)

TUNER_CALLS(ncclTuner_v2_t, v2, v2, destroy);
TUNER_CALLS(ncclTuner_v3_t, v2, v3, destroy);
TUNER_CALLS(ncclTuner_v4_t, v2, v4, destroy);
TUNER_CALLS(ncclTuner_v5_t, v5, v4, finalize);
TUNER_CALLS(ncclTuner_v6_t, v5, v4, finalize);

static_assert(sizeof(tuner_constants) == sizeof(ncclTunerConstants_v6_t));
static_assert(sizeof(tuner_domains) == sizeof(ncclNvlDomainInfo_v6_t));
SAME(tuner_domains, count, ncclNvlDomainInfo_v6_t, nNvlDomains);
SAME(tuner_domains, smallest, ncclNvlDomainInfo_v6_t, minRanksPerNvlDomain);
SAME(tuner_domains, largest, ncclNvlDomainInfo_v6_t, maxRanksPerNvlDomain);
