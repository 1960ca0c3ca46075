/* How kernels reach other domains. They fill a slot of their remote port and post a transfer. The proxy carries the
 * slot to the peer's remote port and then sets one of its words, which the peer's kernel polls.
 *
 * Inside a domain, every rank reads every signature. Between domains only neighbours talk, and yet no rank ends a
 * collective before all have begun the same one:
 *   - a rank sends nothing to another domain before it has checked the signatures of its domain;
 *   - each signal holds a token made from the signature and the sequence number, so no other call accepts it;
 *   - a chain of such signals leads from every domain to every rank. The data makes those chains where every result
 *     depends on every input. Otherwise the domains pass a barrier.
 * So results are never made from another call's data, and slots are safe to use again two calls later. Ranks that
 * differ only wait, until their hosts' watchdog (health/watchdog.h) finds out why. */
#ifndef TUTTI_KERNELS_PRIMS_REMOTE_H
#define TUTTI_KERNELS_PRIMS_REMOTE_H

#include "abi/plan.h"
#include "abi/transfer.h"
#include "kernels/prims/call.h"

/* A signal is its call's token plus a count, and a sender is never this far ahead of its receiver. */
enum { TOKEN_RANGE = 1 << 16 };

DEVICE uint64_t token_for(uint64_t stamp, uint64_t sequence)
{
    return stamp + sequence * UINT64_C(0x9e3779b97f4a7c15);
}

DEVICE uint64_t token_of(const struct plan_arguments *arguments, uint64_t sequence)
{
    return token_for(arguments->stamp, sequence);
}

/* Follows look_around() for a rank of another domain. The load pairs with the host's store in health/watchdog.c. */
DEVICE uint64_t note_if_gone(const struct remote *remote, int rank, uint64_t since)
{
    return since && load_acquire(&remote_peer_at(remote->words, rank)->gone) ? since | SAW_GONE : since;
}

/* Pairs with the network's store of the signal. */
DEVICE bool remote_await(const struct remote *remote, struct call_ref call, int rank, const uint64_t *word,
                         uint64_t goal)
{
    for (struct wait wait = {0, 0}; load_acquire(word) - goal >= TOKEN_RANGE;)
        if (RARELY(is_time_to_look(call.context->state, &wait)) &&
            !(wait.since = note_if_gone(remote, rank, look_around(call, REMOTE | rank, wait.since))))
            return false;
    return true;
}

/* Only the peer of the oldest request can hold up the queue. If that one is gone, the host gives its requests up. */
DEVICE bool await_queue(const struct remote *remote, struct call_ref call, uint64_t ticket)
{
    for (struct wait wait = {0, 0}; !has_reached(load_acquire(remote->queue.done), ticket);) {
        if (!RARELY(is_time_to_look(call.context->state, &wait)))
            continue;
        const uint64_t oldest = peek(&remote->queue.slots[peek(remote->queue.done) & remote->queue.mask].head);
        if (!(wait.since = look_around(call, REMOTE | (int)((uint32_t)oldest >> 8), wait.since)))
            return false;
    }
    return true;
}

/* After a team_sync(), if the team has filled the slot or read one. */
DEVICE bool remote_post(const struct remote *remote, struct call_ref call, int rank, uint32_t verb,
                        struct transfer transfer)
{
    const uint64_t ticket = tutti_queue_take(remote->queue);
    if (RARELY(!tutti_queue_has_room(remote->queue, ticket)) && !await_queue(remote, call, ticket - remote->queue.mask))
        return false;
    tutti_queue_post(remote->queue, ticket, (uint32_t)rank, verb, transfer_pack(transfer.to, transfer.from),
                     transfer_pack(transfer.bytes, transfer.word), transfer.value);
    return true;
}

/* ---- A launch's first and last steps, if the communicator has a remote port and has not failed ---- */

DEVICE void remote_begin(const struct team *team, const struct remote *remote, struct call_ref call, bool is_collective)
{
    if (team->index != 0 || team->thread != team->threads - 1)
        return;
    struct remote_status *status = &remote->words->status;
    post(&status->started, team->launches + 1);
    if (!is_collective)
        return;
    const struct signature signature = signature_tagged(*call.signature, call.sequence);
    post(&status->call.what, signature.what);
    post(&status->call.count, signature.count);
    post(&status->begun, call.sequence + 1);
}

/* By the whole team. It waits until the network has taken what was posted, for the process may exit as soon as the
 * launch ends. The last team to get here tells the host. */
DEVICE bool remote_end(const struct team *team, const struct remote *remote, struct call_ref call, bool ok,
                       uint32_t calls)
{
    struct state *state = team->context->state;
    ok = !team_any(team, !ok);
    if (team->thread != 0 || !ok)
        return ok;
    if (!await_queue(remote, call, peek(remote->queue.tickets)))
        return false;
    if (team->count > 1 && tutti_fetch_add(&state->arrivals, 1) != (uint64_t)team->count - 1)
        return true;
    post(&state->arrivals, 0);
    post(&remote->words->status.finished, call.sequence + calls);
    post(&remote->words->status.ended, team->launches + 1);
    return true;
}

/* ---- Barriers between domains. In stage s the first rank of domain d signals that of domain d + 2^s, so after the
 * last stage each has heard from all. It then tells the rest of its domain. One thread does it all, in a team that has
 * checked the domain's signatures. ---- */

DEVICE bool signal_stage(const struct team *team, const struct plan_arguments *arguments, struct call_ref call,
                         int stage)
{
    struct remote_words *words = arguments->remote.words;
    const struct transfer transfer = {0, 0, 0, remote_offset(words, &words->barriers[team->sequence % 2][stage]),
                                      token_of(arguments, team->sequence)};
    return remote_post(&arguments->remote, call, arguments->domain_barrier.to[stage], VERB_TRANSFER, transfer);
}

/* By the whole team. The first stage runs beside the call's data. */
DEVICE bool enter_domain_barrier(const struct team *team, const struct plan_arguments *arguments, struct call_ref call)
{
    if (team->rank != 0)
        return true;
    return !team_any(team, !check_signatures(team, call)) &&
           !team_any(team, team->thread == 0 && !signal_stage(team, arguments, call, 0));
}

DEVICE bool leave_domain_barrier(const struct team *team, const struct plan_arguments *arguments, struct call_ref call)
{
    const uint64_t token = token_of(arguments, team->sequence);
    if (team->rank != 0) {
        for (struct wait wait = {0, 0}; load_acquire(&header(team->context->heap)->released.value) != token;)
            if (!keep_waiting(call, &wait, 0))
                return false;
        return true;
    }
    ROLLED for (int stage = 0; stage < arguments->domain_barrier.stages;
                stage++) if ((stage && !signal_stage(team, arguments, call, stage)) ||
                             !remote_await(&arguments->remote, call, arguments->domain_barrier.from[stage],
                                           &arguments->remote.words->barriers[team->sequence % 2][stage],
                                           token)) return false;
    ROLLED for (int member = 1; member < team->size; member++)
        post(&header(heap_of(team->context, member))->released.value, token);
    return true;
}

#endif
