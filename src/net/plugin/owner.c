#include "net/plugin/owner.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/log.h"
#include "base/thread.h"

struct plugin_owner {
    struct device *device;
    pthread_t thread;
    pthread_mutex_t lock;  /* lets one caller in at a time */
    sem_t asked, answered; /* pass the rest to the thread and back */

    int (*function)(const void *argument); /* NULL ends the thread */
    const void *argument;
    int result, error;
};

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0)
        continue;
}

static void *run(void *argument)
{
    struct plugin_owner *owner = argument;
    const struct device_scope scope = device_select(owner->device);
    log_set_device(owner->device->ordinal);
    for (await(&owner->asked); owner->function; await(&owner->asked)) {
        errno = 0;
        owner->result = owner->function(owner->argument);
        owner->error = errno;
        sem_post(&owner->answered);
    }
    device_unselect(owner->device, scope);
    return NULL;
}

tutti_status plugin_owner_start(struct device *device, struct plugin_owner **started)
{
    struct plugin_owner *owner = malloc(sizeof *owner);
    if (!owner)
        return fail_system("cannot set up the network");
    *owner = (struct plugin_owner){device, .lock = PTHREAD_MUTEX_INITIALIZER};
    sem_init(&owner->asked, 0, 0);
    sem_init(&owner->answered, 0, 0);
    const tutti_status status = thread_start(&owner->thread, "tutti-plugin", run, owner);
    if (status == TUTTI_OK)
        *started = owner;
    else
        free(owner);
    return status;
}

void plugin_owner_stop(struct plugin_owner *owner)
{
    if (!owner)
        return;
    owner->function = NULL;
    sem_post(&owner->asked);
    pthread_join(owner->thread, NULL);
    free(owner);
}

int plugin_owner_call(struct plugin_owner *owner, int (*function)(const void *argument), const void *argument)
{
    pthread_mutex_lock(&owner->lock);
    owner->function = function;
    owner->argument = argument;
    sem_post(&owner->asked);
    await(&owner->answered);
    const int result = owner->result, error = owner->error;
    pthread_mutex_unlock(&owner->lock);
    errno = error;
    return result;
}
