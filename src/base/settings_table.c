#include "base/settings_table.h"

#include <stdio.h>

const struct setting_row setting_rows[SETTING_COUNT] = {
    [SETTING_DEVICE] =
        {
            .name = "TUTTI_DEVICE",
            .accepted = "cpu, cuda or hip",
            .help = "The default back end. Unset, it is a GPU if there is one.",
        },
    [SETTING_TIMEOUT] =
        {
            .name = "TUTTI_TIMEOUT",
            .kind = KIND_NUMBER,
            .fallback = "1800",
            .min = 0.001,
            .max = 1e9,
            .help = "Seconds to wait for a late rank, at init too, before the call fails. A warning comes after 60 s. "
                    "Unless it is set, the drop-in's calls wait on for a rank that is running.",
        },
    [SETTING_REPRODUCIBLE] =
        {
            .name = "TUTTI_REPRODUCIBLE",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help =
                "1 makes every reduction depend only on the values and on where the ranks lie, whatever else is set or "
                "forced. In the mesh it always does.",
        },
    [SETTING_JOB] =
        {
            .name = "TUTTI_JOB",
            .accepted = "any text",
            .help =
                "Keeps a launched job apart from others. With 16 characters or more it is also the job's secret, in "
                "place of `~/.tutti_key`. `tutti run` sets a random one.",
        },
    [SETTING_ALGO] =
        {
            .name = "NCCL_ALGO",
            .accepted = "a list of choices",
            .help =
                "The algorithms that may be used: `mesh`, `ring`, `tree`, `bruck` (or `PAT`), `pairwise`, `rail-ring`, "
                "`rail-tree`, `rail-doubling`, or any built-in name that `tutti explain` lists. `allreduce:tree` means "
                "`TUTTI_REPRODUCIBLE=1`, "
                "and leaves the mesh in use. `MSCCL` stands for the loaded plans. `NVLS` needs `NCCL_NVLS_ENABLE=1`. "
                "CollNet, CollNetDirect, CollNetChain and NVLSTree stand for none.",
        },
    [SETTING_PROTO] =
        {
            .name = "NCCL_PROTO",
            .accepted = "a list of choices",
            .help = "The protocols that may be used: `LL` and `LL128` mean packets, and `Simple` means staging.",
        },
    [SETTING_TUNER_PLUGIN] =
        {
            .name = "NCCL_TUNER_PLUGIN",
            .accepted = "a path, the X of libnccl-tuner-X.so, or none",
            .help = "An NCCL tuner plugin, of version 2 to 6, which may override the choice of algorithm, protocol and "
                    "blocks.",
        },
    [SETTING_TUNING_FILE] =
        {
            .name = "TUTTI_TUNING_FILE",
            .accepted = "a path",
            .help = "A table that `tutti tune` wrote. One from other hardware is ignored, with a warning.",
        },
    [SETTING_MSCCL_FILES] =
        {
            .name = "MSCCL_XML_FILES",
            .accepted = "paths, with colons between them",
            .help = "Plans to load, in any of the three formats. The first that fits a call runs it. A faulty one "
                    "fails the init.",
        },
    [SETTING_MSCCL_DIR] =
        {
            .name = "MSCCL_ALGO_DIR",
            .accepted = "a path",
            .help = "A folder whose `.xml` and `.json` files are loaded likewise, after those and in the order of "
                    "their names.",
        },
    [SETTING_MSCCL_ENABLE] =
        {
            .name = "RCCL_MSCCL_ENABLE",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .max = 1,
            .help = "0 loads none of those plans.",
        },
    [SETTING_MSCCL_FORCE] =
        {
            .name = "RCCL_MSCCL_FORCE_ENABLE",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help =
                "Loaded plans apply on every machine. 1 makes them apply even where `NCCL_ALGO` narrows the choice.",
        },
    [SETTING_MSCCLPP_ENABLE] =
        {
            .name = "RCCL_MSCCLPP_ENABLE",
            .alias = "RCCL_ENABLE_MSCCLPP",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .max = 1,
            .help = "0 leaves the mesh only the calls that no plan can serve.",
        },
    [SETTING_MSCCLPP_THRESHOLD] =
        {
            .name = "RCCL_MSCCLPP_THRESHOLD",
            .kind = KIND_INTEGER,
            .fallback = "-1",
            .max = 1e18,
            .help = "The same for calls whose larger buffer has more than this many bytes.",
        },
    [SETTING_MIN_CTAS] =
        {
            .name = "NCCL_MIN_CTAS",
            .alias = "NCCL_MIN_NCHANNELS",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 65536,
            .help = "GPU blocks or CPU threads that a call should use at least; 0 for no bound.",
        },
    [SETTING_MAX_CTAS] =
        {
            .name = "NCCL_MAX_CTAS",
            .alias = "NCCL_MAX_NCHANNELS",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 65536,
            .help = "GPU blocks or CPU threads that a call may use at most; 0 for no bound.",
        },
    [SETTING_COMM_BLOCKING] =
        {
            .name = "NCCL_COMM_BLOCKING",
            .kind = KIND_INTEGER,
            .fallback = "-1",
            .max = 1,
            .help = "0 makes communicators non-blocking and 1 makes them blocking, whatever the program asks for.",
        },
    [SETTING_GRAPH_MIXING] =
        {
            .name = "NCCL_GRAPH_MIXING_SUPPORT",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .max = 1,
            .help = "0 promises that a communicator's graphs never run beside each other or beside its other calls, so "
                    "that Tutti need not order them.",
        },
    [SETTING_LOCAL_REGISTER] =
        {
            .name = "NCCL_LOCAL_REGISTER",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .max = 1,
            .help = "0 makes registering a buffer do nothing: calls on it are staged.",
        },
    [SETTING_HOSTID] =
        {
            .name = "NCCL_HOSTID",
            .accepted = "any text",
            .help = "Ranks with different values count as being on different hosts, so one machine can play several.",
        },
    [SETTING_SOCKET_IFNAME] =
        {
            .name = "NCCL_SOCKET_IFNAME",
            .accepted = "prefixes with commas between them, after `^` to exclude and `=` for whole names",
            .help = "The interfaces whose addresses other hosts are given. Unset: `ib*`, then the others but for the "
                    "loopback and containers' bridges.",
        },
    [SETTING_SOCKET_FAMILY] =
        {
            .name = "NCCL_SOCKET_FAMILY",
            .accepted = "AF_INET or AF_INET6",
            .help = "Uses only IPv4, or only IPv6.",
        },
    [SETTING_PORT_RANGE] =
        {
            .name = "TUTTI_PORT_RANGE",
            .accepted = "a range such as 40000-40999",
            .help = "The TCP ports to listen on, for firewalls. Unset, the kernel picks them.",
        },
    [SETTING_COMM_ID] =
        {
            .name = "NCCL_COMM_ID",
            .accepted = "host:port, or [IPv6 address]:port",
            .help = "Where rank 0 listens for the others, so that no id need be copied.",
        },
    [SETTING_P2P_DISABLE] =
        {
            .name = "NCCL_P2P_DISABLE",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help = "1 keeps ranks from addressing each other's GPU memory, even on one GPU: data goes through pinned "
                    "host memory.",
        },
    [SETTING_P2P_LEVEL] =
        {
            .name = "NCCL_P2P_LEVEL",
            .fallback = "SYS",
            .accepted = "LOC, NVL, PIX, PXB, PHB, SYS, or 0 to 5",
            .help = "A host's GPUs go through host memory if any two are farther apart than this.",
        },
    [SETTING_SHM_DISABLE] =
        {
            .name = "NCCL_SHM_DISABLE",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help = "1 keeps ranks from sharing host memory: those that would use it use the network.",
        },
    [SETTING_MNNVL_ENABLE] =
        {
            .name = "NCCL_MNNVL_ENABLE",
            .kind = KIND_INTEGER,
            .fallback = "2",
            .max = 2,
            .help = "0 keeps the hosts of a multi-node NVLink clique apart. 1 tries fabric handles even within one "
                    "host or without a clique, and 2 where a clique spans hosts.",
        },
    [SETTING_NVLS_ENABLE] =
        {
            .name = "NCCL_NVLS_ENABLE",
            .kind = KIND_INTEGER,
            .fallback = "2",
            .max = 2,
            .help =
                "1 sums and multicasts in NVSwitch, and allows switch channels; where that cannot be had, a warning "
                "says why. 0 and 2 leave the switch alone. See [nvls.md](nvls.md).",
        },
    [SETTING_CLIQUE_ID] =
        {
            .name = "NCCL_MNNVL_CLIQUE_ID",
            .kind = KIND_INTEGER,
            .fallback = "-1",
            .max = 4294967295,
            .help = "Stands in for the clique id of the process's GPUs, to split or to join the cliques of a cluster.",
        },
    [SETTING_GDR_LEVEL] =
        {
            .name = "NCCL_NET_GDR_LEVEL",
            .fallback = "PXB",
            .accepted = "LOC, NVL, PIX, PXB, PHB, SYS, or 0 to 5",
            .help = "An adapter addresses a GPU's memory only if they are no farther apart than this. Unset, it is PHB "
                    "for a GPU on C2C, as beside Grace.",
        },
    [SETTING_IGNORE_AFFINITY] =
        {
            .name = "NCCL_IGNORE_CPU_AFFINITY",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help = "Tutti's threads run on the cores near their GPU that the process may use. 1 allows all that are "
                    "near it.",
        },
    [SETTING_TOPO_FILE] =
        {
            .name = "NCCL_TOPO_FILE",
            .accepted = "a path",
            .help = "Topology XML of this host, which is read before the rest is discovered.",
        },
    [SETTING_TOPO_DUMP_FILE] =
        {
            .name = "NCCL_TOPO_DUMP_FILE",
            .accepted = "a path",
            .help = "Where `tutti topo`, and one rank at init, write the topology as XML.",
        },
    [SETTING_TOPO_DUMP_RANK] =
        {
            .name = "NCCL_TOPO_DUMP_FILE_RANK",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1e9,
            .help = "The rank that writes it.",
        },
    [SETTING_NET] =
        {
            .name = "NCCL_NET",
            .accepted = "IB, Socket, or a plugin's name",
            .help = "The network between hosts. Unset, it is the first with an adapter: a plugin, verbs, TCP.",
        },
    [SETTING_NET_PLUGIN] =
        {
            .name = "NCCL_NET_PLUGIN",
            .accepted = "a list of paths or of the X of libnccl-net-X.so, or none",
            .help =
                "NCCL net plugins to try, of version 8 to 12. Unset, they are `libnccl-net.so` and `librccl-net.so`.",
        },
    [SETTING_NET_FORCE_FLUSH] =
        {
            .name = "NCCL_NET_FORCE_FLUSH",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help = "1 flushes what an adapter wrote to a GPU even where the GPU says that it need not.",
        },
    [SETTING_DMABUF_ENABLE] =
        {
            .name = "NCCL_DMABUF_ENABLE",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .max = 1,
            .help = "0 leaves GPUDirect only the peer-memory module.",
        },
    [SETTING_SOCKET_THREADS] =
        {
            .name = "NCCL_SOCKET_NTHREADS",
            .kind = KIND_INTEGER,
            .fallback = "-1",
            .max = 16,
            .help = "Threads that send large messages over TCP, and as many that receive. Unset, it is up to 4, by the "
                    "cores that each rank has.",
        },
    [SETTING_SOCKETS_PER_THREAD] =
        {
            .name = "NCCL_NSOCKS_PERTHREAD",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .min = 1,
            .max = 16,
            .help = "Connections to a peer for each of those threads, up to 16 in all.",
        },
    [SETTING_IB_DISABLE] =
        {
            .name = "NCCL_IB_DISABLE",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 1,
            .help = "1 leaves verbs out.",
        },
    [SETTING_IB_HCA] =
        {
            .name = "NCCL_IB_HCA",
            .accepted = "a list such as mlx5_0:1,mlx5_1, after ^ to exclude it, and = for whole names",
            .help = "The adapters and ports that verbs may use.",
        },
    [SETTING_IB_GID_INDEX] =
        {
            .name = "NCCL_IB_GID_INDEX",
            .kind = KIND_INTEGER,
            .fallback = "-1",
            .min = -1,
            .max = 255,
            .help = "The entry of a port's GID table to use. With -1, the next three settings choose it on RoCE.",
        },
    [SETTING_IB_ROCE_VERSION] =
        {
            .name = "NCCL_IB_ROCE_VERSION_NUM",
            .kind = KIND_INTEGER,
            .fallback = "2",
            .min = 1,
            .max = 2,
            .help = "The version of RoCE to prefer.",
        },
    [SETTING_IB_ADDR_FAMILY] =
        {
            .name = "NCCL_IB_ADDR_FAMILY",
            .accepted = "AF_INET or AF_INET6",
            .help = "The kind of GID to prefer. Unset, it is AF_INET.",
        },
    [SETTING_IB_ADDR_RANGE] =
        {
            .name = "NCCL_IB_ADDR_RANGE",
            .accepted = "a subnet, such as 10.1.0.0/16",
            .help = "The subnet that the GID must be in.",
        },
    [SETTING_IB_TIMEOUT] =
        {
            .name = "NCCL_IB_TIMEOUT",
            .kind = KIND_INTEGER,
            .fallback = "20",
            .max = 31,
            .help = "An adapter sends again after 4.096 us times 2 to this power; with 0, never.",
        },
    [SETTING_IB_RETRY_COUNT] =
        {
            .name = "NCCL_IB_RETRY_CNT",
            .kind = KIND_INTEGER,
            .fallback = "7",
            .max = 7,
            .help = "How often it does so before the link fails.",
        },
    [SETTING_IB_PKEY] =
        {
            .name = "NCCL_IB_PKEY",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 65535,
            .help = "The index of the partition key.",
        },
    [SETTING_IB_SERVICE_LEVEL] =
        {
            .name = "NCCL_IB_SL",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 15,
            .help = "The service level.",
        },
    [SETTING_IB_TRAFFIC_CLASS] =
        {
            .name = "NCCL_IB_TC",
            .kind = KIND_INTEGER,
            .fallback = "0",
            .max = 255,
            .help = "The traffic class.",
        },
    [SETTING_IB_QUEUE_PAIRS] =
        {
            .name = "NCCL_IB_QPS_PER_CONNECTION",
            .kind = KIND_INTEGER,
            .fallback = "1",
            .min = 1,
            .max = 128,
            .help = "Queue pairs to a peer on each adapter, up to 16 in all. Large messages are spread over them.",
        },
    [SETTING_IB_RELAXED_ORDERING] =
        {
            .name = "NCCL_IB_PCI_RELAXED_ORDERING",
            .kind = KIND_INTEGER,
            .fallback = "2",
            .max = 2,
            .help = "0 keeps an adapter's writes in PCIe's strict order.",
        },
    [SETTING_DEBUG] =
        {
            .name = "NCCL_DEBUG",
            .fallback = "NONE",
            .accepted = "NONE, VERSION, WARN, INFO, ABORT or TRACE",
            .help = "How much is logged. ABORT and TRACE give the same as INFO.",
        },
    [SETTING_DEBUG_SUBSYS] =
        {
            .name = "NCCL_DEBUG_SUBSYS",
            .fallback = "INIT,BOOTSTRAP,ENV",
            .accepted =
                "a list of INIT, COLL, P2P, SHM, NET, GRAPH, TUNING, ENV, ALLOC, ALLOC_HOST, CALL, PROXY, NVLS, "
                "BOOTSTRAP, REG, PROFILE, RAS, DESTROY or ALL",
            .help = "Which INFO lines are written.",
        },
    [SETTING_DEBUG_FILE] =
        {
            .name = "NCCL_DEBUG_FILE",
            .accepted = "a path",
            .help =
                "The log goes here in place of stdout, from WARN up. `%h` is the host and `%p` the process. The file "
                "is emptied first.",
        },
    [SETTING_STAMP_FORMAT] =
        {
            .name = "NCCL_DEBUG_TIMESTAMP_FORMAT",
            .fallback = "[%F_%T]_",
            .accepted = "a format of strftime",
            .help = "The time before a line. `%1f` to `%9f` give digits of the second's fraction, and `_` is a space.",
        },
    [SETTING_STAMP_LEVELS] =
        {
            .name = "NCCL_DEBUG_TIMESTAMP_LEVELS",
            .fallback = "WARN",
            .accepted = "a list of NONE, VERSION, WARN, INFO, ABORT, TRACE or ALL",
            .help = "Which lines begin with the time.",
        },
    [SETTING_TRACE] =
        {
            .name = "TUTTI_TRACE",
            .alias = "NPKIT_DUMP_DIR",
            .accepted = "a path",
            .help = "A folder for a trace of the calls, the kernels' steps and the proxy, which `tutti trace` reads.",
        },
    [SETTING_TRACE_EVENTS] =
        {
            .name = "TUTTI_TRACE_EVENTS",
            .kind = KIND_INTEGER,
            .fallback = "16384",
            .min = 16,
            .max = 1 << 24,
            .help = "How many of its latest records each track of a trace keeps, rounded up to a power of two.",
        },
    [SETTING_CONF_FILE] =
        {
            .name = "NCCL_CONF_FILE",
            .accepted = "a path",
            .help = "A conf file to read in place of those in the home folder. It counts only in the environment.",
        },
};

const struct idle_settings idle_settings[] = {
    {"NCCL_SOCKET_RETRY_* NCCL_OOB_NET_* NCCL_IB_* NCCL_NET_* "
     "NCCL_CROSS_NIC "
     "NCCL_PXN_* NCCL_COLLNET_* NCCL_P2P_NET_* NCCL_GDRCOPY_* NCCL_MNNVL_* RCCL_P2P_NET_DISABLE",
     "Those that the table above lacks tune parts of NCCL's transports that Tutti's do not have."},
    {"NCCL_GRAPH_FILE NCCL_GRAPH_DUMP_FILE NCCL_P2P_* NCCL_SHM_* NCCL_NVB_DISABLE "
     "NCCL_IGNORE_*",
     "They steer NCCL's search and transports. Tutti tries each path at init."},
    {"NCCL_NVLS_*", "But for `NCCL_NVLS_ENABLE`: Tutti sizes the work in the switch by itself."},
    {"NCCL_NTHREADS NCCL_BUFFSIZE NCCL_LL_BUFFSIZE NCCL_LL128_* NCCL_CGA_CLUSTER_SIZE NCCL_CTA_POLICY "
     "NCCL_THREAD_THRESHOLDS NCCL_WORK_FIFO_BYTES RCCL_LL128_FORCE_ENABLE",
     "They size NCCL's kernels and buffers. Tutti's follow from its cost model and its memory budget."},
    {"NCCL_CUMEM_* NCCL_RUNTIME_CONNECT NCCL_LAUNCH_* NCCL_GRAPH_REGISTER NCCL_WIN_ENABLE NCCL_COMM_SPLIT_* "
     "NCCL_COMM_SHRINK_* NCCL_CHECK_POINTERS NCCL_SET_STACK_SIZE NCCL_SET_THREAD_NAME NCCL_WARN_ENABLE_DEBUG_INFO",
     "They choose between ways of working that Tutti has only one of."},
    {"NCCL_PROFILER_PLUGIN NCCL_ENV_PLUGIN NCCL_RAS_*", "Tutti has none of these parts."},
    {"RCCL_MSCCL_* RCCL_MSCCLPP_*", "Those that the table above lacks tune executors that Tutti does not use."},
    {"NCCL_ASYNC_ERROR_HANDLING NCCL_BLOCKING_WAIT", "They belong to PyTorch."},
    {NULL, NULL},
};

void setting_describe(const struct setting_row *row, char *text, size_t bytes)
{
    if (row->kind == KIND_TEXT)
        snprintf(text, bytes, "%s", row->accepted);
    else if (row->kind == KIND_INTEGER && row->max == row->min + 1)
        snprintf(text, bytes, "%.0f or %.0f", row->min, row->max);
    else
        snprintf(text, bytes, "%s from %.10g to %.10g", row->kind == KIND_INTEGER ? "an integer" : "a number", row->min,
                 row->max);
}
