/* Bookkeeping for the ledger of copies in flight. The records are described in _hooks/copies.py. */
#ifndef SAFETENSOROPS_COPIES_H
#define SAFETENSOROPS_COPIES_H

#include <Python.h>

enum { ENTRY_HOST, ENTRY_DEVICE, ENTRY_FIELDS = 6 };
enum { SPAN_SIDE, SPAN_ADDRESS, SPAN_START, SPAN_LENGTH, SPAN_AXES, SPAN_FIELDS };

typedef struct {
    PyObject_HEAD
    PyObject *entries; /* a list */
    Py_ssize_t released;
    long long room, held;
} Queue;

extern PyTypeObject QueueType, CopyMemoType;

/* 1 if that has used up the queue's room, else 0; -1 on an error. */
int queue_enter(Queue *queue, PyObject *entry, long long weight, long long nbytes);

#endif
