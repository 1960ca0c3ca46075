/* Prints the constants and layouts of whichever nccl.h it is compiled with. layout.sh compares two. */
#include <stddef.h>
#include <stdio.h>

#include <nccl.h>
#if defined(NEWER) && __has_include(<nccl_newer.h>)
#include <nccl_newer.h>
#endif

#define VALUE(expression) printf("%s %lld\n", #expression, (long long)(expression))
#define FIELD(type, field, value)                                                                                      \
    printf("%s.%s at %zu, %zu bytes, %lld\n", #type, #field, offsetof(type, field), sizeof(__typeof__((value).field)), \
           (long long)(value).field)

static void print_enums(void)
{
    VALUE(ncclSuccess);
    VALUE(ncclUnhandledCudaError);
    VALUE(ncclSystemError);
    VALUE(ncclInternalError);
    VALUE(ncclInvalidArgument);
    VALUE(ncclInvalidUsage);
    VALUE(ncclRemoteError);
    VALUE(ncclInProgress);
    VALUE(ncclInt8);
    VALUE(ncclUint8);
    VALUE(ncclInt32);
    VALUE(ncclUint32);
    VALUE(ncclInt64);
    VALUE(ncclUint64);
    VALUE(ncclFloat16);
    VALUE(ncclFloat32);
    VALUE(ncclFloat64);
    VALUE(ncclBfloat16);
    VALUE(ncclFloat8e4m3);
    VALUE(ncclFloat8e5m2);
    VALUE(ncclNumTypes);
    VALUE(ncclChar);
    VALUE(ncclInt);
    VALUE(ncclHalf);
    VALUE(ncclFloat);
    VALUE(ncclDouble);
    VALUE(ncclSum);
    VALUE(ncclProd);
    VALUE(ncclMax);
    VALUE(ncclMin);
    VALUE(ncclAvg);
    VALUE(ncclNumOps);
    VALUE(ncclMaxRedOp);
    VALUE(ncclScalarDevice);
    VALUE(ncclScalarHostImmediate);
}

static void print_constants(void)
{
    VALUE(NCCL_COMM_NULL);
    VALUE(NCCL_UNIQUE_ID_BYTES);
    VALUE(NCCL_CONFIG_UNDEF_INT);
    VALUE(NCCL_CONFIG_UNDEF_PTR);
    VALUE(NCCL_CTA_POLICY_DEFAULT);
    VALUE(NCCL_CTA_POLICY_EFFICIENCY);
    VALUE(NCCL_CTA_POLICY_ZERO);
    VALUE(NCCL_SPLIT_NOCOLOR);
    VALUE(NCCL_SHRINK_DEFAULT);
    VALUE(NCCL_SHRINK_ABORT);
    VALUE(NCCL_REVOKE_DEFAULT);
    VALUE(NCCL_WIN_DEFAULT);
    VALUE(NCCL_WIN_COLL_SYMMETRIC);
    VALUE(NCCL_WIN_REQUIRED_ALIGNMENT);
    VALUE(NCCL_UNDEF_FLOAT);
    VALUE(NCCL_VERSION(2, 8, 4));
    VALUE(NCCL_VERSION(2, 9, 0));
    VALUE(NCCL_VERSION(3, 0, 1));
    VALUE(NCCL_VERSION_CODE == NCCL_VERSION(NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH));
    VALUE(sizeof(ncclUniqueId));
    VALUE(sizeof(ncclResult_t));
    VALUE(sizeof(ncclDataType_t));
    VALUE(sizeof(ncclRedOp_t));
    VALUE(sizeof(ncclScalarResidence_t));
    VALUE(sizeof(ncclSimInfo_t));
    VALUE(_Alignof(ncclUniqueId));
}

/* Later releases only add fields at the end, which changes `size` and `version`. */
static void print_structs(void)
{
    const ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    VALUE(config.size == sizeof config && config.version == NCCL_VERSION_CODE);
    VALUE(offsetof(ncclConfig_t, version));
    FIELD(ncclConfig_t, magic, config);
    FIELD(ncclConfig_t, blocking, config);
    FIELD(ncclConfig_t, cgaClusterSize, config);
    FIELD(ncclConfig_t, minCTAs, config);
    FIELD(ncclConfig_t, maxCTAs, config);
    FIELD(ncclConfig_t, netName, config);
    FIELD(ncclConfig_t, splitShare, config);
    FIELD(ncclConfig_t, trafficClass, config);
    FIELD(ncclConfig_t, commName, config);
    FIELD(ncclConfig_t, collnetEnable, config);
    FIELD(ncclConfig_t, CTAPolicy, config);
    FIELD(ncclConfig_t, shrinkShare, config);
    FIELD(ncclConfig_t, nvlsCTAs, config);
    FIELD(ncclConfig_t, nChannelsPerNetPeer, config);
    FIELD(ncclConfig_t, nvlinkCentricSched, config);

    const ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    FIELD(ncclSimInfo_t, size, info);
    FIELD(ncclSimInfo_t, magic, info);
    FIELD(ncclSimInfo_t, estimatedTime, info);
}

/* Where the other header is of 2.32 or later. */
static void print_newer(void)
{
#ifdef NEWER
    VALUE(NCCL_SUSPEND_MEM);
    VALUE(ncclStatGpuMemSuspend);
    VALUE(ncclStatGpuMemSuspended);
    VALUE(ncclStatGpuMemPersist);
    VALUE(ncclStatGpuMemTotal);
    VALUE(sizeof(ncclWaitSignalDesc_t));
    VALUE(offsetof(ncclWaitSignalDesc_t, opCnt));
    VALUE(offsetof(ncclWaitSignalDesc_t, peer));
    const ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    FIELD(ncclCollConfig_t, magic, config);
    FIELD(ncclCollConfig_t, ext, config);
    FIELD(ncclCollConfig_t, minCTAs, config);
    FIELD(ncclCollConfig_t, maxCTAs, config);
    FIELD(ncclCollConfig_t, algSelection, config);
    FIELD(ncclCollConfig_t, forceAlgSelection, config);
    FIELD(ncclCollConfig_t, userProfilerTag, config);
    FIELD(ncclCollConfig_t, launchCompletionEvent, config);
#endif
}

int main(void)
{
    print_enums();
    print_constants();
    print_structs();
    print_newer();
    return 0;
}
