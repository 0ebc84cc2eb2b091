/* An audit hook cannot be removed, and hears every event of the process, down to each id(). So
 * there is one, added when first needed, and without listeners it returns at once. */
#include "audit.h"

#include <stdbool.h>
#include <string.h>

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

#define MAX_LISTENERS 8

typedef struct {
    const char *event;
    PyObject *callback;
    Py_ssize_t position; /* of an integer argument that must share a bit with `mask`, or -1 */
    long mask;
} Listener;

static Listener listeners[MAX_LISTENERS];
static Py_ssize_t listener_count;
static PyObject *owner;                 /* the tuple from which the listeners borrow */
static PyInterpreterState *interpreter; /* the one that they belong to; NULL until the hook is added */

static bool passes_filter(const Listener *listener, PyObject *args)
{
    if (listener->position < 0) {
        return true;
    }
    PyObject *flags = listener->position < PyTuple_GET_SIZE(args) ? PyTuple_GET_ITEM(args, listener->position) : NULL;
    return flags != NULL && PyLong_Check(flags) && (PyLong_AsUnsignedLongMask(flags) & (unsigned long)listener->mask);
}

static int notify(const Listener *listener, PyObject *args)
{
    if (PyInterpreterState_Get() != interpreter || Py_IsFinalizing()) {
        return 0;
    }
    PyObject *callback = Py_NewRef(listener->callback); /* another thread may replace the listeners meanwhile */
    PyObject *answer = PyObject_Call(callback, args, NULL);
    Py_DECREF(callback);
    if (answer == NULL) {
        return -1;
    }
    Py_DECREF(answer);
    return 0;
}

static int on_event(const char *event, PyObject *args, void *Py_UNUSED(context))
{
    for (Py_ssize_t i = 0; i < listener_count; i++) {
        const Listener *listener = &listeners[i];
        if (event[0] == listener->event[0] && strcmp(event, listener->event) == 0 && passes_filter(listener, args)
            && notify(listener, args) < 0) {
            return -1;
        }
    }
    return 0;
}

PyObject *audit_listen(PyObject *Py_UNUSED(module), PyObject *wanted)
{
    if (!PyTuple_Check(wanted) || PyTuple_GET_SIZE(wanted) > MAX_LISTENERS) {
        return PyErr_Format(PyExc_TypeError, "listen takes a tuple of at most %d listeners", MAX_LISTENERS);
    }
    Listener parsed[MAX_LISTENERS];
    Py_ssize_t count = PyTuple_GET_SIZE(wanted);
    for (Py_ssize_t i = 0; i < count; i++) {
        Listener *each = &parsed[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(wanted, i), "sOnl", &each->event, &each->callback, &each->position,
                              &each->mask)) {
            return NULL;
        }
    }
    if (count > 0 && interpreter == NULL) {
        if (PySys_AddAuditHook(on_event, NULL) < 0) {
            return NULL;
        }
        interpreter = PyInterpreterState_Get();
    }
    memcpy(listeners, parsed, (size_t)count * sizeof *parsed);
    listener_count = count;
    Py_XSETREF(owner, Py_NewRef(wanted));
    Py_RETURN_NONE;
}
