/* Waits that release the GIL and obey Ctrl-C.
 *
 * Python runs a signal's handler only once the main thread is back from the library, and handing each call to another
 * thread would cost more than a small call takes. So our handler stands in front of Python's and wakes a thread, which
 * revokes the communicators that the main thread is waiting on. The call then fails, and Python's handler runs. */
#include "native.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>

#include "base/global_lock.h"

/* A call that ends by itself within this time keeps its communicator. */
static const struct timespec GRACE = {.tv_nsec = 200L * 1000 * 1000};

static unsigned long main_thread;
static bool has_watcher;
static void (*python_handler)(int);
static atomic_uint interrupts;
static sem_t interrupted;

static void forget_in_child(void);

static struct global_lock lock = GLOBAL_LOCK_RESET_ON_FORK(forget_in_child);
static struct wait *current; /* the main thread's */
static unsigned tolerated;   /* interrupts that one wait survives */

static void on_interrupt(int number)
{
    int saved = errno;
    python_handler(number);
    /* After Python has noted it: wait_begin() either counts it as its own, or has PyErr_CheckSignals() see it. */
    atomic_fetch_add(&interrupts, 1);
    sem_post(&interrupted);
    errno = saved;
}

static void stop_pairs(struct wait *wait)
{
    wait->stopped = true;
    for (size_t i = 0; i < wait->count; i++)
        for (int side = 0; side < SIDES; side++)
            if (wait->pairs[i].comms[side])
                wait->stop(wait->pairs[i].comms[side]);
}

static void *watch(void *unused)
{
    for (;;) {
        if (sem_wait(&interrupted) != 0)
            continue;
        unsigned seen = atomic_load(&interrupts);
        nanosleep(&GRACE, NULL);
        global_lock_take(&lock);
        if (current && !current->stopped && (int)(seen - current->interrupts) > (int)tolerated)
            stop_pairs(current);
        global_lock_drop(&lock);
    }
    return unused;
}

static bool start_watcher(void)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        raise_status(TUTTI_ERROR_SYSTEM, "cannot start the thread that watches for Ctrl-C: %s", strerror(error));
        return false;
    }
    pthread_setname_np(thread, "tutti-ctrl-c");
    pthread_detach(thread);
    has_watcher = true;
    return true;
}

static bool choose_tolerance(void)
{
    PyObject *signals = PyImport_ImportModule("tutti._signals");
    PyObject *answer = signals ? PyObject_CallMethod(signals, "program_may_carry_on", NULL) : NULL;
    const bool found = answer != NULL;
    global_lock_take(&lock);
    tolerated = answer == Py_True;
    global_lock_drop(&lock);
    Py_XDECREF(answer);
    Py_XDECREF(signals);
    return found;
}

/* Every signal.signal() removes our handler. Any but the first that we saw is left alone, since it may call ours. */
static bool stand_in_front(void)
{
    struct sigaction action;
    sigaction(SIGINT, NULL, &action);
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || action.sa_flags & SA_SIGINFO ||
        (python_handler && action.sa_handler != python_handler))
        return true;
    if (!python_handler)
        python_handler = action.sa_handler;
    action.sa_handler = on_interrupt;
    sigaction(SIGINT, &action, NULL);
    return choose_tolerance();
}

static void publish(struct wait *wait)
{
    global_lock_take(&lock);
    current = wait;
    global_lock_drop(&lock);
}

static bool begin(struct wait *wait, const struct pair *pairs, size_t count, tutti_status (*stop)(tutti_comm *))
{
    *wait = (struct wait){
        .pairs = pairs, .count = count, .watched = PyThread_get_thread_ident() == main_thread, .stop = stop};
    if (wait->watched) {
        if (!(has_watcher || start_watcher()) || !stand_in_front())
            return false;
        wait->interrupts = atomic_load(&interrupts);
        if (PyErr_CheckSignals() < 0)
            return false;
        publish(wait);
    }
    wait->thread = PyEval_SaveThread();
    return true;
}

bool wait_begin(struct wait *wait, const struct pair *pairs, size_t count)
{
    return begin(wait, pairs, count, tutti_comm_revoke);
}

bool wait_begin_aborting(struct wait *wait, const struct pair *pair)
{
    return begin(wait, pair, 1, tutti_comm_abort);
}

bool wait_end(struct wait *wait, tutti_status status)
{
    if (wait->watched)
        publish(NULL);
    PyEval_RestoreThread(wait->thread);
    for (size_t i = 0; i < wait->count; i++)
        pair_note(&wait->pairs[i], status);
    if (status == TUTTI_OK || PyErr_CheckSignals() < 0)
        return status == TUTTI_OK;
    if (!wait->stopped || tolerated)
        return check(status);
    /* asyncio's handler raises nothing, and the task would die of the revocation before it met its cancellation. */
    PyErr_SetNone(PyExc_KeyboardInterrupt);
    return false;
}

static void forget_in_child(void)
{
    main_thread = PyThread_get_thread_ident();
    has_watcher = false;
    current = NULL;
    sem_init(&interrupted, 0, 0);
}

bool wait_set_up(void)
{
    sem_init(&interrupted, 0, 0);
    publish(NULL); /* the lock hears of forks once it has been taken */
    PyObject *threading = PyImport_ImportModule("threading");
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident)
        main_thread = PyLong_AsUnsignedLong(ident);
    Py_XDECREF(ident);
    Py_XDECREF(thread);
    Py_XDECREF(threading);
    return !PyErr_Occurred();
}
