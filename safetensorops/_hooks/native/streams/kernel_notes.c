/* From a call that has ended to its accesses in the kernel log. In doubt an access is left out. */
#include "../core/call.h"
#include "../core/notes.h"
#include "kernel_log.h"

/* This mirrors the enum in _hooks/kernel_log.py. */
typedef enum { WORK_KERNEL, WORK_SELECTIVE, WORK_COPY, WORK_INDEXING, WORK_ALLOCATION, WORK_HOST_WAIT } Work;

typedef struct {
    Work work;
    Selector reads, writes, option; /* the option is non_blocking, or the index */
    Call call;
    PyObject *result;
} Ended;

typedef struct {
    const Ended *ended;
    PyObject *on_device; /* one such tensor */
    bool is_on_host, is_on_two_devices;
} Whereabouts;

typedef struct {
    const Ended *ended;
    Launch launch;
    unsigned flags;
    Py_ssize_t count;
} Logging;

static const Selector EVERY_ARGUMENT = {UINT64_MAX, Py_None};

static long long calls_left = -1; /* without end if negative */
static PyObject *when_used_up;

static bool any_result(const Ended *ended, ItemTest test, const void *context)
{
    return is_sequence(ended->result) ? any_item(ended->result, test, context, 0) : test(context, ended->result);
}

static bool locate(const void *context, PyObject *item)
{
    Whereabouts *found = (Whereabouts *)context;
    const TensorImpl *tensor = strided_tensor(item);
    if (tensor != NULL && storage_is_on_host(tensor_storage(tensor))) {
        /* A kernel takes a single number by value. */
        found->is_on_host |= found->ended->work == WORK_COPY || tensor_shape(tensor).ndim > 0;
    } else if (device_tensor(item) != NULL) {
        found->is_on_two_devices |= found->on_device != NULL
                                    && device_of(storage_behind(found->on_device)) != device_of(tensor_storage(tensor));
        found->on_device = item;
    }
    return false;
}

static bool lies_in(const void *storage, PyObject *item)
{
    return storage_behind(item) == storage;
}

static bool log_operand(const void *context, PyObject *item)
{
    Logging *logging = (Logging *)context;
    const TensorImpl *tensor = device_tensor(item);
    if (tensor != NULL) {
        log_access(&logging->launch, tensor_storage(tensor), view_of(tensor), logging->flags);
        logging->count++;
    }
    return false;
}

/* A result that somebody else holds too, or that lies in an operand's storage, was not allocated by the call. */
static bool log_if_fresh(const void *context, PyObject *item)
{
    const Logging *logging = context;
    const TensorImpl *tensor = device_tensor(item);
    if (tensor == NULL || Py_REFCNT(item) > 1
        || any_operand(&logging->ended->call, &EVERY_ARGUMENT, lies_in, tensor_storage(tensor))) {
        return false;
    }
    log_operand(context, item);
    return note_allocation(tensor_storage(tensor), logging->launch.timeline) < 0;
}

/* Torch sends a list of indices with a blocking copy, and waits to learn how many elements a mask selects. */
static bool makes_host_wait(const void *Py_UNUSED(context), PyObject *item)
{
    const TensorImpl *tensor = device_tensor(item);
    if (tensor != NULL) {
        return tensor_itemsize(tensor) == 1 || tensor_shape(tensor).ndim == 0;
    }
    return !(PyLong_CheckExact(item) || PySlice_Check(item) || item == Py_None || item == Py_Ellipsis);
}

static bool index_makes_host_wait(PyObject *index)
{
    bool waits = false;
    for (Py_ssize_t i = 0; i < (PyTuple_Check(index) ? PyTuple_GET_SIZE(index) : 1); i++) {
        waits |= makes_host_wait(NULL, PyTuple_Check(index) ? PyTuple_GET_ITEM(index, i) : index);
    }
    return waits;
}

/* Whether it was an assignment to the view that a basic index selects. */
static bool log_basic_assignment(Logging *logging, PyObject *index)
{
    PyObject *target = call_first(&logging->ended->call, &logging->ended->writes);
    const TensorImpl *tensor = target == NULL ? NULL : device_tensor(target);
    ShapeBuffer buffer;
    View view = tensor == NULL ? (View){0} : view_of(tensor);
    if (tensor == NULL || !view_select(&view, index, &buffer)) {
        return false;
    }
    if (element_count(view.shape) > 0) {
        log_access(&logging->launch, tensor_storage(tensor), view, ACCESS_WRITES);
        logging->flags = ACCESS_READS;
        any_operand(&logging->ended->call, &logging->ended->reads, log_operand, logging);
    }
    return true;
}

static int log_call(const Ended *ended)
{
    Whereabouts found = {ended};
    any_operand(&ended->call, &ended->reads, locate, &found);
    any_operand(&ended->call, &ended->writes, locate, &found);
    any_result(ended, locate, &found);
    PyObject *option = call_first(&ended->call, &ended->option);
    bool is_indexing = ended->work == WORK_INDEXING && option != NULL;
    bool is_queued_copy = ended->work == WORK_COPY && option == Py_True;
    bool has_waited = ended->work == WORK_HOST_WAIT || (found.on_device != NULL && found.is_on_host && !is_queued_copy)
                      || (is_indexing && index_makes_host_wait(option))
                      || found.is_on_two_devices; /* not the host, but the two streams have waited for each other */
    Logging logging = {ended};
    if (found.on_device != NULL && !found.is_on_two_devices) {
        logging.launch.timeline = timeline_for(found.on_device);
    }
    if (PyErr_Occurred() || (has_waited && settle_current_timelines() < 0)) {
        return -1;
    }
    if (logging.launch.timeline == NULL) {
        return 0;
    }
    /* A view launches nothing, and a copy to or from the host is the ledger's. */
    bool is_view = !is_sequence(ended->result) && call_first(&ended->call, &ended->writes) == NULL
                   && storage_behind(ended->result) != NULL
                   && any_operand(&ended->call, &EVERY_ARGUMENT, lies_in, storage_behind(ended->result));
    bool has_kernel = !(has_waited || found.is_on_host || is_view || ended->work == WORK_ALLOCATION);
    if (has_kernel && places_find(&logging.launch.code, &logging.launch.instruction) < 0) {
        return -1;
    }
    logging.launch.tick = next_tick();
    logging.flags = ACCESS_ALLOCATES | (has_kernel ? ACCESS_WRITES : 0);
    bool has_failed = any_result(ended, log_if_fresh, &logging);
    if (has_kernel && !has_failed && !(is_indexing && log_basic_assignment(&logging, option))) {
        unsigned extent = ended->work == WORK_SELECTIVE || is_indexing ? ACCESS_IN_PART : 0;
        logging.flags = ACCESS_WRITES | extent;
        any_operand(&ended->call, &ended->writes, log_operand, &logging);
        logging.flags = ACCESS_READS | extent;
        if (logging.count > 0) { /* else it has made nothing, and so may have read nothing */
            any_operand(&ended->call, &ended->reads, log_operand, &logging);
        }
    }
    Py_XDECREF(logging.launch.code);
    return has_failed ? -1 : 0;
}

static PyObject *count_call(void)
{
    return calls_left > 0 && --calls_left == 0 ? PyObject_CallNoArgs(when_used_up) : Py_NewRef(Py_None);
}

static PyObject *note_work(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 7 || !PyLong_Check(args[0]) || !PyTuple_Check(args[4]) || !PyDict_Check(args[5])) {
        return PyErr_Format(PyExc_TypeError, "note_work takes its kind, three selectors, args, kwargs and a result");
    }
    Ended ended = {.work = (Work)PyLong_AsLong(args[0]), .call = call_from_tuple(NULL, args[4], args[5]), .result = args[6]};
    bool is_parsed = selector_from_python(args[1], &ended.reads) && selector_from_python(args[2], &ended.writes)
                     && selector_from_python(args[3], &ended.option);
    PyObject *outcome = is_parsed && log_call(&ended) == 0 ? count_call() : NULL;
    Py_XDECREF(outcome);
    return outcome == NULL ? NULL : Py_NewRef(Py_None);
}

static PyObject *if_between_devices(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 4 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
        return PyErr_Format(PyExc_TypeError, "if_between_devices takes a handler and that handler's three arguments");
    }
    Ended ended = {.work = WORK_COPY, .call = call_from_tuple(NULL, args[1], args[2]), .result = args[3]};
    Whereabouts found = {&ended};
    any_operand(&ended.call, &EVERY_ARGUMENT, locate, &found);
    any_result(&ended, locate, &found);
    return found.is_on_two_devices ? PyObject_Vectorcall(args[0], args + 1, 3, NULL) : Py_NewRef(Py_None);
}

static PyObject *note_host_wait(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return settle_current_timelines() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *note_fresh_memory(PyObject *Py_UNUSED(module), PyObject *object)
{
    const TensorImpl *tensor = device_tensor(object);
    Launch launch = {tensor == NULL ? NULL : timeline_for(object), next_tick(), NULL, 0};
    if (launch.timeline != NULL && note_allocation(tensor_storage(tensor), launch.timeline) == 0) {
        log_access(&launch, tensor_storage(tensor), view_of(tensor), ACCESS_ALLOCATES);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *limit_logged_calls(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *callback;
    if (!PyArg_ParseTuple(args, "LO", &calls_left, &callback)) {
        return NULL;
    }
    Py_XSETREF(when_used_up, Py_NewRef(callback));
    Py_RETURN_NONE;
}

PyMethodDef kernel_note_functions[] = {
    {"note_work", (PyCFunction)(void (*)(void))note_work, METH_FASTCALL,
     "note_work(kind, reads, writes, option, args, kwargs, result)"},
    {"if_between_devices", (PyCFunction)(void (*)(void))if_between_devices, METH_FASTCALL,
     "if_between_devices(handler, args, kwargs, result)"},
    {"note_host_wait", note_host_wait, METH_NOARGS, "The host has waited for the current streams."},
    {"note_fresh_memory", note_fresh_memory, METH_O, "The current stream has allocated this tensor's memory."},
    {"limit_logged_calls", limit_logged_calls, METH_VARARGS,
     "limit_logged_calls(count, callback): call back after so many more calls, or never if it is negative."},
    {NULL, NULL, 0, NULL},
};
