/* The entries of one stream. They come and go in one step, which no signal handler or thread can split. */
#include <stddef.h>

#include "../core/address_map.h"
#include "copies.h"

#include <structmember.h>

static bool is_span(PyObject *span)
{
    if (!PyTuple_Check(span) || PyTuple_GET_SIZE(span) != SPAN_FIELDS) {
        return span == Py_None;
    }
    PyObject *side = PyTuple_GET_ITEM(span, SPAN_SIDE);
    return PyTuple_Check(side) && PyTuple_GET_SIZE(side) > 0 && Py_IS_TYPE(PyTuple_GET_ITEM(side, 0), &AddressSetType)
           && PyLong_CheckExact(PyTuple_GET_ITEM(span, SPAN_STORAGE));
}

/* Change the number of spans on a storage. Returns the former number, or -1. */
static long tally(PyObject *span, long change)
{
    if (span == Py_None) {
        return 1;
    }
    PyObject *counts = PyTuple_GET_ITEM(PyTuple_GET_ITEM(span, SPAN_SIDE), 0);
    PyObject *address = PyTuple_GET_ITEM(span, SPAN_STORAGE);
    PyObject *note = address_map_get(&((AddressSet *)counts)->map, PyLong_AsVoidPtr(address));
    long former = note == NULL ? 0 : PyLong_AsLong(note);
    if (former + change <= 0) {
        return PyObject_DelItem(counts, address) < 0 ? -1 : former;
    }
    PyObject *count = PyLong_FromLong(former + change);
    int status = count == NULL ? -1 : PyObject_SetItem(counts, address, count);
    Py_XDECREF(count);
    return status < 0 ? -1 : former;
}

int queue_enter(Queue *queue, PyObject *entry, long long weight, long long nbytes)
{
    if (!PyTuple_Check(entry) || PyTuple_GET_SIZE(entry) != ENTRY_FIELDS || !is_span(PyTuple_GET_ITEM(entry, ENTRY_HOST))
        || !is_span(PyTuple_GET_ITEM(entry, ENTRY_DEVICE))) {
        PyErr_Format(PyExc_TypeError, "%R is not an entry", entry);
        return -1;
    }
    long others = tally(PyTuple_GET_ITEM(entry, ENTRY_HOST), 1);
    if (others < 0 || tally(PyTuple_GET_ITEM(entry, ENTRY_DEVICE), 1) < 0 || PyList_Append(queue->entries, entry) < 0) {
        return -1;
    }
    long long added = others == 0 ? nbytes : 0;
    queue->held += added;
    queue->room -= weight + added;
    return queue->room <= 0;
}

static PyObject *enter(PyObject *self, PyObject *args)
{
    PyObject *entry;
    long long weight, nbytes;
    int is_full = PyArg_ParseTuple(args, "OLL", &entry, &weight, &nbytes) ? queue_enter((Queue *)self, entry, weight, nbytes) : -1;
    return is_full < 0 ? NULL : PyBool_FromLong(is_full);
}

PyObject *queue_release(Queue *queue, Py_ssize_t end)
{
    /* Made first, since a new list can start the collector, and so let other code at the queue. */
    PyObject *gone = PyList_New(0);
    if (gone == NULL) {
        return NULL;
    }
    Py_ssize_t count = Py_MIN(Py_MAX(end - queue->released, 0), PyList_GET_SIZE(queue->entries));
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        status = PyList_Append(gone, PyList_GET_ITEM(queue->entries, i));
    }
    if (status == 0 && (status = PyList_SetSlice(queue->entries, 0, count, NULL)) == 0) {
        queue->released += count;
    }
    for (Py_ssize_t i = 0; status == 0 && i < count; i++) {
        PyObject *entry = PyList_GET_ITEM(gone, i);
        status = tally(PyTuple_GET_ITEM(entry, ENTRY_HOST), -1) < 0 || tally(PyTuple_GET_ITEM(entry, ENTRY_DEVICE), -1) < 0;
    }
    if (status != 0) {
        Py_CLEAR(gone);
    }
    return gone;
}

static PyObject *release(PyObject *self, PyObject *number)
{
    Py_ssize_t end = PyLong_AsSsize_t(number);
    return end == -1 && PyErr_Occurred() ? NULL : queue_release((Queue *)self, end);
}

PyObject *record_of(PyTypeObject *type, PyObject **items, Py_ssize_t count)
{
    PyObject *record = PyErr_Occurred() ? NULL : type->tp_alloc(type, count); /* its constructor would run Python */
    for (Py_ssize_t i = 0; i < count; i++) {
        if (record == NULL) {
            Py_XDECREF(items[i]);
        } else {
            PyTuple_SET_ITEM(record, i, items[i]);
        }
    }
    return record;
}

static PyObject *get_count(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromSsize_t(((Queue *)self)->released + PyList_GET_SIZE(((Queue *)self)->entries));
}

static PyObject *queue_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    Queue *queue = (Queue *)type->tp_alloc(type, 0);
    if (queue != NULL && ((queue->entries = PyList_New(0)) == NULL || (queue->events = PyList_New(0)) == NULL)) {
        Py_CLEAR(queue);
    }
    return (PyObject *)queue;
}

static void queue_dealloc(PyObject *self)
{
    Py_XDECREF(((Queue *)self)->entries);
    Py_XDECREF(((Queue *)self)->events);
    Py_XDECREF(((Queue *)self)->event_calls);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {{"enter", enter, METH_VARARGS, NULL}, {"release", release, METH_O, NULL}, {NULL}};
static PyGetSetDef getters[] = {{"count", get_count}, {NULL}};
static PyMemberDef members[] = {
    {"entries", T_OBJECT_EX, offsetof(Queue, entries), READONLY},
    {"events", T_OBJECT_EX, offsetof(Queue, events), READONLY},
    {"event_calls", T_OBJECT, offsetof(Queue, event_calls), 0},
    {"released", T_PYSSIZET, offsetof(Queue, released), READONLY},
    {"room", T_LONGLONG, offsetof(Queue, room), 0},
    {"held", T_LONGLONG, offsetof(Queue, held), 0},
    {NULL},
};

PyTypeObject QueueType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Queue",
    .tp_basicsize = sizeof(Queue),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = queue_new,
    .tp_dealloc = queue_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = getters,
};
