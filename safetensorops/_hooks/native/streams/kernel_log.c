#include "kernel_log.h"

#include "../core/call.h"

/* A driver blocks the host once about a thousand launches are queued, so older kernels have run. */
enum { LOG_LENGTH = 4096, MOST_CANDIDATES = 256 };

typedef struct {
    uint64_t start, stop; /* addresses */
    uint64_t length, stride; /* of the unbroken runs between them; the stride is 0 if there is only one */
    const StorageImpl *storage; /* compared, never dereferenced */
    Launch launch;
    unsigned flags;
} LoggedAccess;

static LoggedAccess ring[LOG_LENGTH];
static uint64_t logged, forgotten; /* the ring holds those between the two counts */

/* Of a view with gaps along several axes only the first row is kept: too few bytes can never raise a false alarm. */
static void measure(LoggedAccess *access, View view)
{
    access->start = view.start;
    access->length = view.itemsize;
    access->stride = 0;
    uint64_t repeats = 0, last_stride = 0;
    for (int64_t round = 0; round < view.shape.ndim && access->stride == 0; round++) {
        uint64_t stride = UINT64_MAX, last = 0;
        for (int64_t dim = 0; dim < view.shape.ndim; dim++) {
            uint64_t each = (uint64_t)view.shape.strides[dim] * view.itemsize;
            if (view.shape.sizes[dim] > 1 && each > last_stride && each < stride) {
                stride = each;
                last = (uint64_t)view.shape.sizes[dim] - 1;
            }
        }
        if (last == 0) {
            break;
        }
        last_stride = stride;
        if (stride <= access->length) {
            access->length += stride * last;
        } else {
            access->stride = stride;
            repeats = last;
        }
    }
    access->stop = access->start + access->length + access->stride * repeats;
}

void log_access(const Launch *launch, const StorageImpl *storage, View view, unsigned flags)
{
    LoggedAccess *access = &ring[logged++ % LOG_LENGTH];
    PyObject *former = access->launch.code;
    measure(access, view);
    access->storage = storage;
    access->launch = *launch;
    access->flags = flags;
    Py_XINCREF(launch->code);
    if (flags & (ACCESS_READS | ACCESS_WRITES)) {
        launch->timeline->last_kernel = launch->tick;
    }
    Py_XDECREF(former);
}

/* Work that is about to be queued, and the state of a search backwards for the kernels that it may overtake. */
typedef struct {
    const Timeline *timeline;
    uint64_t start, stop;
    const StorageImpl *storage;
    bool is_written;
    long long before;
    const Timeline *allocating; /* NULL if unknown */
    bool has_passed_allocation;
    long long since;
    uint64_t position;
} Search;

static const LoggedAccess *next_candidate(Search *search)
{
    uint64_t oldest = Py_MAX(forgotten, logged > LOG_LENGTH ? logged - LOG_LENGTH : 0);
    while (search->position > oldest) {
        const LoggedAccess *access = &ring[--search->position % LOG_LENGTH];
        const Launch *launch = &access->launch;
        if (launch->tick < search->since) {
            break;
        }
        if (access->start >= search->stop || search->start >= access->stop || launch->tick >= search->before) {
            continue;
        }
        /* The allocator orders a block's new owner after the other streams that it was told of, but not after its own. */
        bool is_former_owners = search->has_passed_allocation || access->storage != search->storage;
        search->has_passed_allocation |= (access->flags & ACCESS_ALLOCATES) != 0;
        bool conflicts = access->flags & (search->is_written ? ACCESS_READS | ACCESS_WRITES : ACCESS_WRITES);
        if (conflicts && (!is_former_owners || (search->is_written && launch->timeline == search->allocating))
            && launch->tick >= first_unordered(search->timeline, launch->timeline)) {
            return access;
        }
    }
    return NULL;
}

static PyObject *unordered_kernels(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long start, stop, storage;
    int is_written;
    Search search = {.position = logged};
    PyObject *allocating;
    if (!PyArg_ParseTuple(args, "O!KKKpLO", &TimelineType, &search.timeline, &start, &stop, &storage, &is_written,
                          &search.before, &allocating)) {
        return NULL;
    }
    search.start = start;
    search.stop = stop;
    search.storage = (const StorageImpl *)(uintptr_t)storage;
    search.is_written = is_written;
    search.allocating = (const Timeline *)allocating;
    search.since = first_unordered_of_all(search.timeline);
    PyObject *found = PyList_New(0);
    for (const LoggedAccess *each; found != NULL && PyList_GET_SIZE(found) < MOST_CANDIDATES && (each = next_candidate(&search));) {
        LoggedAccess access = *each; /* the collector may let another thread at the ring */
        PyObject *code = Py_NewRef(access.launch.code != NULL ? access.launch.code : Py_None);
        PyObject *row = Py_BuildValue("OKKKKOONi", access.launch.timeline, (unsigned long long)access.start,
                                      (unsigned long long)access.stop, (unsigned long long)access.length,
                                      (unsigned long long)access.stride, access.flags & ACCESS_WRITES ? Py_True : Py_False,
                                      access.flags & ACCESS_IN_PART ? Py_True : Py_False, code, access.launch.instruction);
        if (row == NULL || PyList_Append(found, row) < 0) {
            Py_CLEAR(found);
        }
        Py_XDECREF(row);
    }
    return found;
}

static bool may_overtake(const void *is_written, PyObject *item)
{
    const TensorImpl *tensor = device_tensor(item);
    const Timeline *timeline = tensor == NULL ? NULL : timeline_for(item);
    if (timeline == NULL) {
        return PyErr_Occurred() != NULL;
    }
    View view = view_of(tensor);
    Search search = {
        .timeline = timeline,
        .start = view.start,
        .stop = view.start + (uint64_t)elements_reached(view.shape) * view.itemsize,
        .storage = tensor_storage(tensor),
        .is_written = *(const bool *)is_written,
        .before = LLONG_MAX,
        .allocating = allocating_timeline(tensor_storage(tensor)),
        .since = first_unordered_of_all(timeline),
        .position = logged,
    };
    return next_candidate(&search) != NULL;
}

static PyObject *unless_ordered(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 4 || !PyTuple_Check(args[2]) || !PyDict_Check(args[3])) {
        return PyErr_Format(PyExc_TypeError, "unless_ordered takes a flag, a handler, args and kwargs");
    }
    Call call = call_from_tuple(NULL, args[2], args[3]);
    bool writes_first = args[0] == Py_True, writes_others = false;
    PyObject *no_keywords = PyTuple_New(0);
    bool is_suspect = no_keywords == NULL || any_operand(&call, &(Selector){1, no_keywords}, may_overtake, &writes_first)
                      || any_operand(&call, &(Selector){~UINT64_C(1), Py_None}, may_overtake, &writes_others);
    Py_XDECREF(no_keywords);
    return PyErr_Occurred() ? NULL : is_suspect ? PyObject_Vectorcall(args[1], args + 2, 2, NULL) : Py_NewRef(Py_None);
}

static PyObject *forget_kernels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    forgotten = logged;
    forget_allocations();
    Py_RETURN_NONE;
}

PyMethodDef kernel_log_functions[] = {
    {"unordered_kernels", unordered_kernels, METH_VARARGS,
     "unordered_kernels(timeline, start, stop, storage address, is written, before, allocating timeline)"},
    {"unless_ordered", (PyCFunction)(void (*)(void))unless_ordered, METH_FASTCALL,
     "unless_ordered(writes its first argument, handler, args, kwargs)"},
    {"forget_kernels", forget_kernels, METH_NOARGS, "Empty the log, and forget which streams allocated memory."},
    {NULL, NULL, 0, NULL},
};
