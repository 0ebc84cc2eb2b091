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
} Progress;

extern Progress *volatile progress_of_all_threads;
extern THREAD_LOCAL Progress *progress_here;

Progress *progress_enrol(void);

static inline Progress *progress_of_this_thread(void)
{
    Progress *progress = progress_here;
    return progress != NULL ? progress : progress_enrol();
}

#endif
