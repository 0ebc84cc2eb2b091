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

/* The number of elements, or -1 unless they lie one after another. */
static int64_t contiguous_elements(Shape shape)
{
    int64_t elements = 1;
    for (int64_t dim = shape.ndim - 1; dim >= 0; dim--) {
        if (shape.sizes[dim] != 1 && shape.strides[dim] != elements) {
            return -1;
        }
        elements *= shape.sizes[dim];
    }
    return elements;
}

PyObject *layout_describe_copy(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2) {
        return PyErr_Format(PyExc_TypeError, "describe_copy takes a source and a destination");
    }
    const TensorImpl *source = tensor_impl(args[0]), *destination = tensor_impl(args[1]);
    if (source == NULL || destination == NULL || tensor_storage(source) == NULL || tensor_storage(destination) == NULL) {
        Py_RETURN_NONE;
    }
    bool to_host = storage_is_on_host(tensor_storage(destination));
    const TensorImpl *host = to_host ? destination : source;
    const StorageImpl *memory = tensor_storage(host), *far = tensor_storage(to_host ? source : destination);
    int64_t elements = contiguous_elements(tensor_shape(host)), itemsize = tensor_itemsize(host);
    if (!storage_is_on_host(memory) || elements <= 0 || itemsize == 0) {
        Py_RETURN_NONE;
    }
    long long fields[] = {to_host, FIELD(uint16_t, far, layout.device_type), (long long)(intptr_t)memory,
                          storage_nbytes(memory), tensor_offset(host) * itemsize, elements * itemsize};
    PyObject *description = PyTuple_New(Py_ARRAY_LENGTH(fields)); /* Py_BuildValue would take twice as long */
    for (size_t i = 0; description != NULL && i < Py_ARRAY_LENGTH(fields); i++) {
        PyObject *number = PyLong_FromLongLong(fields[i]);
        if (number == NULL) {
            Py_CLEAR(description);
        } else {
            PyTuple_SET_ITEM(description, (Py_ssize_t)i, number);
        }
    }
    return description;
}
