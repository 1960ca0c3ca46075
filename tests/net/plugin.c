/* An NCCL net plugin of version VERSION, over Unix sockets. It is as awkward as the interface allows: it delays, asks
 * to be called again, takes only short messages, and shows what it wrote to a GPU only after a flush. It aborts when
 * its caller breaks a rule. As in aws-ofi-nccl, a connection belongs to the endpoint of the thread that listened or
 * connected, and closing one with a request pending fails all that the endpoint has.
 *
 * TUTTI_TEST_PLUGIN holds words: `broken` fails init, `empty` has no device, `faulty` fails every test(), `deaf` never
 * accepts, `tidy` allows no close under a request, `orders` needs no flush, `unasked` needs one but does not say so,
 * `full` refuses a GPU's memory, `selected` needs a GPU selected on the calling thread, `topo` names a topology file
 * that is none, `rails` connects only equal devices, `lossy` damages long messages, `lossy_gpu` only those to a GPU,
 * `stalls` moves nothing while the file `stall` exists, and `slow` stays in init until the file `go` exists, having
 * made `in-init`. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "net/plugin/abi.h"

enum { DEVICES = 4, MAX_BYTES = 200000, SYSTEM_ERROR = 2, REMOTE_ERROR = 6, WARN = 2, NON_BLOCKING = 1 };

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "plugin.c:%d: false: %s\n", __LINE__, #condition), abort()))

struct handle {
    struct sockaddr_un address;
    int device;
    int calls; /* like NCCL's own transports, it keeps the state of a connect here */
};

_Static_assert(sizeof(struct handle) <= ABI_HANDLE_BYTES, "the handle must fit");

struct pin {
    struct comm *comm;
    char *data;
    size_t bytes;
    int memory, users;
};

struct request {
    struct comm *comm;
    struct pin *pin;
    bool complete, flushes;
    char *data, *hidden;
    uint64_t room, bytes, moved; /* `moved` counts the length, which goes first */
    struct request *next;
};

struct endpoint {
    atomic_int *failures; /* of its thread's endpoints */
    int earlier;          /* how many of those came before this one */
};

struct comm {
    struct endpoint endpoint;
    int socket, pins, requests;
    bool sends;
    struct request *queue;     /* those that have yet to move */
    struct request *unflushed; /* reaped, and not yet shown */
    struct request *all[ABI_MAX_REQUESTS];
};

static atomic_int contexts;

static bool is(const char *word)
{
    const char *words = getenv("TUTTI_TEST_PLUGIN");
    return words && strstr(words, word);
}

static bool delays(void)
{
    static _Thread_local uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return state >> 30 == 0;
}

/* False with no driver in the process. */
static bool find_in_driver(const char *name, int version, void *function)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    int (*find)(const char *, void *, int, uint64_t, void *) = driver ? dlsym(driver, "cuGetProcAddress_v2") : NULL;
    REQUIRE(!find || !find(name, function, version, 0, NULL));
    return find;
}

/* Plugins call the driver wherever they like, so NCCL calls them only on threads that have the GPU selected. */
static bool may_call_driver(void)
{
    int (*get)(void **) = NULL;
    void *context = NULL;
    return !is("selected") || (find_in_driver("cuCtxGetCurrent", 4000, &get) && !get(&context) && context);
}

/* ---- Starting ---- */

static int start(abi_logger *log)
{
    if (is("broken"))
        log(WARN, ~0UL, __FILE__, __LINE__, "the test plugin is %s", "broken");
    if (is("slow"))
        close(creat("in-init", 0600));
    while (is("slow") && access("go", F_OK) != 0)
        usleep(1000);
    if (is("topo"))
        setenv("NCCL_TOPO_FILE", "/proc/version", 0);
    const int earlier = contexts++;
    REQUIRE(VERSION >= 11 || earlier == 0);
    return is("broken") ? SYSTEM_ERROR : 0;
}

static int devices(int *count)
{
    REQUIRE(contexts > 0 && may_call_driver());
    *count = is("empty") ? 0 : DEVICES;
    return 0;
}

static int properties(int device, union abi_properties *all)
{
    static char *const names[DEVICES] = {"test0", "test1", "test2", "test3"};
    REQUIRE(device >= 0 && device < DEVICES);
#if VERSION < 8
    struct abi_properties_v5 *own = &all->v5;
#elif VERSION == 8
    struct abi_properties_v8 *own = &all->v8;
#elif VERSION < 12
    struct abi_properties_v9 *own = &all->v9;
#else
    struct abi_properties_v12 *own = &all->v12;
#endif
    own->name = names[device];
    own->pci_path = device ? "/sys/devices/test" : NULL;
    own->memories = ABI_HOST | ABI_GPU | ABI_DMA_BUF;
    own->megabits = 25000;
    own->max_comms = 65536;
    own->max_receives = 1;
#if VERSION >= 9
    own->force_flush = !is("orders") && !is("unasked");
    own->max_message_bytes = MAX_BYTES;
#endif
    return 0;
}

/* ---- Connections ---- */

static struct endpoint own_endpoint(void)
{
    static atomic_int failures[4096], threads;
    static _Thread_local atomic_int *own;
    if (!own)
        own = &failures[threads++ % 4096];
    return (struct endpoint){own, *own};
}

static bool works(struct endpoint endpoint)
{
    return *endpoint.failures == endpoint.earlier;
}

static struct comm *make_comm(struct endpoint endpoint, int socket, bool sends)
{
    struct comm *comm = calloc(1, sizeof *comm);
    *comm = (struct comm){endpoint, .socket = socket, .sends = sends};
    return comm;
}

static int listen_on(int device, void *opaque, void **listener)
{
    static atomic_int count;
    REQUIRE(device >= 0 && device < DEVICES);
    struct handle handle = {{.sun_family = AF_UNIX}, device, 0};
    snprintf(handle.address.sun_path + 1, 64, "tutti-test-plugin-%d-%d", getpid(), count++);
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return SYSTEM_ERROR;
    REQUIRE(bind(fd, (struct sockaddr *)&handle.address, sizeof handle.address) == 0 && listen(fd, 1) == 0);
    memcpy(opaque, &handle, sizeof handle);
    *listener = make_comm(own_endpoint(), fd, false);
    return 0;
}

static int connect_to(int device, void *opaque, void **comm, void **offload)
{
    struct handle *handle = opaque;
    REQUIRE(device >= 0 && device < DEVICES && offload && !*offload);
    *comm = NULL;
    if (is("rails") && device != handle->device)
        return REMOTE_ERROR;
    if (++handle->calls < 3)
        return 0;
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    REQUIRE(handle->calls == 3 && fd >= 0);
    if (connect(fd, (struct sockaddr *)&handle->address, sizeof handle->address) != 0) {
        close(fd);
        return REMOTE_ERROR;
    }
    *comm = make_comm(own_endpoint(), fd, true);
    return 0;
}

static int accept_on(void *listener, void **comm, void **offload)
{
    REQUIRE(offload && !*offload);
    const int fd = is("deaf") || delays()
                       ? -1
                       : accept4(((struct comm *)listener)->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    *comm = fd < 0 ? NULL : make_comm(((struct comm *)listener)->endpoint, fd, false);
    return 0;
}

static void free_request(struct request *request)
{
    if (request)
        free(request->hidden);
    free(request);
}

static int close_comm(void *opaque)
{
    struct comm *comm = opaque;
    REQUIRE(comm->pins == 0 && (comm->requests == 0 || !is("tidy")));
    if (comm->requests && works(comm->endpoint))
        ++*comm->endpoint.failures;
    for (int i = 0; i < ABI_MAX_REQUESTS; i++)
        free_request(comm->all[i]);
    free_request(comm->unflushed);
    close(comm->socket);
    free(comm);
    return 0;
}

/* ---- Memory ---- */

static int pin(void *comm, void *data, size_t bytes, int memory, void **made)
{
    REQUIRE((memory == ABI_HOST || memory == ABI_GPU) && may_call_driver());
    if (memory == ABI_GPU && is("full"))
        return SYSTEM_ERROR;
    struct pin *pin = malloc(sizeof *pin);
    *pin = (struct pin){comm, data, bytes, memory, 0};
    pin->comm->pins++;
    *made = pin;
    return 0;
}

#if VERSION > 5
static int pin_dma_buf(void *comm, void *data, size_t bytes, int memory, uint64_t offset, int fd, void **made)
{
    REQUIRE(memory == ABI_GPU && (uintptr_t)data % 4096 == 0 && lseek(fd, 0, SEEK_END) >= (off_t)(offset + bytes));
    return pin(comm, data, bytes, memory, made);
}
#endif

static int unpin(void *comm, void *opaque)
{
    struct pin *pin = opaque;
    REQUIRE(pin->comm == comm && (pin->users == 0 || !is("tidy")) && may_call_driver());
    pin->comm->pins--;
    free(pin);
    return 0;
}

/* ---- Transfers ---- */

/* In place of an adapter's DMA. With no driver in the process, host memory plays the GPU's. */
static void copy_for_gpu(void *to, const void *from, size_t bytes)
{
    static _Thread_local int (*copy)(void *, const void *, size_t, void *), (*await)(void *);
    static _Thread_local void *stream;
    int (*create)(void **, unsigned) = NULL;
    if (!stream && find_in_driver("cuStreamCreate", 2000, &create))
        REQUIRE(find_in_driver("cuMemcpyAsync", 4000, &copy) && find_in_driver("cuStreamSynchronize", 2000, &await) &&
                !create(&stream, NON_BLOCKING));
    if (stream)
        REQUIRE(!copy(to, from, bytes, stream) && !await(stream));
    else
        memcpy(to, from, bytes);
}

static struct request *make_request(struct comm *comm, char *data, size_t bytes, struct pin *pin)
{
    REQUIRE(pin->comm == comm && data >= pin->data && data + bytes <= pin->data + pin->bytes);
    REQUIRE(comm->requests < ABI_MAX_REQUESTS && (VERSION <= 8 || bytes <= MAX_BYTES));
    struct request *request = malloc(sizeof *request), **slot = comm->all;
    *request = (struct request){.comm = comm, .pin = pin, .data = data, .room = bytes, .bytes = bytes};
    while (*slot)
        slot++;
    comm->requests++;
    pin->users++;
    return *slot = request;
}

static int post(struct comm *comm, bool sends, void *data, size_t bytes, struct pin *pin, void **made)
{
    REQUIRE(comm->sends == sends && (sends || !*made));
    *made = NULL;
    if (delays())
        return 0;
    struct request *request = make_request(comm, data, bytes, pin), **end = &comm->queue;
    if (pin->memory == ABI_GPU)
        request->hidden = malloc(bytes);
    if (request->hidden && sends)
        copy_for_gpu(request->hidden, data, bytes);
    while (*end)
        end = &(*end)->next;
    *made = *end = request;
    return 0;
}

static int flush(void *opaque, int count, void **data, int *bytes, void **pins, void **made)
{
    struct comm *comm = opaque;
    struct request *received = comm->unflushed;
    *made = NULL;
    if (is("orders"))
        return 0;
    REQUIRE(count == 1 && received && received->data == *data && received->bytes == (uint64_t)*bytes);
    struct request *request = make_request(comm, *data, *bytes, *pins);
    request->complete = request->flushes = true;
    request->hidden = received->hidden;
    comm->unflushed = NULL;
    free(received);
    *made = request;
    return 0;
}

static int move(struct comm *comm)
{
    for (struct request *request; (request = comm->queue);) {
        const bool heading = request->moved < sizeof request->bytes;
        const uint64_t at = heading ? request->moved : request->moved - sizeof request->bytes;
        char *base = heading ? (char *)&request->bytes : request->hidden ? request->hidden : request->data;
        const uint64_t left = (heading ? sizeof request->bytes : request->bytes) - at;
        REQUIRE(heading || request->bytes <= request->room);
        if (!left) {
            request->complete = true;
            comm->queue = request->next;
            continue;
        }
        const ssize_t moved =
            comm->sends ? send(comm->socket, base + at, left, MSG_NOSIGNAL) : recv(comm->socket, base + at, left, 0);
        if (moved <= 0)
            return moved < 0 && errno == EAGAIN ? 0 : REMOTE_ERROR;
        request->moved += moved;
    }
    return 0;
}

static int test(void *opaque, int *done, int *bytes)
{
    struct request *request = opaque;
    struct comm *comm = request->comm;
    REQUIRE(may_call_driver());
    const bool stalls = is("stalls") && access("stall", F_OK) == 0;
    const int result = is("faulty") || !works(comm->endpoint) ? SYSTEM_ERROR : stalls ? 0 : move(comm);
    *done = request->complete && !delays();
    if (!*done)
        return request->complete ? 0 : result;
    if (bytes)
        *bytes = request->flushes ? 0 : (int)request->bytes;
    for (int i = 0; i < ABI_MAX_REQUESTS; i++)
        comm->all[i] = comm->all[i] == request ? NULL : comm->all[i];
    comm->requests--;
    request->pin->users--;
    if (!comm->sends && !request->flushes && request->bytes > 1000 && is("lossy") &&
        (request->hidden || !is("lossy_gpu")))
        (request->hidden ? request->hidden : request->data)[request->bytes - 1] ^= 2;
    const bool withholds = request->hidden && !comm->sends && !request->flushes && !is("orders");
    if (request->hidden && !comm->sends && !withholds)
        copy_for_gpu(request->data, request->hidden, request->bytes);
    if (withholds) {
        REQUIRE(!comm->unflushed);
        comm->unflushed = request;
    } else {
        free_request(request);
    }
    return 0;
}

/* ---- What differs between the versions ---- */

#if VERSION <= 8
typedef int length;
#else
typedef size_t length;
#endif

#if VERSION >= 10
#define FROM_10(...) __VA_ARGS__,
#else
#define FROM_10(...)
#endif

static int post_send(void *comm, void *data, length bytes, int tag, void *pin, FROM_10(void *event) void **request)
{
    return FROM_10(REQUIRE(!event)) REQUIRE(tag == 0), post(comm, true, data, bytes, pin, request);
}

static int post_receive(void *comm, int count, void **data, length *bytes, int *tags, void **pins,
                        FROM_10(void **events) void **request)
{
    return FROM_10(REQUIRE(!*events)) REQUIRE(count == 1 && *tags == 0),
           post(comm, false, *data, *bytes, *pins, request);
}

#if VERSION >= 11
static int start_v11(void **context, uint64_t id, struct abi_config *config, abi_logger *log, abi_profiler *profile)
{
    REQUIRE(id && config->traffic_class == -1 && profile);
    *context = is("broken") ? NULL : strdup("context");
    return start(log);
}

static int listen_v11(void *context, int device, void *handle, void **listener)
{
    REQUIRE(strcmp(context, "context") == 0);
    return listen_on(device, handle, listener);
}

static int connect_v11(void *context, int device, void *handle, void **comm, void **offload)
{
    REQUIRE(strcmp(context, "context") == 0);
    return connect_to(device, handle, comm, offload);
}

static int finalize(void *context)
{
    contexts--;
    free(context);
    return 0;
}
#elif VERSION == 10
static int start_v10(abi_logger *log, abi_profiler *profile)
{
    REQUIRE(profile);
    return start(log);
}

static int connect_v10(int device, struct abi_config *config, void *handle, void **comm, void **offload)
{
    REQUIRE(config->traffic_class == -1);
    return connect_to(device, handle, comm, offload);
}
#endif

#if VERSION < 8
static int pin_v5(void *comm, void *data, int bytes, int memory, void **made)
{
    return pin(comm, data, bytes, memory, made);
}
#endif

#if VERSION < 7
static int connect_v5(int device, void *handle, void **comm)
{
    return connect_to(device, handle, comm, &(void *){NULL});
}

static int accept_v5(void *listener, void **comm)
{
    return accept_on(listener, comm, &(void *){NULL});
}
#endif

#define NAMED(version) ncclNetPlugin_v##version
#define SYMBOL(version) NAMED(version)

#if VERSION == 5
/* clang-format off */
typedef void function(void);
__attribute__((visibility("default"))) const struct { const char *name; function *calls[15]; } SYMBOL(VERSION) = {
    "Awkward",
    {(function *)start, (function *)devices, (function *)properties, (function *)listen_on, (function *)connect_v5,
     (function *)accept_v5, (function *)pin_v5, (function *)unpin, (function *)post_send, (function *)post_receive,
     (function *)flush, (function *)test, (function *)close_comm, (function *)close_comm, (function *)close_comm}};
/* clang-format on */
#else
__attribute__((visibility("default"))) const struct abi_plugin SYMBOL(VERSION) = {
    .name = "Awkward",
    .devices = devices,
    .properties = properties,
#if VERSION >= 8
    .pin.v8 = pin,
#else
    .pin.v5 = pin_v5,
#endif
#if VERSION >= 7
    .accept.v7 = accept_on,
#else
    .accept.v5 = accept_v5,
#endif
    .pin_dma_buf = pin_dma_buf,
    .unpin = unpin,
    .flush = flush,
    .test = test,
    .close_send = close_comm,
    .close_receive = close_comm,
    .close_listener = close_comm,
#if VERSION >= 11
    .init.v11 = start_v11,
    .listen.v11 = listen_v11,
    .connect.v11 = connect_v11,
    .finalize = finalize,
#elif VERSION == 10
    .init.v10 = start_v10,
    .listen.v5 = listen_on,
    .connect.v10 = connect_v10,
#else
    .init.v5 = start,
    .listen.v5 = listen_on,
#if VERSION >= 7
    .connect.v7 = connect_to,
#else
    .connect.v5 = connect_v5,
#endif
#endif
#if VERSION >= 10
    .send.v10 = post_send,
    .receive.v10 = post_receive,
#elif VERSION == 9
    .send.v9 = post_send,
    .receive.v9 = post_receive,
#else
    .send.v5 = post_send,
    .receive.v5 = post_receive,
#endif
};
#endif
