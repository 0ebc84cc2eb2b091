#include "layout.h"

#include <stddef.h>

#include "../triggers/loans.h"
#include "snapshot.h"

Layout layout;

#define NUMBER(field) {#field, offsetof(Layout, field)}
#define LOAN(kind) NUMBER(kind.deleter), NUMBER(kind.mark_offset), NUMBER(kind.mark), NUMBER(kind.lender)

static const struct {
    const char *name;
    size_t offset;
} numbers[] = {
    NUMBER(tensor_impl), NUMBER(storage_impl), NUMBER(use_count), NUMBER(weak_count), NUMBER(storage),
    NUMBER(autograd_meta), NUMBER(ndim), NUMBER(storage_offset), NUMBER(dtype), NUMBER(keys),
    NUMBER(requires_grad), NUMBER(grad_fn), NUMBER(nbytes), NUMBER(resizable), NUMBER(allocator),
    NUMBER(device_type), NUMBER(data), NUMBER(context), NUMBER(deleter), LOAN(array_loan), LOAN(buffer_loan),
    NUMBER(integers), NUMBER(signed_integers),
};

PyObject *layout_set(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyObject *owner; /* of the objects in `layout` */
    Layout found = {0};
    PyObject *itemsizes = NULL, *offsets = NULL;
    if (PyTuple_GET_SIZE(args) > 0
        && !PyArg_ParseTuple(args, "O!O!O!O!O!OSO", &PyType_Type, &found.tensor_type, &PyType_Type, &found.plain_type,
                             &PyType_Type, &found.parameter_type, &PyType_Type, &found.storage_type,
                             &PyTuple_Type, &found.value_types, &found.array_type, &itemsizes, &offsets)) {
        return NULL;
    }
    for (size_t i = 0; offsets != NULL && i < Py_ARRAY_LENGTH(numbers); i++) {
        PyObject *number = PyMapping_GetItemString(offsets, numbers[i].name);
        *(Py_ssize_t *)((char *)&found + numbers[i].offset) = number == NULL ? -1 : PyLong_AsSsize_t(number);
        Py_XDECREF(number);
        if (PyErr_Occurred()) {
            return NULL;
        }
    }
    if (itemsizes != NULL) {
        memcpy(found.itemsize, PyBytes_AS_STRING(itemsizes), (size_t)Py_MIN(PyBytes_GET_SIZE(itemsizes), DTYPE_SLOTS));
    }
    layout = found;
    Py_XSETREF(owner, Py_NewRef(args));
    Py_RETURN_NONE;
}

PyObject *layout_describe(PyObject *Py_UNUSED(module), PyObject *object)
{
    const TensorImpl *tensor = strided_tensor(object);
    if (tensor == NULL) {
        Py_RETURN_NONE;
    }
    Snapshot snapshot;
    Call call = {.items = &object, .count = 1};
    PyObject *geometry = snapshot_take(&snapshot, &call, &(Selector){1, Py_None}) < 0 ? NULL
                                                                                      : snapshot_to_python(&snapshot);
    snapshot_release(&snapshot);
    const StorageImpl *storage = tensor_storage(tensor);
    PyObject *lender = storage_lender(storage);
    return Py_BuildValue("NLLiiO", geometry, (long long)tensor_itemsize(tensor), (long long)tensor_use_count(tensor),
                         storage_is_resizable(storage), tensor_requires_grad(tensor), lender ? lender : Py_None);
}
