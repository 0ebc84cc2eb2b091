/* The events of a step that has only a few copies in flight, recorded and asked about without Python. */
#include "../streams/timeline.h"
#include "copies.h"

enum { CALLS_RECORD, CALLS_QUERY, CALLS_IS_CAPTURING, CALLS_CURRENT_DEVICE, CALLS_DEVICE, CALLS_STREAM, CALLS_POOL, CALLS_FIELDS };

static bool has_event_calls(const Queue *queue)
{
    PyObject *calls = queue->event_calls;
    return calls != NULL && PyTuple_Check(calls) && PyTuple_GET_SIZE(calls) == CALLS_FIELDS
           && PyList_Check(PyTuple_GET_ITEM(calls, CALLS_POOL));
}

/* These calls run no Python, so an error is the device's. Python's path will meet it again and deal with it. */
static bool answers(PyObject *answer, PyObject *expected)
{
    bool is_equal = answer != NULL && PyObject_RichCompareBool(answer, expected, Py_EQ) == 1;
    Py_XDECREF(answer);
    PyErr_Clear();
    return is_equal;
}

static bool may_use_events(PyObject *calls)
{
    PyObject *current_device = PyTuple_GET_ITEM(calls, CALLS_CURRENT_DEVICE);
    return (current_device == Py_None || answers(PyObject_CallNoArgs(current_device), PyTuple_GET_ITEM(calls, CALLS_DEVICE)))
           && answers(PyObject_CallNoArgs(PyTuple_GET_ITEM(calls, CALLS_IS_CAPTURING)), Py_False);
}

static void unlock(const LedgerView *ledger)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(ledger->release));
    PyErr_Restore(type, error, traceback);
}

static bool try_lock(const LedgerView *ledger)
{
    if (ledger->acquire == NULL || !answers(PyObject_CallOneArg(ledger->acquire, Py_False), Py_True)) {
        return false;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(ledger->obstacles); i++) {
        if (PyObject_Size(PyTuple_GET_ITEM(ledger->obstacles, i)) != 0) {
            unlock(ledger);
            return false;
        }
    }
    return true;
}

/* The number of entries in all queues. `busy` is one that has some. */
static Py_ssize_t count_entries(const LedgerView *ledger, Queue **busy)
{
    Py_ssize_t count = 0;
    PyObject *queue;
    for (Py_ssize_t cursor = 0; PyDict_Next(ledger->queues, &cursor, NULL, &queue);) {
        if (PyObject_TypeCheck(queue, &QueueType) && PyList_GET_SIZE(((Queue *)queue)->entries) > 0) {
            *busy = (Queue *)queue;
            count += PyList_GET_SIZE((*busy)->entries);
        }
    }
    return count;
}

static Py_ssize_t end_of(const Queue *queue)
{
    return queue->released + PyList_GET_SIZE(queue->entries);
}

static int record_from_pool(const LedgerView *ledger, Queue *queue, PyObject *calls)
{
    PyObject *pool = PyTuple_GET_ITEM(calls, CALLS_POOL);
    Py_ssize_t pooled = PyList_GET_SIZE(pool), end = end_of(queue);
    if (pooled == 0) {
        return 0;
    }
    long long tick = next_tick();
    PyObject *event = Py_NewRef(PyList_GET_ITEM(pool, pooled - 1)), *arguments[] = {event, PyTuple_GET_ITEM(calls, CALLS_STREAM)};
    if (PyList_SetSlice(pool, pooled - 1, pooled, NULL) < 0
        || !answers(PyObject_Vectorcall(PyTuple_GET_ITEM(calls, CALLS_RECORD), arguments, 2, NULL), Py_None)) {
        Py_DECREF(event);
        return PyErr_Occurred() ? -1 : 0;
    }
    PyObject *fields[RECORDED_FIELDS] = {PyLong_FromSsize_t(end), event, PyLong_FromSsize_t(end - 1), PyLong_FromLongLong(tick)};
    PyObject *recorded = record_of(ledger->recorded_event_type, fields, RECORDED_FIELDS);
    int status = recorded == NULL ? -1 : PyList_Append(queue->events, recorded);
    Py_XDECREF(recorded);
    return status < 0 ? -1 : 1;
}

int record_own_event(const LedgerView *ledger, Queue *queue)
{
    if (!has_event_calls(queue) || queue->held > ledger->most_held || !try_lock(ledger)) {
        return PyErr_Occurred() ? -1 : 0;
    }
    PyObject *calls = Py_NewRef(queue->event_calls);
    Queue *busy;
    bool is_few = count_entries(ledger, &busy) < ledger->most_entries;
    int status = is_few && may_use_events(calls) ? record_from_pool(ledger, queue, calls) : 0;
    Py_DECREF(calls);
    unlock(ledger);
    return status;
}

/* A new reference to one of the queue's events, if it has the form that C knows; else NULL. */
static PyObject *event_at(const Queue *queue, Py_ssize_t index, Py_ssize_t *end)
{
    PyObject *recorded = 0 <= index && index < PyList_GET_SIZE(queue->events) ? PyList_GET_ITEM(queue->events, index) : NULL;
    if (recorded == NULL || !PyTuple_Check(recorded) || PyTuple_GET_SIZE(recorded) != RECORDED_FIELDS
        || PyTuple_GET_ITEM(recorded, RECORDED_EVENT) == Py_None || !PyLong_CheckExact(PyTuple_GET_ITEM(recorded, RECORDED_END))) {
        return NULL;
    }
    *end = PyLong_AsSsize_t(PyTuple_GET_ITEM(recorded, RECORDED_END));
    return Py_NewRef(PyTuple_GET_ITEM(recorded, RECORDED_EVENT));
}

/* Returns the entries, or NULL unless the last event follows them all and has passed. */
static PyObject *release_all(const LedgerView *ledger, Queue *queue, PyObject *calls)
{
    Py_ssize_t count = PyList_GET_SIZE(queue->events), end = 0, unused;
    PyObject *last = count > ledger->most_entries ? NULL : event_at(queue, count - 1, &end);
    bool has_passed = last != NULL && end == end_of(queue) && may_use_events(calls)
                      && answers(PyObject_CallOneArg(PyTuple_GET_ITEM(calls, CALLS_QUERY), last), Py_True);
    Py_XDECREF(last);
    PyObject *gone = has_passed ? queue_release(queue, end) : NULL;
    for (Py_ssize_t i = 0; gone != NULL && i < count; i++) {
        PyObject *event = event_at(queue, 0, &unused);
        if (event != NULL
            && (PyList_SetSlice(queue->events, 0, 1, NULL) < 0 || PyList_Append(PyTuple_GET_ITEM(calls, CALLS_POOL), event) < 0)) {
            Py_CLEAR(gone);
        }
        Py_XDECREF(event);
    }
    if (gone != NULL && PyList_GET_SIZE(queue->entries) == 0) {
        queue->room = queue->held = 0;
    }
    return gone;
}

int release_if_finished(const LedgerView *ledger)
{
    if (!try_lock(ledger)) {
        return PyErr_Occurred() ? -1 : 0;
    }
    Queue *queue = NULL;
    Py_ssize_t count = count_entries(ledger, &queue);
    PyObject *gone = NULL;
    if (queue != NULL && count == PyList_GET_SIZE(queue->entries) && has_event_calls(queue)) {
        PyObject *calls = Py_NewRef(queue->event_calls);
        Py_INCREF(queue);
        gone = release_all(ledger, queue, calls);
        Py_DECREF(queue);
        Py_DECREF(calls);
    }
    unlock(ledger);
    int status = PyErr_Occurred() ? -1 : gone != NULL;
    Py_XDECREF(gone); /* outside the lock: freeing can take long, and can run finalizers */
    return status;
}
