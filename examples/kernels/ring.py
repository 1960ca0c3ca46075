"""A CuPy kernel that hands each rank's values to the next rank, through memory channels. It needs a GPU.

tutti run -n 4 python examples/kernels/ring.py
"""

import cupy  # type: ignore[import-not-found]
import tutti

BLOCKS, COUNT = 4, 1 << 20

SOURCE = r"""
#include <tutti_device.h>

/* Each block puts its share of `values` in the next rank's buffer, and then doubles the share that it was sent. */
TUTTI_KERNEL void pass_on(tutti_channels channels, const float *values)
{
    const tutti_u64 share = channels.bytes / sizeof(float) / gridDim.x, first = blockIdx.x * share;
    const int rank = channels.rank, size = channels.size;
    const tutti_memory_channel next = tutti_memory_channel_to(channels, (rank + 1) % size, blockIdx.x);
    const tutti_memory_channel previous = tutti_memory_channel_to(channels, (rank + size - 1) % size, blockIdx.x);

    tutti_memory_put(next, first * sizeof(float), values + first, share * sizeof(float), threadIdx.x, blockDim.x);
    __syncthreads();
    if (!__syncthreads_and(threadIdx.x != 0 || (tutti_memory_signal(next) && tutti_memory_wait(previous))))
        return;
    for (tutti_u64 i = first + threadIdx.x; i < first + share; i += blockDim.x)
        ((float *)channels.data)[i] *= 2;
}
"""

with tutti.Communicator.from_env(device="cuda") as comm, cupy.cuda.Device(comm.gpu):
    pass_on = cupy.RawKernel(SOURCE, "pass_on", options=(f"-I{tutti.include_path()}",))
    buffer = comm.symmetric(4 * COUNT)
    channels = buffer.channels("memory", count=BLOCKS)
    received = cupy.asarray(buffer).view(cupy.float32)

    values = cupy.arange(COUNT, dtype=cupy.float32) + comm.rank
    pass_on((BLOCKS,), (512,), (channels.argument, values))
    cupy.cuda.get_current_stream().synchronize()
    comm.synchronize()  # raises the kernel's failure, if it had one

    assert (received == 2 * (cupy.arange(COUNT) + (comm.rank - 1) % comm.size)).all()
    print(f"rank {comm.rank} has {received[:3]}\n", end="")
