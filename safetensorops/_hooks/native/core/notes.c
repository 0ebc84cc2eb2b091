#include "notes.h"

#include <frameobject.h>

#include "address_map.h"
#include "hook.h"
#include "../triggers/loans.h"

#if PY_VERSION_HEX < 0x030B0000
#define PyFrame_GetLasti(frame) ((frame)->f_lasti * 2)
#endif

enum { MOST_CODES = 4096, ORIGINS = 1024, SHORTEST_LOG = 64 };

/* The user's place */

static PyObject *is_users;
static PyObject *judged_codes; /* a list, which keeps the keys of `verdicts` from being reused */
static AddressMap verdicts;    /* Py_True or Py_False */

PyObject *places_judge_by(PyObject *Py_UNUSED(module), PyObject *function)
{
    Py_XSETREF(is_users, Py_NewRef(function));
    Py_RETURN_NONE;
}

static PyObject *judge(PyFrameObject *frame, PyObject *code)
{
    PyObject *answer = dispatch_unseen(Py_None, is_users, (PyObject *[]){(PyObject *)frame}, 1);
    if (answer == NULL) {
        return NULL;
    }
    PyObject *verdict = answer == Py_True ? Py_True : Py_False;
    Py_DECREF(answer);
    if (judged_codes == NULL || PyList_GET_SIZE(judged_codes) >= MOST_CODES) {
        PyObject *fresh = PyList_New(0);
        address_map_clear(&verdicts);
        Py_XSETREF(judged_codes, fresh);
    }
    bool is_kept = judged_codes != NULL && PyList_Append(judged_codes, code) == 0;
    return is_kept && address_map_put(&verdicts, code, verdict) == 0 ? verdict : NULL;
}

int places_find(PyObject **code, int *instruction)
{
    PyFrameObject *frame = is_users == NULL ? NULL : (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    *code = NULL;
    *instruction = 0;
    while (frame != NULL) {
        PyObject *running = (PyObject *)PyFrame_GetCode(frame), *verdict = address_map_get(&verdicts, running);
        verdict = verdict != NULL ? verdict : judge(frame, running);
        if (verdict == Py_True) {
            *code = Py_NewRef(running);
            *instruction = PyFrame_GetLasti(frame);
        }
        Py_DECREF(running);
        Py_SETREF(frame, verdict == Py_False ? PyFrame_GetBack(frame) : NULL);
    }
    return PyErr_Occurred() ? -1 : 0;
}

PyObject *places_now(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *code;
    int instruction;
    return places_find(&code, &instruction) < 0 ? NULL : Py_BuildValue("Ni", code ? code : Py_NewRef(Py_None), instruction);
}

/* Where recent storages were made. A later one may take the slot, so the table never grows and hears of no death. */

typedef struct {
    const void *storage, *data;
    PyObject *code;
    int instruction;
} Origin;

static Origin origins[ORIGINS];

static Origin *slot_of(const StorageImpl *storage)
{
    return &origins[address_home(&(AddressMap){.mask = ORIGINS - 1}, storage)];
}

PyObject *places_note_origin(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    Origin origin = {storage_behind(tensor), NULL, NULL, 0};
    if (origin.storage != NULL) {
        origin.data = storage_data(origin.storage);
        if (places_find(&origin.code, &origin.instruction) < 0) {
            return NULL;
        }
        PyObject *former = slot_of(origin.storage)->code;
        *slot_of(origin.storage) = origin;
        Py_XDECREF(former);
    }
    Py_RETURN_NONE;
}

PyObject *places_origin(PyObject *Py_UNUSED(module), PyObject *object)
{
    const StorageImpl *storage = storage_behind(object);
    const Origin *origin = slot_of(storage);
    bool is_known = storage != NULL && origin->storage == storage && origin->data == storage_data(storage) && origin->code;
    return Py_BuildValue("Oi", is_known ? origin->code : Py_None, is_known ? origin->instruction : 0);
}

/* A list of weak references */

static int drop_the_dead(PyObject *log)
{
    Py_ssize_t kept = 0, count = PyList_GET_SIZE(log);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *reference = PyList_GET_ITEM(log, i);
        if (!weak_reference_is_dead(reference)) {
            PyList_SET_ITEM(log, i, PyList_GET_ITEM(log, kept));
            PyList_SET_ITEM(log, kept++, reference);
        }
    }
    return kept > count / 2 ? 0 : PyList_SetSlice(log, kept, count, NULL); /* else it would be back too soon */
}

PyObject *weak_log_append(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyList_CheckExact(args[0])) {
        return PyErr_Format(PyExc_TypeError, "log_base takes a list and an array");
    }
    const Array *array = as_array(args[1]);
    if (array == NULL || array->base == NULL || tensor_impl(array->base) == NULL) {
        Py_RETURN_NONE;
    }
    PyObject *reference = PyWeakref_NewRef(array->base, NULL);
    if (reference == NULL) {
        return NULL;
    }
    Py_ssize_t length = PyList_GET_SIZE(args[0]);
    bool is_due = length >= SHORTEST_LOG && (length & (length - 1)) == 0;
    int status = is_due && drop_the_dead(args[0]) < 0 ? -1 : PyList_Append(args[0], reference);
    Py_DECREF(reference);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}
