#include "kernels/image.h"

#include "kernels/executor.h"
#include "kernels/messages.h"
#include "kernels/packets.h"
#include "kernels/staged.h"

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
CPU_KERNEL(plan, struct window window; window.steps[0].sources = 0; run_plan(&team, 0, arguments, &window))
CPU_KERNEL(batch, run_batch(&team, 0, arguments))
CPU_KERNEL(messages, run_messages(&team, arguments))

#ifdef CUDA_FATBIN
__asm__(".pushsection .nv_fatbin, \"a\"\n"
        ".balign 8\n"
        "cuda_fatbin:\n"
        ".incbin \"" CUDA_FATBIN "\"\n"
        ".popsection");
extern const char cuda_fatbin[] __attribute__((visibility("hidden")));
#else
#define cuda_fatbin NULL
#endif

#define PACKETS_ENTRY(name, type) {"tutti_packets_" #name, cpu_packets},
#define STAGED_ENTRY(name, type) {"tutti_staged_" #name, cpu_staged},
#define PLAN_ENTRY(name, type) {"tutti_plan_" #name, cpu_plan},
#define QUICK_ENTRY(name, type) {"tutti_quick_" #name, NULL},
static const struct image_entry entries[KERNEL_COUNT] = {
    FOR_EACH_ARITHMETIC(PACKETS_ENTRY) FOR_EACH_ARITHMETIC(STAGED_ENTRY) FOR_EACH_ARITHMETIC(QUICK_ENTRY)
        FOR_EACH_ARITHMETIC(PLAN_ENTRY)[KERNEL_BATCH] = {"tutti_batch", cpu_batch},
    [KERNEL_MESSAGES] = {"tutti_messages", cpu_messages},
    [KERNEL_CLOCK] = {"tutti_clock", NULL},
};

const struct image kernels_image = {entries, KERNEL_COUNT, cuda_fatbin};
