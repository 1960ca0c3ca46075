#include "bootstrap/uplink.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bootstrap/job_secret.h"
#include "bootstrap/registry.h"

/* Ranks of one host that are all on their way can still meet after the maker of their id has exited. */
#define GRACE_WITHOUT_MAKER (500 * MILLISECOND)

/* An earlier job may be about to give up a fixed port. */
#define GRACE_FOR_OTHER_SECRET SECOND

void uplink_open(struct uplink *uplink, const struct joiner *joiner)
{
    const struct invitation *invitation = &joiner->invitation;
    *uplink = (struct uplink){.joiner = joiner, .maker_rank = invitation->venue == VENUE_MAKER ? -1 : 0};
    uplink->line = (struct line){.connection = -1, .ended = invitation->venue == VENUE_NONE};
    uplink->is_near = invitation->venue == VENUE_MAKER && invitation->machine == id_machine();
    if (uplink->is_near)
        uplink->maker = process_watch(joiner->self.process, invitation->maker);
}

static void say(struct uplink *uplink, struct frame frame, const void *body)
{
    /* After a verdict the registry says no more, but still counts who comes. */
    if ((!uplink->line.ended || uplink->line.connection >= 0) && !line_put(&uplink->line, frame, body)) {
        line_close(&uplink->line);
        uplink->line.error = ENOMEM;
    }
    line_flush(&uplink->line);
}

void uplink_report(struct uplink *uplink, int rank, int size, const struct entry *entry, bool is_twin)
{
    const struct process_id *maker = &uplink->joiner->invitation.maker;
    struct arrival arrival = {*entry, size, uplink->is_near && memcmp(&entry->process, maker, sizeof *maker) == 0,
                              is_twin};
    uplink->has_maker |= arrival.is_maker;
    say(uplink, (struct frame){REPORT_ARRIVAL, (uint32_t)rank, .bytes = sizeof arrival}, &arrival);
}

void uplink_ask(struct uplink *uplink)
{
    uplink->missing[0] = '\0';
    say(uplink, (struct frame){.kind = REPORT_ASK}, NULL);
}

void uplink_condemn(struct uplink *uplink, tutti_status verdict, const char *cause, bool lasting)
{
    say(uplink, (struct frame){REPORT_VERDICT, verdict, lasting, strlen(cause)}, cause);
}

void uplink_polls(const struct uplink *uplink, struct polls *polls)
{
    struct pollfd some[TCP_DIAL_MAX_POLLS] = {line_poll(&uplink->line)};
    if (!uplink->line.ended)
        polls_add(polls, some, uplink->dial ? tcp_dial_polls(uplink->dial, some) : 1);
}

static void conclude(struct uplink *uplink, tutti_status verdict, const char *cause)
{
    if (uplink->verdict == TUTTI_OK && !uplink->roster) {
        uplink->verdict = verdict;
        snprintf(uplink->cause, sizeof uplink->cause, "%s", cause);
    }
}

static const char *keeper(const struct uplink *uplink)
{
    return uplink->joiner->invitation.venue == VENUE_MAKER ? "the process that made the id" : "rank 0";
}

static void note_failed_dial(struct uplink *uplink, enum sock_result result)
{
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause, "rank %d cannot %s %s%s: it tried %s", uplink->joiner->rank,
             result == SOCK_ERROR ? "reach" : "join", keeper(uplink),
             result == SOCK_ERROR      ? " (see NCCL_SOCKET_IFNAME there)"
             : result == SOCK_STRANGER ? ", which has another wire version"
                                       : ", which has exited, is behind a firewall, or has seen this id used",
             uplink->tried);
    uplink->failures++;
    uplink->next_dial = clock_now() + (uplink->failures < 25 ? uplink->failures : 25) * (10 * MILLISECOND);
    bool may_come = uplink->is_near || uplink->joiner->invitation.venue == VENUE_FIXED;
    if (result == SOCK_STRANGER)
        conclude(uplink, TUTTI_ERROR_MISMATCH, cause);
    else if (!may_come && (result == SOCK_CLOSED || uplink->failures >= JOIN_MOST_DIALS))
        conclude(uplink, result == SOCK_CLOSED ? TUTTI_ERROR_PEER : TUTTI_ERROR_SYSTEM, cause);
}

static void note_secret(struct uplink *uplink, bool is_other)
{
    if (!is_other || !uplink->other_secret_since)
        uplink->other_secret_since = is_other ? clock_now() : 0;
    if (!is_other || clock_now() - uplink->other_secret_since < GRACE_FOR_OTHER_SECRET)
        return;
    char cause[STATUS_TEXT_BYTES];
    snprintf(cause, sizeof cause,
             "rank %d cannot join rank 0: it tried %s. Unless another job has that port, " JOB_SECRET_REMEDY,
             uplink->joiner->rank, uplink->tried);
    conclude(uplink, TUTTI_ERROR_USAGE, cause);
}

static void dial(struct uplink *uplink)
{
    const struct joiner *joiner = uplink->joiner;
    if (!uplink->dial && clock_now() >= uplink->next_dial)
        uplink->dial =
            tcp_dial_start(&joiner->invitation.endpoint, joiner->secret, joiner->invitation.ticket, joiner->rank);
    enum sock_result result = uplink->dial ? tcp_dial_step(uplink->dial, &uplink->line.connection) : SOCK_AGAIN;
    if (result == SOCK_AGAIN)
        return;
    if (result == SOCK_CLOSED && joiner->invitation.machine && !uplink->is_near && tcp_dial_stayed_home(uplink->dial))
        result = SOCK_ERROR;
    tcp_dial_tried(uplink->dial, uplink->tried);
    if (result != SOCK_OK && joiner->invitation.venue == VENUE_FIXED)
        note_secret(uplink, tcp_dial_met_other_secret(uplink->dial));
    tcp_dial_end(uplink->dial);
    uplink->dial = NULL;
    if (result != SOCK_OK)
        note_failed_dial(uplink, result);
}

static void hear(struct uplink *uplink, const struct frame *frame)
{
    char text[STATUS_TEXT_BYTES];
    word_copy(text, sizeof text, frame_body(frame), frame->bytes);
    if (frame->kind == REPORT_MISSING) {
        word_copy(uplink->missing, sizeof uplink->missing, text, strlen(text));
    } else if (frame->kind == REPORT_MAKER) {
        uplink->maker_rank = (int)frame->number;
    } else if (frame->kind == REPORT_VERDICT) {
        conclude(uplink, word_status(frame->number), text);
    } else if (frame->kind != REPORT_ROSTER || frame->bytes != roster_bytes(uplink->joiner->size) || uplink->roster) {
        conclude(uplink, TUTTI_ERROR_INTERNAL, "a garbled message came from another host during init");
    } else if ((uplink->roster = malloc(frame->bytes))) {
        memcpy(uplink->roster, frame_body(frame), frame->bytes);
    } else {
        snprintf(text, sizeof text, "rank %d has no memory for the list of %d ranks", uplink->joiner->rank,
                 uplink->joiner->size);
        conclude(uplink, TUTTI_ERROR_SYSTEM, text);
    }
}

static bool keeper_is_gone(struct uplink *uplink)
{
    if (!uplink->is_near)
        return uplink->line.ended && uplink->joiner->invitation.venue != VENUE_NONE;
    if (!uplink->maker_ended && process_has_ended(uplink->maker))
        uplink->maker_ended = clock_now();
    return uplink->maker_ended && clock_now() - uplink->maker_ended >= GRACE_WITHOUT_MAKER;
}

void uplink_serve(struct uplink *uplink, const bool *present)
{
    const struct joiner *joiner = uplink->joiner;
    if (uplink->line.connection < 0 && !uplink->line.ended)
        dial(uplink);
    line_flush(&uplink->line);
    for (const struct frame *frame; uplink->line.connection >= 0 &&
                                    (frame = line_next(&uplink->line, roster_bytes(joiner->size) + STATUS_TEXT_BYTES));)
        hear(uplink, frame);
    if (!keeper_is_gone(uplink))
        return;
    char cause[STATUS_TEXT_BYTES], missing[RANK_LIST_BYTES], error[64];
    if (uplink->line.error)
        snprintf(cause, sizeof cause, "rank %d lost its connection to %s during init: %s", joiner->rank, keeper(uplink),
                 strerror_r(uplink->line.error, error, sizeof error));
    else if (uplink->maker_rank >= 0)
        snprintf(cause, sizeof cause, DIED_IN_INIT, uplink->maker_rank);
    else
        snprintf(cause, sizeof cause,
                 "process %d, which made the id, exited or was killed while rank %d waited for %s: it must stay until "
                 "all ranks have joined",
                 joiner->invitation.maker.pid, joiner->rank, word_absent_ranks(present, joiner->size, missing));
    conclude(uplink, TUTTI_ERROR_PEER, cause);
}

bool uplink_has_hope(const struct uplink *uplink)
{
    return !uplink->line.ended && (uplink->line.connection >= 0 || !uplink->failures);
}

const char *uplink_word_trouble(const struct uplink *uplink, char text[TROUBLE_BYTES])
{
    char tried[TCP_TRIED_BYTES];
    if (uplink->joiner->invitation.venue == VENUE_NONE)
        return "";
    if (uplink->line.connection >= 0 || uplink->line.ended)
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer at %s",
                 keeper(uplink), endpoint_text(&uplink->joiner->invitation.endpoint, tried));
    else
        snprintf(text, TROUBLE_BYTES, "; ranks of other hosts may have come, but %s does not answer%s: tried %s",
                 keeper(uplink), uplink->joiner->invitation.venue == VENUE_MAKER ? " (an id serves one init)" : "",
                 uplink->dial && !uplink->failures ? tcp_dial_tried(uplink->dial, tried) : uplink->tried);
    return text;
}

void uplink_close(struct uplink *uplink)
{
    tcp_dial_end(uplink->dial);
    line_close(&uplink->line);
    process_release(uplink->maker);
    free(uplink->roster);
    *uplink = (struct uplink){.joiner = uplink->joiner, .line = uplink->line};
}
