/* Every setting, from the environment and the conf files, by the one table in settings_table.c. Values are looked up
 * afresh each time, because clients set them after loading us: keep these calls off hot paths. */
#ifndef TUTTI_BASE_SETTINGS_H
#define TUTTI_BASE_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/types.h"

enum setting {
    SETTING_DEVICE,              /* TUTTI_DEVICE */
    SETTING_TIMEOUT,             /* TUTTI_TIMEOUT */
    SETTING_REPRODUCIBLE,        /* TUTTI_REPRODUCIBLE */
    SETTING_ALGO,                /* NCCL_ALGO */
    SETTING_PROTO,               /* NCCL_PROTO */
    SETTING_TUNER_PLUGIN,        /* NCCL_TUNER_PLUGIN */
    SETTING_TUNING_FILE,         /* TUTTI_TUNING_FILE */
    SETTING_MSCCL_FILES,         /* MSCCL_XML_FILES */
    SETTING_MSCCL_DIR,           /* MSCCL_ALGO_DIR */
    SETTING_MSCCL_ENABLE,        /* RCCL_MSCCL_ENABLE */
    SETTING_MSCCL_FORCE,         /* RCCL_MSCCL_FORCE_ENABLE */
    SETTING_MSCCLPP_ENABLE,      /* RCCL_MSCCLPP_ENABLE, or RCCL_ENABLE_MSCCLPP */
    SETTING_MSCCLPP_THRESHOLD,   /* RCCL_MSCCLPP_THRESHOLD; -1 when unset */
    SETTING_MIN_CTAS,            /* NCCL_MIN_CTAS, or NCCL_MIN_NCHANNELS; 0 when unset */
    SETTING_MAX_CTAS,            /* NCCL_MAX_CTAS, or NCCL_MAX_NCHANNELS; 0 when unset */
    SETTING_COMM_BLOCKING,       /* NCCL_COMM_BLOCKING; -1 when unset */
    SETTING_GRAPH_MIXING,        /* NCCL_GRAPH_MIXING_SUPPORT */
    SETTING_LOCAL_REGISTER,      /* NCCL_LOCAL_REGISTER */
    SETTING_HOSTID,              /* NCCL_HOSTID */
    SETTING_P2P_DISABLE,         /* NCCL_P2P_DISABLE */
    SETTING_P2P_LEVEL,           /* NCCL_P2P_LEVEL */
    SETTING_SHM_DISABLE,         /* NCCL_SHM_DISABLE */
    SETTING_MNNVL_ENABLE,        /* NCCL_MNNVL_ENABLE */
    SETTING_NVLS_ENABLE,         /* NCCL_NVLS_ENABLE */
    SETTING_CLIQUE_ID,           /* NCCL_MNNVL_CLIQUE_ID; -1 when unset */
    SETTING_GDR_LEVEL,           /* NCCL_NET_GDR_LEVEL */
    SETTING_IGNORE_AFFINITY,     /* NCCL_IGNORE_CPU_AFFINITY */
    SETTING_SOCKET_IFNAME,       /* NCCL_SOCKET_IFNAME */
    SETTING_SOCKET_FAMILY,       /* NCCL_SOCKET_FAMILY */
    SETTING_PORT_RANGE,          /* TUTTI_PORT_RANGE */
    SETTING_COMM_ID,             /* NCCL_COMM_ID */
    SETTING_TOPO_FILE,           /* NCCL_TOPO_FILE */
    SETTING_TOPO_DUMP_FILE,      /* NCCL_TOPO_DUMP_FILE */
    SETTING_TOPO_DUMP_RANK,      /* NCCL_TOPO_DUMP_FILE_RANK */
    SETTING_NET,                 /* NCCL_NET */
    SETTING_NET_PLUGIN,          /* NCCL_NET_PLUGIN */
    SETTING_NET_FORCE_FLUSH,     /* NCCL_NET_FORCE_FLUSH */
    SETTING_DMABUF_ENABLE,       /* NCCL_DMABUF_ENABLE */
    SETTING_SOCKET_THREADS,      /* NCCL_SOCKET_NTHREADS */
    SETTING_SOCKETS_PER_THREAD,  /* NCCL_NSOCKS_PERTHREAD */
    SETTING_IB_DISABLE,          /* NCCL_IB_DISABLE */
    SETTING_IB_HCA,              /* NCCL_IB_HCA */
    SETTING_IB_GID_INDEX,        /* NCCL_IB_GID_INDEX */
    SETTING_IB_ROCE_VERSION,     /* NCCL_IB_ROCE_VERSION_NUM */
    SETTING_IB_ADDR_FAMILY,      /* NCCL_IB_ADDR_FAMILY */
    SETTING_IB_ADDR_RANGE,       /* NCCL_IB_ADDR_RANGE */
    SETTING_IB_TIMEOUT,          /* NCCL_IB_TIMEOUT */
    SETTING_IB_RETRY_COUNT,      /* NCCL_IB_RETRY_CNT */
    SETTING_IB_PKEY,             /* NCCL_IB_PKEY */
    SETTING_IB_SERVICE_LEVEL,    /* NCCL_IB_SL */
    SETTING_IB_TRAFFIC_CLASS,    /* NCCL_IB_TC */
    SETTING_IB_QUEUE_PAIRS,      /* NCCL_IB_QPS_PER_CONNECTION */
    SETTING_IB_RELAXED_ORDERING, /* NCCL_IB_PCI_RELAXED_ORDERING */
    SETTING_DEBUG,               /* NCCL_DEBUG */
    SETTING_DEBUG_SUBSYS,        /* NCCL_DEBUG_SUBSYS */
    SETTING_DEBUG_FILE,          /* NCCL_DEBUG_FILE */
    SETTING_STAMP_FORMAT,        /* NCCL_DEBUG_TIMESTAMP_FORMAT */
    SETTING_STAMP_LEVELS,        /* NCCL_DEBUG_TIMESTAMP_LEVELS */
    SETTING_TRACE,               /* TUTTI_TRACE, or NPKIT_DUMP_DIR */
    SETTING_TRACE_EVENTS,        /* TUTTI_TRACE_EVENTS */
    SETTING_CONF_FILE,           /* NCCL_CONF_FILE */
    SETTING_JOB,                 /* TUTTI_JOB */
    SETTING_COUNT
};

/* The value without the white space around it, or NULL when it is unset or empty. It is never freed. */
const char *setting_text(enum setting setting);

/* The same for one that names a file or a folder, which /dev/null turns off. */
const char *setting_path(enum setting setting);

/* Writes "NAME=value (place)", where the place is the environment or a conf file's line. False if it is unset. */
bool setting_cite(enum setting setting, char *text, size_t bytes);

/* The value, or the default. An unusable one gets a warning with the name, the value and what is accepted. */
int64_t setting_integer(enum setting setting);
double setting_number(enum setting setting);

/* Reads `[^]a,b` into a bit for each of `names` that it allows. Returns false, with `*bits` made of the other words, if
 * a word is unknown. Unset, it reads the default. */
bool setting_list(enum setting setting, const char *const *names, int count, uint32_t *bits);

/* Gives the warning for an unusable value, once for each value. */
void setting_complain(enum setting setting);

/* Once in a process: logs what is set, and warns of TUTTI_ names that mean nothing. */
void settings_review(void);

/* Reads a setting in the syntax of NCCL_ALGO, `[^]a,b[;collective:[^]a,b]...`, where the words are `names`. Bit i of
 * allowed[c] tells whether names[i] is allowed for tutti_collective c. Unset, all are. An unknown word is an error.
 * A name may list several words, with commas, which then share its bit. */
tutti_status setting_choices(enum setting setting, const char *const *names, int count,
                             uint32_t allowed[COLLECTIVE_COUNT]);

/* Whether such a setting has an entry that begins with that collective. */
bool setting_names_collective(enum setting setting, tutti_collective collective);

#endif
