/* Writes the spans in Chrome's trace format, as they are read: there may be millions. A rank is a process there, and a
 * track a thread. */
#include <fcntl.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli.h"
#include "trace/trace.h"

/* Spans of one thread must nest, and the proxy's overlap. So it has several. */
enum { PROXY_THREADS = 64, FIRST_PROXY_THREAD = 2, FIRST_TEAM = 100 };

struct writer {
    FILE *out;
    const char *separator;
    double last; /* the latest moment in the whole trace */

    const struct rank *rank;
    int process;
    uint32_t track;
    int team;   /* whose track it is, or -1 */
    bool named; /* the track's thread */
    double proxy_ends[PROXY_THREADS];
    int proxy_threads;
};

static void open_event(struct writer *writer, char phase, const char *name, int thread)
{
    fprintf(writer->out, "%s{\"ph\":\"%c\",\"name\":\"%s\",\"pid\":%d,\"tid\":%d", writer->separator, phase, name,
            writer->process, thread);
    writer->separator = ",\n";
}

static void write_text(const struct writer *writer, const char *key, const char *text)
{
    json_object *value = json_text(text);
    fprintf(writer->out, "\"%s\":%s", key, json_format(value));
    json_object_put(value);
}

static void write_name(struct writer *writer, const char *what, int thread, struct string name)
{
    open_event(writer, 'M', what, thread);
    fputs(",\"args\":{", writer->out);
    write_text(writer, "name", name.text);
    fputs("}}", writer->out);
}

static int choose_proxy_thread(struct writer *writer, const struct span *span)
{
    int thread = 0;
    while (thread < writer->proxy_threads && thread < PROXY_THREADS - 1 && writer->proxy_ends[thread] > span->start)
        thread++;
    if (thread == writer->proxy_threads)
        write_name(writer, "thread_name", FIRST_PROXY_THREAD + writer->proxy_threads++, sprint("proxy"));
    writer->proxy_ends[thread] = span->end;
    return FIRST_PROXY_THREAD + thread;
}

static int choose_thread(struct writer *writer, const struct span *span)
{
    if (writer->track == TRACK_PROXY)
        return choose_proxy_thread(writer, span);
    const int team = writer->team, thread = team < 0 ? 1 : FIRST_TEAM + team;
    if (!writer->named)
        write_name(writer, "thread_name", thread, team < 0 ? sprint("calls") : sprint("team %d", team));
    writer->named = true;
    return thread;
}

static void write_call(const struct writer *writer, const struct span *call)
{
    const bool on_host = writer->track == TRACK_CALLS, is_message = span_is_message(call);
    if (on_host || !is_message) {
        fprintf(writer->out, ",\"%s\":%" PRIu64 ",", is_message ? "bytes" : "count", call->amount);
        write_text(writer, "type", tutti_type_name(call->type));
    }
    if (call->collective == TUTTI_ALL_REDUCE || call->collective == TUTTI_REDUCE_SCATTER ||
        call->collective == TUTTI_REDUCE)
        fprintf(writer->out, ",\"op\":\"%s\"", tutti_op_name(call->op) ? tutti_op_name(call->op) : "scaled sum");
    if ((call->collective >= TUTTI_BROADCAST && call->collective <= TUTTI_SCATTER) || (on_host && is_message))
        fprintf(writer->out, ",\"%s\":%d", is_message ? "peer" : "root", call->root);
    if (on_host) {
        fprintf(writer->out, ",\"calls\":%d,\"captured\":%s", call->others + 1, call->number ? "true" : "false");
    } else if (!is_message) {
        fprintf(writer->out, ",\"collective\":%" PRIu64 ",", call->number);
        write_text(writer, "algorithm", span_algorithm(writer->rank, call).text);
    }
}

static void write_span(void *user, const struct span *span)
{
    struct writer *writer = user;
    const char *category = writer->track == TRACK_CALLS   ? "call"
                           : writer->track == TRACK_PROXY ? "proxy"
                           : span->kind == TRACE_CALL     ? "kernel"
                                                          : "step";
    const int thread = choose_thread(writer, span);
    open_event(writer, 'X', span->others ? "group" : span_name(span, writer->track), thread);
    fprintf(writer->out, ",\"cat\":\"%s\",\"ts\":%.3f,\"dur\":%.3f,\"args\":{\"finished\":%s", category,
            span->start / 1e3, ((span->finished ? span->end : writer->last) - span->start) / 1e3,
            span->finished ? "true" : "false");
    if (span->kind == TRACE_CALL)
        write_call(writer, span);
    else if (writer->track == TRACK_PROXY)
        fprintf(writer->out, ",\"peer\":%" PRIu64 ",\"bytes\":%" PRIu64, span->number, span->amount);
    else
        fprintf(writer->out, ",\"round\":%" PRIu64, span->number);
    fputs("}}", writer->out);
}

static void note_end(void *user, const struct span *span)
{
    struct writer *writer = user;
    writer->last = fmax(writer->last, span->end);
}

static void walk_rank(struct writer *writer, const struct rank *rank, int teams, visit_span *visit)
{
    writer->rank = rank;
    writer->proxy_threads = 0;
    writer->team = -1;
    writer->named = false;
    track_walk(rank, writer->track = TRACK_CALLS, visit, writer);
    track_walk(rank, writer->track = TRACK_PROXY, visit, writer);
    for (writer->team = 0; writer->team < (int)least(rank->header.teams, (uint64_t)teams); writer->team++) {
        writer->named = false;
        for (writer->track = HOST_TRACKS + writer->team; writer->track < tracks_in(&rank->header);
             writer->track += rank->header.teams)
            track_walk(rank, writer->track, visit, writer);
    }
}

void job_write_chrome(const struct job *job, const char *path, bool must_be_new, int teams)
{
    /* It tells what the ranks' files do, which only their owner may read. */
    const int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (must_be_new ? O_EXCL : O_TRUNC), 0600);
    struct writer writer = {.out = fd < 0 ? NULL : fdopen(fd, "w"), .separator = ""};
    if (!writer.out)
        cli_die(EXIT_FAILURE, "cannot write '%s': %m; -o names another file", path);
    for (int i = 0; i < job->count; i++)
        walk_rank(&writer, &job->ranks[i], teams, note_end);
    fputs("{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n", writer.out);
    for (int i = 0; i < job->count; i++) {
        const struct trace_header *header = &job->ranks[i].header;
        writer.process = i + 1;
        write_name(&writer, "process_name", 0,
                   sprint("rank %d of %s%s%016" PRIx64 " (%s, process %d)", header->rank, header->name,
                          *header->name ? " " : "", header->communicator, header->host, header->process));
        walk_rank(&writer, &job->ranks[i], teams, write_span);
    }
    fputs("\n]}\n", writer.out);
    const bool failed = ferror(writer.out);
    if (fclose(writer.out) != 0 || failed)
        cli_die(EXIT_FAILURE, "cannot write all of '%s': %m", path);
}
