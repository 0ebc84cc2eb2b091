#include "layout.h"

#include "snapshot.h"

Layout layout;

PyObject *layout_set(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs)
{
    static char *names[] = {"tensor_type", "storage_type", "itemsizes", "tensor_impl", "storage_impl",
                            "use_count", "storage", "ndim", "storage_offset", "dtype", "nbytes",
                            "allocator", "device_type", "data", "signed_integers", NULL};
    Layout found = {0};
    PyObject *itemsizes = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "|O!O!SnnnnnnnnnnnL", names, &PyType_Type, &found.tensor_type,
                                     &PyType_Type, &found.storage_type, &itemsizes, &found.tensor_impl,
                                     &found.storage_impl, &found.use_count, &found.storage, &found.ndim,
                                     &found.storage_offset, &found.dtype, &found.nbytes, &found.allocator,
                                     &found.device_type, &found.data, &found.signed_integers)) {
        return NULL;
    }
    if (itemsizes != NULL) {
        memcpy(found.itemsize, PyBytes_AS_STRING(itemsizes),
               (size_t)Py_MIN(PyBytes_GET_SIZE(itemsizes), DTYPE_SLOTS));
    }
    Layout previous = layout;
    Py_XINCREF(found.tensor_type);
    Py_XINCREF(found.storage_type);
    layout = found;
    Py_XDECREF(previous.tensor_type);
    Py_XDECREF(previous.storage_type);
    Py_RETURN_NONE;
}

PyObject *layout_describe(PyObject *Py_UNUSED(module), PyObject *object)
{
    const TensorImpl *tensor = tensor_impl(object);
    if (tensor == NULL || tensor_storage(tensor) == NULL) {
        Py_RETURN_NONE;
    }
    Snapshot snapshot;
    if (snapshot_take(&snapshot, object) < 0) {
        return NULL;
    }
    PyObject *geometry = snapshot_to_python(&snapshot);
    snapshot_release(&snapshot);
    if (geometry == NULL) {
        return NULL;
    }
    return Py_BuildValue("NLLO", geometry, (long long)tensor_itemsize(tensor),
                         (long long)tensor_use_count(tensor),
                         storage_has_allocator(tensor_storage(tensor)) ? Py_True : Py_False);
}
