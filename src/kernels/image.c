#include "kernels/image.h"

#include "hip_targets.h"
#include "kernels/all.h"

/* The CPU runs only looped kernels, with one function for all of a family's arithmetic. */
#define IS_LOOPED(suffix, Type, width, ...) (width) == 0 &&
#define CPU_FAMILY(constant, name, source, kind, variants, flags)     \
    static void cpu_##name(const void *memory, int index, int blocks) \
    {                                                                 \
        const struct context *context = memory;                       \
        struct table table;                                           \
        struct team team = {.context = context,                       \
                            .table = &table,                          \
                            .rank = context->rank,                    \
                            .size = context->size,                    \
                            .threads = 1,                             \
                            .warps = 1,                               \
                            .index = index,                           \
                            .count = blocks,                          \
                            .block_threads = 1,                       \
                            .block_index = index,                     \
                            .blocks = blocks,                         \
                            .form = (flags)};                         \
        if (variants(IS_LOOPED, ) true)                               \
            run_##kind(&team, 0, memory);                             \
    }
FOR_EACH_KERNEL_FAMILY(CPU_FAMILY)

/* The build has put each family's code in a file of its own, for NVIDIA and for each of HIP_TARGETS. */
#define EMBED(name, section, file)                                                                  \
    __asm__(".pushsection " section ", \"a\"\n.balign 256\n" #name ":\n.incbin \"" CODE_FOLDER file \
            "\"\n.popsection");                                                                     \
    extern const char name[] __attribute__((visibility("hidden")));

#ifdef CUDA_TARGETS
#define EMBED_CUDA(name) EMBED(cuda_##name, ".nv_fatbin", #name ".fatbin")
#define CUDA_CODE(name) cuda_##name
#else
#define EMBED_CUDA(name)
#define CUDA_CODE(name) NULL
#define CUDA_TARGETS ""
#endif

#define EMBED_HIP(target, name) EMBED(target##_##name, ".rodata", #name "." #target ".co")
#define HIP_CODE(target, name) {#target, target##_##name},

#define DECLARE_FAMILY(constant, name, source, kind, variants, form) \
    EMBED_CUDA(name)                                                 \
    HIP_TARGETS(EMBED_HIP, name)                                     \
    static const struct module module_##name = {CUDA_CODE(name),     \
                                                (const struct hip_code[]){HIP_TARGETS(HIP_CODE, name){NULL, NULL}}};
FOR_EACH_KERNEL_FAMILY(DECLARE_FAMILY)

#define ENTRY(suffix, Type, width, name) {KERNEL_NAME(name, suffix), &module_##name, cpu_##name},
#define ENTRIES(constant, name, source, kind, variants, form) variants(ENTRY, name)
static const struct image_entry entries[KERNEL_COUNT] = {FOR_EACH_KERNEL_FAMILY(ENTRIES)};

const struct image kernels_image = {entries, KERNEL_COUNT, CUDA_TARGETS};
