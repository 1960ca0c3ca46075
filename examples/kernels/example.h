/* What the examples in this folder share. Each is one source for the CPU and for a GPU:
 *
 *     cc ping_pong.c -o ping_pong $(pkg-config --cflags --libs tutti)
 *     nvcc -x cu -arch=native ping_pong.c -o ping_pong $(pkg-config --cflags --libs tutti)
 *     tutti run -n 2 ./ping_pong
 */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <stdio.h>
#include <stdlib.h>

#include <tutti_channels.h>
#include <tutti_device.h>

static inline void require(bool ok, const char *cause)
{
    if (!ok) {
        fprintf(stderr, "%s\n", cause);
        exit(EXIT_FAILURE);
    }
}

static inline void check(tutti_status status)
{
    require(status == TUTTI_OK, tutti_last_error());
}

/* RUN() launches a kernel and waits for it. On the CPU that is a call, with one block of one thread. */
#ifdef __CUDACC__
#define BACKEND TUTTI_BACKEND_CUDA
#define BLOCKS 8
#define RUN(kernel, blocks, threads, ...) \
    (kernel<<<blocks, threads>>>(__VA_ARGS__), check_cuda(cudaGetLastError()), check_cuda(cudaStreamSynchronize(0)))

static inline void check_cuda(cudaError_t error)
{
    require(error == cudaSuccess, cudaGetErrorString(error));
}
#else
#define BACKEND TUTTI_BACKEND_CPU
#define BLOCKS 1
#define RUN(kernel, blocks, threads, ...) kernel(__VA_ARGS__)
#endif

/* Joins the launcher's ranks, each on the GPU of its local rank. */
static inline tutti_comm *join(void)
{
    tutti_options options = TUTTI_OPTIONS_INIT;
    options.backend = BACKEND;
    tutti_comm *comm;
    check(tutti_comm_create_from_env(&options, &comm));
#ifdef __CUDACC__
    tutti_comm_info info = TUTTI_COMM_INFO_INIT;
    check(tutti_comm_query(comm, &info));
    check_cuda(cudaSetDevice(info.device));
#endif
    return comm;
}

#endif
