/* Read-only access to a tensor's geometry, at offsets that _compat/layout.py finds and verifies.
 * Unlike torch's getters, this costs a few nanoseconds and no mode or subclass can see it. */
#ifndef SAFETENSOROPS_LAYOUT_H
#define SAFETENSOROPS_LAYOUT_H

#include <Python.h>
#include <stdbool.h>

enum { INLINE_DIMS = 5, DTYPE_SLOTS = 256 };

/* How to recognise the context of a DataPtr that keeps a Python object alive, and where that object is. */
typedef struct {
    Py_ssize_t deleter;
    Py_ssize_t mark_offset, mark; /* a word of the context, and its value */
    Py_ssize_t lender;
} LoanLayout;

typedef struct {
    PyTypeObject *tensor_type; /* NULL until the offsets are known */
    PyTypeObject *plain_type, *parameter_type; /* its commonest subclasses */
    PyTypeObject *storage_type;
    PyObject *value_types; /* a tuple of those whose instances a signature knows by their hash */
    PyObject *array_type;  /* NumPy's, or None */
    Py_ssize_t tensor_impl, storage_impl;                                         /* in the Python objects */
    Py_ssize_t use_count, weak_count, storage, autograd_meta;                     /* in a TensorImpl */
    Py_ssize_t ndim, storage_offset, dtype, keys;
    Py_ssize_t requires_grad, grad_fn;                                            /* in an AutogradMeta */
    Py_ssize_t nbytes, resizable, allocator, device_type, data, context, deleter; /* in a StorageImpl */
    LoanLayout array_loan, buffer_loan;
    uint8_t itemsize[DTYPE_SLOTS];
    Py_ssize_t integers, signed_integers; /* a bit for each such dtype */
} Layout;

extern Layout layout;

#define FIELD(type, object, offset) (*(const type *)((const char *)(object) + (offset)))

typedef struct TensorImpl TensorImpl;
typedef struct StorageImpl StorageImpl;

/* NULL if `object` is no tensor. */
static inline const TensorImpl *tensor_impl(PyObject *object)
{
    PyTypeObject *type = Py_TYPE(object);
    bool is_tensor = type == layout.plain_type || type == layout.parameter_type
                     || (layout.tensor_type != NULL && type->tp_basicsize >= layout.tensor_type->tp_basicsize
                         && PyType_IsSubtype(type, layout.tensor_type));
    return is_tensor ? FIELD(TensorImpl *, object, layout.tensor_impl) : NULL;
}

/* NULL for a sparse or opaque tensor. */
static inline const StorageImpl *tensor_storage(const TensorImpl *tensor)
{
    return FIELD(StorageImpl *, tensor, layout.storage);
}

/* The storage of a tensor or of a storage object; NULL for anything else. */
static inline const StorageImpl *storage_behind(PyObject *object)
{
    const TensorImpl *tensor = tensor_impl(object);
    if (tensor != NULL) {
        return tensor_storage(tensor);
    }
    return Py_IS_TYPE(object, layout.storage_type) ? FIELD(StorageImpl *, object, layout.storage_impl) : NULL;
}

static inline int64_t tensor_use_count(const TensorImpl *tensor)
{
    return FIELD(uint32_t, tensor, layout.use_count);
}

static inline int64_t tensor_offset(const TensorImpl *tensor)
{
    return FIELD(int64_t, tensor, layout.storage_offset);
}

/* 0 for a dtype that was not probed. */
static inline int64_t tensor_itemsize(const TensorImpl *tensor)
{
    uint16_t index = FIELD(uint16_t, tensor, layout.dtype);
    return index < DTYPE_SLOTS ? layout.itemsize[index] : 0;
}

/* Its dispatch keys and dtype: whatever chooses a kernel. */
static inline uint64_t tensor_kind(const TensorImpl *tensor)
{
    return FIELD(uint64_t, tensor, layout.keys) * 257 + FIELD(uint16_t, tensor, layout.dtype);
}

static inline bool tensor_requires_grad(const TensorImpl *tensor)
{
    const void *meta = FIELD(void *, tensor, layout.autograd_meta);
    return meta != NULL && (FIELD(uint8_t, meta, layout.requires_grad) || FIELD(void *, meta, layout.grad_fn) != NULL);
}

static inline bool tensor_has_integers(const TensorImpl *tensor)
{
    uint16_t index = FIELD(uint16_t, tensor, layout.dtype);
    return index < 63 && (layout.integers >> index & 1);
}

static inline bool tensor_has_signed_integers(const TensorImpl *tensor)
{
    uint16_t index = FIELD(uint16_t, tensor, layout.dtype);
    return index < 63 && (layout.signed_integers >> index & 1);
}

typedef struct {
    int64_t ndim;
    const int64_t *sizes, *strides;
} Shape;

static inline Shape tensor_shape(const TensorImpl *tensor)
{
    const int64_t *ndim = &FIELD(int64_t, tensor, layout.ndim);
    if (*ndim <= INLINE_DIMS) {
        return (Shape){*ndim, ndim + 1, ndim + 1 + INLINE_DIMS};
    }
    const int64_t *heap = FIELD(int64_t *, ndim, sizeof *ndim);
    return (Shape){*ndim, heap, heap + *ndim};
}

/* Doubles cannot wrap round, and are exact for any size that memory can hold. */
static inline double elements_reached(Shape shape)
{
    double last = 0;
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        if (shape.sizes[dim] == 0) {
            return 0;
        }
        last += (double)(shape.sizes[dim] - 1) * (double)shape.strides[dim];
    }
    return last + 1;
}

static inline double element_count(Shape shape)
{
    double count = 1;
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        count *= (double)shape.sizes[dim];
    }
    return count;
}

static inline int64_t storage_nbytes(const StorageImpl *storage)
{
    return FIELD(int64_t, storage, layout.nbytes);
}

/* Borrowed, mapped and shared memory has no allocator. */
static inline bool storage_has_allocator(const StorageImpl *storage)
{
    return FIELD(void *, storage, layout.allocator) != NULL;
}

static inline bool storage_is_resizable(const StorageImpl *storage)
{
    return FIELD(uint8_t, storage, layout.resizable) && storage_has_allocator(storage);
}

/* NULL where there is no memory, as behind a wrapper subclass. */
static inline const char *storage_data(const StorageImpl *storage)
{
    return FIELD(char *, storage, layout.data);
}

static inline bool storage_is_on_host(const StorageImpl *storage)
{
    return FIELD(int8_t, storage, layout.device_type) == 0;
}

/* NULL unless `object` is a tensor that has a storage. */
static inline const TensorImpl *strided_tensor(PyObject *object)
{
    const TensorImpl *tensor = tensor_impl(object);
    return tensor != NULL && tensor_storage(tensor) != NULL ? tensor : NULL;
}

/* How many bytes a tensor's storage has beyond its last element. Negative if the tensor reaches past the end. */
static inline double bytes_to_spare(const TensorImpl *tensor)
{
    double reached = elements_reached(tensor_shape(tensor)), nbytes = (double)storage_nbytes(tensor_storage(tensor));
    return reached == 0 ? nbytes : nbytes - ((double)tensor_offset(tensor) + reached) * (double)tensor_itemsize(tensor);
}

/* The number of elements, or -1 unless they lie one after another. */
static inline int64_t contiguous_elements(Shape shape)
{
    uint64_t elements = 1;
    for (int64_t dim = shape.ndim - 1; dim >= 0; dim--) {
        if (shape.sizes[dim] != 1 && (uint64_t)shape.strides[dim] != elements) {
            return -1;
        }
        elements *= (uint64_t)shape.sizes[dim];
    }
    return (int64_t)elements;
}

PyObject *layout_set(PyObject *module, PyObject *args);
PyObject *layout_describe(PyObject *module, PyObject *tensor);

#endif
