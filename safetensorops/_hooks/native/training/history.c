#include "history.h"

#include "../core/address_map.h"
#include "../core/notes.h"

enum { SLOTS = 4096, LOOKS_AFTER_NEW_PARAMETER = 4 };

typedef struct {
    const void *key;
    const StorageImpl *storage;
    uint64_t time;
    PyObject *code;
    int instruction;
} Event;

/* A later event may take the slot, so the tables never grow and hear of no death. */
static Event parameters[SLOTS], snapshots[SLOTS]; /* by tensor */
static Event latest_snapshots[SLOTS], latest_edits[SLOTS], latest_steps[SLOTS]; /* by storage */

static uint64_t now, snapshots_forgotten_until, latest_parameter;
uint64_t history_latest_news, history_latest_snapshot;
static int looks_left;

uint64_t history_tick(void)
{
    return ++now;
}

static Event *slot_in(Event *table, const void *key)
{
    return &table[address_home(&(AddressMap){.mask = SLOTS - 1}, key)];
}

static const Event *find(Event *table, const void *key)
{
    const Event *event = slot_in(table, key);
    bool is_kept = table == parameters || event->time > snapshots_forgotten_until;
    return key != NULL && event->key == key && is_kept ? event : NULL;
}

static void put(Event *table, const void *key, Event event)
{
    Event *slot = slot_in(table, key);
    PyObject *former = slot->code;
    event.key = key;
    Py_XINCREF(event.code);
    *slot = event;
    Py_XDECREF(former);
}

/* A view may have the address of a dead snapshot. Unlike what is detached, it has autograd's metadata. */
static const Event *snapshot_of(PyObject *object)
{
    const TensorImpl *tensor = strided_tensor(object);
    const Event *event = find(snapshots, tensor);
    bool is_alike = event != NULL && event->storage == tensor_storage(tensor);
    return is_alike && FIELD(void *, tensor, layout.autograd_meta) == NULL ? event : NULL;
}

/* The tensor's own note may have lost its slot, and a view of a snapshot never had one. */
bool may_alias_snapshot(const Trigger *trigger, const Call *call)
{
    PyObject *operand = history_latest_snapshot > snapshots_forgotten_until ? call_first(call, &trigger->first) : NULL;
    return operand != NULL && !PyObject_TypeCheck(operand, layout.parameter_type)
           && (find(latest_snapshots, storage_behind(operand)) != NULL || snapshot_of(operand) != NULL);
}

bool follows_new_parameter(const Trigger *trigger, const Call *call)
{
    PyObject *operand = looks_left > 0 ? call_first(call, &trigger->first) : NULL;
    bool is_computed = operand != NULL && Py_IS_TYPE(operand, layout.plain_type)
                       && tensor_requires_grad(tensor_impl(operand));
    looks_left -= is_computed;
    return is_computed;
}

static PyObject *note_parameter(PyObject *Py_UNUSED(module), PyObject *parameter)
{
    Event event = {.time = latest_parameter = history_latest_news = history_tick()};
    looks_left = LOOKS_AFTER_NEW_PARAMETER;
    if (places_find(&event.code, &event.instruction) < 0) {
        return NULL;
    }
    put(parameters, tensor_impl(parameter), event);
    Py_XDECREF(event.code);
    Py_RETURN_NONE;
}

/* The arguments of a note are those of an AFTER handler, behind a selector. */
static PyObject *selected_operand(PyObject *const *args, Py_ssize_t count)
{
    Selector selector;
    if (count != 4 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "a note takes a selector, args, kwargs and a result");
    }
    if (!selector_from_python(args[0], &selector)) {
        return NULL;
    }
    Call call = call_from_tuple(NULL, args[1], args[2]);
    PyObject *operand = call_first(&call, &selector);
    return operand == NULL ? Py_None : operand;
}

static PyObject *note_snapshot(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *source = selected_operand(args, count);
    const TensorImpl *alias = source == NULL ? NULL : strided_tensor(args[3]);
    if (alias == NULL) {
        return source == NULL ? NULL : Py_NewRef(Py_None);
    }
    const Event *earlier = PyObject_TypeCheck(source, layout.parameter_type) ? NULL : snapshot_of(source);
    if (earlier != NULL) {
        put(snapshots, alias, *earlier);
        Py_RETURN_NONE;
    }
    Event event = {.storage = tensor_storage(alias), .time = history_latest_snapshot = history_tick()};
    if (places_find(&event.code, &event.instruction) < 0) {
        return NULL;
    }
    put(snapshots, alias, event);
    put(latest_snapshots, event.storage, event);
    Py_XDECREF(event.code);
    Py_RETURN_NONE;
}

static PyObject *note_edit(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    PyObject *target = selected_operand(args, count);
    if (target == NULL) {
        return NULL;
    }
    put(latest_edits, storage_behind(target), (Event){.time = history_latest_snapshot = history_tick()});
    Py_RETURN_NONE;
}

void history_note_stepped(PyObject *parameter)
{
    const TensorImpl *tensor = strided_tensor(parameter);
    if (tensor != NULL && tensor_requires_grad(tensor)) {
        put(latest_steps, tensor_storage(tensor), (Event){.time = now});
    }
}

static PyObject *describe(const Event *event)
{
    if (event == NULL) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("K(Oi)", (unsigned long long)event->time, event->code ? event->code : Py_None, event->instruction);
}

static PyObject *parameter_event(PyObject *Py_UNUSED(module), PyObject *parameter)
{
    return describe(find(parameters, tensor_impl(parameter)));
}

static PyObject *snapshot_events(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    const StorageImpl *storage = storage_behind(tensor);
    /* An edit clears a load, so one that has taken the slot stands in for any that it has displaced. */
    const Event *edit = slot_in(latest_edits, storage);
    return Py_BuildValue("NNNN", describe(snapshot_of(tensor)), describe(find(latest_snapshots, storage)),
                         describe(edit->time == 0 ? NULL : edit), describe(find(latest_steps, storage)));
}

static PyObject *tick(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(history_tick());
}

static PyObject *latest_parameter_time(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(latest_parameter);
}

static PyObject *announce_news(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    history_latest_news = history_tick();
    Py_RETURN_NONE;
}

static PyObject *forget_snapshots(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    snapshots_forgotten_until = now;
    Py_RETURN_NONE;
}

static PyObject *forgotten_until(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLongLong(snapshots_forgotten_until);
}

PyMethodDef history_functions[] = {
    {"note_parameter", note_parameter, METH_O, "Note that this parameter is made now."},
    {"note_snapshot", (PyCFunction)(void (*)(void))note_snapshot, METH_FASTCALL,
     "note_snapshot(source, args, kwargs, alias): the alias is taken now, or when its source was."},
    {"note_edit", (PyCFunction)(void (*)(void))note_edit, METH_FASTCALL,
     "note_edit(target, args, kwargs, result): the memory is written now through a snapshot."},
    {"parameter_event", parameter_event, METH_O, "When and where a parameter was made, or None."},
    {"snapshot_events", snapshot_events, METH_O,
     "The events of a snapshot: its own, and the latest snapshot, edit and step of its storage."},
    {"tick", tick, METH_NOARGS, "A time that is later than all before it."},
    {"latest_parameter_time", latest_parameter_time, METH_NOARGS, "When the latest parameter was made."},
    {"announce_news", announce_news, METH_NOARGS, "Have the next step of each optimizer looked at."},
    {"forget_snapshots", forget_snapshots, METH_NOARGS, "Forget the snapshots so far."},
    {"forgotten_until", forgotten_until, METH_NOARGS, "When the snapshots were last forgotten."},
    {NULL, NULL, 0, NULL},
};
