/* The Python object from which a storage has borrowed its memory. Torch keeps it in the storage's deleter,
 * so nothing needs to be noted when a tensor is made. */
#ifndef SAFETENSOROPS_LOANS_H
#define SAFETENSOROPS_LOANS_H

#include "layout.h"

static inline PyObject *lender_by(const StorageImpl *storage, const LoanLayout *loan)
{
    if (loan->deleter == 0 || FIELD(Py_ssize_t, storage, layout.deleter) != loan->deleter) {
        return NULL;
    }
    const void *context = FIELD(void *, storage, layout.context);
    bool is_marked = context != NULL && FIELD(Py_ssize_t, context, loan->mark_offset) == loan->mark;
    return is_marked ? (PyObject *)FIELD(void *, context, loan->lender) : NULL;
}

/* A borrowed reference, or NULL. */
static inline PyObject *storage_lender(const StorageImpl *storage)
{
    PyObject *array = lender_by(storage, &layout.array_loan);
    return array != NULL ? array : lender_by(storage, &layout.buffer_loan);
}

/* The start of NumPy's PyArrayObject, which is part of its ABI. The buffer protocol would allocate for each array. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    Py_ssize_t *sizes, *strides;
    PyObject *base, *dtype;
    int flags;
} Array;

enum { ARRAY_WRITEABLE = 0x400 };

static inline const Array *as_array(PyObject *object)
{
    bool has_numpy = layout.array_type != NULL && PyType_Check(layout.array_type);
    return has_numpy && PyObject_TypeCheck(object, (PyTypeObject *)layout.array_type) ? (const Array *)object : NULL;
}

#endif
