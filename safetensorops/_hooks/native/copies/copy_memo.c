/* Enters a copy without running Python, if Python has judged one like it and left a recipe. */
#include "copies.h"
#include "../core/layout.h"
#include "../core/notes.h"

enum { SLOTS = 32 };
enum {
    RECIPE_QUEUE, RECIPE_CURRENT_STREAM, RECIPE_STREAM, RECIPE_HOST_SIDE, RECIPE_DEVICE_SIDE, RECIPE_IS_HELD,
    RECIPE_WEIGHT, RECIPE_SHARE, RECIPE_WHEN_FULL, RECIPE_FIELDS
};

/* All that a recipe may depend on, apart from the stream. */
typedef struct {
    uintptr_t types[2], kinds[2], devices[2], allocator, flags, is_fresh, is_contiguous;
} Likeness;

typedef struct {
    Likeness likeness;
    PyObject *host, *device; /* the two tensors */
    int64_t elements;
} Copy;

typedef struct {
    PyObject_HEAD
    PyObject *is_observed, *storage_of, *base_of;
    uint64_t generation;
    size_t next;
    Likeness likenesses[SLOTS];
    PyObject *recipes[SLOTS];
} CopyMemo;

/* The number of elements, if both tensors have them in one block and in the same order; else 0. */
static int64_t elements_in_step(Shape a, Shape b)
{
    double elements = a.ndim == b.ndim;
    for (int64_t dim = 0; elements > 0 && dim < a.ndim; dim++) {
        bool agree = a.sizes[dim] == b.sizes[dim] && (a.sizes[dim] == 1 || a.strides[dim] == b.strides[dim]);
        elements *= agree ? (double)a.sizes[dim] : 0;
    }
    return elements > 0 && elements_reached(a) == elements ? (int64_t)elements : 0;
}

/* Which of the arguments are flags, and which of those are True. */
static uintptr_t flags_of(PyObject *args, PyObject *kwargs)
{
    uintptr_t flags = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++) {
        flags = flags * 4 + 1 + PyBool_Check(PyTuple_GET_ITEM(args, i)) + (PyTuple_GET_ITEM(args, i) == Py_True);
    }
    PyObject *name, *value;
    for (Py_ssize_t cursor = 0; PyDict_Next(kwargs, &cursor, &name, &value);) {
        flags += value == Py_True && PyUnicode_CheckExact(name) ? (uintptr_t)PyObject_Hash(name) : 0;
    }
    return flags;
}

/* A copy returns its destination, and its source is the first argument that is something else. */
static bool describe(Copy *copy, PyObject *args, PyObject *kwargs, PyObject *destination)
{
    bool is_fresh = PyTuple_GET_SIZE(args) > 0 && PyTuple_GET_ITEM(args, 0) != destination;
    if (!is_fresh && PyTuple_GET_SIZE(args) < 2) {
        return false;
    }
    PyObject *ends[] = {PyTuple_GET_ITEM(args, !is_fresh), destination};
    const TensorImpl *tensors[2];
    for (int end = 0; end < 2; end++) {
        tensors[end] = strided_tensor(ends[end]);
        if (tensors[end] == NULL || tensor_itemsize(tensors[end]) == 0 || !storage_data(tensor_storage(tensors[end]))) {
            return false;
        }
        copy->likeness.types[end] = (uintptr_t)Py_TYPE(ends[end]);
        copy->likeness.kinds[end] = (uintptr_t)tensor_kind(tensors[end]);
        copy->likeness.devices[end] = FIELD(uint16_t, tensor_storage(tensors[end]), layout.device_type);
    }
    int host = storage_is_on_host(tensor_storage(tensors[1]));
    copy->host = ends[host];
    copy->device = ends[!host];
    copy->elements = elements_in_step(tensor_shape(tensors[0]), tensor_shape(tensors[1]));
    copy->likeness.allocator = FIELD(uintptr_t, tensor_storage(tensors[host]), layout.allocator);
    copy->likeness.flags = flags_of(args, kwargs);
    copy->likeness.is_fresh = is_fresh;
    copy->likeness.is_contiguous = contiguous_elements(tensor_shape(tensors[host])) > 0;
    return copy->elements > 0 && storage_is_on_host(tensor_storage(tensors[host]));
}

static bool is_exemption(PyObject *answer)
{
    return PyTuple_Check(answer) && PyTuple_GET_SIZE(answer) == 1;
}

/* A new reference to the exemption for this likeness, or to its recipe for the current stream; else NULL. */
static PyObject *find_recipe(CopyMemo *memo, const Likeness *likeness)
{
    PyObject *stream = NULL, *found = NULL;
    for (size_t i = 0; i < SLOTS && memo->recipes[i] != NULL && found == NULL && !PyErr_Occurred(); i++) {
        if (memcmp(&memo->likenesses[i], likeness, sizeof *likeness) != 0) {
            continue;
        }
        found = Py_NewRef(memo->recipes[i]);
        if (is_exemption(found)) {
            break;
        }
        stream = stream != NULL ? stream : PyObject_CallNoArgs(PyTuple_GET_ITEM(found, RECIPE_CURRENT_STREAM));
        if (stream == NULL || PyObject_RichCompareBool(stream, PyTuple_GET_ITEM(found, RECIPE_STREAM), Py_EQ) != 1) {
            Py_CLEAR(found);
        }
    }
    Py_XDECREF(stream);
    return found;
}

/* Steals the items, any of which may be NULL after an error. Py_BuildValue would take twice as long. */
static PyObject *tuple_of(PyObject **items, Py_ssize_t count)
{
    PyObject *tuple = PyErr_Occurred() ? NULL : PyTuple_New(count);
    for (Py_ssize_t i = 0; i < count; i++) {
        if (tuple == NULL) {
            Py_XDECREF(items[i]);
        } else {
            PyTuple_SET_ITEM(tuple, i, items[i]);
        }
    }
    return tuple;
}

static PyObject *span_of(PyObject *side, PyObject *object, int64_t elements)
{
    const TensorImpl *tensor = tensor_impl(object);
    const StorageImpl *storage = tensor_storage(tensor);
    intptr_t origin = storage_is_on_host(storage) ? 0 : (intptr_t)storage_data(storage);
    PyObject *fields[SPAN_FIELDS] = {
        Py_NewRef(side), PyLong_FromVoidPtr((void *)storage),
        PyLong_FromLongLong(origin + tensor_offset(tensor) * tensor_itemsize(tensor)),
        PyLong_FromLongLong(elements * tensor_itemsize(tensor)), PyTuple_New(0),
    };
    return tuple_of(fields, SPAN_FIELDS);
}

static PyObject *entry_of(CopyMemo *memo, const Copy *copy, PyObject *recipe)
{
    PyObject *code, *storage = PyObject_CallOneArg(memo->storage_of, copy->host);
    int instruction;
    if (storage != NULL && PyTuple_GET_ITEM(recipe, RECIPE_IS_HELD) != Py_True) {
        Py_SETREF(storage, PyWeakref_NewRef(storage, NULL));
    }
    if (storage == NULL || places_find(&code, &instruction) < 0) {
        Py_XDECREF(storage);
        return NULL;
    }
    PyObject *fields[ENTRY_FIELDS] = {
        span_of(PyTuple_GET_ITEM(recipe, RECIPE_HOST_SIDE), copy->host, copy->elements),
        span_of(PyTuple_GET_ITEM(recipe, RECIPE_DEVICE_SIDE), copy->device, copy->elements),
        storage, Py_NewRef(Py_None), code != NULL ? code : Py_NewRef(Py_None), PyLong_FromLong(instruction),
    };
    return tuple_of(fields, ENTRY_FIELDS);
}

/* Whether a mode would see torch's getters, or the tensor's base has a weak reference. Those cases are Python's. */
static bool is_unusual(CopyMemo *memo, PyObject *host)
{
    PyObject *is_observed = PyObject_CallNoArgs(memo->is_observed);
    PyObject *base = is_observed == Py_False ? PyObject_CallOneArg(memo->base_of, host) : NULL;
    PyObject *owner = base == Py_None ? host : base;
    Py_ssize_t offset = owner == NULL ? 0 : Py_TYPE(owner)->tp_weaklistoffset;
    bool unusual = offset == 0 || FIELD(PyObject *, owner, offset) != NULL;
    Py_XDECREF(is_observed);
    Py_XDECREF(base);
    return unusual;
}

/* 1 if the copy is entered, 0 if the recipe was withdrawn meanwhile, -1 on an error. */
static int follow(CopyMemo *memo, const Copy *copy, PyObject *recipe, uint64_t generation)
{
    PyObject *entry = entry_of(memo, copy, recipe), *queue = PyTuple_GET_ITEM(recipe, RECIPE_QUEUE);
    if (entry == NULL || generation != memo->generation) {
        Py_XDECREF(entry);
        return entry == NULL ? -1 : 0;
    }
    const TensorImpl *host = tensor_impl(copy->host);
    long long weight = PyLong_AsLongLong(PyTuple_GET_ITEM(recipe, RECIPE_WEIGHT)) + copy->elements * tensor_itemsize(host);
    bool is_held = PyTuple_GET_ITEM(recipe, RECIPE_IS_HELD) == Py_True;
    int is_full = queue_enter((Queue *)queue, entry, weight, is_held ? storage_nbytes(tensor_storage(host)) : 0);
    Py_DECREF(entry);
    if (is_full >= 0 && PyTuple_GET_ITEM(recipe, RECIPE_SHARE) != Py_None) {
        Py_XDECREF(PyObject_CallOneArg(PyTuple_GET_ITEM(recipe, RECIPE_SHARE), copy->device));
    }
    if (is_full > 0 && !PyErr_Occurred()) {
        Py_XDECREF(PyObject_CallNoArgs(PyTuple_GET_ITEM(recipe, RECIPE_WHEN_FULL)));
    }
    return PyErr_Occurred() ? -1 : 1;
}

/* 1 if the copy needs no entry, 0 if Python must see it, -1 on an error. */
static int is_exempt(const Copy *copy, PyObject *exemption)
{
    PyObject *answer = PyObject_CallOneArg(PyTuple_GET_ITEM(exemption, 0), copy->host);
    int exempt = answer == NULL ? -1 : answer == Py_False;
    Py_XDECREF(answer);
    return exempt;
}

static bool is_recipe(PyObject *answer)
{
    return PyTuple_Check(answer) && PyTuple_GET_SIZE(answer) == RECIPE_FIELDS
           && PyObject_TypeCheck(PyTuple_GET_ITEM(answer, RECIPE_QUEUE), &QueueType);
}

static PyObject *memo_track(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    CopyMemo *memo = (CopyMemo *)self;
    if (count != 4 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "track takes a handler and that handler's three arguments");
    }
    Copy copy;
    uint64_t generation = memo->generation;
    bool is_plain = describe(&copy, args[1], args[2], args[3]) && !is_unusual(memo, copy.host);
    PyObject *recipe = is_plain ? find_recipe(memo, &copy.likeness) : NULL;
    int is_done = recipe == NULL ? 0 : is_exemption(recipe) ? is_exempt(&copy, recipe) : follow(memo, &copy, recipe, generation);
    Py_XDECREF(recipe);
    if (is_done != 0 || PyErr_Occurred()) {
        return is_done > 0 ? Py_NewRef(Py_None) : NULL;
    }
    PyObject *answer = PyObject_Vectorcall(args[0], args + 1, 3, NULL);
    if (answer == NULL || !(is_recipe(answer) || is_exemption(answer))) {
        return answer;
    }
    if (is_plain && generation == memo->generation) {
        size_t slot = memo->next++ % SLOTS;
        memo->likenesses[slot] = copy.likeness;
        Py_XSETREF(memo->recipes[slot], Py_NewRef(answer));
    }
    Py_DECREF(answer);
    Py_RETURN_NONE;
}

static PyObject *memo_forget(PyObject *self, PyObject *Py_UNUSED(unused))
{
    CopyMemo *memo = (CopyMemo *)self;
    memo->generation++;
    memo->next = 0;
    for (size_t i = 0; i < SLOTS; i++) {
        Py_CLEAR(memo->recipes[i]);
    }
    Py_RETURN_NONE;
}

static PyObject *memo_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *is_observed, *storage_of, *base_of;
    if (!PyArg_ParseTuple(args, "OOO", &is_observed, &storage_of, &base_of)) {
        return NULL;
    }
    CopyMemo *memo = (CopyMemo *)type->tp_alloc(type, 0);
    if (memo != NULL) {
        memo->is_observed = Py_NewRef(is_observed);
        memo->storage_of = Py_NewRef(storage_of);
        memo->base_of = Py_NewRef(base_of);
    }
    return (PyObject *)memo;
}

static void memo_dealloc(PyObject *self)
{
    CopyMemo *memo = (CopyMemo *)self;
    Py_DECREF(memo_forget(self, NULL));
    Py_DECREF(memo->is_observed);
    Py_DECREF(memo->storage_of);
    Py_DECREF(memo->base_of);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"track", (PyCFunction)(void (*)(void))memo_track, METH_FASTCALL, NULL},
    {"forget", memo_forget, METH_NOARGS, NULL},
    {NULL},
};

PyTypeObject CopyMemoType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.CopyMemo",
    .tp_basicsize = sizeof(CopyMemo),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = memo_new,
    .tp_dealloc = memo_dealloc,
    .tp_methods = methods,
};
