/* Bookkeeping for calls that a data pipeline makes once per sample. None of it runs Python. */
#ifndef SAFETENSOROPS_NOTES_H
#define SAFETENSOROPS_NOTES_H

#include <Python.h>

/* The innermost frame of the user's code: 0, with NULL in `code` if there is none, or -1. `code` is a new reference. */
int places_find(PyObject **code, int *instruction);

PyObject *places_judge_by(PyObject *module, PyObject *is_users);
PyObject *places_now(PyObject *module, PyObject *unused);
PyObject *places_note_origin(PyObject *module, PyObject *tensor);
PyObject *places_origin(PyObject *module, PyObject *storage);

PyObject *weak_log_append(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
