/* What Tutti does not implement. Each name is exported, since a client that lacks one cannot even load, and each call
 * warns by name. None reads its arguments, so none declares them: the C calling conventions allow that. */
#include "front.h"

static ncclResult_t refuse(const char *call, const char *feature)
{
    return front_fail(TUTTI_ERROR_UNSUPPORTED, "%s is not implemented: Tutti lacks %s", call, feature);
}

#define DEFINE(type, name)                                  \
    __attribute__((visibility("default"))) type name(void); \
    FRONT_TWIN(name);                                       \
    type name(void)

#define REFUSE(name, feature)          \
    DEFINE(ncclResult_t, name)         \
    {                                  \
        return refuse(#name, feature); \
    }

/* For a call that has no way to return an error: a value that means nothing. */
#define REFUSE_WITH(type, value, name) \
    DEFINE(type, name)                 \
    {                                  \
        refuse(#name, DEVICE_API);     \
        return value;                  \
    }

#define DEVICE_API "NCCL's device API"

REFUSE(ncclSetEncryption, "encryption")

REFUSE(ncclCommQueryProperties, DEVICE_API)
REFUSE(ncclDevCommCreate, DEVICE_API)
REFUSE(ncclDevCommDestroy, DEVICE_API)
REFUSE(ncclGetCftDeviceLeInfo, DEVICE_API)
REFUSE(ncclGetLsaDevicePointer, DEVICE_API)
REFUSE(ncclGetLsaMultimemDevicePointer, DEVICE_API)
REFUSE(ncclGetMultimemDeviceLeInfo, DEVICE_API)
REFUSE(ncclGetMultimemDevicePointer, DEVICE_API)
REFUSE(ncclGetPeerDeviceLeInfo, DEVICE_API)
REFUSE(ncclGetPeerDevicePointer, DEVICE_API)
REFUSE(ncclGinBarrierCreateRequirement, DEVICE_API)
REFUSE(ncclGinInboxA2ACreateRequirement, DEVICE_API)
REFUSE(ncclGinOutboxCreateRequirement, DEVICE_API)
REFUSE(ncclLLA2ACreateRequirement, DEVICE_API)
REFUSE(ncclLsaBarrierCreateRequirement, DEVICE_API)
REFUSE(ncclWinGetUserPtr, DEVICE_API)

struct nccl_team {
    int size, rank, stride;
};
static const struct nccl_team no_team = {0, -1, 0};

REFUSE_WITH(struct nccl_team, no_team, ncclTeamCft)
REFUSE_WITH(struct nccl_team, no_team, ncclTeamCftMultimem)
REFUSE_WITH(struct nccl_team, no_team, ncclTeamLsa)
REFUSE_WITH(struct nccl_team, no_team, ncclTeamRail)
REFUSE_WITH(struct nccl_team, no_team, ncclTeamWorld)
REFUSE_WITH(int, -1, ncclTeamRankToLsa)
REFUSE_WITH(int, -1, ncclTeamRankToWorld)
REFUSE_WITH(int, 0, ncclLLA2ACalcSlots)

#ifdef FRONT_RCCL
REFUSE(ncclAllReduceWithBias, "a fused bias; use ncclAllReduce, then add it")
#endif
