#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "party.h"

#include "bootstrap/process.h"

static bool own_pid_namespace;

struct process_id __real_process_self(void);
struct process_id __wrap_process_self(void);

struct process_id __wrap_process_self(void)
{
    struct process_id self = __real_process_self();
    return own_pid_namespace ? (struct process_id){1, (uint32_t)self.pid} : self;
}

/* For this thread and those that it starts, as on Linux before 5.3. */
static void lack_pidfd(void)
{
    enum { PIDFD_OPEN = 434 };
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, PIDFD_OPEN, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    CHECK_EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    CHECK_EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, steps}), 0);
}

/* The events about rank 1, in their order. */
struct diary {
    pthread_mutex_t lock;
    char text[512];
    atomic_bool gone;
    atomic_int ticks;
};

static void write_down(struct diary *diary, const char *event, int number, const char *detail)
{
    pthread_mutex_lock(&diary->lock);
    size_t used = strlen(diary->text);
    snprintf(diary->text + used, sizeof diary->text - used, "%s %d %s;", event, number, detail);
    pthread_mutex_unlock(&diary->lock);
}

static void on_gone(void *user, int rank, const char *how)
{
    if (rank != 1)
        return;
    write_down(user, "gone", rank, how);
    ((struct diary *)user)->gone = true;
}

static void on_failed(void *user, int rank, tutti_status status, const char *cause)
{
    if (rank == 1)
        write_down(user, "failed", (int)status, cause);
}

static void on_message(void *user, int tag)
{
    write_down(user, "message", tag, "");
}

static void on_tick(void *user)
{
    ((struct diary *)user)->ticks++;
}

static struct bootstrap *join_with(struct diary *diary)
{
    *diary = (struct diary){.lock = PTHREAD_MUTEX_INITIALIZER};
    struct bootstrap *bootstrap =
        party_join(&(struct bootstrap_events){diary, on_gone, on_failed, on_message, .tick = on_tick});
    rank_barrier();
    return bootstrap;
}

static void await_ticks(struct diary *diary, int ticks)
{
    for (int until = diary->ticks + ticks; diary->ticks < until;)
        rank_sleep(0.005);
}

/* The ticks after it would show a second `gone`. */
static void await_gone(struct diary *diary)
{
    while (!diary->gone)
        rank_sleep(0.005);
    await_ticks(diary, 2);
}

/* Across hosts, gossip may take a shorter way than messages. */
#define LAST_WORDS "^(message 3 ;failed 9 first|failed 9 first;message 3 );"

static void say_last_words(struct bootstrap *bootstrap)
{
    for (int peer = 0; peer < rank_count(); peer++)
        CHECK_OK(bootstrap_send(bootstrap, peer, 3, "bye", 4, -1, ample()));
    bootstrap_announce_failure(bootstrap, TUTTI_ERROR_MISMATCH, "first");
    bootstrap_announce_failure(bootstrap, TUTTI_ERROR_DEVICE, "second");
}

static void check_last_words(struct bootstrap *bootstrap, struct diary *diary, const char *events, const char *error)
{
    await_gone(diary);
    int peer = 1;
    char words[4];
    CHECK_OK(bootstrap_receive(bootstrap, &peer, 3, words, sizeof words, NULL, ample()));
    CHECK_MATCHES(words, "^bye$");
    CHECK_FAILS(bootstrap_receive(bootstrap, &peer, 3, words, sizeof words, NULL, ample()), TUTTI_ERROR_PEER, error);
    CHECK_FAILS(bootstrap_send(bootstrap, 1, 0, NULL, 0, -1, ample()), TUTTI_ERROR_PEER, error);
    CHECK_FAILS(bootstrap_agree(bootstrap, TUTTI_OK, ample()), TUTTI_ERROR_PEER, error);
    bootstrap_leave(bootstrap, "left");
    CHECK_MATCHES(diary->text, events);
}

static void a_rank_that_leaves_is_heard_out(void)
{
    struct diary diary;
    struct bootstrap *bootstrap = join_with(&diary);
    if (rank_self() == 1) {
        say_last_words(bootstrap);
        bootstrap_leave(bootstrap, "was aborted");
        return;
    }
    check_last_words(bootstrap, &diary, LAST_WORDS "gone 1 was aborted;$",
                     "^rank 1 was aborted, after it failed: first$");
}

static void a_killed_rank_is_heard_out(void)
{
    struct diary diary;
    struct bootstrap *bootstrap = join_with(&diary);
    if (rank_self() == 1) {
        say_last_words(bootstrap);
        rank_die(SIGKILL);
    }
    check_last_words(bootstrap, &diary, LAST_WORDS "gone 1 exited or was killed \\(process [0-9]+( on [a-z])?\\);$",
                     "^rank 1 exited or was killed .*first$");
}

static void a_goodbye_is_told_from_a_death_whatever_it_says(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    rank_barrier();
    if (rank_self() == 1) {
        bootstrap_leave(bootstrap, "exited or was killed");
        return;
    }
    if (rank_self() == 2)
        rank_die(SIGKILL);
    while (!bootstrap_departure(bootstrap, 1) || !bootstrap_departure(bootstrap, 2))
        rank_sleep(0.005);
    CHECK_EQUAL(bootstrap_departure(bootstrap, 1), BOOTSTRAP_LEFT);
    CHECK_EQUAL(bootstrap_departure(bootstrap, 2), BOOTSTRAP_DIED);
    bootstrap_leave(bootstrap, "left");
}

static void a_death_shows_without_pidfd(void)
{
    lack_pidfd();
    a_killed_rank_is_heard_out();
}

static void a_death_shows_across_pid_namespaces(void)
{
    own_pid_namespace = true;
    a_killed_rank_is_heard_out();
}

static void a_zombie_has_ended_and_a_stopped_process_has_not(void)
{
    pid_t child = fork();
    if (child == 0)
        for (;;)
            pause();
    struct process_id self = process_self();
    party_stop(child);
    struct process *process = process_watch(self, (struct process_id){child, self.space});
    CHECK(process && !process_has_ended(process));
    kill(child, SIGKILL);
    while (!process_has_ended(process))
        rank_sleep(0.005);
    process_release(process);

    CHECK_EQUAL(waitpid(child, NULL, 0), child);
    process = process_watch(self, (struct process_id){child, self.space});
    CHECK(process_has_ended(process));
    process_release(process);
}

static void a_zombie_shows_without_pidfd(void)
{
    lack_pidfd();
    a_zombie_has_ended_and_a_stopped_process_has_not();
}

static void the_dead_are_named_with_those_who_left_over_them(void)
{
    struct bootstrap *bootstrap = party_join(NULL);
    int pid = getpid();
    rank_broadcast(&pid, sizeof pid, 2);
    if (rank_self() == 2)
        rank_die(SIGKILL);
    while (kill(pid, 0) == 0)
        rank_sleep(0.005);
    int peer = rank_self() + 1;
    CHECK_FAILS(bootstrap_receive(bootstrap, &peer, 0, NULL, 0, NULL, ample()), TUTTI_ERROR_PEER,
                rank_self() == 1 ? "^rank 2 exited or was killed" : "^rank 1 left; rank 2 exited or was killed");
    bootstrap_leave(bootstrap, "left");
}

static void a_forked_child_harms_nothing(void)
{
    atomic_bool *done = rank_shared();
    party_id(); /* an unused id keeps its creator listening, so that the other can serve twice */
    tutti_id id = party_id();
    struct bootstrap *bootstrap = NULL;
    CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        bool refused = bootstrap_send(bootstrap, 0, 0, NULL, 0, -1, ample()) == TUTTI_ERROR_USAGE;
        bootstrap_announce_failure(bootstrap, TUTTI_ERROR_USAGE, "child");
        bootstrap_leave(bootstrap, "left");
        done[1 + rank_self()] = true;
        while (!done[0])
            rank_sleep(0.005);
        _exit(!refused);
    }
    while (!done[1 + rank_self()])
        rank_sleep(0.005);
    party_check_gather(bootstrap, rank_self(), rank_count());
    bootstrap_leave(bootstrap, "left");
    /* The children, which still live, do not hold the id. */
    CHECK_OK(bootstrap_join(&id, rank_self(), rank_count(), NULL, ample(), &bootstrap));
    bootstrap_leave(bootstrap, "left");
    done[0] = true;
    int status = -1;
    waitpid(child, &status, 0);
    CHECK_EQUAL(status, 0);
}

static void communicators_share_their_watches(void)
{
    enum { COUNT = 6 };
    party_id();
    int descriptors = party_count_descriptors();
    struct bootstrap *controls[COUNT];
    for (int i = 0; i < COUNT; i++)
        controls[i] = party_join(NULL);
    /* A listener for each communicator and a watch for each peer, once no probe is under way. */
    while (party_count_descriptors() > descriptors + COUNT + rank_count() - 1)
        rank_sleep(0.005);
    rank_barrier();
    for (int i = 0; i < COUNT; i++)
        bootstrap_leave(controls[i], "left");
    party_await_descriptors(descriptors);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        PARTY_TEST(a_rank_that_leaves_is_heard_out, 3, 1),
        PARTY_TEST(a_rank_that_leaves_is_heard_out, 3, 3),
        PARTY_TEST(a_killed_rank_is_heard_out, 3, 1),
        PARTY_TEST(a_goodbye_is_told_from_a_death_whatever_it_says, 3, 1),
        PARTY_TEST(a_death_shows_without_pidfd, 3, 1),
        PARTY_TEST(a_death_shows_across_pid_namespaces, 3, 1),
        PARTY_TEST(a_zombie_has_ended_and_a_stopped_process_has_not, 1, 1),
        PARTY_TEST(a_zombie_shows_without_pidfd, 1, 1),
        PARTY_TEST(the_dead_are_named_with_those_who_left_over_them, 3, 1),
        PARTY_TEST(a_forked_child_harms_nothing, 3, 1),
        PARTY_TEST(communicators_share_their_watches, 5, 1),
        HOSTS_TEST(a_rank_that_leaves_is_heard_out, "abbccddee"),
        HOSTS_TEST(a_killed_rank_is_heard_out, "abbccddee"),
        HOSTS_TEST(a_forked_child_harms_nothing, "abb"),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
