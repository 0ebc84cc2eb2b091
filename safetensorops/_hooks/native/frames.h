/* Searching the Python stack, for checks that run too often to do it themselves. */
#ifndef SAFETENSOROPS_FRAMES_H
#define SAFETENSOROPS_FRAMES_H

#include <Python.h>

PyObject *frames_outside(PyObject *module, PyObject *const *args, Py_ssize_t count);

#endif
