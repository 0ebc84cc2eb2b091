/* The Python object from which a storage has borrowed its memory. Torch keeps it in the storage's deleter,
 * so nothing needs to be noted when a tensor is made. */
#ifndef SAFETENSOROPS_LOANS_H
#define SAFETENSOROPS_LOANS_H

#include "../core/layout.h"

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

/* Whether an array's base may be a mere link to other memory, as the helper of `as_strided` and a record are. */
static inline bool may_lead_to_an_owner(PyObject *base)
{
    PyTypeObject *type = Py_TYPE(base);
    return (type->tp_dictoffset != 0 && as_array(base) == NULL && tensor_impl(base) == NULL)
           || strcmp(type->tp_name, "numpy.void") == 0;
}

/* Asking an object that is written in Python for its buffer would run its code, so that is left to the check. */
static inline bool get_buffer(PyObject *object, Py_buffer *view, int flags)
{
    bool is_native = PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_IMMUTABLETYPE) || PY_VERSION_HEX < 0x030C0000;
    if (!is_native || PyObject_GetBuffer(object, view, flags) < 0) {
        PyErr_Clear();
        return false;
    }
    return true;
}

/* Python's or NumPy's, so that reading it runs no Python code. A bool is none. */
static inline bool is_plain_integer(PyObject *object)
{
    if (PyLong_Check(object)) {
        return !PyBool_Check(object);
    }
    const char *name = Py_TYPE(object)->tp_name;
    return PyIndex_Check(object) && strncmp(name, "numpy.", 6) == 0 && strstr(name, "int") != NULL;
}

#endif
