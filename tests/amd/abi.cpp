/* Compiles only if what device/hip/runtime.h declares agrees with the headers of an installed ROCm. */
#define __HIP_DISABLE_CPP_FUNCTIONS__ /* overloads, which would hide the functions' own types */
#include <cstddef>

/* hip_ext.h uses it in a template, but only a compiler for GPUs has it declared. */
template <std::size_t N, class T>
void pArgs(const T &, void *);

#include <hip/hip_ext.h>

#include <type_traits>

#include "device/hip/runtime.h"

#define SAME_VALUE(ours, theirs, value) static_assert((long)ours == (long)theirs, #theirs);
HIP_CONSTANTS(SAME_VALUE)
static_assert(hipStreamCaptureStatusNone == 0 && hipStreamCaptureStatusActive == 1 &&
              hipStreamCaptureStatusInvalidated == 2);
static_assert(hipIpcMemLazyEnablePeerAccess == (HIP_VERSION_MAJOR >= 6));

/* A type as a call sees it. A handle is a pointer to nothing that we know of. */
template <class T>
constexpr long shape()
{
    if constexpr (std::is_pointer_v<T>) {
        using Pointee = std::remove_pointer_t<T>;
        if constexpr (std::is_scalar_v<Pointee> || std::is_same_v<Pointee, hip_uuid> ||
                      std::is_same_v<Pointee, hipUUID> || std::is_same_v<Pointee, hip_ipc_handle> ||
                      std::is_same_v<Pointee, hipIpcMemHandle_t>)
            return 1000 * shape<Pointee>() + 1;
        else
            return 1;
    } else {
        return 2 * sizeof(T) + (std::is_class_v<T> ? 500 : 0);
    }
}

template <class... Ours, class... Theirs>
constexpr bool agree(int (*)(Ours...), hipError_t (*)(Theirs...))
{
    return ((shape<Ours>() == shape<Theirs>()) && ...);
}

#define SAME_CALL(name, parameters) static_assert(agree((int(*) parameters) nullptr, ::hip##name), #name);
HIP_FUNCTIONS(SAME_CALL)
