#include "signature.h"

#include "../triggers/extents.h"
#include "../triggers/views.h"

enum { DEEPEST_LIST = 3, ALIGNMENT = 16 };

typedef struct {
    uint64_t hash;
    bool with_floats;
    Extents extents;
} Signature;

static inline void add_word(Signature *signature, uint64_t word)
{
    signature->hash = mix(signature->hash, word);
}

static void add_tensor(Signature *signature, const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_storage(tensor);
    Shape shape = tensor_shape(tensor);
    uint64_t flags = (uint64_t)shape.ndim << 32 | (uint64_t)tensor_requires_grad(tensor) << 24;
    if (storage != NULL) {
        flags |= view_of(tensor).start % ALIGNMENT << 16 | FIELD(uint16_t, storage, layout.device_type);
    }
    uint64_t hash = mix(mix(signature->hash, tensor_kind(tensor)), flags);
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        hash = mix(hash, (uint64_t)shape.sizes[dim] + (uint64_t)shape.strides[dim] * 0xC2B2AE3D27D4EB4Full);
    }
    signature->hash = hash;
    extents_add(&signature->extents, tensor);
}

/* Python's own hash, which for numbers takes -1 for -2. */
static bool add_hash(Signature *signature, PyObject *value)
{
    Py_hash_t hash = PyObject_Hash(value);
    if (hash == -1) {
        PyErr_Clear();
    }
    add_word(signature, (uint64_t)hash);
    return hash != -1 && hash != -2;
}

static bool is_value_type(PyTypeObject *type)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(layout.value_types); i++) {
        if ((PyObject *)type == PyTuple_GET_ITEM(layout.value_types, i)) {
            return true;
        }
    }
    return false;
}

static bool add(Signature *signature, PyObject *value, int depth)
{
    PyTypeObject *type = Py_TYPE(value);
    add_word(signature, (uintptr_t)type);
    if (PyLong_Check(value)) {
        int overflow;
        add_word(signature, (uint64_t)PyLong_AsLongLongAndOverflow(value, &overflow));
        return !overflow;
    }
    if (value == Py_None || value == Py_Ellipsis) {
        return true;
    }
    if (is_sequence(value)) {
        bool is_known = depth < DEEPEST_LIST;
        add_word(signature, (uint64_t)PySequence_Fast_GET_SIZE(value));
        for (Py_ssize_t i = 0; is_known && i < PySequence_Fast_GET_SIZE(value); i++) {
            is_known = add(signature, PySequence_Fast_GET_ITEM(value, i), depth + 1);
        }
        return is_known;
    }
    const TensorImpl *tensor = tensor_impl(value);
    if (tensor != NULL) {
        add_tensor(signature, tensor);
        return true;
    }
    if (PyFloat_Check(value)) {
        uint64_t bits;
        memcpy(&bits, &((PyFloatObject *)value)->ob_fval, sizeof bits);
        add_word(signature, signature->with_floats ? bits : 0);
        return true;
    }
    if (type == &PySlice_Type) {
        PySliceObject *slice = (PySliceObject *)value;
        return depth < DEEPEST_LIST && add(signature, slice->start, depth + 1) && add(signature, slice->stop, depth + 1)
               && add(signature, slice->step, depth + 1);
    }
    if (type != &PyUnicode_Type && !is_value_type(type)) {
        return false;
    }
    /* A listed type without a hash counts by its type alone: no check sees such a value. */
    return type->tp_hash == PyObject_HashNotImplemented || add_hash(signature, value);
}

void *signature_of(const Call *call, bool with_floats)
{
    if (layout.tensor_type == NULL) {
        return NULL;
    }
    Signature signature;
    signature.hash = 0;
    signature.with_floats = with_floats;
    extents_init(&signature.extents);
    bool is_known = true;
    for (Py_ssize_t i = 0; is_known && i < call_positional_count(call); i++) {
        is_known = add(&signature, call_positional(call, i), 0);
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; is_known && call_next_keyword(call, &cursor, &name, &value);) {
        is_known = add(&signature, name, 0) && add(&signature, value, 0);
    }
    if (signature.extents.count > 1) {
        add_word(&signature, extents_hash(&signature.extents));
    }
    extents_release(&signature.extents);
    return is_known && !signature.extents.is_incomplete ? (void *)(uintptr_t)(signature.hash | 1) : NULL;
}
