/* Enters a copy without running Python, if Python has judged one like it and left a plan. */
#include "copies.h"
#include "../core/address_map.h"
#include "../core/layout.h"
#include "../core/notes.h"
#include "../streams/timeline.h"

enum { SLOTS = 32, SPANS = 64 };
enum {
    PLAN_QUEUE, PLAN_STREAM_TOKEN, PLAN_STREAM, PLAN_HOST_SIDE, PLAN_DEVICE_SIDE, PLAN_IS_HELD,
    PLAN_KEEP, PLAN_WEIGHT, PLAN_FOLLOW_UP, PLAN_WHEN_FULL, PLAN_FIELDS
};

/* All that a plan may depend on, apart from the stream. */
typedef struct {
    uintptr_t types[2], kinds[2], devices[2], allocator, flags, is_fresh, is_contiguous;
} Likeness;

typedef struct {
    Likeness likeness;
    PyObject *host, *device; /* the two tensors */
    int64_t elements;
} Copy;

typedef struct {
    const PyObject *side;
    const StorageImpl *storage;
    int64_t start, length;
    PyObject *span; /* it holds only numbers and its side */
} CachedSpan;

typedef struct {
    PyObject_HEAD
    PyObject *is_observed, *storage_of, *base_of;
    PyTypeObject *entry_type, *span_type, *region_type;
    LedgerView ledger;
    PyObject *owners[2]; /* the tuples that keep those members alive */
    uint64_t generation;
    size_t next;
    Likeness likenesses[SLOTS];
    PyObject *plans[SLOTS];
    CachedSpan spans[SPANS];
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

/* A new reference to the exemption for this likeness, or to its plan for the current stream; else NULL. */
static PyObject *find_plan(CopyMemo *memo, const Likeness *likeness)
{
    PyObject *stream = NULL, *found = NULL;
    for (size_t i = 0; i < SLOTS && memo->plans[i] != NULL && found == NULL && !PyErr_Occurred(); i++) {
        if (memcmp(&memo->likenesses[i], likeness, sizeof *likeness) != 0) {
            continue;
        }
        found = Py_NewRef(memo->plans[i]);
        if (is_exemption(found)) {
            break;
        }
        stream = stream != NULL ? stream : PyObject_CallNoArgs(PyTuple_GET_ITEM(found, PLAN_STREAM_TOKEN));
        if (stream == NULL || PyObject_RichCompareBool(stream, PyTuple_GET_ITEM(found, PLAN_STREAM), Py_EQ) != 1) {
            Py_CLEAR(found);
        }
    }
    Py_XDECREF(stream);
    return found;
}

/* A loop copies between the same few places again and again, so its spans are made once. */
static PyObject *span_of(CopyMemo *memo, PyObject *side, PyObject *object, int64_t elements)
{
    const TensorImpl *tensor = tensor_impl(object);
    const StorageImpl *storage = tensor_storage(tensor);
    intptr_t origin = storage_is_on_host(storage) ? 0 : (intptr_t)storage_data(storage);
    CachedSpan wanted = {side, storage, origin + tensor_offset(tensor) * tensor_itemsize(tensor), elements * tensor_itemsize(tensor)};
    CachedSpan *cached = &memo->spans[address_home(&(AddressMap){.mask = SPANS - 1}, (const char *)storage + wanted.start)];
    if (cached->side == side && cached->storage == storage && cached->start == wanted.start && cached->length == wanted.length) {
        return Py_NewRef(cached->span);
    }
    PyObject *region[] = {PyLong_FromLongLong(wanted.start), PyLong_FromLongLong(wanted.length), PyTuple_New(0)};
    PyObject *fields[SPAN_FIELDS] = {
        Py_NewRef(side), PyLong_FromVoidPtr((void *)storage), record_of(memo->region_type, region, Py_ARRAY_LENGTH(region)),
    };
    if ((wanted.span = record_of(memo->span_type, fields, SPAN_FIELDS)) != NULL) {
        PyObject *former = cached->span;
        *cached = wanted;
        Py_INCREF(wanted.span);
        Py_XDECREF(former);
    }
    return wanted.span;
}

static PyObject *entry_of(CopyMemo *memo, const Copy *copy, PyObject *plan)
{
    PyObject *code, *storage = PyObject_CallOneArg(memo->storage_of, copy->host);
    int instruction;
    if (storage != NULL) {
        Py_SETREF(storage, PyObject_CallOneArg(PyTuple_GET_ITEM(plan, PLAN_KEEP), storage));
    }
    if (storage == NULL || storage == Py_None || places_find(&code, &instruction) < 0) {
        Py_XDECREF(storage);
        return NULL;
    }
    PyObject *fields[ENTRY_FIELDS] = {
        span_of(memo, PyTuple_GET_ITEM(plan, PLAN_HOST_SIDE), copy->host, copy->elements),
        span_of(memo, PyTuple_GET_ITEM(plan, PLAN_DEVICE_SIDE), copy->device, copy->elements),
        storage, Py_NewRef(Py_None), PyLong_FromLongLong(next_tick()),
        code != NULL ? code : Py_NewRef(Py_None), PyLong_FromLong(instruction),
    };
    return record_of(memo->entry_type, fields, ENTRY_FIELDS);
}

/* Whether a mode would see torch's getters. That case is Python's. */
static bool is_observed(CopyMemo *memo)
{
    PyObject *answer = PyObject_CallNoArgs(memo->is_observed);
    Py_XDECREF(answer);
    return answer != Py_False;
}

/* So is that of a held tensor whose base has a weak reference. */
static bool may_have_finalizer(CopyMemo *memo, PyObject *host)
{
    PyObject *base = PyObject_CallOneArg(memo->base_of, host), *owner = base == Py_None ? host : base;
    bool may_have = owner == NULL || may_be_weakly_referenced(owner);
    Py_XDECREF(base);
    return may_have;
}

/* 1 if the copy is entered, 0 if the plan declines it or was withdrawn meanwhile, -1 on an error. */
static int follow(CopyMemo *memo, const Copy *copy, PyObject *plan, uint64_t generation)
{
    bool is_held = PyTuple_GET_ITEM(plan, PLAN_IS_HELD) == Py_True;
    PyObject *entry = is_held && may_have_finalizer(memo, copy->host) ? NULL : entry_of(memo, copy, plan);
    PyObject *queue = PyTuple_GET_ITEM(plan, PLAN_QUEUE);
    if (entry == NULL || generation != memo->generation) {
        Py_XDECREF(entry);
        return PyErr_Occurred() ? -1 : 0;
    }
    const TensorImpl *host = tensor_impl(copy->host);
    long long weight = PyLong_AsLongLong(PyTuple_GET_ITEM(plan, PLAN_WEIGHT)) + copy->elements * tensor_itemsize(host);
    int is_full = queue_enter((Queue *)queue, entry, weight, is_held ? storage_nbytes(tensor_storage(host)) : 0);
    Py_DECREF(entry);
    if (is_full > 0 && record_own_event(&memo->ledger, (Queue *)queue) == 0) {
        Py_XDECREF(PyObject_CallNoArgs(PyTuple_GET_ITEM(plan, PLAN_WHEN_FULL)));
    }
    if (!PyErr_Occurred() && PyTuple_GET_ITEM(plan, PLAN_FOLLOW_UP) != Py_None) {
        Py_XDECREF(PyObject_CallOneArg(PyTuple_GET_ITEM(plan, PLAN_FOLLOW_UP), copy->device));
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

static bool is_plan(PyObject *answer)
{
    return PyTuple_Check(answer) && PyTuple_GET_SIZE(answer) == PLAN_FIELDS
           && PyObject_TypeCheck(PyTuple_GET_ITEM(answer, PLAN_QUEUE), &QueueType);
}

static PyObject *memo_track(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    CopyMemo *memo = (CopyMemo *)self;
    if (count != 4 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "track takes a handler and that handler's three arguments");
    }
    Copy copy;
    uint64_t generation = memo->generation;
    bool is_plain = describe(&copy, args[1], args[2], args[3]) && !is_observed(memo);
    PyObject *plan = is_plain ? find_plan(memo, &copy.likeness) : NULL;
    int is_done = plan == NULL ? 0 : is_exemption(plan) ? is_exempt(&copy, plan) : follow(memo, &copy, plan, generation);
    bool is_new = plan == NULL;
    Py_XDECREF(plan);
    if (is_done != 0 || PyErr_Occurred()) {
        return is_done > 0 ? Py_NewRef(Py_None) : NULL;
    }
    PyObject *answer = PyObject_Vectorcall(args[0], args + 1, 3, NULL);
    if (answer == NULL || !(is_plan(answer) || is_exemption(answer))) {
        return answer;
    }
    if (is_plain && is_new && generation == memo->generation) {
        size_t slot = memo->next++ % SLOTS;
        memo->likenesses[slot] = copy.likeness;
        Py_XSETREF(memo->plans[slot], Py_NewRef(answer));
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
        Py_CLEAR(memo->plans[i]);
    }
    Py_RETURN_NONE;
}

static PyObject *memo_release(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count == 0) {
        return PyErr_Format(PyExc_TypeError, "release takes a handler and that handler's arguments");
    }
    int is_done = release_if_finished(&((CopyMemo *)self)->ledger);
    return is_done < 0 ? NULL : is_done ? Py_NewRef(Py_None) : PyObject_Vectorcall(args[0], args + 1, (size_t)count - 1, NULL);
}

static int as_record_type(PyObject *type, void *destination)
{
    if (!PyType_Check(type) || !PyType_IsSubtype((PyTypeObject *)type, &PyTuple_Type)) {
        PyErr_Format(PyExc_TypeError, "%R is no type of named tuple", type);
        return 0;
    }
    *(PyTypeObject **)destination = (PyTypeObject *)type;
    return 1;
}

static PyObject *memo_serve(PyObject *self, PyObject *args)
{
    CopyMemo *memo = (CopyMemo *)self;
    LedgerView ledger;
    if (!PyArg_ParseTuple(args, "OOO!O!nLO&", &ledger.acquire, &ledger.release, &PyDict_Type, &ledger.queues, &PyTuple_Type,
                          &ledger.obstacles, &ledger.most_entries, &ledger.most_held, as_record_type, &ledger.recorded_event_type)) {
        return NULL;
    }
    memo->ledger = ledger;
    Py_XSETREF(memo->owners[1], Py_NewRef(args));
    Py_RETURN_NONE;
}

static PyObject *memo_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    CopyMemo *memo = (CopyMemo *)type->tp_alloc(type, 0);
    if (memo == NULL) {
        return NULL;
    }
    memo->owners[0] = Py_NewRef(args);
    if (!PyArg_ParseTuple(args, "OOOO&O&O&", &memo->is_observed, &memo->storage_of, &memo->base_of, as_record_type,
                          &memo->entry_type, as_record_type, &memo->span_type, as_record_type, &memo->region_type)) {
        Py_CLEAR(memo);
    }
    return (PyObject *)memo;
}

static void memo_dealloc(PyObject *self)
{
    CopyMemo *memo = (CopyMemo *)self;
    Py_DECREF(memo_forget(self, NULL));
    for (size_t i = 0; i < SPANS; i++) {
        Py_XDECREF(memo->spans[i].span);
    }
    Py_DECREF(memo->owners[0]);
    Py_XDECREF(memo->owners[1]);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"track", (PyCFunction)(void (*)(void))memo_track, METH_FASTCALL, NULL},
    {"release", (PyCFunction)(void (*)(void))memo_release, METH_FASTCALL, NULL},
    {"serve", memo_serve, METH_VARARGS, NULL},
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
