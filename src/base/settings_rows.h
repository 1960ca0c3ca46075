/* The one table of settings, from which enum setting, the parsers, the messages and docs/settings.md are derived. Its
 * includer defines SETTING(constant, name, values, help, other fields of struct setting_row...).
 *
 * `values` is TEXT(what is accepted), or INTEGER or NUMBER(default, least, most). A default outside its range stands
 * for "unset". */
SETTING(SETTING_DEVICE, "TUTTI_DEVICE", TEXT("cpu, cuda or hip"),
        "The default back end. Unset, it is a GPU if there is one.")
SETTING(SETTING_TIMEOUT, "TUTTI_TIMEOUT", NUMBER("1800", 0.001, 1e9),
        "Seconds to wait for a late rank, at init too, before the call fails. A warning comes after 60 s. Unless it is "
        "set, the drop-in's calls wait on for a rank that is running.")
SETTING(SETTING_REPRODUCIBLE, "TUTTI_REPRODUCIBLE", INTEGER("0", 0, 1),
        "1 passes over every algorithm that would add in an order of its own, even one that is forced or loaded. "
        "Without it, those run only when asked for.")
SETTING(SETTING_ALGO, "NCCL_ALGO", TEXT("a list of choices"),
        "The algorithms that may be used: `mesh`, `ring`, `tree`, `bruck` (or `PAT`), `pairwise`, `rail-ring`, "
        "`rail-tree`, `rail-doubling`, `rail-halving`, `rail-pairwise`, or any built-in name that `tutti explain` "
        "lists. `allreduce:tree` means "
        "`TUTTI_REPRODUCIBLE=1`, and leaves the mesh in use. `MSCCL` stands for the loaded plans. `NVLS` needs "
        "`NCCL_NVLS_ENABLE=1`. CollNet, CollNetDirect, CollNetChain and NVLSTree stand for none.")
SETTING(SETTING_PROTO, "NCCL_PROTO", TEXT("a list of choices"),
        "The protocols that may be used: `LL` and `LL128` mean packets, and `Simple` means staging.")
SETTING(SETTING_CROSS_NIC, "NCCL_CROSS_NIC", INTEGER("2", 0, 2),
        "0 prefers the algorithms that keep to their rails between hosts, and 1 the fastest. 2 is 0, but over TCP 1.")
SETTING(SETTING_TUNER_PLUGIN, "NCCL_TUNER_PLUGIN", TEXT("a path, the X of libnccl-tuner-X.so, or none"),
        "An NCCL tuner plugin, of version 2 to 6, which may override the choice of algorithm, protocol and blocks.")
SETTING(SETTING_TUNING_FILE, "TUTTI_TUNING_FILE", TEXT("a path"),
        "A table that `tutti tune` wrote. One from other hardware is ignored, with a warning.")
SETTING(SETTING_MSCCL_FILES, "MSCCL_XML_FILES", TEXT("paths, with colons between them"),
        "Plans to load, in any of the three formats. The first that fits a call runs it. A faulty one fails the init.")
SETTING(SETTING_MSCCL_DIR, "MSCCL_ALGO_DIR", TEXT("a path"),
        "A folder whose `.xml` and `.json` files are loaded likewise, after those and in the order of their names.")
SETTING(SETTING_MSCCL_ENABLE, "RCCL_MSCCL_ENABLE", INTEGER("1", 0, 1), "0 loads none of those plans.")
SETTING(SETTING_MSCCL_FORCE, "RCCL_MSCCL_FORCE_ENABLE", INTEGER("0", 0, 1),
        "Loaded plans apply on every machine. 1 makes them apply even where `NCCL_ALGO` narrows the choice.")
SETTING(SETTING_MSCCLPP_ENABLE, "RCCL_MSCCLPP_ENABLE", INTEGER("1", 0, 1),
        "0 leaves the mesh only the calls that no plan can serve.", .alias = "RCCL_ENABLE_MSCCLPP")
SETTING(SETTING_MSCCLPP_THRESHOLD, "RCCL_MSCCLPP_THRESHOLD", INTEGER("-1", 0, 1e18),
        "The same for calls whose larger buffer has more than this many bytes.")
SETTING(SETTING_MIN_CTAS, "NCCL_MIN_CTAS", INTEGER("0", 0, 65536),
        "GPU blocks or CPU threads that a call should use at least; 0 for no bound.", .alias = "NCCL_MIN_NCHANNELS")
SETTING(SETTING_MAX_CTAS, "NCCL_MAX_CTAS", INTEGER("0", 0, 65536),
        "GPU blocks or CPU threads that a call may use at most; 0 for no bound.", .alias = "NCCL_MAX_NCHANNELS")
SETTING(SETTING_COMM_BLOCKING, "NCCL_COMM_BLOCKING", INTEGER("-1", 0, 1),
        "0 makes communicators non-blocking and 1 makes them blocking, whatever the program asks for.")
SETTING(SETTING_GRAPH_MIXING, "NCCL_GRAPH_MIXING_SUPPORT", INTEGER("1", 0, 1),
        "0 promises that a communicator's graphs never run beside each other or beside its other calls, so that Tutti "
        "need not order them.")
SETTING(SETTING_LOCAL_REGISTER, "NCCL_LOCAL_REGISTER", INTEGER("1", 0, 1),
        "0 makes registering a buffer do nothing: calls on it are staged.")
SETTING(SETTING_HOSTID, "NCCL_HOSTID", TEXT("any text"),
        "Ranks with different values count as being on different hosts, so one machine can play several.")
SETTING(SETTING_P2P_DISABLE, "NCCL_P2P_DISABLE", INTEGER("0", 0, 1),
        "1 keeps ranks from addressing each other's GPU memory, even on one GPU: data goes through pinned host memory.")
SETTING(SETTING_P2P_LEVEL, "NCCL_P2P_LEVEL", TEXT("LOC, NVL, PIX, PXB, PHB, SYS, or 0 to 5"),
        "A host's GPUs go through host memory if any two are farther apart than this.", .fallback = "SYS")
SETTING(SETTING_SHM_DISABLE, "NCCL_SHM_DISABLE", INTEGER("0", 0, 1),
        "1 keeps ranks from sharing host memory: those that would use it use the network.")
SETTING(SETTING_MNNVL_ENABLE, "NCCL_MNNVL_ENABLE", INTEGER("2", 0, 2),
        "0 keeps the hosts of a multi-node NVLink clique apart. 1 tries fabric handles even within one host or without "
        "a clique, and 2 where a clique spans hosts.")
SETTING(SETTING_NVLS_ENABLE, "NCCL_NVLS_ENABLE", INTEGER("2", 0, 2),
        "1 sums and multicasts in NVSwitch, and allows switch channels; where that cannot be had, a warning says why. "
        "0 and 2 leave the switch alone. See [nvls.md](nvls.md).")
SETTING(SETTING_CLIQUE_ID, "NCCL_MNNVL_CLIQUE_ID", INTEGER("-1", 0, 4294967295),
        "Stands in for the clique id of the process's GPUs, to split or to join the cliques of a cluster.")
SETTING(SETTING_GDR_LEVEL, "NCCL_NET_GDR_LEVEL", TEXT("LOC, NVL, PIX, PXB, PHB, SYS, or 0 to 5"),
        "An adapter addresses a GPU's memory only if they are no farther apart than this. Unset, it is PHB for a GPU "
        "on C2C, as beside Grace.",
        .fallback = "PXB")
SETTING(SETTING_IGNORE_AFFINITY, "NCCL_IGNORE_CPU_AFFINITY", INTEGER("0", 0, 1),
        "Tutti's threads run on the cores near their GPU that the process may use. 1 allows all that are near it.")
SETTING(SETTING_SOCKET_IFNAME, "NCCL_SOCKET_IFNAME",
        TEXT("prefixes with commas between them, after `^` to exclude and `=` for whole names"),
        "The interfaces whose addresses other hosts are given. Unset: `ib*`, then the others but for the loopback and "
        "containers' bridges.")
SETTING(SETTING_SOCKET_FAMILY, "NCCL_SOCKET_FAMILY", TEXT("AF_INET or AF_INET6"), "Uses only IPv4, or only IPv6.")
SETTING(SETTING_PORT_RANGE, "TUTTI_PORT_RANGE", TEXT("a range such as 40000-40999"),
        "The TCP ports to listen on, for firewalls. Unset, the kernel picks them.")
SETTING(SETTING_COMM_ID, "NCCL_COMM_ID", TEXT("host:port, or [IPv6 address]:port"),
        "Where rank 0 listens for the others, so that no id need be copied.")
SETTING(SETTING_TOPO_FILE, "NCCL_TOPO_FILE", TEXT("a path"),
        "Topology XML of this host, which is read before the rest is discovered.")
SETTING(SETTING_TOPO_DUMP_FILE, "NCCL_TOPO_DUMP_FILE", TEXT("a path"),
        "Where `tutti topo`, and one rank at init, write the topology as XML.")
SETTING(SETTING_TOPO_DUMP_RANK, "NCCL_TOPO_DUMP_FILE_RANK", INTEGER("0", 0, 1e9), "The rank that writes it.")
SETTING(SETTING_NET, "NCCL_NET", TEXT("IB, Socket, or a plugin's name"),
        "The network between hosts. Unset, it is the first with an adapter: a plugin, verbs, TCP.")
SETTING(SETTING_NET_PLUGIN, "NCCL_NET_PLUGIN", TEXT("a list of paths or of the X of libnccl-net-X.so, or none"),
        "NCCL net plugins to try, of version 8 to 12. Unset, they are `libnccl-net.so` and `librccl-net.so`.")
SETTING(SETTING_NET_FORCE_FLUSH, "NCCL_NET_FORCE_FLUSH", INTEGER("0", 0, 1),
        "1 flushes what an adapter wrote to a GPU even where the GPU says that it need not.")
SETTING(SETTING_DMABUF_ENABLE, "NCCL_DMABUF_ENABLE", INTEGER("1", 0, 1),
        "0 leaves GPUDirect only the peer-memory module.")
SETTING(SETTING_SOCKET_THREADS, "NCCL_SOCKET_NTHREADS", INTEGER("-1", 0, 16),
        "Threads that send large messages over TCP, and as many that receive. Unset, it is up to 4, by the cores that "
        "each rank has.")
SETTING(SETTING_SOCKETS_PER_THREAD, "NCCL_NSOCKS_PERTHREAD", INTEGER("1", 1, 16),
        "Connections to a peer for each of those threads, up to 16 in all.")
SETTING(SETTING_IB_DISABLE, "NCCL_IB_DISABLE", INTEGER("0", 0, 1), "1 leaves verbs out.")
SETTING(SETTING_IB_HCA, "NCCL_IB_HCA",
        TEXT("a list such as mlx5_0:1,mlx5_1, after ^ to exclude it, and = for whole names"),
        "The adapters and ports that verbs may use.")
SETTING(SETTING_IB_GID_INDEX, "NCCL_IB_GID_INDEX", INTEGER("-1", -1, 255),
        "The entry of a port's GID table to use. With -1, the next three settings choose it on RoCE.")
SETTING(SETTING_IB_ROCE_VERSION, "NCCL_IB_ROCE_VERSION_NUM", INTEGER("2", 1, 2), "The version of RoCE to prefer.")
SETTING(SETTING_IB_ADDR_FAMILY, "NCCL_IB_ADDR_FAMILY", TEXT("AF_INET or AF_INET6"),
        "The kind of GID to prefer. Unset, it is AF_INET.")
SETTING(SETTING_IB_ADDR_RANGE, "NCCL_IB_ADDR_RANGE", TEXT("a subnet, such as 10.1.0.0/16"),
        "The subnet that the GID must be in.")
SETTING(SETTING_IB_TIMEOUT, "NCCL_IB_TIMEOUT", INTEGER("20", 0, 31),
        "An adapter sends again after 4.096 us times 2 to this power; with 0, never.")
SETTING(SETTING_IB_RETRY_COUNT, "NCCL_IB_RETRY_CNT", INTEGER("7", 0, 7), "How often it does so before the link fails.")
SETTING(SETTING_IB_PKEY, "NCCL_IB_PKEY", INTEGER("0", 0, 65535), "The index of the partition key.")
SETTING(SETTING_IB_SERVICE_LEVEL, "NCCL_IB_SL", INTEGER("0", 0, 15), "The service level.")
SETTING(SETTING_IB_TRAFFIC_CLASS, "NCCL_IB_TC", INTEGER("0", 0, 255), "The traffic class.")
SETTING(SETTING_IB_QUEUE_PAIRS, "NCCL_IB_QPS_PER_CONNECTION", INTEGER("1", 1, 128),
        "Queue pairs to a peer on each adapter, up to 16 in all. Large messages are spread over them.")
SETTING(SETTING_IB_RELAXED_ORDERING, "NCCL_IB_PCI_RELAXED_ORDERING", INTEGER("2", 0, 2),
        "0 keeps an adapter's writes in PCIe's strict order.")
SETTING(SETTING_DEBUG, "NCCL_DEBUG", TEXT("NONE, VERSION, WARN, INFO, ABORT or TRACE"),
        "How much is logged. ABORT and TRACE give the same as INFO.", .fallback = "NONE")
SETTING(SETTING_DEBUG_SUBSYS, "NCCL_DEBUG_SUBSYS",
        TEXT("a list of INIT, COLL, P2P, SHM, NET, GRAPH, TUNING, ENV, ALLOC, ALLOC_HOST, CALL, PROXY, NVLS, "
             "BOOTSTRAP, REG, PROFILE, RAS, DESTROY or ALL"),
        "Which INFO lines are written.", .fallback = "INIT,BOOTSTRAP,ENV")
SETTING(SETTING_DEBUG_FILE, "NCCL_DEBUG_FILE", TEXT("a path"),
        "The log goes here in place of stdout, from WARN up. `%h` is the host and `%p` the process. The file is "
        "emptied first.")
SETTING(SETTING_STAMP_FORMAT, "NCCL_DEBUG_TIMESTAMP_FORMAT", TEXT("a format of strftime"),
        "The time before a line. `%1f` to `%9f` give digits of the second's fraction, and `_` is a space.",
        .fallback = "[%F_%T]_")
SETTING(SETTING_STAMP_LEVELS, "NCCL_DEBUG_TIMESTAMP_LEVELS",
        TEXT("a list of NONE, VERSION, WARN, INFO, ABORT, TRACE or ALL"), "Which lines begin with the time.",
        .fallback = "WARN")
SETTING(SETTING_TRACE, "TUTTI_TRACE", TEXT("a path"),
        "A folder for a trace of the calls, the kernels' steps and the proxy, which `tutti trace` reads.",
        .alias = "NPKIT_DUMP_DIR")
SETTING(SETTING_TRACE_EVENTS, "TUTTI_TRACE_EVENTS", INTEGER("16384", 16, 1 << 24),
        "How many of its latest records each track of a trace keeps, rounded up to a power of two.")
SETTING(SETTING_CONF_FILE, "NCCL_CONF_FILE", TEXT("a path"),
        "A conf file to read in place of those in the home folder. It counts only in the environment.")
SETTING(SETTING_JOB, "TUTTI_JOB", TEXT("any text"),
        "Keeps a launched job apart from others. With 16 characters or more it is also the job's secret, in place of "
        "`~/.tutti_key`. `tutti run` sets a random one.")
