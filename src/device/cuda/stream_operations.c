#include "device/stream_operations.h"

#include "device/cuda/device.h"

static tutti_status copy(struct device *device, void *stream, void *to, const void *from, size_t bytes)
{
    struct device_scope scope = cuda_enter(device, false);
    return cuda_leave(scope, CUDA_CALL(MemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, stream));
}

static tutti_status write_word(struct device *device, void *stream, uint64_t *word, uint64_t value)
{
    struct device_scope scope = cuda_enter(device, false);
    return cuda_leave(scope,
                      CUDA_CALL(StreamWriteValue64, stream, (CUdeviceptr)word, value, CU_STREAM_WRITE_VALUE_DEFAULT));
}

static tutti_status await_word(struct device *device, void *stream, uint64_t *word, uint64_t value)
{
    struct device_scope scope = cuda_enter(device, false);
    return cuda_leave(scope, CUDA_CALL(StreamWaitValue64, stream, (CUdeviceptr)word, value, CU_STREAM_WAIT_VALUE_EQ));
}

const struct stream_operations cuda_stream_operations = {copy, write_word, await_word};
