/* Bookkeeping for calls that a data pipeline makes once per sample. None of it runs Python. */
#ifndef SAFETENSOROPS_NOTES_H
#define SAFETENSOROPS_NOTES_H

#include <Python.h>
#include <stdbool.h>

/* The innermost frame of the user's code: 0, with NULL in `code` if there is none, or -1. `code` is a new reference. */
int places_find(PyObject **code, int *instruction);

PyObject *places_judge_by(PyObject *module, PyObject *is_users);
PyObject *places_now(PyObject *module, PyObject *unused);
PyObject *places_note_origin(PyObject *module, PyObject *tensor);
PyObject *places_origin(PyObject *module, PyObject *storage);

static inline bool weak_reference_is_dead(PyObject *reference)
{
    return PyWeakref_CheckRef(reference) && ((PyWeakReference *)reference)->wr_object == Py_None;
}

static inline bool may_be_weakly_referenced(PyObject *object)
{
    Py_ssize_t offset = Py_TYPE(object)->tp_weaklistoffset;
    return offset == 0 || *(PyObject **)((char *)object + offset) != NULL;
}

PyObject *weak_log_append(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
