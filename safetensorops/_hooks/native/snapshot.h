/* The geometry of a tensor, or of a sequence of tensors, copied before a call that may change it. */
#ifndef SAFETENSOROPS_SNAPSHOT_H
#define SAFETENSOROPS_SNAPSHOT_H

#include <Python.h>
#include <stdbool.h>

enum { SNAPSHOT_INLINE_WORDS = 48 };

/* Per tensor: ndim (-1 without a storage), offset, nbytes, storage address, sizes, strides. */
typedef struct {
    Py_ssize_t tensors, length;
    int64_t *words;
    int64_t inline_words[SNAPSHOT_INLINE_WORDS];
} Snapshot;

int snapshot_take(Snapshot *snapshot, PyObject *subject);
void snapshot_release(Snapshot *snapshot);

/* 1 if `subject` no longer looks like its snapshot, 0 if it does, -1 on error. */
int snapshot_differs(const Snapshot *snapshot, PyObject *subject);

/* A list with, per tensor, None or (sizes, strides, offset, nbytes, storage address). */
PyObject *snapshot_to_python(const Snapshot *snapshot);

#endif
