#include "views.h"

static bool are_same(const View *a, const View *b)
{
    bool same = a->start == b->start && a->itemsize == b->itemsize;
    for (int64_t i = a->shape.ndim - 1, j = b->shape.ndim - 1; same && (i >= 0 || j >= 0); i--, j--) {
        int64_t size = i < 0 ? 1 : a->shape.sizes[i];
        same = size == (j < 0 ? 1 : b->shape.sizes[j]) && (size == 1 || a->shape.strides[i] == b->shape.strides[j]);
    }
    return same;
}

/* How many bytes a view spans, leaving out the steps that are whole periods. A period of 0 leaves out none. */
static uint64_t width(const View *view, uint64_t period)
{
    uint64_t bytes = view->itemsize;
    for (int64_t dim = 0; dim < view->shape.ndim; dim++) {
        uint64_t size = (uint64_t)view->shape.sizes[dim], step = (uint64_t)view->shape.strides[dim] * view->itemsize;
        if (size == 0) {
            return 0;
        }
        if (period == 0 || (step != period && (step < period || step % period != 0))) {
            bytes += (size - 1) * step;
        }
    }
    return bytes;
}

/* Whether, within each step along some dimension of `a`, the two keep to different places, as columns do. */
static bool interleave(const View *a, const View *b)
{
    const View *lower = a->start < b->start ? a : b, *upper = lower == a ? b : a;
    for (int64_t dim = 0; dim < a->shape.ndim; dim++) {
        uint64_t period = (uint64_t)a->shape.strides[dim] * a->itemsize, distance = upper->start - lower->start;
        if (period > a->itemsize && a->shape.sizes[dim] > 1) {
            distance = distance < period ? distance : distance % period;
            if (width(lower, period) <= distance && width(upper, period) <= period - distance) {
                return true;
            }
        }
    }
    return false;
}

bool views_may_share(const View *a, const View *b, bool unless_same)
{
    if ((unless_same && are_same(a, b)) || interleave(a, b)) {
        return false;
    }
    uint64_t a_bytes = width(a, 0), b_bytes = width(b, 0);
    return a_bytes > 0 && b_bytes > 0 && a->start < b->start + b_bytes && b->start < a->start + a_bytes
           && !interleave(b, a);
}

bool view_may_overlap_itself(Shape shape)
{
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        double reached = 0; /* by the other dimensions whose strides are no larger */
        for (int64_t other = 0; other < shape.ndim; other++) {
            if (other != dim && shape.strides[other] <= shape.strides[dim]) {
                reached += (double)(shape.sizes[other] - 1) * (double)shape.strides[other];
            }
        }
        if (shape.sizes[dim] > 1 && reached >= (double)shape.strides[dim]) {
            return true;
        }
    }
    return false;
}

static bool read_scalar_tensor(const TensorImpl *tensor, Py_ssize_t *number)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL || !storage_is_on_host(storage) || !storage_has_allocator(storage)
        || storage_data(storage) == NULL || tensor_shape(tensor).ndim > 0 || !tensor_has_signed_integers(tensor)
        || tensor_itemsize(tensor) != sizeof *number || bytes_to_spare(tensor) < 0) {
        return false;
    }
    memcpy(number, (const void *)(uintptr_t)view_of(tensor).start, sizeof *number);
    return true;
}

/* An integer of Python, NumPy or torch, if it can be read without running any Python. */
static bool read_integer(PyObject *value, Py_ssize_t *number)
{
    if (!PyLong_CheckExact(value)) {
        const TensorImpl *tensor = tensor_impl(value);
        if (tensor != NULL) {
            return read_scalar_tensor(tensor, number);
        }
        if (strncmp(Py_TYPE(value)->tp_name, "numpy.int", 9) != 0
            || PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_HEAPTYPE)) {
            return false;
        }
    }
    *number = PyNumber_AsSsize_t(value, NULL);
    if (*number == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return false;
    }
    return true;
}

/* Which indices an integer or a slice takes along a dimension. */
static bool read_range(PyObject *item, Py_ssize_t size, Py_ssize_t *first, Py_ssize_t *step, Py_ssize_t *count)
{
    if (!PySlice_Check(item)) {
        bool is_valid = read_integer(item, first) && *first >= -size && *first < size;
        *first += is_valid && *first < 0 ? size : 0;
        return is_valid;
    }
    const PySliceObject *slice = (PySliceObject *)item;
    Py_ssize_t stop = size;
    if ((slice->start != Py_None && !read_integer(slice->start, first))
        || (slice->stop != Py_None && !read_integer(slice->stop, &stop))
        || (slice->step != Py_None && (!read_integer(slice->step, step) || *step <= 0))) {
        return false;
    }
    *count = PySlice_AdjustIndices(size, first, &stop, *step);
    return true;
}

bool view_select(View *view, PyObject *index, ShapeBuffer *buffer)
{
    PyObject *const *items = PyTuple_CheckExact(index) ? ((PyTupleObject *)index)->ob_item : &index;
    Py_ssize_t count = PyTuple_CheckExact(index) ? PyTuple_GET_SIZE(index) : 1;
    Shape shape = view->shape;
    int64_t unnamed = shape.ndim, dim = 0, kept = 0; /* an ellipsis, or else the end, stands for the unnamed ones */
    for (Py_ssize_t i = 0; i < count; i++) {
        unnamed -= items[i] != Py_None && items[i] != Py_Ellipsis;
    }
    if (unnamed < 0 || shape.ndim + count > MOST_INDEXED_DIMS) {
        return false;
    }
    uint64_t offset = 0;
    for (Py_ssize_t i = 0; i <= count; i++) {
        Py_ssize_t first = 0, step = 1, size = 1;
        if (i == count || items[i] == Py_Ellipsis) {
            for (; unnamed > 0; unnamed--) {
                buffer->sizes[kept] = shape.sizes[dim];
                buffer->strides[kept++] = shape.strides[dim++];
            }
        } else if (items[i] == Py_None) {
            buffer->sizes[kept] = buffer->strides[kept] = 1;
            kept++;
        } else if (read_range(items[i], (Py_ssize_t)shape.sizes[dim], &first, &step, &size)) {
            buffer->sizes[kept] = size;
            buffer->strides[kept] = (int64_t)((uint64_t)shape.strides[dim] * (uint64_t)step);
            kept += PySlice_Check(items[i]);
            offset += (uint64_t)first * (uint64_t)shape.strides[dim++];
        } else {
            return false;
        }
    }
    *view = (View){view->start + offset * view->itemsize, view->itemsize, {kept, buffer->sizes, buffer->strides}};
    return true;
}
