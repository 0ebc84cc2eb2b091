/* Python's audit events, filtered so that only the wanted ones reach Python. */
#ifndef SAFETENSOROPS_AUDIT_H
#define SAFETENSOROPS_AUDIT_H

#include <Python.h>

PyObject *audit_listen(PyObject *module, PyObject *listeners);

#endif
