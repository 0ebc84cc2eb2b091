/* The geometry of some of a call's tensors, copied before the call may change it. */
#ifndef SAFETENSOROPS_SNAPSHOT_H
#define SAFETENSOROPS_SNAPSHOT_H

#include "call.h"

enum { SNAPSHOT_INLINE_WORDS = 48 };

/* Per tensor that has a storage: the object, ndim, offset, nbytes, storage address, sizes, strides. */
typedef struct {
    Py_ssize_t length, capacity;
    int64_t *words;
    int64_t inline_words[SNAPSHOT_INLINE_WORDS];
} Snapshot;

/* It must be released even if this fails. */
int snapshot_take(Snapshot *snapshot, const Call *call, const Selector *selector);
void snapshot_release(Snapshot *snapshot);

/* Whether some tensor no longer looks like its snapshot; whether one now reaches beyond its storage. */
bool snapshot_differs(const Snapshot *snapshot);
bool snapshot_overruns(const Snapshot *snapshot);

/* A list of (tensor, sizes, strides, offset, nbytes, storage address). */
PyObject *snapshot_to_python(const Snapshot *snapshot);

#endif
