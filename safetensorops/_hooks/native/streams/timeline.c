#include "timeline.h"

#include <stddef.h>
#include <structmember.h>

#include "../core/address_map.h"

enum { MOST_DEVICES = 64, MOST_ALLOCATIONS = 1 << 16 };

typedef struct {
    uint16_t code;
    PyObject *stream_token; /* a function that tells the current stream apart from the others; or None */
    PyObject *timelines;    /* a dict from its answers to timelines, or to None */
} Device;

long long last_tick;

static Device devices[MOST_DEVICES];
static size_t device_count;
static PyObject *introduce; /* given a tensor, it returns its device's stream_token and the current timeline */
static Timeline *known;
static AddressMap allocations;

static Device *find_device(uint16_t code)
{
    for (size_t i = 0; i < device_count; i++) {
        if (devices[i].code == code) {
            return &devices[i];
        }
    }
    return NULL;
}

/* Borrowed: a timeline, None, or NULL if the stream is new. */
static PyObject *look_up_current(const Device *device)
{
    if (device->stream_token == Py_None) {
        return Py_None;
    }
    PyObject *token = PyObject_CallNoArgs(device->stream_token);
    PyObject *found = token == NULL ? NULL : PyDict_GetItemWithError(device->timelines, token);
    Py_XDECREF(token);
    return found;
}

static void enrol(Timeline *timeline)
{
    for (const Timeline *each = known; each != NULL; each = each->next) {
        if (each == timeline) {
            return;
        }
    }
    timeline->next = known;
    known = (Timeline *)Py_NewRef(timeline);
}

static int learn(uint16_t code, PyObject *stream_token, PyObject *timeline)
{
    PyObject *timelines = PyDict_New(); /* first, since it can start the collector */
    Device *device = find_device(code);
    if (timelines != NULL && device == NULL && device_count < MOST_DEVICES) {
        device = &devices[device_count++];
        *device = (Device){code, Py_NewRef(stream_token), Py_NewRef(timelines)};
    }
    Py_XDECREF(timelines);
    if (timelines == NULL || device == NULL || device->stream_token == Py_None) {
        return timelines == NULL ? -1 : 0;
    }
    bool is_followed = PyObject_TypeCheck(timeline, &TimelineType);
    if (is_followed) {
        enrol((Timeline *)timeline);
    }
    PyObject *token = PyObject_CallNoArgs(device->stream_token);
    int status = token == NULL ? -1 : PyDict_SetItem(device->timelines, token, is_followed ? timeline : Py_None);
    Py_XDECREF(token);
    return status;
}

Timeline *timeline_for(PyObject *tensor)
{
    uint16_t code = device_of(storage_behind(tensor));
    const Device *device = find_device(code);
    PyObject *found = device == NULL ? NULL : look_up_current(device);
    if (found == NULL && !PyErr_Occurred() && introduce != NULL) {
        PyObject *answer = PyObject_CallOneArg(introduce, tensor);
        bool is_pair = answer != NULL && PyTuple_Check(answer) && PyTuple_GET_SIZE(answer) == 2;
        if (is_pair && learn(code, PyTuple_GET_ITEM(answer, 0), PyTuple_GET_ITEM(answer, 1)) == 0
            && (device = find_device(code)) != NULL) {
            found = look_up_current(device);
        }
        Py_XDECREF(answer);
    }
    return found == Py_None ? NULL : (Timeline *)found;
}

long long first_unordered(const Timeline *timeline, const Timeline *other)
{
    PyObject *tick = PyDict_GetItem(timeline->may_follow, (PyObject *)other);
    long long followed = tick != NULL && PyLong_CheckExact(tick) ? PyLong_AsLongLong(tick) : 0;
    return other == timeline ? LLONG_MAX : Py_MAX(followed, other->settled);
}

long long first_unordered_of_all(const Timeline *timeline)
{
    long long least = LLONG_MAX;
    for (const Timeline *other = known; other != NULL; other = other->next) {
        long long first = other->last_kernel <= other->settled ? LLONG_MAX : first_unordered(timeline, other);
        least = first <= other->last_kernel ? Py_MIN(least, first) : least;
    }
    return least;
}

int settle_current_timelines(void)
{
    for (size_t i = 0; i < device_count && !PyErr_Occurred(); i++) {
        PyObject *found = look_up_current(&devices[i]), *other, *tick;
        if (found == NULL || found == Py_None) {
            continue;
        }
        Timeline *timeline = (Timeline *)found;
        timeline->settled = next_tick();
        for (Py_ssize_t cursor = 0; PyDict_Next(timeline->may_follow, &cursor, &other, &tick);) {
            if (PyObject_TypeCheck(other, &TimelineType) && PyLong_CheckExact(tick)) {
                ((Timeline *)other)->settled = Py_MAX(((Timeline *)other)->settled, PyLong_AsLongLong(tick));
            }
        }
    }
    return PyErr_Occurred() ? -1 : 0;
}

/* Which stream allocated memory. The allocator keeps a block for one stream, so a note outlives its storage well. */

int note_allocation(const StorageImpl *storage, Timeline *timeline)
{
    if (allocations.count >= MOST_ALLOCATIONS) {
        forget_allocations();
    }
    return address_map_put(&allocations, storage_data(storage), timeline);
}

Timeline *allocating_timeline(const StorageImpl *storage)
{
    return storage_data(storage) == NULL ? NULL : address_map_get(&allocations, storage_data(storage));
}

void forget_allocations(void)
{
    address_map_clear(&allocations);
}

/* For Python */

static PyObject *tick(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLongLong(next_tick());
}

static PyObject *introduce_streams_by(PyObject *Py_UNUSED(module), PyObject *function)
{
    Py_XSETREF(introduce, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *allocator_of(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    const StorageImpl *storage = storage_behind(tensor);
    Timeline *timeline = storage == NULL ? NULL : allocating_timeline(storage);
    return Py_NewRef(timeline == NULL ? Py_None : (PyObject *)timeline);
}

static PyObject *note_death(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2) {
        return PyErr_Format(PyExc_TypeError, "note_death takes an address set and a weak reference");
    }
    PyObject *key = PyLong_FromVoidPtr(args[1]), *note = key == NULL ? NULL : Py_BuildValue("OL", args[1], next_tick());
    int status = note == NULL ? -1 : PyObject_SetItem(args[0], key, note);
    Py_XDECREF(key);
    Py_XDECREF(note);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

PyMethodDef timeline_functions[] = {
    {"next_tick", tick, METH_NOARGS, "A number that is greater than all earlier ones."},
    {"introduce_streams_by", introduce_streams_by, METH_O, "Name the function that gives a new stream its timeline."},
    {"allocating_timeline", allocator_of, METH_O, "The timeline that was seen to allocate a tensor's memory, or None."},
    {"note_death", (PyCFunction)(void (*)(void))note_death, METH_FASTCALL,
     "note_death(address set, weak reference): put the reference and a tick into the set."},
    {NULL, NULL, 0, NULL},
};

static PyObject *timeline_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(kwargs))
{
    Timeline *timeline = (Timeline *)type->tp_alloc(type, 0);
    if (timeline != NULL && (timeline->may_follow = PyDict_New()) == NULL) {
        Py_CLEAR(timeline);
    }
    return (PyObject *)timeline;
}

static void timeline_dealloc(PyObject *self)
{
    Py_XDECREF(((Timeline *)self)->may_follow);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef members[] = {
    {"may_follow", T_OBJECT_EX, offsetof(Timeline, may_follow), READONLY},
    {"settled", T_LONGLONG, offsetof(Timeline, settled), 0},
    {NULL},
};

PyTypeObject TimelineType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.Timeline",
    .tp_basicsize = sizeof(Timeline),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = timeline_new,
    .tp_dealloc = timeline_dealloc,
    .tp_members = members,
};
