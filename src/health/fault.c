#include "health/fault.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "abi/counters.h"
#include "algo/ids.h"
#include "health/call_text.h"
#include "health/diagnosis.h"

enum { NAME_BYTES = CALL_TEXT_BYTES + 40 };

const char *fault_late_hint(const struct rank_info *info, char text[STATUS_TEXT_BYTES])
{
    char buffer[BOOTSTRAP_STOPPED_BYTES];
    const char *silent = bootstrap_describe_silent(info->bootstrap, buffer);
    const struct finding finding = diagnosis_finding(info->diagnosis);
    /* Silence on another host takes a while to show. */
    const bool seems_late = bootstrap_host_count(info->bootstrap) == 1 || info->options->timeout >= 2;
    const bool is_late = !*silent && (*finding.text ? finding.is_only_late : seems_late);
    const bool may_lack_room =
        !*silent && info->placement->ranks_on_device > 1 && (finding.is_queued || !*finding.text);
    snprintf(text, STATUS_TEXT_BYTES, "%s%s%s%.800s%s", silent, is_late ? "; it is running, and only late" : "",
             !*finding.text ? ""
             : is_late      ? ": "
                            : "; the cause: ",
             finding.text,
             may_lack_room
                 ? "; or its kernel finds no room on the GPU that the ranks share: lower NCCL_MAX_CTAS, or for "
                   "threads raise CUDA_DEVICE_MAX_CONNECTIONS"
                 : "");
    return text;
}

/* Where the wait was, as in "collective 12, barrier" or "channel 3". */
static void name_wait(const struct fault_record *fault, char name[NAME_BYTES])
{
    char call[CALL_TEXT_BYTES];
    if (fault->on_channel)
        snprintf(name, NAME_BYTES, "channel %d", fault->channel);
    else if (collective_is_p2p(signature_field(fault->wait.mine, FIELD_COLLECTIVE)))
        call_text(fault->wait.mine, name);
    else
        snprintf(name, NAME_BYTES, "collective %" PRIu64 ", %s", fault->wait.sequence - FIRST_SEQUENCE + 1,
                 call_text(fault->wait.mine, call));
}

static void format_mismatch(const struct fault *wait, int rank, const char *call, char text[STATUS_TEXT_BYTES])
{
    const int peer = (int)wait->peer;
    const int mine = signature_field(wait->mine, FIELD_VARIANT), theirs = signature_field(wait->theirs, FIELD_VARIANT);
    char other[CALL_TEXT_BYTES];
    if (!same_user_call(wait->mine, wait->theirs))
        snprintf(text, STATUS_TEXT_BYTES, "the calls differ: rank %d made %s, but rank %d made %s", rank, call, peer,
                 call_text(wait->theirs, other));
    else if (mine == theirs && mine < FIRST_LOADED_ID)
        snprintf(text, STATUS_TEXT_BYTES,
                 "rank %d and rank %d ran %s, as %s, on different numbers of blocks: NCCL_TUNER_PLUGIN must answer the "
                 "same on every rank",
                 rank, peer, call, id_name(mine));
    else if (mine == theirs && mine != NVLS_ID)
        snprintf(text, STATUS_TEXT_BYTES, "rank %d and rank %d ran %s, by different plans", rank, peer, call);
    else
        snprintf(text, STATUS_TEXT_BYTES,
                 "rank %d ran %s, as %s, but rank %d as %s: all must force the same algorithm, and load the same plans",
                 rank, call, id_name(mine), peer, id_name(theirs));
}

/* A failure spreads with its first cause, so that every rank names the same culprit. */
static tutti_status format_departure(const struct fault_record *fault, const struct rank_info *info, const char *call,
                                     char text[STATUS_TEXT_BYTES])
{
    const int rank = info->rank, peer = (int)fault->wait.peer;
    const tutti_status failure = atomic_load(&info->departures[peer].failure);
    const char *known = failure == TUTTI_OK ? how_left(info, peer) : info->departures[peer].cause;
    const char *how = known ? known : "is gone";
    if (failure != TUTTI_OK)
        snprintf(text, STATUS_TEXT_BYTES, "rank %d failed: %s", peer, how);
    else if (fault->on_channel)
        snprintf(text, STATUS_TEXT_BYTES, "rank %d %s while a kernel of rank %d waited for it on channel %d", peer, how,
                 rank, fault->channel);
    else
        snprintf(text, STATUS_TEXT_BYTES, "rank %d %s while rank %d needed it for %s", peer, how, rank, call);
    return failure == TUTTI_ERROR_MISMATCH && !fault->on_channel ? TUTTI_ERROR_MISMATCH : TUTTI_ERROR_PEER;
}

tutti_status fault_format(const struct fault_record *fault, const struct rank_info *info, char text[STATUS_TEXT_BYTES])
{
    if (fault->cause) {
        snprintf(text, STATUS_TEXT_BYTES, "%s", fault->cause);
        return fault->status;
    }
    const int peer = (int)fault->wait.peer;
    const char *waiter = fault->on_channel ? "a kernel of " : "", *preposition = fault->on_channel ? "on" : "in";
    char name[NAME_BYTES], hint[STATUS_TEXT_BYTES];
    name_wait(fault, name);
    switch (fault->wait.kind) {
    case FAULT_MISMATCH:
        format_mismatch(&fault->wait, info->rank, name, text);
        return TUTTI_ERROR_MISMATCH;
    case FAULT_GONE:
        return format_departure(fault, info, name, text);
    case FAULT_EXPERT:
        snprintf(text, STATUS_TEXT_BYTES,
                 "rank %d has %d in expert_ids for token %u, which is neither an expert nor -1, in %s", info->rank,
                 (int32_t)fault->wait.theirs.count, (uint32_t)(fault->wait.theirs.count >> 32), name);
        return TUTTI_ERROR_USAGE;
    case FAULT_TOKENS:
        snprintf(text, STATUS_TEXT_BYTES, "tokens is %u on rank %d, but the slot's dispatch had %u, in %s",
                 (uint32_t)fault->wait.theirs.count, info->rank, (uint32_t)(fault->wait.theirs.count >> 32), name);
        return TUTTI_ERROR_USAGE;
    case FAULT_COUNTS:
        snprintf(text, STATUS_TEXT_BYTES, "%s_counts[%u] of rank %d is negative or goes past the buffer's rows, in %s",
                 fault->wait.theirs.count >> 32 ? "send" : "recv", (uint32_t)fault->wait.theirs.count, info->rank,
                 name);
        return TUTTI_ERROR_USAGE;
    case FAULT_TIMEOUT:
        snprintf(text, STATUS_TEXT_BYTES, "%srank %d waited %g s for rank %d %s %s (TUTTI_TIMEOUT sets the limit)",
                 waiter, info->rank, info->options->timeout, peer, preposition, name);
        strncat(text,
                fault->on_channel ? bootstrap_describe_silent(info->bootstrap, hint) : fault_late_hint(info, hint),
                STATUS_TEXT_BYTES - 1 - strlen(text));
        return TUTTI_ERROR_TIMEOUT;
    default:
        snprintf(text, STATUS_TEXT_BYTES, "%srank %d gave up waiting for rank %d %s %s: %.750s", waiter, info->rank,
                 peer, preposition, name, *info->cause ? info->cause : "the communicator was destroyed");
        return TUTTI_ERROR_ABORTED;
    }
}
