/* One stage of a staged call, on one piece of the slices: where its data lies, and the loops that move it. */
#ifndef TUTTI_KERNELS_MESH_SWEEP_H
#define TUTTI_KERNELS_MESH_SWEEP_H

#include "kernels/mesh/ranks.h"

struct sweep {
    const struct staged_work *staged;
    char *const *heaps;
    int mapped; /* which of the peers' buffers in the table it awaits, or -1 for slots */
    bool keeps; /* what is stored is read next, by the peers or by an epilogue */
    struct stage stage;
    uint64_t offset;  /* in the slices */
    uint32_t bytes;   /* 0 if there is nothing to do */
    uint32_t in, out; /* in the heaps: rank 0's row of the slot to read, and this rank's of those to write */
    uint64_t end;     /* with FORM_ROWS, of the piece in the buffer; `offset` is then in the buffer too */
};

/* ---- Addresses ---- */

/* The rest of the sweep, from that many bytes on. */
DEVICE struct sweep sweep_from(struct sweep sweep, uint32_t at)
{
    sweep.offset += opaque(at);
    sweep.bytes -= at;
    sweep.in = opaque(sweep.in + at);
    sweep.out = opaque(sweep.out + at);
    return sweep;
}

/* Where the rank's data comes from. An unrolled kernel's host has done the multiplying. */
DEVICE const char *source_of(const struct team *team, const struct sweep *sweep, bool loads, int rank)
{
    const struct work *work = &sweep->staged->work;
    if (loads)
        return (team->width ? sweep->staged->from[rank] : work->send + slice_number(work, rank) * work->send_stride) +
               sweep->offset;
    if (sweep->mapped >= 0)
        return team->table->mapped[sweep->mapped][rank] + sweep->offset;
    if (!ON_GPU && work->pulls && !sweep->stage.fold)
        return heap_of(team->context, rank) + (work->returns ? sweep->out : sweep->in + rank * work->row);
    return team->context->heap + (sweep->in + rank * work->row);
}

DEVICE char *slot_for(const struct team *team, const struct sweep *sweep, int rank)
{
    if (!ON_GPU && sweep->staged->work.pulls && sweep->stage.fold) {
        const struct work *work = &sweep->staged->work;
        return team->context->heap + (work->returns ? sweep->in + rank * work->row : sweep->out);
    }
    return peer_heap(team, sweep->heaps, rank) + sweep->out;
}

DEVICE char *output_of(const struct team *team, const struct sweep *sweep, int rank)
{
    const struct work *work = &sweep->staged->work;
    return (team->width ? sweep->staged->to[rank] : work->recv + slice_number(work, rank) * work->recv_stride) +
           sweep->offset;
}

/* With FORM_ROWS: the offset past which the rank's slice of this piece has nothing. */
DEVICE uint64_t end_in_piece(const struct sweep *sweep, int rank)
{
    return sweep->end - least(sweep->end, rank * sweep->staged->work.send_stride);
}

DEVICE uint64_t shortest_of(const struct team *team, const struct sweep *sweep)
{
    return team->form & FORM_ROWS ? end_in_piece(sweep, team->size - 1) : sweep->staged->shortest;
}

/* How much of the sweep lies in the slice that the rank's data belongs to. */
DEVICE uint32_t bytes_of(const struct team *team, const struct sweep *sweep, int rank)
{
    rank = sweep->stage.fold ? team->rank : rank;
    return up_to(team->form & FORM_ROWS ? end_in_piece(sweep, rank)
                 : team->width          ? sweep->staged->bytes[rank]
                                        : slice_bytes(&sweep->staged->work, rank),
                 sweep->offset, sweep->bytes);
}

/* ---- Looped ---- */

/* These put addresses in the table, each in warps of its own. A team_sync() must follow. */
DEVICE void prepare_fold(const struct team *team, const struct sweep *sweep)
{
    const struct work *work = &sweep->staged->work;
    const struct stage stage = sweep->stage;
    struct table *table = team->table;
    const bool folds = stage.fold && sweep->bytes;
    const int sources = count_of(team, work, stage.loads | stage.awaits);
    const int targets = !ON_GPU && work->pulls && !work->returns ? stage.sends != 0 : count_of(team, work, stage.sends);
    FOR_EACH_IN_WARP (team, 0, i, folds ? sources : 0) {
        const int rank = stage.fold == FOLD_ALL ? i : nth_of(team, work, stage.loads | stage.awaits, 0);
        table->sources[i] = source_of(team, sweep, rank == team->rank, rank);
    }
    FOR_EACH_IN_WARP (team, 1, i, folds ? targets : 0)
        table->targets[i] = slot_for(team, sweep, nth_of(team, work, stage.sends, i));
    FOR_EACH_IN_WARP (team, 2, once, 1) {
        const struct folding folding = {folds ? bytes_of(team, sweep, team->rank) : 0,
                                        sources,
                                        stage.stores ? output_of(team, sweep, team->rank) : NULL,
                                        work->type,
                                        work->op,
                                        sweep->keeps};
        table->folding = folding;
        table->target_count = targets;
    }
}

/* By the calling warp. Returns how many spans there are. */
DEVICE int prepare_copies(const struct team *team, const struct sweep *sweep, bool to_output, struct span *spans)
{
    const struct work *work = &sweep->staged->work;
    const uint32_t set = sweep->stage.fold || !sweep->bytes ? 0 : to_output ? sweep->stage.stores : sweep->stage.sends;
    const int count = count_of(team, work, set);
    FOR_EACH_IN_WARP (team, team->warp, i, count) {
        const int rank = nth_of(team, work, set, i);
        const struct span span = {source_of(team, sweep, rank == team->rank || !sweep->stage.awaits, rank),
                                  to_output ? output_of(team, sweep, rank) : slot_for(team, sweep, rank),
                                  bytes_of(team, sweep, rank), rank};
        spans[i] = span;
    }
    return count;
}

GENERIC void move_prepared(const struct team *team, ARITHMETIC arithmetic, const struct work *work, bool aligned,
                           uint32_t round)
{
    const struct table *table = team->table;
    const int hints = (work->streams ? HINT_STREAMS : 0) | (work->returns ? HINT_REUSES : 0);
    TRACE_STEP_IF(table->drain_count, team, TRACE_DRAIN, round);
    copy_spans(team, table->drains, table->drain_count, work->row, true, hints);
    TRACE_STEP_IF(table->folding.bytes, team, table->folding.op == OP_COPY ? TRACE_PUSH : TRACE_FOLD, round);
    if (table->folding.bytes)
        fold_raw(team, arithmetic, aligned, hints);
    TRACE_STEP_IF(table->push_count, team, TRACE_PUSH, round);
    copy_spans(team, table->pushes, table->push_count, work->row, false, 0);
}

/* ---- Unrolled. A thread takes 16 bytes of every slice at a time, or more with fewer ranks, so that it has eight loads
 * in flight. In place of a GPU, one thread of the CPU plays each of a team's in turn. ---- */

#if ON_GPU
#define FOR_EACH_THREAD(team, each) if (const uint32_t each = (team)->thread; true)
enum { LANES = WARP };
#else
#define FOR_EACH_THREAD(team, each) for (uint32_t each = 0; each < TEAM_THREADS; each++)
enum { LANES = 32 };
#endif

/* The registers that nothing was put in hold zeros. */
GENERIC void fold_words(const struct team *team, ARITHMETIC arithmetic, const struct sweep *sweep, uint64_t (*words)[2],
                        int count)
{
    const struct work *work = &sweep->staged->work;
    if (sweep->stage.fold == FOLD_ALL) {
        sum_words(team, arithmetic, work->type, work->op == TUTTI_AVG, words, count);
        return;
    }
    UNROLLED for (int word = 0; word < count; word++)
    {
        FOR_EACH_IN_GROUP (team, i)
            words[0][word] |= words[i][word];
        FOR_EACH_IN_GROUP (team, i)
            words[i][word] = words[0][word];
    }
}

/* Each of a rank's vectors, a lap of the team apart, that `mask` asks for and the sweep has. */
#define FOR_EACH_VECTOR(team, sweep, mask, i, u) \
    UNROLLED for (int u = 0; u < GROUP / 2;      \
                  u++) if (u < GROUP / (team)->width && has(mask, i) && (u == 0 || (uint32_t)u * LAP < (sweep).bytes))

enum { LAP = TEAM_THREADS * sizeof(tutti_pair) };

/* Whole vectors, all aligned. */
GENERIC void move_vectors(const struct team *team, ARITHMETIC arithmetic, struct sweep sweep)
{
    const struct stage stage = sweep.stage;
    const int width = team->width;
    uint64_t words[GROUP][2] = {{0}};
    FOR_EACH_IN_GROUP (team, i) {
        const char *from = source_of(team, &sweep, has(stage.loads, i), i);
        FOR_EACH_VECTOR (team, sweep, stage.loads | stage.awaits, i, u) {
            const tutti_pair pair = tutti_load_pair_streaming(from + u * LAP);
            words[u * width + i][0] = pair.low;
            words[u * width + i][1] = pair.high;
        }
    }
    await_loads();
    if (stage.fold) {
        UNROLLED for (int u = 0; u < GROUP / 2; u++) if (u < GROUP / width)
            fold_words(team, arithmetic, &sweep, words + u * width, 2);
    }
    if (stage.sends) {
        FOR_EACH_IN_GROUP (team, i) {
            char *to = slot_for(team, &sweep, i);
            FOR_EACH_VECTOR (team, sweep, stage.sends, i, u) {
                const tutti_pair pair = {words[u * width + i][0], words[u * width + i][1]};
                tutti_store_pair(to + u * LAP, pair);
            }
        }
    }
    if (stage.stores) {
        FOR_EACH_IN_GROUP (team, i) {
            char *to = output_of(team, &sweep, i);
            FOR_EACH_VECTOR (team, sweep, stage.stores, i, u) {
                const tutti_pair pair = {words[u * width + i][0], words[u * width + i][1]};
                store_vector_output(team, true, sweep.keeps, to + u * LAP, pair);
            }
        }
    }
}

enum { HALF = 4, APART = LANES * HALF, MOST_HALVES = 4 * GROUP };

/* The same for `count` 4-byte values of each rank. They lie a warp apart, so that each access is contiguous. */
#define FOR_EACH_HALF(count, left, mask, i, h) \
    UNROLLED for (int h = 0; h < MOST_HALVES / 4; h++) if (h < (count) && has(mask, i) && h * APART < (left))

DEVICE int bytes_left(const struct team *team, const struct sweep *sweep, int rank, bool bounded)
{
    return bounded ? (int)bytes_of(team, sweep, rank) : INT32_MAX;
}

/* `count` and `bounded` are constants. */
GENERIC void move_halves(const struct team *team, ARITHMETIC arithmetic, const struct sweep *whole, uint32_t at,
                         int count, bool bounded)
{
    const struct stage stage = whole->stage;
    uint32_t halves[MOST_HALVES] = {0};
    struct sweep sweep = sweep_from(*whole, opaque(at));
    FOR_EACH_IN_GROUP (team, i) {
        const char *from = source_of(team, &sweep, has(stage.loads, i), i);
        const int left = bytes_left(team, &sweep, i, bounded);
        FOR_EACH_HALF (count, left, stage.loads | stage.awaits, i, h)
            halves[i * count + h] = load_half_streaming(from + h * APART);
    }
    await_loads();
    if (stage.fold) {
        UNROLLED for (int h = 0; h < MOST_HALVES / 4; h += 2) if (h < count)
        {
            uint64_t words[GROUP][2] = {{0}};
            FOR_EACH_IN_GROUP (team, i)
                words[i][0] = (uint64_t)halves[i * count + h + 1] << 32 | halves[i * count + h];
            fold_words(team, arithmetic, whole, words, 1);
            FOR_EACH_IN_GROUP (team, i) {
                halves[i * count + h] = (uint32_t)words[i][0];
                halves[i * count + h + 1] = (uint32_t)(words[i][0] >> 32);
            }
        }
    }
    if (stage.sends) {
        sweep = sweep_from(*whole, opaque(at));
        FOR_EACH_IN_GROUP (team, i) {
            char *to = slot_for(team, &sweep, i);
            const int left = bytes_left(team, &sweep, i, bounded);
            FOR_EACH_HALF (count, left, stage.sends, i, h)
                store_half(to + h * APART, halves[i * count + h]);
        }
    }
    if (stage.stores) {
        sweep = sweep_from(*whole, opaque(at));
        FOR_EACH_IN_GROUP (team, i) {
            char *to = output_of(team, &sweep, i);
            const int left = bytes_left(team, &sweep, i, bounded);
            FOR_EACH_HALF (count, left, stage.stores, i, h)
                store_half_output(team, to + h * APART, halves[i * count + h]);
        }
    }
}

/* Any multiples of 4 bytes. Bounds double the instructions, so only the last bytes have them, and those go to the warps
 * that have had least to do. */
GENERIC void sweep_halves(const struct team *team, ARITHMETIC arithmetic, const struct sweep *sweep, uint32_t thread)
{
    const int count = MOST_HALVES / (team->width < 4 ? 4 : team->width);
    const uint32_t warps = TEAM_THREADS / LANES, chunk = count * APART, last_chunk = 2 * APART;
    const uint32_t whole = up_to(shortest_of(team, sweep), sweep->offset, sweep->bytes) / chunk * chunk;
    const uint32_t warp = thread / LANES, first = thread % LANES * HALF;
    ROLLED for (uint32_t at = warp * chunk + first; at < whole; at += warps * chunk)
        move_halves(team, arithmetic, sweep, at, count, false);
    ROLLED for (uint32_t at = whole + (warps - 1 - warp) * last_chunk + first; at < sweep->bytes;
                at += warps * last_chunk) move_halves(team, arithmetic, sweep, at, 2, true);
}

/* `aligned`: every slice begins at a multiple of 16. */
GENERIC void run_sweep(const struct team *team, ARITHMETIC arithmetic, const struct sweep *sweep, bool aligned)
{
    if (team->form & FORM_RAGGED &&
        (!aligned || sweep->bytes % sizeof(tutti_pair) || sweep->offset + sweep->bytes > shortest_of(team, sweep))) {
        FOR_EACH_THREAD (team, thread)
            sweep_halves(team, arithmetic, sweep, thread);
        return;
    }
    FOR_EACH_THREAD (team, thread) {
        ROLLED for (uint32_t at = thread * sizeof(tutti_pair); at < sweep->bytes; at += GROUP / team->width * LAP)
            move_vectors(team, arithmetic, sweep_from(*sweep, at));
    }
}

#endif
