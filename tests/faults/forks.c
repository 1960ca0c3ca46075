/* A rank that forks. */
#include <sys/wait.h>
#include <unistd.h>

#include "faults/faults.h"
#include "tutti_channels.h"

#define CHECK_REFUSED(call) \
    (CHECK_EQUAL(call, TUTTI_ERROR_USAGE), CHECK_CONTAINS(tutti_last_error(), "a forked child cannot use its"))

static void use_communicator(tutti_comm *comm)
{
    int values[MOST_PLAYERS] = {0}, count;
    tutti_comm *child;
    tutti_symmetric *buffer;
    tutti_region *region;
    tutti_op op;
    CHECK_REFUSED(tutti_all_reduce(comm, values, values, 1, TUTTI_INT32, TUTTI_SUM, NULL));
    CHECK_REFUSED(tutti_barrier(comm, NULL));
    CHECK_REFUSED(tutti_send(comm, values, 1, TUTTI_INT32, 1, NULL));
    CHECK_REFUSED(tutti_comm_split(comm, 0, 0, NULL, &child));
    CHECK_REFUSED(tutti_comm_shrink(comm, NULL, 0, NULL, &child));
    CHECK_REFUSED(tutti_comm_lost(comm, values, &count));
    CHECK_REFUSED(tutti_comm_agree_lost(comm, values, &count));
    CHECK_REFUSED(tutti_comm_set_algorithm(comm, "auto"));
    CHECK_REFUSED(tutti_op_create_scaled_sum(comm, values, TUTTI_INT32, TUTTI_SCALE_NOW, &op));
    CHECK_REFUSED(tutti_register(comm, values, sizeof values, &region));
    CHECK_REFUSED(tutti_symmetric_create(comm, 8, &buffer));
    CHECK_REFUSED(tutti_comm_synchronize(comm));
    CHECK_REFUSED(tutti_comm_status(comm));
    CHECK_REFUSED(tutti_comm_revoke(comm));
    CHECK_EQUAL(tutti_comm_abort(comm), TUTTI_OK);
    CHECK_EQUAL(tutti_comm_destroy(comm), TUTTI_OK);
}

static void use_buffer(tutti_symmetric *buffer)
{
    char byte = 1;
    tutti_channels channels = TUTTI_CHANNELS_INIT;
    CHECK_REFUSED(tutti_symmetric_write(buffer, 0, &byte, 1));
    CHECK_REFUSED(tutti_symmetric_read(buffer, &byte, 0, 1));
    CHECK_REFUSED(tutti_channels_open(buffer, TUTTI_MEMORY_CHANNELS, 1, &channels));
    CHECK(!tutti_symmetric_data(buffer, 0));
    CHECK_EQUAL(tutti_symmetric_destroy(buffer), TUTTI_OK);
}

/* True in the child. The parent goes on once that has ended well. */
static bool fork_and_wait(void)
{
    const pid_t child = fork();
    CHECK(child >= 0);
    int status = 0;
    if (child)
        CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK_EQUAL(status, 0);
    return child == 0;
}

static void end_the_group_on_both_sides(void)
{
    if (fork_and_wait()) {
        CHECK_REFUSED(tutti_group_end());
        _exit(0);
    }
    CHECK_EQUAL(tutti_group_end(), TUTTI_OK);
}

static void fork_with_a_communicator(const void *unused)
{
    (void)unused;
    struct player player = player_open(60);
    tutti_group_start();
    CHECK_EQUAL(player_join(&player), TUTTI_OK);
    end_the_group_on_both_sides();

    tutti_symmetric *buffer = NULL;
    CHECK_EQUAL(tutti_symmetric_create(player.comm, 8, &buffer), TUTTI_OK);
    if (player.rank == 0 && fork_and_wait()) {
        use_communicator(player.comm);
        use_buffer(buffer);
        _exit(0);
    }

    tutti_group_start();
    CHECK_EQUAL(tutti_barrier(player.comm, NULL), TUTTI_OK);
    end_the_group_on_both_sides();

    char byte = 1;
    CHECK_EQUAL(tutti_symmetric_read(buffer, &byte, 0, 1), TUTTI_OK);
    CHECK_EQUAL(byte, 0);
    CHECK_EQUAL(player_step(&player, (enum step)TUTTI_ALL_REDUCE, 100), TUTTI_OK);
    tutti_symmetric_destroy(buffer);
    tutti_comm_destroy(player.comm);
}

void a_forked_child_is_refused_and_harms_nothing(void **state)
{
    (void)state;
    ranks_run(&(struct ranks){fork_with_a_communicator, .count = 2});
}
