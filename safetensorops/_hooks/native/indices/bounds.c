#include "bounds.h"

#include "../core/address_map.h"
#include "../core/call.h"
#include "../triggers/loans.h"
#include "../core/notes.h"

typedef struct {
    double start, stop; /* in bytes of the storage */
} Span;

typedef struct {
    Extremes extremes;
    PyObject *code; /* with `instruction`, the user's line that brought the values; or NULL */
    int instruction;
    Span span;
    int64_t itemsize;
    PyObject *reference; /* a weak one to the storage, whose callback removes the note */
} Note;

static AddressSet *noted; /* a capsule with a Note for each storage */

static struct {
    PyObject *discard, *untyped_storage, *torch_function_disabled, *enter, *exit, *is_mode_on;
} tools;

static Span span_of(const TensorImpl *tensor)
{
    double itemsize = (double)tensor_itemsize(tensor), start = (double)tensor_offset(tensor) * itemsize;
    return (Span){start, start + elements_reached(tensor_shape(tensor)) * itemsize};
}

static bool spans_meet(Span a, Span b)
{
    return Py_MAX(a.start, b.start) < Py_MIN(a.stop, b.stop);
}

/* Keeping notes */

static Note *note_of(const StorageImpl *storage)
{
    PyObject *capsule = noted == NULL || storage == NULL ? NULL : address_map_get(&noted->map, storage);
    return capsule != NULL && PyCapsule_CheckExact(capsule) ? PyCapsule_GetPointer(capsule, NULL) : NULL;
}

/* Its storage's note, if that speaks of the elements of this tensor. */
static const Note *note_about(const TensorImpl *tensor)
{
    const Note *note = tensor == NULL ? NULL : note_of(tensor_storage(tensor));
    bool applies = note != NULL && tensor_has_integers(tensor) && note->itemsize == tensor_itemsize(tensor);
    return applies && spans_meet(note->span, span_of(tensor)) ? note : NULL;
}

static void free_note(PyObject *capsule)
{
    Note *note = PyCapsule_GetPointer(capsule, NULL);
    Py_XDECREF(note->code);
    Py_XDECREF(note->reference);
    PyMem_Free(note);
}

/* The storage's Python object, which lives exactly as long as the storage. No mode or subclass sees the call. */
static PyObject *storage_object(PyObject *tensor)
{
    PyObject *is_seen = Py_IS_TYPE(tensor, layout.plain_type) ? PyObject_CallNoArgs(tools.is_mode_on) : Py_NewRef(Py_True);
    Py_XDECREF(is_seen);
    if (is_seen != Py_True) {
        return is_seen == NULL ? NULL : PyObject_CallOneArg(tools.untyped_storage, tensor);
    }
    PyObject *hidden = PyObject_CallNoArgs(tools.torch_function_disabled), *storage = NULL;
    PyObject *entered = hidden == NULL ? NULL : PyObject_CallOneArg(tools.enter, hidden);
    if (entered != NULL) {
        PyObject *type, *error, *traceback;
        storage = PyObject_CallOneArg(tools.untyped_storage, tensor);
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyObject_Vectorcall(tools.exit, (PyObject *[]){hidden, Py_None, Py_None, Py_None}, 4, NULL));
        PyErr_Restore(type, error, traceback);
    }
    Py_XDECREF(entered);
    Py_XDECREF(hidden);
    return storage;
}

static PyObject *discard_at_death(PyObject *tensor, PyObject *address)
{
    PyObject *storage = storage_object(tensor);
    PyObject *callback = storage == NULL ? NULL : PyMethod_New(tools.discard, address);
    PyObject *reference = callback == NULL ? NULL : PyWeakref_NewRef(storage, callback);
    Py_XDECREF(callback);
    Py_XDECREF(storage);
    return reference;
}

static int keep(PyObject *tensor, const Note *draft)
{
    Note *note = PyMem_Malloc(sizeof *note);
    PyObject *capsule = note == NULL ? PyErr_NoMemory() : PyCapsule_New(note, NULL, free_note);
    if (capsule == NULL) {
        PyMem_Free(note);
        return -1;
    }
    *note = *draft;
    Py_XINCREF(note->code);
    PyObject *address = PyLong_FromVoidPtr((void *)storage_behind(tensor));
    note->reference = address == NULL ? NULL : discard_at_death(tensor, address);
    int status = note->reference == NULL ? -1 : PyObject_SetItem((PyObject *)noted, address, capsule);
    Py_XDECREF(address);
    Py_DECREF(capsule);
    if (status < 0 && PyErr_ExceptionMatches(PyExc_RuntimeError)) { /* it is a wrapper that hides its storage */
        PyErr_Clear();
        return 0;
    }
    return status;
}

static int forget(const StorageImpl *storage)
{
    PyObject *address = PyLong_FromVoidPtr((void *)storage);
    int status = address == NULL ? -1 : PyObject_DelItem((PyObject *)noted, address);
    Py_XDECREF(address);
    return status;
}

/* Making notes */

/* The draft takes the other's cause if that has brought an extreme. It borrows the code. */
static void absorb(Note *draft, const Note *other)
{
    if (other->extremes.least < draft->extremes.least || other->extremes.greatest > draft->extremes.greatest) {
        draft->code = other->code;
        draft->instruction = other->instruction;
    }
    extremes_merge(&draft->extremes, other->extremes);
}

static void absorb_values(Note *draft, PyObject *values)
{
    bool holds_tensors = is_sequence(values) && PySequence_Fast_GET_SIZE(values) > 0
                         && tensor_impl(PySequence_Fast_GET_ITEM(values, 0)) != NULL;
    for (Py_ssize_t i = 0; i < (holds_tensors ? PySequence_Fast_GET_SIZE(values) : 1); i++) {
        PyObject *part = holds_tensors ? PySequence_Fast_GET_ITEM(values, i) : values;
        const Note *note = note_about(tensor_impl(part));
        absorb(draft, note != NULL ? note : &(Note){extremes_on_host(part)});
    }
}

static bool takes_notes(const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor == NULL ? NULL : tensor_storage(tensor);
    return noted != NULL && storage != NULL && !storage_is_on_host(storage) && storage_data(storage) != NULL
           && tensor_has_integers(tensor) && element_count(tensor_shape(tensor)) > 0;
}

/* Otherwise the values have wrapped round in the cast. */
static bool can_hold(const TensorImpl *tensor, Extremes extremes)
{
    bool is_signed = tensor_has_signed_integers(tensor);
    int64_t count = INT64_C(1) << (8 * Py_MIN(tensor_itemsize(tensor), 5) - is_signed);
    return extremes.least >= (is_signed ? -count : 0) && extremes.greatest < count;
}

static int note_tensor(PyObject *object, Note draft)
{
    const TensorImpl *tensor = tensor_impl(object);
    if (!extremes_are_known(draft.extremes) || !can_hold(tensor, draft.extremes)) {
        return 0;
    }
    draft.span = span_of(tensor);
    draft.itemsize = tensor_itemsize(tensor);
    PyObject *code = Py_XNewRef(draft.code);
    if (code == NULL && places_find(&code, &draft.instruction) < 0) {
        return -1;
    }
    draft.code = code;
    const Note *rest = note_of(storage_behind(object)); /* of other elements, since a write ends the note of its own */
    if (rest != NULL && rest->itemsize == draft.itemsize && !spans_meet(rest->span, draft.span)) {
        absorb(&draft, rest);
        draft.span = (Span){Py_MIN(draft.span.start, rest->span.start), Py_MAX(draft.span.stop, rest->span.stop)};
    }
    int status = keep(object, &draft);
    Py_XDECREF(code);
    return status;
}

static int note_copy(PyObject *source, PyObject *destination)
{
    if (source == NULL || destination == NULL || !takes_notes(tensor_impl(destination))
        || storage_behind(source) == storage_behind(destination)) {
        return 0;
    }
    Note draft = {NO_EXTREMES};
    absorb_values(&draft, source);
    return note_tensor(destination, draft);
}

/* Handlers. Each is given some selectors, and then the call's arguments, its keywords and its result. */

typedef struct {
    Selector selectors[3];
    Call call;
    PyObject *result;
} Ended;

static bool parse(PyObject *const *args, Py_ssize_t count, Py_ssize_t selectors, Ended *ended)
{
    if (count != selectors + 3 || !PyTuple_Check(args[selectors]) || !PyDict_Check(args[selectors + 1])) {
        PyErr_Format(PyExc_TypeError, "this handler takes %zd selectors, args, kwargs and a result", selectors);
        return false;
    }
    for (Py_ssize_t i = 0; i < selectors; i++) {
        if (!selector_from_python(args[i], &ended->selectors[i])) {
            return false;
        }
    }
    ended->call = call_from_tuple(NULL, args[selectors], args[selectors + 1]);
    ended->result = args[selectors + 2];
    return true;
}

static PyObject *none_unless_failed(int status)
{
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *note_result(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Ended ended;
    return none_unless_failed(
        parse(args, count, 1, &ended) ? note_copy(call_first(&ended.call, &ended.selectors[0]), ended.result) : -1);
}

static PyObject *note_write(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Ended ended;
    if (!parse(args, count, 2, &ended)) {
        return NULL;
    }
    PyObject *from = call_first(&ended.call, &ended.selectors[0]), *to = call_first(&ended.call, &ended.selectors[1]);
    if (from == NULL || to == NULL || !is_sequence(from) || !is_sequence(to)) {
        return none_unless_failed(note_copy(from, to));
    }
    int status = 0;
    for (Py_ssize_t i = 0; status == 0 && i < PySequence_Fast_GET_SIZE(from) && i < PySequence_Fast_GET_SIZE(to); i++) {
        status = note_copy(PySequence_Fast_GET_ITEM(from, i), PySequence_Fast_GET_ITEM(to, i));
    }
    return none_unless_failed(status);
}

/* False unless the argument is absent, or an integer that has not been cut to 32 bits. */
static bool read_term(PyObject *argument, int64_t *term)
{
    if (argument == NULL) {
        return true;
    }
    *term = is_plain_integer(argument) ? extremes_on_host(argument).least : INT32_MAX;
    return INT32_MIN < *term && *term < INT32_MAX;
}

static PyObject *note_progression(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Ended ended;
    if (!parse(args, count, 3, &ended)) {
        return NULL;
    }
    Cursor cursor = {0, 0};
    call_next(&ended.call, &ended.selectors[0], &cursor);
    bool has_both_ends = call_next(&ended.call, &ended.selectors[0], &cursor) != NULL;
    int64_t start = 0, step = 1;
    if (!takes_notes(tensor_impl(ended.result)) || !read_term(call_first(&ended.call, &ended.selectors[2]), &step)
        || (has_both_ends && !read_term(call_first(&ended.call, &ended.selectors[1]), &start))) {
        Py_RETURN_NONE;
    }
    int64_t last = (int64_t)Py_MIN(element_count(tensor_shape(tensor_impl(ended.result))), INT32_MAX) - 1;
    const int64_t ends[] = {0, Py_MIN(1, last), Py_MAX(0, last - 1), last};
    Note draft = {NO_EXTREMES};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(ends); i++) {
        extremes_include(&draft.extremes, start + ends[i] * step);
    }
    return none_unless_failed(note_tensor(ended.result, draft));
}

static bool fails_to_forget(const void *Py_UNUSED(context), PyObject *item)
{
    const TensorImpl *tensor = tensor_impl(item);
    const Note *note = tensor == NULL ? NULL : note_of(tensor_storage(tensor));
    return note != NULL && spans_meet(note->span, span_of(tensor)) && forget(tensor_storage(tensor)) < 0;
}

static PyObject *forget_written(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Ended ended;
    bool has_failed = !parse(args, count, 1, &ended) || any_operand(&ended.call, &ended.selectors[0], fails_to_forget, NULL);
    return has_failed ? NULL : Py_NewRef(Py_None);
}

/* Reading notes */

bool may_have_bounds(const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_has_integers(tensor) ? tensor_storage(tensor) : NULL;
    return storage != NULL && (storage_is_on_host(storage) ? is_worth_scanning(tensor) : note_about(tensor) != NULL);
}

Extremes bounds_of(PyObject *values)
{
    const Note *note = note_about(tensor_impl(values));
    return note != NULL ? note->extremes : extremes_on_host(values);
}

static PyObject *describe_bounds(PyObject *Py_UNUSED(module), PyObject *values)
{
    Extremes found = bounds_of(values);
    const Note *note = note_about(tensor_impl(values));
    if (!extremes_are_known(found)) {
        Py_RETURN_NONE;
    }
    return Py_BuildValue("(iiii)(Oi)", found.least, found.next_least, found.next_greatest, found.greatest,
                         note != NULL && note->code != NULL ? note->code : Py_None, note != NULL ? note->instruction : 0);
}

static PyObject *keep_bounds_in(PyObject *Py_UNUSED(module), PyObject *args)
{
    static PyObject *owner; /* of `noted` and the tools */
    if (!PyArg_ParseTuple(args, "O!OOOOOO", &AddressSetType, &noted, &tools.discard, &tools.untyped_storage,
                          &tools.torch_function_disabled, &tools.enter, &tools.exit, &tools.is_mode_on)) {
        noted = NULL;
        return NULL;
    }
    Py_XSETREF(owner, Py_NewRef(args));
    Py_RETURN_NONE;
}

#define HANDLER(function, doc) {#function, (PyCFunction)(void (*)(void))function, METH_FASTCALL, doc}

PyMethodDef bounds_functions[] = {
    {"keep_bounds_in", keep_bounds_in, METH_VARARGS,
     "keep_bounds_in(address set, its discard, untyped_storage, torch_function_disabled, its enter, its exit, is a mode on)"},
    {"describe_bounds", describe_bounds, METH_O, "The four extremes and the moment of their copy, or None."},
    HANDLER(note_result, "note_result(source, args, kwargs, result)"),
    HANDLER(note_write, "note_write(source, destination, args, kwargs, result)"),
    HANDLER(note_progression, "note_progression(both ends, start, step, args, kwargs, result)"),
    HANDLER(forget_written, "forget_written(written, args, kwargs, result)"),
    {NULL, NULL, 0, NULL},
};
