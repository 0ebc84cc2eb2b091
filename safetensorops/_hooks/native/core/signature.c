#include "signature.h"

#include "../triggers/extents.h"
#include "../triggers/views.h"

enum { DEEPEST_LIST = 3, ALIGNMENT = 16, MOST_SIZES = 24 };

/* The different sizes of a call, in the order of their first appearance. */
typedef struct {
    bool is_exact; /* for the argument that is being added */
    bool is_coarse;
    int count;
    int64_t sizes[MOST_SIZES];
} Relations;

typedef struct {
    uint64_t hash;
    bool with_floats;
    Relations *relations; /* NULL in a plain signature */
    Extents extents;
} Signature;

static inline void add_word(Signature *signature, uint64_t word)
{
    signature->hash = mix(signature->hash, word);
}

/* An ordinary size stands for its place among the different ones. The place is given as a number that no size is. */
static inline uint64_t place_of(Relations *relations, int64_t size)
{
    if (size < 2 || size > INT32_MAX) {
        return (uint64_t)size;
    }
    int place = 0;
    while (place < relations->count && relations->sizes[place] != size) {
        place++;
    }
    if (place == MOST_SIZES) {
        return (uint64_t)size;
    }
    if (place == relations->count) {
        relations->sizes[relations->count++] = size;
    }
    return (uint64_t)INT64_MIN + (uint64_t)place;
}

static uint64_t mix_relations(uint64_t hash, Relations *relations, Shape shape)
{
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        hash = mix(hash, place_of(relations, shape.sizes[dim]));
    }
    bool has_packed_rows = shape.ndim > 0 && shape.strides[shape.ndim - 1] == 1;
    return mix(hash, (uint64_t)(contiguous_elements(shape) >= 0) << 1 | has_packed_rows);
}

static void add_tensor(Signature *signature, const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_storage(tensor);
    Shape shape = tensor_shape(tensor);
    uint64_t flags = (uint64_t)shape.ndim << 32 | (uint64_t)tensor_requires_grad(tensor) << 24;
    Relations *relations = signature->relations;
    if (storage != NULL) {
        flags |= FIELD(uint16_t, storage, layout.device_type);
        flags |= relations == NULL ? view_of(tensor).start % ALIGNMENT << 16 : 0;
    }
    uint64_t hash = mix(mix(signature->hash, tensor_kind(tensor)), flags);
    if (relations != NULL) {
        hash = mix_relations(hash, relations, shape);
    }
    for (int64_t dim = 0; (relations == NULL || relations->is_exact) && dim < shape.ndim; dim++) {
        hash = mix(hash, (uint64_t)shape.sizes[dim] + (uint64_t)shape.strides[dim] * 0xC2B2AE3D27D4EB4Full);
    }
    signature->hash = hash;
    if (relations == NULL) {
        extents_add(&signature->extents, tensor);
    }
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
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        Relations *relations = signature->relations;
        add_word(signature, relations && relations->is_coarse ? place_of(relations, number) : (uint64_t)number);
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
        return signature->relations != NULL && signature->relations->is_coarse;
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
    signature.relations = NULL;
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

void *relations_of(const Call *call, const Selector *exact, bool with_floats, bool is_coarse)
{
    Relations relations;
    relations.is_coarse = is_coarse;
    relations.count = 0;
    Signature signature;
    signature.hash = 0;
    signature.with_floats = with_floats;
    signature.relations = &relations;
    bool is_known = layout.tensor_type != NULL;
    for (Py_ssize_t i = 0; is_known && i < call_positional_count(call); i++) {
        relations.is_exact = exact->positions >> Py_MIN(i, 63) & 1;
        is_known = add(&signature, call_positional(call, i), 0);
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; is_known && call_next_keyword(call, &cursor, &name, &value);) {
        relations.is_exact = selects_keyword(exact, name);
        is_known = add(&signature, name, 0) && add(&signature, value, 0);
    }
    return is_known ? (void *)(uintptr_t)(signature.hash | 1) : NULL;
}
