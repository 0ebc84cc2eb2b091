/* The hooked call that each thread is in, for a crash to be explained by. */
#ifndef SAFETENSOROPS_PROGRESS_H
#define SAFETENSOROPS_PROGRESS_H

#include "site.h"

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

/* `call` points into the thread's stack. After a switch of greenlets, or a fork, it may be stale. */
typedef struct {
    const Site *site; /* NULL between calls */
    const Call *call;
} CallInProgress;

/* Never freed, and linked only once complete, so that a signal handler can walk the list. */
typedef struct Progress {
    CallInProgress current;
    unsigned long thread; /* as PyThread_get_thread_ident gives it */
    struct Progress *next;
    const Site *handled; /* the outermost call whose handlers are running, or have yet to */
    size_t ended;        /* a count of outermost calls */
} Progress;

extern Progress *volatile progress_of_all_threads;
extern THREAD_LOCAL Progress *progress_here;

Progress *progress_enrol(void);
PyObject *progress_describe(PyObject *module, PyObject *unused);

static inline Progress *progress_looked_up(void)
{
    Progress *progress = progress_here;
    return progress != NULL ? progress : progress_enrol();
}

static inline Progress *progress_of_this_thread(void)
{
#if defined(__linux__) && __GNUC__ >= 11 && (defined(__x86_64__) || defined(__aarch64__))
    /* A module's thread-local variable takes a call into the loader, whose code an operator pushes out of the cache. */
    static struct {
        const void *thread;
        Progress *progress;
    } latest;
    if (latest.thread != __builtin_thread_pointer()) {
        latest.progress = progress_looked_up();
        latest.thread = __builtin_thread_pointer();
    }
    return latest.progress;
#else
    return progress_looked_up();
#endif
}

#endif
