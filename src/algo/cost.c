#include "algo/cost.h"

/* Of the bytes that each rank sends evenly to other parts, so many times as much crosses the link between two halves.
 */
static double crossing_factor(const struct domain *domain, int part)
{
    const double parts = (double)domain->size / part;
    return domain->uneven && parts > 1 ? domain->size * parts / (4 * (parts - 1)) : 1;
}

static double link_time(const struct domain *domain, const struct workload *load, double bytes, double swell)
{
    const double rate = domain->port_rate > 0 ? domain->port_rate : domain_link(domain)->port_rate;
    const double far = load->far_bytes * swell * crossing_factor(domain, (int)greatest(domain->part, 1));
    return longer(far, bytes * (load->to_neighbours ? 1 : crossing_factor(domain, 1))) / rate;
}

static double network_time(const struct domain *domain, uint64_t bytes)
{
    const struct network_model *network = &network_models[domain->network];
    const double rate = domain->adapter_rate > 0 ? domain->adapter_rate : network->rate;
    if (!domain->network)
        return 0;
    return (double)bytes / (network->most_rate > 0 && rate > network->most_rate ? network->most_rate : rate);
}

/* That of the slowest resource: the blocks, a rank's link, or the fabric that all ranks share. */
static double transfer_time(const struct domain *domain, const struct workload *load)
{
    const struct link_model *link = domain_link(domain);
    const struct processor_model *processor = link->processor;
    const double swell = load->staged ? 1 : (double)processor->packet_bytes / processor->packet_payload;
    const double remote = load->remote_bytes;
    double time = 0, all_writes = 0;
    for (int rank = 0; rank < 2; rank++) {
        const struct traffic *traffic = &load->ranks[rank];
        const double sent = traffic->sent * swell, received = traffic->received * swell;
        const double writes = sent + remote + traffic->stored;
        const double work = writes + 0.8 * (received + remote) + processor->fold_weight[load->staged] * traffic->folded;
        time = longer(time, work / (load->blocks * processor->block_rate));
        if (link->port_rate > 0)
            time = longer(time, link_time(domain, load, longer(sent, received), swell));
        all_writes += writes * (rank ? domain->size - 1 : 1);
    }
    return link->fabric_rate[load->staged] > 0 ? longer(time, all_writes / link->fabric_rate[load->staged]) : time;
}

/* A team's rounds follow each other, except along a chain, where a round costs only its steps. */
static double wait_time(const struct domain *domain, const struct workload *load)
{
    const struct link_model *link = domain_link(domain);
    const double step = load->steps ? link->processor->step_time[load->staged] : 0;
    const double hop = (load->staged ? link->flag_hop : link->packet_hop) + step;
    const double remote_hop = network_models[domain->network].hop +
                              (load->staged ? 0 : load->remote_piece / link->processor->remote_packet_rate);
    const double path = load->hops * hop + load->remote_hops * remote_hop;
    const double steps = load->steps * step + (load->staged ? load->signals * link->flag_hop : 0);
    const double round = longer(load->steps > 1 && !load->is_chain ? path : 0, steps);
    return longer(path, round) + longer(load->rounds - 1, 0) * round;
}

double cost_microseconds(const struct domain *domain, const struct workload *workload)
{
    const struct link_model *link = domain_link(domain);
    const struct network_model *network = &network_models[domain->network];
    const double wire = network_time(domain, (uint64_t)workload->remote_bytes),
                 proxy = workload->puts * network->message;
    const double remote = network->is_offloaded ? longer(wire, proxy) : wire + proxy;
    const double waits = wait_time(domain, workload), local = transfer_time(domain, workload);
    const double transfer = longer(local, remote);
    const double start = link->processor->launch + workload->peers * link->crowding[workload->staged];
    if (!workload->steps)
        return start + waits + transfer + network_time(domain, workload->remote_tail);
    if (!workload->staged)
        return start + waits + transfer;
    /* In a staged program, one team's waits hide in part behind the others' data. */
    if (!network->is_offloaded)
        return start + (waits + transfer + longer(waits, transfer)) / 2;
    /* An adapter works on some slots while the kernel fills or drains others, but for the first and the last. */
    const double kernel = (waits + local + longer(waits, local)) / 2, slower = longer(kernel, remote);
    return start + slower + (kernel + remote - slower) / longer(workload->rounds * workload->depth, 2);
}
