#include "net/verbs/ib_ports.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/log.h"
#include "base/settings.h"

enum { MAX_READS = 16, WORD_BYTES = 64 };

/* ---- The library ---- */

struct verbs_calls ibv;
static bool loaded;

static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
#define FIND(name) (*(void **)&ibv.name = dlsym(library, "ibv_" #name))
#define AND_FIND(name) &&FIND(name)
    loaded = library && FIND(query_port) VERBS_CALLS(AND_FIND);
    if (!loaded)
        return;
    FIND(reg_mr_iova2);
    FIND(reg_dmabuf_mr);
    FIND(query_ece);
    FIND(set_ece);
    /* Before Linux 5.12, a fork could part a process from the pages that its adapter writes. */
    ibv.fork_init();
}

/* ---- Settings ---- */

static const uint8_t ipv4_prefix[12] = {[10] = 0xff, [11] = 0xff};

bool ib_port_is_allowed(const char *adapter, int port)
{
    const char *text = setting_text(SETTING_IB_HCA);
    if (!text)
        return true;
    const bool excludes = *text == '^', exact = text[excludes] == '=';
    for (text += excludes + exact; *(text += strspn(text, ", ")); text += strcspn(text, ", ")) {
        const size_t length = strcspn(text, ":, ");
        const bool any_port = text[length] != ':' || strchr(":, ", text[length + 1]);
        if (strncmp(adapter, text, length) == 0 && !(exact && adapter[length]) &&
            (any_port || strtol(text + length + 1, NULL, 10) == port))
            return !excludes;
    }
    return excludes;
}

static bool read_subnet(const char *text, struct gid_preferences *preferences)
{
    char address[INET6_ADDRSTRLEN], *end = NULL;
    const size_t length = strcspn(text, "/");
    snprintf(address, sizeof address, "%.*s", (int)length, text);
    const long bits = text[length] && text[length + 1] ? strtol(text + length + 1, &end, 10) : -1;
    preferences->ipv4 = !strchr(address, ':');
    memcpy(preferences->subnet, ipv4_prefix, sizeof ipv4_prefix);
    if (bits < 0 || *end || bits > (preferences->ipv4 ? 32 : 128))
        return false;
    preferences->subnet_bits = (int)bits + (preferences->ipv4 ? 96 : 0);
    return inet_pton(preferences->ipv4 ? AF_INET : AF_INET6, address,
                     preferences->subnet + (preferences->ipv4 ? 12 : 0)) == 1;
}

tutti_status gid_read_preferences(struct gid_preferences *preferences)
{
    const char *family = setting_text(SETTING_IB_ADDR_FAMILY), *range = setting_text(SETTING_IB_ADDR_RANGE);
    *preferences = (struct gid_preferences){.version = (int)setting_integer(SETTING_IB_ROCE_VERSION),
                                            .ipv4 = !family || strcmp(family, "AF_INET6") != 0};
    if (family && preferences->ipv4 && strcmp(family, "AF_INET") != 0)
        setting_complain(SETTING_IB_ADDR_FAMILY);
    if (range && !read_subnet(range, preferences))
        return fail(TUTTI_ERROR_USAGE, "NCCL_IB_ADDR_RANGE=%.100s: it must be a subnet, such as 10.1.0.0/16", range);
    return TUTTI_OK;
}

int gid_score(const struct gid_preferences *preferences, const uint8_t gid[16], int version)
{
    static const uint8_t zeros[16];
    const bool link_local = gid[0] == 0xfe && (gid[1] & 0xc0) == 0x80;
    if (memcmp(gid, zeros, 16) == 0 || (link_local && memcmp(gid + 8, zeros, 8) == 0))
        return 0;
    for (int bit = 0; bit < preferences->subnet_bits; bit++)
        if ((gid[bit / 8] ^ preferences->subnet[bit / 8]) & 0x80 >> bit % 8)
            return 0;
    const bool ipv4 = memcmp(gid, ipv4_prefix, sizeof ipv4_prefix) == 0;
    return 1 + 4 * !link_local + 2 * (ipv4 == preferences->ipv4) + (version == preferences->version);
}

/* ---- Finding ports. Opening an adapter is slow, so /sys speaks for those that we do not take. ---- */

/* The start of a port's file, or "". */
static const char *read_word(const struct ibv_device *device, int port, const char *file, char word[WORD_BYTES])
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/ports/%d/%s", device->ibdev_path, port, file);
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t bytes = fd < 0 ? 0 : read(fd, word, WORD_BYTES - 1);
    word[bytes < 0 ? 0 : bytes] = '\0';
    if (fd >= 0)
        close(fd);
    return word;
}

/* The ports of one kind of fabric. An id is 256 times the device's index, and the port. */
struct ib_fabric {
    struct net_adapter *adapters;
    int count;
    uint64_t megabits;
};

static bool find_ports(const struct transport *transport, struct ibv_device **devices, struct ib_fabric fabrics[2])
{
    for (int i = 0; devices[i]; i++) {
        const struct ibv_device *device = devices[i];
        char word[WORD_BYTES], link[PATH_MAX], path[PATH_MAX];
        snprintf(link, sizeof link, "%s/device", device->ibdev_path);
        for (int port = 1;
             device->transport_type == IBV_TRANSPORT_IB && port < 256 && *read_word(device, port, "state", word);
             port++) {
            if (strtol(word, NULL, 10) != IBV_PORT_ACTIVE || !ib_port_is_allowed(device->name, port))
                continue;
            struct ib_fabric *fabric = &fabrics[*read_word(device, port, "link_layer", word) == 'E'];
            struct net_adapter *grown = realloc(fabric->adapters, (fabric->count + 1) * sizeof *grown);
            if (!grown)
                return false;
            const uint64_t megabits = 1000 * strtoull(read_word(device, port, "rate", word), NULL, 10);
            fabric->adapters = grown;
            grown[fabric->count++] =
                adapter_describe(transport, 256 * i + port, device->name, realpath(link, path) ? path : "", megabits);
            fabric->megabits += megabits + 1;
        }
    }
    return true;
}

/* ---- Memory ---- */

/* The adapter writes a completion in strict order, so that passes none of the relaxed writes before it. Only a flush
 * reads, and only its own target. */
static struct ibv_mr *pin(const struct ib_ports *ports, const struct ib_port *port, const struct region *region,
                          const struct dma_buf *buffer)
{
    const bool relaxed = ports->relaxed && !region->strictly_ordered;
    const int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                       (region->strictly_ordered ? IBV_ACCESS_REMOTE_READ : 0) |
                       (relaxed ? IBV_ACCESS_RELAXED_ORDERING : 0);
    struct ibv_mr *made = buffer ? ibv.reg_dmabuf_mr(port->domain, buffer->offset, buffer->pages.bytes,
                                                     (uintptr_t)buffer->pages.address, buffer->fd, access)
                                 : NULL;
    if (made)
        return made;
    return relaxed ? ibv.reg_mr_iova2(port->domain, region->address, region->bytes, (uintptr_t)region->address, access)
                   : ibv.reg_mr(port->domain, region->address, region->bytes, access);
}

bool ib_ports_pin(struct transport *transport, struct region *region)
{
    const struct ib_ports *ports = transport->state;
    struct dma_buf buffer;
    const bool exported = ibv.reg_dmabuf_mr && region_export(transport->options->device, region, &buffer);
    int count = 0;
    for (struct ibv_mr *made;
         count < ports->count && (made = pin(ports, &ports->at[count], region, exported ? &buffer : NULL)); count++) {
        region->pins[count] = made;
        region->keys[count] = made->rkey;
    }
    const int error = errno;
    if (exported)
        close(buffer.fd);
    if (count < ports->count)
        ib_ports_unpin(transport, region);
    errno = error;
    return count == ports->count;
}

void ib_ports_unpin(struct transport *transport, struct region *region)
{
    (void)transport;
    for (int i = 0; i < MAX_ADAPTERS && region->pins[i]; i++) {
        ibv.dereg_mr(region->pins[i]);
        region->pins[i] = NULL;
    }
}

static void drop_flush_target(struct transport *transport, struct region *target)
{
    struct device *device = transport->options->device;
    ib_ports_unpin(transport, target);
    if (target->address)
        device->backend->unmap(device, (struct mapping){target->address, target->bytes});
    *target = (struct region){0};
}

/* Whether there is a dma-buf or a peer-memory module that these adapters take shows only by trying. */
static bool reaches_gpu(struct transport *transport, struct ib_ports *ports)
{
    struct device *device = transport->options->device;
    struct mapping memory;
    if (device->backend->create(device, MEMORY_FOR_HEAP, 64 * KIB, &memory) != TUTTI_OK)
        return false;
    ports->flush_target =
        (struct region){.address = memory.address, .bytes = memory.bytes, .on_device = true, .strictly_ordered = true};
    const bool reaches = ib_ports_pin(transport, &ports->flush_target);
    if (!reaches)
        log_info(LOG_INIT | LOG_NET, "NET/IB: no GPUDirect, by dma-buf or by a module such as nvidia_peermem: %m");
    if (!reaches || !transport->flushes)
        drop_flush_target(transport, &ports->flush_target);
    return reaches;
}

/* ---- Opening ports ---- */

static tutti_status choose_gid(struct ib_port *port, int entries)
{
    struct gid_preferences preferences;
    const tutti_status status = gid_read_preferences(&preferences);
    if (status != TUTTI_OK)
        return status;
    const int given = (int)setting_integer(SETTING_IB_GID_INDEX);
    const bool searches = given < 0 && port->address.ethernet;
    const int first = given < 0 ? 0 : given, end = searches ? (int)least(entries, 256) : first + 1;
    preferences.subnet_bits *= searches;
    int best = 0;
    for (int index = first; index < end; index++) {
        union ibv_gid gid;
        char file[WORD_BYTES], type[WORD_BYTES];
        if (ibv.query_gid(port->context, port->number, index, &gid) != 0 || !gid_score(&preferences, gid.raw, 0))
            continue;
        snprintf(file, sizeof file, "gid_attrs/types/%d", index);
        read_word(port->context->device, port->number, file, type);
        const int score = gid_score(&preferences, gid.raw, strstr(type, "v2") ? 2 : strstr(type, "v1") ? 1 : 0);
        if (score > best) {
            best = score;
            port->gid_index = (uint8_t)index;
            port->address.gid = gid;
        }
    }
    if (best)
        return TUTTI_OK;
    if (given >= 0)
        return fail(TUTTI_ERROR_USAGE, "NCCL_IB_GID_INDEX=%d: %s has no such GID; unset, Tutti finds one", given,
                    port->name);
    return fail(TUTTI_ERROR_USAGE, "%s has no GID%s; NCCL_IB_HCA picks other ports", port->name,
                preferences.subnet_bits ? " in NCCL_IB_ADDR_RANGE" : "");
}

static bool ends_sleep(const struct transport *transport, int fd)
{
    return fcntl(fd, F_SETFL, O_NONBLOCK) == 0 &&
           epoll_ctl(transport->poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.ptr = NULL}}) == 0;
}

static tutti_status open_port(struct transport *transport, struct ib_port *port, struct ibv_device *device, int number)
{
    struct ibv_device_attr adapter;
    struct ibv_port_attr attributes = {0};
    snprintf(port->name, sizeof port->name, "%.63s:%d", device->name, (uint8_t)number);
    port->number = (uint8_t)number;
    if (!(port->context = ibv.open_device(device))) {
        const tutti_status status = transport_decline(transport, "verbs cannot open %s: %m", port->name);
        log_warn("%s", transport->reason);
        return status;
    }
    if (ibv.query_device(port->context, &adapter) != 0 ||
        ibv.query_port(port->context, port->number, &attributes) != 0 ||
        !(port->domain = ibv.alloc_pd(port->context)) || !(port->channel = ibv.create_comp_channel(port->context)) ||
        !ends_sleep(transport, port->channel->fd) || !ends_sleep(transport, port->context->async_fd))
        return fail_system("cannot set up %s", port->name);
    port->max_bytes = attributes.max_msg_sz;
    port->address = (struct qp_address){
        .lid = attributes.lid,
        .mtu = attributes.active_mtu,
        .reads = least(least(adapter.max_qp_rd_atom, adapter.max_qp_init_rd_atom), MAX_READS),
        .ethernet = attributes.link_layer == IBV_LINK_LAYER_ETHERNET,
        .needs_grh = attributes.flags & IBV_QPF_GRH_REQUIRED,
    };
    const tutti_status status = choose_gid(port, attributes.gid_tbl_len);
    if (status == TUTTI_OK)
        log_info(LOG_NET, "NET/IB: rank %d takes %s (%s), with GID %d", transport->options->rank, port->name,
                 port->address.ethernet ? "RoCE" : "InfiniBand", port->gid_index);
    return status;
}

static void close_port(struct ib_port *port)
{
    if (port->channel)
        ibv.destroy_comp_channel(port->channel);
    if (port->domain)
        ibv.dealloc_pd(port->domain);
    if (port->context)
        ibv.close_device(port->context);
}

/* The rank can do without it. */
static void open_standby(struct transport *transport, struct ib_ports *ports, struct ibv_device **devices, int id)
{
    struct ib_port *port = &ports->at[ports->count];
    if (open_port(transport, port, devices[id / 256], id % 256) == TUTTI_OK)
        ports->count++;
    else
        close_port(port);
}

static void read_settings(struct ib_ports *ports)
{
    ports->relaxed = ibv.reg_mr_iova2 && setting_integer(SETTING_IB_RELAXED_ORDERING);
    ports->exchanges_options = ibv.query_ece && ibv.set_ece && setting_integer(SETTING_ECE_ENABLE);
    ports->settings = (struct ibv_qp_attr){
        .pkey_index = setting_integer(SETTING_IB_PKEY),
        .timeout = setting_integer(SETTING_IB_TIMEOUT),
        .retry_cnt = setting_integer(SETTING_IB_RETRY_COUNT),
        .rnr_retry = 7,      /* without end: the receiver's thread may be busy */
        .min_rnr_timer = 12, /* 0.64 ms */
        .ah_attr = {.sl = setting_integer(SETTING_IB_SERVICE_LEVEL),
                    .grh = {.hop_limit = 255, .traffic_class = setting_integer(SETTING_IB_TRAFFIC_CLASS)}},
    };
}

static void list_ports(struct net_traits *traits, const struct ib_fabric *fabric)
{
    traits->port_count = (int)least(fabric->count, sizeof traits->ports / sizeof *traits->ports);
    for (int i = 0; i < traits->port_count; i++)
        snprintf(traits->ports[i], sizeof *traits->ports, "%.63s:%d", fabric->adapters[i].name,
                 (uint8_t)fabric->adapters[i].id);
}

/* A host may have ports on two fabrics, one of them for storage. The one with more bandwidth is ours. */
static tutti_status open_best(struct transport *transport, struct ib_ports *ports, struct ibv_device **devices)
{
    struct ib_fabric fabrics[2] = {0};
    tutti_status status = find_ports(transport, devices, fabrics) ? TUTTI_OK : fail_system("cannot list the adapters");
    const struct ib_fabric *fabric = &fabrics[fabrics[1].megabits > fabrics[0].megabits];
    const char *filter = setting_text(SETTING_IB_HCA);
    if (status == TUTTI_OK && !fabric->count)
        status = transport_decline(transport, "verbs has no active port%s%.100s", filter ? " under NCCL_IB_HCA=" : "",
                                   filter ? filter : "");
    list_ports(&transport->traits, fabric);
    transport->traits.roce = fabric == &fabrics[1];
    transport->traits.relaxed_ordering = ports->relaxed;
    const int share = status == TUTTI_OK ? adapters_choose(transport, fabric->adapters, fabric->count) : 0;
    while (status == TUTTI_OK && ports->count < share) {
        const int id = fabric->adapters[ports->count].id;
        status = open_port(transport, &ports->at[ports->count++], devices[id / 256], id % 256);
    }
    ports->active = share;
    if (status == TUTTI_OK && transport->standby >= 0)
        open_standby(transport, ports, devices, transport->standby);
    free(fabrics[0].adapters);
    free(fabrics[1].adapters);
    return status;
}

tutti_status ib_ports_open(struct transport *transport)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct ib_ports *ports = transport->state;
    /* Without the kernel's part, the library would only cost time and descriptors. */
    if (access("/dev/infiniband", F_OK) != 0)
        return transport_decline(transport, "verbs has no adapter in /dev/infiniband");
    pthread_once(&once, load);
    struct ibv_device **devices = loaded ? ibv.get_device_list(NULL) : NULL;
    if (!devices)
        return transport_decline(transport,
                                 loaded ? "verbs cannot list its adapters" : "libibverbs.so.1 is not installed");
    read_settings(ports);
    const tutti_status status = open_best(transport, ports, devices);
    ibv.free_device_list(devices);
    transport->traits.gpu_direct = status == TUTTI_OK && transport->traits.gpu_direct && reaches_gpu(transport, ports);
    return status;
}

void ib_ports_close(struct transport *transport)
{
    struct ib_ports *ports = transport->state;
    drop_flush_target(transport, &ports->flush_target);
    for (int i = 0; i < ports->count; i++)
        close_port(&ports->at[i]);
}

/* ---- Events ---- */

bool ib_port_read_events(const struct transport *transport, struct ib_port *port)
{
    const bool was_down = port->is_down;
    for (struct ibv_async_event event; ibv.get_async_event(port->context, &event) == 0; ibv.ack_async_event(&event)) {
        const enum ibv_event_type type = event.event_type;
        const bool is_change =
            (type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_PORT_ACTIVE) && event.element.port_num == port->number;
        const bool is_fatal = type == IBV_EVENT_DEVICE_FATAL || type == IBV_EVENT_CQ_ERR || type == IBV_EVENT_SRQ_ERR;
        if (!is_change && !is_fatal)
            continue;
        port->is_down = type != IBV_EVENT_PORT_ACTIVE;
        log_alert("%s of rank %d is %s (\"%s\")", port->name, transport->options->rank, port->is_down ? "down" : "up",
                  ibv.event_type_str(type));
    }
    return port->is_down && !was_down;
}

/* ---- Queue pairs ---- */

struct ibv_qp *qp_create(const struct ib_ports *ports, const struct ib_port *port, enum qp_role role,
                         struct ibv_qp_init_attr *wanted)
{
    struct ibv_qp *qp = ibv.create_qp(port->domain, wanted);
    if (!qp) {
        wanted->cap.max_inline_data = 0;
        qp = ibv.create_qp(port->domain, wanted);
    }
    struct ibv_qp_attr attributes = ports->settings;
    attributes.qp_state = IBV_QPS_INIT;
    attributes.port_num = port->number;
    attributes.qp_access_flags = role == QP_RECEIVES  ? IBV_ACCESS_REMOTE_WRITE
                                 : role == QP_FLUSHES ? IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ
                                                      : 0;
    const int error =
        qp ? ibv.modify_qp(qp, &attributes, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) : 0;
    if (!error)
        return qp;
    ibv.destroy_qp(qp);
    errno = error;
    return NULL;
}

void qp_read_options(const struct ib_ports *ports, struct ibv_qp *qp, struct qp_address *address)
{
    address->has_options = ports->exchanges_options && ibv.query_ece(qp, &address->options) == 0;
}

int qp_connect(const struct ib_ports *ports, const struct ib_port *port, struct ibv_qp *qp,
               const struct qp_address *peer)
{
    const struct qp_address *own = &port->address;
    struct qp_options options = peer->options;
    if (ports->exchanges_options && peer->has_options)
        (void)ibv.set_ece(qp, &options); /* an adapter of another kind refuses, and keeps to the standard */
    struct ibv_qp_attr attributes = ports->settings;
    attributes.qp_state = IBV_QPS_RTR;
    attributes.path_mtu = least(own->mtu, peer->mtu);
    attributes.dest_qp_num = peer->number;
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = least(own->reads, peer->reads);
    attributes.ah_attr.port_num = port->number;
    attributes.ah_attr.dlid = peer->lid;
    attributes.ah_attr.is_global = own->ethernet || own->needs_grh || peer->needs_grh ||
                                   own->gid.global.subnet_prefix != peer->gid.global.subnet_prefix;
    attributes.ah_attr.grh.dgid = peer->gid;
    attributes.ah_attr.grh.sgid_index = port->gid_index;
    const int error = ibv.modify_qp(qp, &attributes,
                                    IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    attributes.qp_state = IBV_QPS_RTS;
    return error ? error
                 : ibv.modify_qp(qp, &attributes,
                                 IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                                     IBV_QP_MAX_QP_RD_ATOMIC);
}
