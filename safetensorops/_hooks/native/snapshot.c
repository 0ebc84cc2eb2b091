#include "snapshot.h"

#include "call.h"
#include "layout.h"

enum { NDIM, OFFSET, NBYTES, STORAGE, HEADER_WORDS };

static const TensorImpl *with_storage(PyObject *object)
{
    const TensorImpl *tensor = tensor_impl(object);
    return tensor != NULL && tensor_storage(tensor) != NULL ? tensor : NULL;
}

/* Room for `more` words at the end, or NULL. */
static int64_t *extend(Snapshot *snapshot, Py_ssize_t more)
{
    Py_ssize_t start = snapshot->length;
    if (start + more > SNAPSHOT_INLINE_WORDS) {
        int64_t *larger = PyMem_New(int64_t, (size_t)(start + more));
        if (larger == NULL) {
            PyErr_NoMemory();
            return NULL;
        }
        memcpy(larger, snapshot->words, (size_t)start * sizeof(int64_t));
        snapshot_release(snapshot);
        snapshot->words = larger;
    }
    snapshot->length += more;
    return snapshot->words + start;
}

int snapshot_take(Snapshot *snapshot, PyObject *subject)
{
    PyObject *const *items;
    snapshot->tensors = spread(&subject, &items);
    snapshot->length = 0;
    snapshot->words = snapshot->inline_words;
    for (Py_ssize_t i = 0; i < snapshot->tensors; i++) {
        const TensorImpl *tensor = with_storage(items[i]);
        Shape shape = tensor == NULL ? (Shape){0, NULL, NULL} : tensor_shape(tensor);
        int64_t *words = extend(snapshot, HEADER_WORDS + 2 * (Py_ssize_t)shape.ndim);
        if (words == NULL) {
            snapshot_release(snapshot);
            return -1;
        }
        words[NDIM] = tensor == NULL ? -1 : shape.ndim;
        words[OFFSET] = tensor == NULL ? 0 : tensor_offset(tensor);
        words[NBYTES] = tensor == NULL ? 0 : storage_nbytes(tensor_storage(tensor));
        words[STORAGE] = tensor == NULL ? 0 : (int64_t)(intptr_t)tensor_storage(tensor);
        for (int64_t dim = 0; dim < shape.ndim; dim++) {
            words[HEADER_WORDS + dim] = shape.sizes[dim];
            words[HEADER_WORDS + shape.ndim + dim] = shape.strides[dim];
        }
    }
    return 0;
}

void snapshot_release(Snapshot *snapshot)
{
    if (snapshot->words != snapshot->inline_words) {
        PyMem_Free(snapshot->words);
        snapshot->words = snapshot->inline_words;
    }
}

int snapshot_differs(const Snapshot *snapshot, PyObject *subject)
{
    Snapshot now;
    if (snapshot_take(&now, subject) < 0) {
        return -1;
    }
    bool differs = now.length != snapshot->length
                   || memcmp(now.words, snapshot->words, (size_t)now.length * sizeof(int64_t)) != 0;
    snapshot_release(&now);
    return differs;
}

static PyObject *integers(const int64_t *values, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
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

static PyObject *one_to_python(const int64_t *words)
{
    Py_ssize_t ndim = (Py_ssize_t)words[NDIM];
    if (ndim < 0) {
        Py_RETURN_NONE;
    }
    PyObject *sizes = integers(words + HEADER_WORDS, ndim);
    PyObject *strides = sizes == NULL ? NULL : integers(words + HEADER_WORDS + ndim, ndim);
    if (strides == NULL) {
        Py_XDECREF(sizes);
        return NULL;
    }
    return Py_BuildValue("NNLLK", sizes, strides, (long long)words[OFFSET], (long long)words[NBYTES],
                         (unsigned long long)words[STORAGE]);
}

PyObject *snapshot_to_python(const Snapshot *snapshot)
{
    PyObject *list = PyList_New(snapshot->tensors);
    const int64_t *words = snapshot->words;
    for (Py_ssize_t i = 0; list != NULL && i < snapshot->tensors; i++) {
        PyObject *item = one_to_python(words);
        if (item == NULL) {
            Py_CLEAR(list);
        } else {
            PyList_SET_ITEM(list, i, item);
        }
        words += HEADER_WORDS + 2 * Py_MAX(words[NDIM], 0);
    }
    return list;
}
