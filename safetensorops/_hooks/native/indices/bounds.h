/* What was seen of a device storage's integers on their way from the host. _hooks/bounds.py describes the functions. */
#ifndef SAFETENSOROPS_BOUNDS_H
#define SAFETENSOROPS_BOUNDS_H

#include "extremes.h"

/* Those noted for a device tensor, or else found on the host. */
Extremes bounds_of(PyObject *values);

/* Whether `bounds_of` may know this tensor. It scans nothing. */
bool may_have_bounds(const TensorImpl *tensor);

extern PyMethodDef bounds_functions[];

#endif
