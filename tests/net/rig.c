#include "rig.h"

#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

struct node nodes[RIG_MAX_NODES];
struct net_options rig_options = {.secret = {{7, 11}}, .device = &rig_gpu, .timeout = 60 * SECOND};
int rig_driver_calls;
struct mapping rig_last_created;

static char **settings;
static bool idle;

static tutti_status create(struct device *device, enum memory_use use, size_t bytes, struct mapping *mapping)
{
    (void)device, (void)use;
    *mapping = (struct mapping){aligned_alloc(4096, round_up(bytes, 4096)), bytes};
    memset(mapping->address, 0xff, bytes);
    rig_last_created = *mapping;
    return TUTTI_OK;
}

static void unmap(struct device *device, struct mapping mapping)
{
    (void)device;
    free(mapping.address);
}

static tutti_status copy(struct device *device, void *to, const void *from, size_t bytes)
{
    (void)device;
    rig_driver_calls++;
    memcpy(to, from, bytes);
    return TUTTI_OK;
}

/* No adapter takes this for a dma-buf, so verbs must fall back to the address. */
static bool export_dma_buf(struct device *device, struct mapping range, int *fd, uint64_t *offset)
{
    (void)device;
    rig_driver_calls++;
    CHECK((uintptr_t)range.address % 4096 == 0 && range.bytes % 4096 == 0);
    *fd = memfd_create("dma-buf", 0);
    *offset = 0;
    return ftruncate(*fd, (off_t)range.bytes) == 0;
}

static const struct backend backend = {
    .kind = TUTTI_BACKEND_CUDA, .create = create, .unmap = unmap, .copy = copy, .export_dma_buf = export_dma_buf};
struct device rig_gpu = {.backend = &backend};

struct net_nearness rig_nearness(void *context, const char *adapter, const char *pci_path)
{
    (void)context, (void)adapter, (void)pci_path;
    return (struct net_nearness){.gpu_direct = true};
}

void rig_arguments(char **arguments)
{
    settings = arguments + 1;
}

void rig_settings(void)
{
    for (char **setting = settings; *setting; setting++) {
        char *name = strndup(*setting, strcspn(*setting, "="));
        setenv(name, *setting + strlen(name) + 1, 0);
        free(name);
    }
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

/* Peer info begins with the address. */
struct endpoint rig_address(int rank)
{
    struct endpoint address;
    memcpy(&address, &nodes[rank].info, sizeof address);
    return address;
}

unsigned char rig_byte(int rank, size_t offset)
{
    return (unsigned char)(1 + ((offset + 97 * (size_t)rank) * 2654435761U >> 13) % 255);
}

bool rig_holds(const unsigned char *target, int sender, size_t from, size_t bytes)
{
    return memcmp(target, nodes[sender].source + from, bytes) == 0;
}

bool rig_is_blank(const unsigned char *target, size_t bytes)
{
    return !bytes || (!target[0] && memcmp(target, target + 1, bytes - 1) == 0);
}

static void check_status(tutti_status status)
{
    if (status != TUTTI_OK)
        rank_fail("%s", tutti_last_error());
}

tutti_status rig_register(struct net *net, uint32_t number, void *address, size_t bytes, enum net_memory memory)
{
    struct region *region = NULL;
    const tutti_status status = net_pin(net, (struct net_region){address, bytes, .memory = memory}, &region);
    return status == TUTTI_OK ? net_publish(net, number, region) : status;
}

void rig_open(int count, size_t bytes)
{
    rig_settings();
    rig_options.ranks = count;
    for (int rank = 0; rank < count; rank++) {
        struct node *node = &nodes[rank];
        *node = (struct node){.source = malloc(bytes), .target = calloc(1, bytes), .words = calloc(RIG_WORDS, 8)};
        for (size_t i = 0; i < bytes; i++)
            node->source[i] = rig_byte(rank, i);
        rig_options.rank = rank;
        check_status(net_open(&rig_options, &node->net, &node->info));
        check_status(rig_register(node->net, SOURCE, node->source, bytes, NET_HOST));
        check_status(rig_register(node->net, TARGET, node->target, bytes, NET_HOST));
        check_status(rig_register(node->net, WORDS, (void *)node->words, RIG_WORDS * 8, NET_HOST));
    }
    for (int i = 0; i < count * count; i++)
        check_status(net_add_peer(nodes[i / count].net, i % count, &nodes[i % count].info));
}

void rig_close_node(int rank)
{
    net_close(nodes[rank].net);
    nodes[rank].net = NULL;
}

void rig_close(void)
{
    for (int rank = 0; rank < RIG_MAX_NODES; rank++) {
        rig_close_node(rank);
        free(nodes[rank].source);
        free(nodes[rank].target);
        free((void *)nodes[rank].words);
        nodes[rank] = (struct node){0};
    }
}

void rig_put(int sender, int receiver, uint64_t from, uint64_t to, uint64_t bytes, uint64_t value)
{
    const struct net_put put = {{SOURCE, from}, {TARGET, to}, bytes, value != 0, {WORDS, 8 * sender}, value};
    check_status(net_put(nodes[sender].net, receiver, &put));
}

static void step_within(uint64_t nap)
{
    struct pollfd polls[RIG_MAX_NODES];
    int count = 0;
    for (struct node *node = nodes; idle && node < nodes + rig_options.ranks; node++) {
        if (node->net && !node->stopped) {
            nap = least(nap, net_prepare_sleep(node->net));
            polls[count++] = (struct pollfd){net_descriptor(node->net), POLLIN, 0};
        }
    }
    const struct timespec time = clock_timespec(nap);
    if (idle)
        ppoll(polls, count, &time, NULL);
    idle = true;
    for (struct node *node = nodes; node < nodes + rig_options.ranks; node++)
        if (node->net && !node->stopped && net_progress(node->net))
            idle = false;
}

void rig_step(void)
{
    step_within(3600 * SECOND);
}

int rig_run_for(double seconds)
{
    int steps = 0;
    for (uint64_t now = clock_now(), end = now + (uint64_t)(seconds * SECOND); now < end; now = clock_now(), steps++)
        step_within(end - now);
    return steps;
}

void rig_leave_descriptors(int count)
{
    static struct rlimit usual;
    if (!usual.rlim_cur)
        CHECK_EQUAL(getrlimit(RLIMIT_NOFILE, &usual), 0);
    struct rlimit limit = usual;
    if (count >= 0)
        for (limit.rlim_cur = 0; fcntl((int)limit.rlim_cur, F_GETFD) >= 0 || count--;)
            limit.rlim_cur++;
    CHECK_EQUAL(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

static bool is_listener(const union address *address)
{
    bool found = false;
    for (int rank = 0; rank < rig_options.ranks && address->any.sa_family == AF_INET; rank++)
        found |= address_is_loopback(address) && ntohs(address->v4.sin_port) == rig_address(rank).port;
    return found;
}

/* Connecting a socket to no address resets it. A socket thread may be reading it, which is the point, so the call is
 * one that ThreadSanitizer does not see. */
bool rig_reset_connection(uint64_t choice)
{
    int sockets[256], count = 0;
    for (int fd = 3; fd < 256; fd++) {
        union address own = {.v6 = {0}}, peer = own;
        if (getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
            getsockname(fd, &own.any, &(socklen_t){sizeof own}) == 0 && (is_listener(&own) || is_listener(&peer)))
            sockets[count++] = fd;
    }
    const struct sockaddr nowhere = {.sa_family = AF_UNSPEC};
    return count && syscall(SYS_connect, sockets[choice % count], &nowhere, sizeof nowhere) == 0;
}

uint64_t rig_draw(void)
{
    static uint64_t state = 1;
    state = state * 6364136223846793005U + 1442695040888963407U;
    return state >> 33;
}

int rig_count_entries(const char *path)
{
    int count = 0;
    DIR *folder = opendir(path);
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

void rig_check_no_failure(void)
{
    for (const struct node *node = nodes; node < nodes + rig_options.ranks; node++)
        for (int peer = 0; node->net && peer < rig_options.ranks; peer++)
            if (net_failure(node->net, peer))
                rank_fail("%s", net_failure(node->net, peer));
}
