/* An NVTX tool, loaded as Nsight's is through $NVTX_INJECTION64_PATH. It prints the ranges. */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>
#include <stdio.h>
#include <string.h>

static nvtxDomainHandle_t create_domain(const char *name)
{
    static char copy[32];
    snprintf(copy, sizeof copy, "%s", name);
    return (nvtxDomainHandle_t)copy;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *range)
{
    return printf("push %s: %s\n", (const char *)domain,
                  range->messageType == NVTX_MESSAGE_TYPE_ASCII ? range->message.ascii : "?");
}

static int pop(nvtxDomainHandle_t domain)
{
    return printf("pop %s\n", (const char *)domain);
}

__attribute__((visibility("default"))) int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table);

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table)
{
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable functions;
    unsigned count;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &functions, &count))
        return 0;
    *functions[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *functions[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *functions[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
