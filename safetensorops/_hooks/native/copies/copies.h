/* Bookkeeping for the ledger of copies in flight. The records are named tuples, described in _hooks/copies.py and in
 * the ledger's records.py. */
#ifndef SAFETENSOROPS_COPIES_H
#define SAFETENSOROPS_COPIES_H

#include <Python.h>
#include <stdbool.h>

enum { ENTRY_HOST, ENTRY_DEVICE, ENTRY_FIELDS = 7 };
enum { SPAN_SIDE, SPAN_STORAGE, SPAN_REGION, SPAN_FIELDS };
enum { RECORDED_END, RECORDED_EVENT, RECORDED_FIELDS = 4 };

typedef struct {
    PyObject_HEAD
    PyObject *entries, *events; /* lists */
    PyObject *event_calls;      /* an EventCalls, or anything else if Python must make them */
    Py_ssize_t released;
    long long room, held;
} Queue;

/* What C may know of the ledger. */
typedef struct {
    PyObject *acquire, *release; /* of its lock */
    PyObject *queues;            /* a dict */
    PyObject *obstacles;         /* a tuple of containers: while one has members, events are left to Python */
    Py_ssize_t most_entries;
    long long most_held;
    PyTypeObject *recorded_event_type;
} LedgerView;

extern PyTypeObject QueueType, CopyMemoType;

/* 1 if that has used up the queue's room, else 0; -1 on an error. */
int queue_enter(Queue *queue, PyObject *entry, long long weight, long long nbytes);

/* Take out the entries before a position. Returns them as a list. */
PyObject *queue_release(Queue *queue, Py_ssize_t end);

/* Both return 1 if they have done their work, 0 if Python must, and -1 on an error. */
int record_own_event(const LedgerView *ledger, Queue *queue);
int release_if_finished(const LedgerView *ledger);

/* An instance of a named tuple. Steals the items, any of which may be NULL after an error. */
PyObject *record_of(PyTypeObject *type, PyObject **items, Py_ssize_t count);

#endif
