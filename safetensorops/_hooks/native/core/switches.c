/* A context manager for several of torch's thread-local switches at once. No bytecode runs in it,
 * so no signal handler can cut it short and leave one of them thrown. */
#include "switches.h"

#include <stdbool.h>

#include "progress.h"

enum { MOST_SWITCHES = 8 };

struct Switches {
    PyObject_HEAD
    PyObject *switches; /* a tuple of guard classes, and of (getter, setter, value) */
    Py_ssize_t thrown;
    PyObject *saved[MOST_SWITCHES]; /* the guard, or the former value */
    Switches *outer;                /* the block that this one lies in, while it is open */
    bool is_open;
};

static THREAD_LOCAL Switches *innermost_block;

static PyObject *enter_name, *exit_name;

static PyObject *throw_switch(PyObject *which)
{
    bool is_value = PyTuple_Check(which);
    PyObject *saved = PyObject_CallNoArgs(is_value ? PyTuple_GET_ITEM(which, 0) : which);
    if (saved == NULL || (!is_value && !PyObject_HasAttr(saved, enter_name))) {
        return saved; /* on old releases a guard acts for as long as it lives */
    }
    PyObject *outcome = is_value ? PyObject_CallOneArg(PyTuple_GET_ITEM(which, 1), PyTuple_GET_ITEM(which, 2))
                                 : PyObject_CallMethodNoArgs(saved, enter_name);
    if (outcome == NULL) {
        Py_CLEAR(saved);
    }
    Py_XDECREF(outcome);
    return saved;
}

static void restore(Switches *self)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    while (self->thrown > 0) {
        PyObject *which = PyTuple_GET_ITEM(self->switches, --self->thrown), *saved = self->saved[self->thrown];
        if (PyTuple_Check(which)) {
            Py_XDECREF(PyObject_CallOneArg(PyTuple_GET_ITEM(which, 1), saved));
        } else if (PyObject_HasAttr(saved, exit_name)) {
            Py_XDECREF(PyObject_CallMethodObjArgs(saved, exit_name, Py_None, Py_None, Py_None, NULL));
        }
        if (PyErr_Occurred()) {
            PyErr_WriteUnraisable(which);
        }
        Py_DECREF(saved);
    }
    PyErr_Restore(type, error, traceback);
}

static bool throw_all(Switches *self)
{
    for (; self->thrown < PyTuple_GET_SIZE(self->switches); self->thrown++) {
        if ((self->saved[self->thrown] = throw_switch(PyTuple_GET_ITEM(self->switches, self->thrown))) == NULL) {
            restore(self);
            return false;
        }
    }
    return true;
}

static void close_block(Switches *self)
{
    for (Switches **link = &innermost_block; self->is_open && *link != NULL; link = &(*link)->outer) {
        if (*link == self) {
            *link = self->outer;
            break;
        }
    }
    self->is_open = false;
    restore(self);
}

Switches *switches_lift(void)
{
    Switches *innermost = innermost_block;
    innermost_block = NULL;
    for (Switches *block = innermost; block != NULL; block = block->outer) {
        Py_INCREF(block);
        restore(block);
    }
    return innermost;
}

void switches_throw_again(Switches *block)
{
    if (block == NULL) {
        return;
    }
    switches_throw_again(block->outer);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (block->is_open) {
        if (!throw_all(block)) {
            PyErr_WriteUnraisable((PyObject *)block);
        }
        block->outer = innermost_block;
        innermost_block = block;
    }
    Py_DECREF(block);
    PyErr_Restore(type, error, traceback);
}

static PyObject *switches_enter(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Switches *self = (Switches *)object;
    if (self->is_open) {
        return PyErr_Format(PyExc_RuntimeError, "these switches are thrown already");
    }
    if (!throw_all(self)) {
        return NULL;
    }
    self->is_open = true;
    self->outer = innermost_block;
    innermost_block = self;
    Py_RETURN_NONE;
}

static PyObject *switches_exit(PyObject *self, PyObject *Py_UNUSED(exception))
{
    close_block((Switches *)self);
    Py_RETURN_NONE;
}

static PyObject *switches_new(PyTypeObject *type, PyObject *switches, PyObject *Py_UNUSED(kwargs))
{
    bool valid = PyTuple_GET_SIZE(switches) <= MOST_SWITCHES;
    for (Py_ssize_t i = 0; valid && i < PyTuple_GET_SIZE(switches); i++) {
        valid = !PyTuple_Check(PyTuple_GET_ITEM(switches, i)) || PyTuple_GET_SIZE(PyTuple_GET_ITEM(switches, i)) == 3;
    }
    if (!valid) {
        return PyErr_Format(PyExc_TypeError, "%R are no switches", switches);
    }
    if ((enter_name == NULL && (enter_name = PyUnicode_InternFromString("__enter__")) == NULL)
        || (exit_name == NULL && (exit_name = PyUnicode_InternFromString("__exit__")) == NULL)) {
        return NULL;
    }
    Switches *self = (Switches *)type->tp_alloc(type, 0);
    if (self != NULL) {
        self->switches = Py_NewRef(switches);
    }
    return (PyObject *)self;
}

static void switches_dealloc(PyObject *self)
{
    close_block((Switches *)self);
    Py_DECREF(((Switches *)self)->switches);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef switches_methods[] = {
    {"__enter__", switches_enter, METH_NOARGS, NULL},
    {"__exit__", switches_exit, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject SwitchesType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Switches",
    .tp_doc = "Switches(guard class or (getter, setter, value), ...)",
    .tp_basicsize = sizeof(Switches),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = switches_new,
    .tp_dealloc = switches_dealloc,
    .tp_methods = switches_methods,
};
