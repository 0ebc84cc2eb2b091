#include "snapshot.h"

#include "layout.h"

enum { OBJECT, NDIM, OFFSET, NBYTES, STORAGE, SIZES };

#define FOR_EACH_ENTRY(entry, snapshot) \
    for (const int64_t *entry = (snapshot)->words; entry < (snapshot)->words + (snapshot)->length; \
         entry += SIZES + 2 * entry[NDIM])

static PyObject *object_of(const int64_t *entry)
{
    return (PyObject *)(intptr_t)entry[OBJECT];
}

/* Room for `more` words at the end, or NULL. */
static int64_t *extend(Snapshot *snapshot, Py_ssize_t more)
{
    if (snapshot->length + more > snapshot->capacity) {
        int64_t *larger = PyMem_New(int64_t, 2 * (size_t)(snapshot->length + more));
        if (larger == NULL) {
            PyErr_NoMemory();
            return NULL;
        }
        memcpy(larger, snapshot->words, (size_t)snapshot->length * sizeof(int64_t));
        if (snapshot->words != snapshot->inline_words) {
            PyMem_Free(snapshot->words);
        }
        snapshot->words = larger;
        snapshot->capacity = 2 * (snapshot->length + more);
    }
    snapshot->length += more;
    return snapshot->words + snapshot->length - more;
}

static bool fails_to_add(const void *snapshot, PyObject *object)
{
    const TensorImpl *tensor = strided_tensor(object);
    if (tensor == NULL) {
        return false;
    }
    Shape shape = tensor_shape(tensor);
    int64_t *entry = extend((Snapshot *)snapshot, SIZES + 2 * (Py_ssize_t)shape.ndim);
    if (entry == NULL) {
        return true;
    }
    entry[OBJECT] = (int64_t)(intptr_t)Py_NewRef(object);
    entry[NDIM] = shape.ndim;
    entry[OFFSET] = tensor_offset(tensor);
    entry[NBYTES] = storage_nbytes(tensor_storage(tensor));
    entry[STORAGE] = (int64_t)(intptr_t)tensor_storage(tensor);
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        entry[SIZES + dim] = shape.sizes[dim];
        entry[SIZES + shape.ndim + dim] = shape.strides[dim];
    }
    return false;
}

int snapshot_take(Snapshot *snapshot, const Call *call, const Selector *selector)
{
    snapshot->length = 0;
    snapshot->capacity = SNAPSHOT_INLINE_WORDS;
    snapshot->words = snapshot->inline_words;
    return any_operand(call, selector, fails_to_add, snapshot) ? -1 : 0;
}

void snapshot_release(Snapshot *snapshot)
{
    FOR_EACH_ENTRY(entry, snapshot) {
        Py_DECREF(object_of(entry));
    }
    if (snapshot->words != snapshot->inline_words) {
        PyMem_Free(snapshot->words);
    }
}

static bool has_changed(const int64_t *entry)
{
    const TensorImpl *tensor = strided_tensor(object_of(entry));
    if (tensor == NULL) {
        return true;
    }
    Shape shape = tensor_shape(tensor);
    bool changed = shape.ndim != entry[NDIM] || tensor_offset(tensor) != entry[OFFSET]
                   || (int64_t)(intptr_t)tensor_storage(tensor) != entry[STORAGE];
    for (int64_t dim = 0; !changed && dim < shape.ndim; dim++) {
        changed = shape.sizes[dim] != entry[SIZES + dim] || shape.strides[dim] != entry[SIZES + shape.ndim + dim];
    }
    return changed;
}

bool snapshot_differs(const Snapshot *snapshot)
{
    FOR_EACH_ENTRY(entry, snapshot) {
        if (has_changed(entry)) {
            return true;
        }
    }
    return false;
}

bool snapshot_overruns(const Snapshot *snapshot)
{
    FOR_EACH_ENTRY(entry, snapshot) {
        const TensorImpl *tensor = strided_tensor(object_of(entry));
        if (tensor != NULL && bytes_to_spare(tensor) < 0) {
            return true;
        }
    }
    return false;
}

static PyObject *integers(const int64_t *values, int64_t count)
{
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (Py_ssize_t i = 0; tuple != NULL && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (item == NULL) {
            Py_CLEAR(tuple);
        } else {
            PyTuple_SET_ITEM(tuple, i, item);
        }
    }
    return tuple;
}

PyObject *snapshot_to_python(const Snapshot *snapshot)
{
    PyObject *list = PyList_New(0);
    FOR_EACH_ENTRY(entry, snapshot) {
        PyObject *item = list == NULL ? NULL : Py_BuildValue(
            "ONNLLK", object_of(entry), integers(entry + SIZES, entry[NDIM]),
            integers(entry + SIZES + entry[NDIM], entry[NDIM]), (long long)entry[OFFSET], (long long)entry[NBYTES],
            (unsigned long long)entry[STORAGE]);
        if (item == NULL || PyList_Append(list, item) < 0) {
            Py_CLEAR(list);
        }
        Py_XDECREF(item);
    }
    return list;
}
