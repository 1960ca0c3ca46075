/* The division of ranks into domains, on random peer infos. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>

#include "init/paths.h"

#undef fail /* cmocka has its own */
#include <cmocka.h>

enum { MOST = 300, ALL_PATHS = (1 << PATH_COUNT) - 1 };

static struct {
    struct paths paths;
    int firsts[MOST + 1], members[MOST], ring[MOST];
    struct domain_path domains[MOST];
    struct rank_place places[MOST];
    struct peer_info infos[MOST];
    struct survey surveys[MOST];
} job;

static struct paths *const paths = &job.paths;

static void begin(int size)
{
    static const struct stream_functions streams;
    static const struct backend backend = {.kind = TUTTI_BACKEND_CUDA, .streams = &streams};
    static struct device device = {.backend = &backend};
    memset(&job, 0, sizeof job);
    *paths = (struct paths){&device,
                            {{0, job.firsts}, job.members, job.ring, job.places, .size = size},
                            job.domains,
                            .infos = job.infos,
                            .surveys = job.surveys};
}

static int size_of(int domain)
{
    return job.firsts[domain + 1] - job.firsts[domain];
}

static void too_many_ranks_are_cut_into_equal_parts(void **state)
{
    (void)state;
    for (int size = 1; size <= MOST; size++) {
        begin(size);
        for (int rank = 0; rank < size; rank++)
            job.infos[rank].open_paths = 1 << PATH_DIRECT;
        paths_divide(paths);
        const int parts = (size + MAX_RANKS - 1) / MAX_RANKS;
        assert_int_equal(paths->placement.cluster.domains, parts);
        for (int domain = 0; domain < parts; domain++)
            assert_in_range(size_of(domain), size / parts, (size + parts - 1) / parts);
    }
}

static void check_domain(int domain)
{
    const int first = job.firsts[domain], count = size_of(domain), leader = job.members[first];
    const enum path path = job.domains[domain].path;
    bool in_ring[MAX_RANKS] = {false};
    assert_in_range(count, 1, MAX_RANKS);
    assert_true(domain == 0 || job.members[job.firsts[domain - 1]] < leader);
    for (int member = 0; member < count; member++) {
        const int rank = job.members[first + member];
        assert_true(member == 0 || job.members[first + member - 1] < rank);
        assert_int_equal(job.places[rank].domain, domain);
        assert_int_equal(job.places[rank].member, member);
        assert_true(count == 1 || job.infos[rank].open_paths >> path & 1);
        assert_true(path == PATH_FABRIC ? job.surveys[rank].clique == job.surveys[leader].clique
                                        : job.infos[rank].host == job.infos[leader].host);
        const struct rank_place place = job.places[job.ring[first + member]];
        assert_true(place.domain == domain && !in_ring[place.member]);
        in_ring[place.member] = true;
    }
}

static void every_failure_leads_to_a_sound_division_and_the_last_to_lone_ranks(void **state)
{
    (void)state;
    for (unsigned run = 1; run <= 200; run++) {
        unsigned seed = run;
        const int size = 1 + rand_r(&seed) % MOST, hosts = 1 + rand_r(&seed) % 20;
        begin(size);
        for (int rank = 0; rank < size; rank++) {
            job.infos[rank].host = rand_r(&seed) % hosts;
            job.infos[rank].open_paths = rand_r(&seed) % 8 ? ALL_PATHS : rand_r(&seed) & ALL_PATHS;
            job.surveys[rank] = (struct survey){.clique = job.infos[rank].host % 3, .ring_place = rand_r(&seed) % 8};
        }
        for (int round = 0; paths->placement.cluster.domains < size; round++) {
            assert_in_range(round, 0, PATH_COUNT * size);
            for (int rank = 0; rank < size && round; rank++)
                if (size_of(job.places[rank].domain) > 1)
                    paths_give_up(paths, rank);
            paths_divide(paths);
            assert_int_equal(job.firsts[paths->placement.cluster.domains], size);
            for (int domain = 0; domain < paths->placement.cluster.domains; domain++)
                check_domain(domain);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(too_many_ranks_are_cut_into_equal_parts),
        cmocka_unit_test(every_failure_leads_to_a_sound_division_and_the_last_to_lone_ranks),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
