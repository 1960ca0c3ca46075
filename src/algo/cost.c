#include "algo/cost.h"

/* Where all send to all, the link between two halves carries this many times what one rank sends. */
static double port_rate(const struct domain *domain, bool spreads)
{
    const double rate = domain->port_rate > 0 ? domain->port_rate : domain_link(domain)->port_rate, n = domain->size;
    return domain->uneven && spreads && n > 2 ? rate * 4 * (n - 1) / (n * n) : rate;
}

static double network_time(const struct domain *domain, uint64_t bytes)
{
    const struct network_model *network = &network_models[domain->network];
    const double rate = domain->adapter_rate > 0 ? domain->adapter_rate : network->rate;
    if (!domain->network)
        return 0;
    return (double)bytes / (network->most_rate > 0 && rate > network->most_rate ? network->most_rate : rate);
}

/* That of the slowest resource: the blocks, a rank's link, the fabric that all ranks share, or the network. */
static double transfer_time(const struct domain *domain, const struct workload *load)
{
    const struct link_model *link = domain_link(domain);
    const struct processor_model *processor = link->processor;
    const double swell = load->staged ? 1 : (double)processor->packet_bytes / processor->packet_payload;
    const double remote = load->remote_bytes;
    double time = network_time(domain, (uint64_t)remote) + load->puts * network_models[domain->network].message;
    double all_writes = 0;
    for (int rank = 0; rank < 2; rank++) {
        const struct traffic *traffic = &load->ranks[rank];
        const double sent = traffic->sent * swell, received = traffic->received * swell;
        const double writes = sent + remote + traffic->stored;
        const double work = writes + 0.8 * (received + remote) + processor->fold_weight[load->staged] * traffic->folded;
        time = longer(time, work / (load->blocks * processor->block_rate));
        if (link->port_rate > 0)
            time = longer(time, longer(sent, received) / port_rate(domain, !load->to_neighbours));
        all_writes += writes * (rank ? domain->size - 1 : 1);
    }
    return link->fabric_rate[load->staged] > 0 ? longer(time, all_writes / link->fabric_rate[load->staged]) : time;
}

/* A team's rounds follow each other, except along a chain, where a round is one step. */
static double wait_time(const struct domain *domain, const struct workload *load)
{
    const struct link_model *link = domain_link(domain);
    const double step = load->steps ? link->processor->step_time[load->staged] : 0;
    const double hop = (load->staged ? link->flag_hop : link->packet_hop) + step;
    const double remote_hop = network_models[domain->network].hop +
                              (load->staged ? 0 : load->remote_piece / link->processor->remote_packet_rate);
    const double path = load->hops * hop + load->remote_hops * remote_hop;
    const double round = longer(load->steps > 1 ? path : 0, load->steps * (load->staged ? hop : step));
    return longer(path, round) + longer(load->rounds - 1, 0) * round;
}

double cost_microseconds(const struct domain *domain, const struct workload *workload)
{
    const struct link_model *link = domain_link(domain);
    const double waits = wait_time(domain, workload), transfer = transfer_time(domain, workload);
    const double start = link->processor->launch + workload->peers * link->crowding[workload->staged];
    if (!workload->steps)
        return start + waits + transfer + network_time(domain, workload->remote_tail);
    /* In a staged program, one team's waits hide in part behind the others' data. */
    return start + (workload->staged ? (waits + transfer + longer(waits, transfer)) / 2 : waits + transfer);
}
