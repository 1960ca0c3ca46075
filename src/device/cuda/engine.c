/* A copy engine is a stream of our own. One event at a time marks how far it has come. */
#include <stdlib.h>

#include "device/cuda/device.h"
#include "device/engine.h"

struct engine {
    struct device *device;
    CUstream stream;
    CUevent mark;
    uint64_t started, marked, finished;
};

static void close_engine(struct engine *engine)
{
    struct device_scope scope = cuda_enter(engine->device, true);
    if (engine->stream) {
        cu.StreamSynchronize(engine->stream);
        cu.StreamDestroy(engine->stream);
    }
    if (engine->mark)
        cu.EventDestroy(engine->mark);
    cuda_leave(scope, TUTTI_OK);
    free(engine);
}

static tutti_status open_engine(struct device *device, struct engine **opened)
{
    struct engine *engine = calloc(1, sizeof *engine);
    if (!engine)
        return fail_system("cannot allocate a copy engine");
    engine->device = device;
    struct device_scope scope = cuda_enter(device, true);
    tutti_status status = CUDA_CALL(StreamCreate, &engine->stream, CU_STREAM_NON_BLOCKING);
    CUDA_TRY(status, EventCreate, &engine->mark, CU_EVENT_DISABLE_TIMING);
    if (status == TUTTI_OK)
        *opened = engine;
    else
        close_engine(engine);
    return cuda_leave(scope, status);
}

static tutti_status copy(struct engine *engine, void *to, const void *from, size_t bytes)
{
    struct device_scope scope = cuda_enter(engine->device, true);
    engine->started++;
    return cuda_leave(scope, CUDA_CALL(MemcpyAsync, (CUdeviceptr)to, (CUdeviceptr)from, bytes, engine->stream));
}

static tutti_status advance(struct engine *engine)
{
    if (engine->marked == engine->finished) {
        engine->marked = engine->started;
        return CUDA_CALL(EventRecord, engine->mark, engine->stream);
    }
    const CUresult result = cu.EventQuery(engine->mark);
    if (result == CUDA_SUCCESS)
        engine->finished = engine->marked;
    return result == CUDA_ERROR_NOT_READY ? TUTTI_OK : cuda_check(result, "cuEventQuery");
}

static tutti_status poll_engine(struct engine *engine, uint64_t *finished)
{
    tutti_status status = TUTTI_OK;
    if (engine->finished != engine->started) {
        struct device_scope scope = cuda_enter(engine->device, true);
        status = cuda_leave(scope, advance(engine));
    }
    *finished = engine->finished;
    return status;
}

const struct engine_functions cuda_engine = {open_engine, close_engine, copy, poll_engine};
