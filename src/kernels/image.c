#include "kernels/image.h"

#include "kernels/mesh/packets.h"
#include "kernels/mesh/staged.h"
#include "kernels/p2p/messages.h"
#include "kernels/p2p/parcels.h"
#include "kernels/plan/executor.h"

static inline struct team form_team(const struct context *context, struct table *table, int index, int blocks)
{
    return (struct team){.context = context,
                         .table = table,
                         .rank = context->rank,
                         .size = context->size,
                         .threads = 1,
                         .warps = 1,
                         .index = index,
                         .count = blocks,
                         .block_threads = 1,
                         .block_index = index,
                         .blocks = blocks};
}

#define CPU_KERNEL(name, run)                                                     \
    static void cpu_##name(const void *memory, int index, int blocks)             \
    {                                                                             \
        const struct name##_arguments *arguments = memory;                        \
        struct table table;                                                       \
        struct team team = form_team(&arguments->context, &table, index, blocks); \
        run;                                                                      \
    }
CPU_KERNEL(packets, run_packets(&team, 0, arguments))
CPU_KERNEL(staged, run_staged(&team, 0, arguments))
CPU_KERNEL(plan, run_plan_on_cpu(&team, arguments))
CPU_KERNEL(nvls_probe, run_nvls_probe(&team, arguments))
CPU_KERNEL(batch, run_batch(&team, 0, arguments))
CPU_KERNEL(messages, run_messages(&team, arguments, arguments->table))
CPU_KERNEL(upload, run_upload(&team, arguments))
CPU_KERNEL(parcels, run_parcels(&team, arguments))

#define EMBED(name, section, file)                                                                   \
    __asm__(".pushsection " section ", \"a\"\n.balign 4096\n" #name ":\n.incbin \"" CODE_FOLDER file \
            "\"\n.popsection");                                                                      \
    extern const char name[] __attribute__((visibility("hidden")));

#ifdef CUDA_TARGETS
EMBED(cuda_fatbin, ".nv_fatbin", "kernels.fatbin")
#else
#define cuda_fatbin NULL
#define CUDA_TARGETS ""
#endif

/* The build defines HIP_TARGETS as X(gfx90a) and so on. */
#define X(target) EMBED(code_for_##target, ".rodata", #target ".co")
HIP_TARGETS
#undef X
#define X(target) {#target, code_for_##target},
static const struct hip_code hip_codes[] = {HIP_TARGETS{NULL, NULL}};

#define PACKETS_ENTRY(name, type) {"ncclDevKernel_tutti_packets_" #name, cpu_packets},
#define STAGED_ENTRY(name, type) {"ncclDevKernel_tutti_staged_" #name, cpu_staged},
#define PLAN_ENTRY(name, type) {"ncclDevKernel_tutti_plan_" #name, cpu_plan},
#define NVLS_ENTRY(name, type, switch_type) {"ncclDevKernel_tutti_nvls_" #name, cpu_plan},
#define QUICK_PACKETS_ENTRY(name, type, width) {"ncclDevKernel_tutti_quick_packets_" #name "_" #width, NULL},
#define QUICK_BATCH_ENTRY(name, type, width) {"ncclDevKernel_tutti_quick_batch_" #name "_" #width, NULL},
#define QUICK_STAGED_ENTRY(name, type, width) {"ncclDevKernel_tutti_quick_staged_" #name "_" #width, NULL},
#define QUICK_TRACED_ENTRY(name, type, width) {"ncclDevKernel_tutti_quick_traced_" #name "_" #width, NULL},
#define QUICK_RAGGED_ENTRY(name, type, width) {"ncclDevKernel_tutti_quick_ragged_" #name "_" #width, NULL},
#define QUICK_TRACED_RAGGED_ENTRY(name, type, width) \
    {"ncclDevKernel_tutti_quick_traced_ragged_" #name "_" #width, NULL},
static const struct image_entry entries[KERNEL_COUNT] = {
    FOR_EACH_ARITHMETIC(PACKETS_ENTRY) FOR_EACH_ARITHMETIC(STAGED_ENTRY) FOR_EACH_ARITHMETIC(PLAN_ENTRY)
        FOR_EACH_QUICK(QUICK_PACKETS_ENTRY) FOR_EACH_QUICK(QUICK_BATCH_ENTRY) FOR_EACH_QUICK(QUICK_STAGED_ENTRY)
            FOR_EACH_QUICK(QUICK_RAGGED_ENTRY) FOR_EACH_QUICK(QUICK_TRACED_ENTRY)
                FOR_EACH_QUICK(QUICK_TRACED_RAGGED_ENTRY)
                    FOR_EACH_NVLS(NVLS_ENTRY)[KERNEL_BATCH] = {"ncclDevKernel_tutti_batch", cpu_batch},
    [KERNEL_MESSAGES] = {"ncclDevKernel_tutti_messages", cpu_messages},
    [KERNEL_TRACED_MESSAGES] = {"ncclDevKernel_tutti_messages_traced", cpu_messages},
    [KERNEL_MANY_MESSAGES] = {"ncclDevKernel_tutti_messages_many", cpu_messages},
    [KERNEL_UPLOAD] = {"ncclDevKernel_tutti_upload", cpu_upload},
    [KERNEL_PARCELS] = {"ncclDevKernel_tutti_parcels", cpu_parcels},
    [KERNEL_NVLS_PROBE] = {"ncclDevKernel_tutti_nvls_probe", cpu_nvls_probe},
    [KERNEL_CLOCK] = {"tutti_clock", NULL},
};

const struct image kernels_image = {entries, KERNEL_COUNT, cuda_fatbin, CUDA_TARGETS, hip_codes};
