/* A timeline stands for one stream. Ticks number all the work on devices, in the order in which the host queues it. */
#ifndef SAFETENSOROPS_TIMELINE_H
#define SAFETENSOROPS_TIMELINE_H

#include "../core/layout.h"

typedef struct Timeline {
    PyObject_HEAD
    PyObject *may_follow;  /* a dict: for each other timeline, the tick before which its work may come first */
    long long settled;     /* its kernels before this tick have finished, or any stream may follow them */
    long long last_kernel; /* the tick of the latest one that was logged */
    struct Timeline *next; /* among those that C has met, which live for ever */
} Timeline;

extern PyTypeObject TimelineType;
extern PyMethodDef timeline_functions[];
extern long long last_tick;

static inline long long next_tick(void)
{
    return ++last_tick;
}

static inline uint16_t device_of(const StorageImpl *storage)
{
    return FIELD(uint16_t, storage, layout.device_type); /* its type and its index */
}

/* That of the current stream on the device of a tensor. NULL if it is not followed, or on an error. */
Timeline *timeline_for(PyObject *tensor);

/* The tick from which on the kernels of `other` are not known to come before the next work of `timeline`. */
long long first_unordered(const Timeline *timeline, const Timeline *other);

/* The least of those, among the timelines that have such a kernel; LLONG_MAX if none has. */
long long first_unordered_of_all(const Timeline *timeline);

/* The host may have waited for the current streams. -1 on an error. */
int settle_current_timelines(void);

/* The stream that was seen to allocate a storage's memory. */
int note_allocation(const StorageImpl *storage, Timeline *timeline);
Timeline *allocating_timeline(const StorageImpl *storage);
void forget_allocations(void);

#endif
