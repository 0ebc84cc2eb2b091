#include "steps.h"

#include "../core/address_map.h"
#include "callers.h"
#include "history.h"

enum { MOST_FRAMES_IN_BETWEEN = 3 };

static PyObject *step_code;  /* of the function that torch wraps round each step */
static PyObject *last_steps; /* an AddressSet with the time of each optimizer's latest step */
static PyObject *exit_name, *locals_name, *self_name, *groups_name, *params_name;

static PyFrameObject *frame_of_step(void)
{
    PyFrameObject *frame = step_code == NULL ? NULL : PyEval_GetFrame();
    for (int depth = 0; frame != NULL && depth < MOST_FRAMES_IN_BETWEEN; depth++) {
        bool is_exit = code_run_by(frame)->co_name == exit_name;
        frame = frame_above(frame);
        if (is_exit) {
            return frame != NULL && (PyObject *)code_run_by(frame) == step_code ? frame : NULL;
        }
    }
    return NULL;
}

/* Borrowed from the step's frame, or NULL. Never raises. */
static PyObject *find_stepping_optimizer(void)
{
    PyFrameObject *frame = frame_of_step();
    if (frame == NULL) {
        return NULL;
    }
    PyObject *variables = PyObject_GetAttr((PyObject *)frame, locals_name);
    PyObject *optimizer = variables == NULL ? NULL : PyObject_GetItem(variables, self_name);
    PyErr_Clear();
    Py_XDECREF(variables);
    Py_XDECREF(optimizer);
    return optimizer;
}

/* Several triggers and a note ask during one call, and a frame's variables are dear to get. */
static PyObject *stepping_optimizer(void)
{
    static struct { uint64_t call_number; const PyFrameObject *caller; PyObject *optimizer; } last;
    const PyFrameObject *caller = PyEval_GetFrame();
    if (last.call_number != calls_tested || last.caller != caller) {
        last.optimizer = find_stepping_optimizer();
        last.call_number = calls_tested;
        last.caller = caller;
    }
    return last.optimizer;
}

bool ends_step(const Trigger *Py_UNUSED(trigger), const Call *Py_UNUSED(call))
{
    return stepping_optimizer() != NULL;
}

/* 0 before the first. */
static uint64_t last_step_of(PyObject *optimizer)
{
    PyObject *time = address_map_get(&((AddressSet *)last_steps)->map, optimizer);
    return time == NULL ? 0 : PyLong_AsUnsignedLongLongMask(time);
}

bool ends_step_after_news(const Trigger *Py_UNUSED(trigger), const Call *Py_UNUSED(call))
{
    PyObject *optimizer = stepping_optimizer();
    return optimizer != NULL && last_step_of(optimizer) <= history_latest_news;
}

/* Autocast's cache holds a weak pointer to each weight. The owners together count as one more, below a bit of flags. */
static bool is_weakly_held(PyObject *object)
{
    const TensorImpl *tensor = tensor_impl(object);
    return tensor != NULL && (FIELD(uint32_t, tensor, layout.weak_count) & INT32_MAX) > 1;
}

static PyObject *list_under(PyObject *dict, PyObject *key)
{
    PyObject *value = dict != NULL && PyDict_Check(dict) ? PyDict_GetItem(dict, key) : NULL;
    return value != NULL && PyList_Check(value) ? value : NULL;
}

/* Visits the optimizer's parameters until the answer is true. It runs no Python. */
static bool any_parameter(PyObject *optimizer, bool (*visit)(PyObject *))
{
    PyObject *members = PyObject_GenericGetDict(optimizer, NULL), *groups = list_under(members, groups_name);
    bool is_found = false;
    for (Py_ssize_t g = 0; groups != NULL && g < PyList_GET_SIZE(groups); g++) {
        PyObject *weights = list_under(PyList_GET_ITEM(groups, g), params_name);
        for (Py_ssize_t i = 0; !is_found && weights != NULL && i < PyList_GET_SIZE(weights); i++) {
            is_found = visit(PyList_GET_ITEM(weights, i));
        }
    }
    PyErr_Clear();
    Py_XDECREF(members);
    return is_found;
}

bool ends_step_with_cached_casts(const Trigger *Py_UNUSED(trigger), const Call *Py_UNUSED(call))
{
    PyObject *optimizer = stepping_optimizer();
    return optimizer != NULL && any_parameter(optimizer, is_weakly_held);
}

static bool note_stepped(PyObject *parameter)
{
    history_note_stepped(parameter);
    return false;
}

static PyObject *note_step(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(result))
{
    PyObject *optimizer = stepping_optimizer();
    if (optimizer == NULL) {
        Py_RETURN_NONE;
    }
    uint64_t now = history_tick();
    if (last_step_of(optimizer) < history_latest_snapshot) {
        any_parameter(optimizer, note_stepped);
    }
    PyObject *key = PyLong_FromVoidPtr(optimizer), *time = PyLong_FromUnsignedLongLong(now);
    int status = key == NULL || time == NULL ? -1 : PyObject_SetItem(last_steps, key, time);
    Py_XDECREF(key);
    Py_XDECREF(time);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *keep_steps_in(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *set, *code;
    if (!PyArg_ParseTuple(args, "O!O", &AddressSetType, &set, &code)
        || (exit_name = PyUnicode_InternFromString("__exit__")) == NULL
        || (locals_name = PyUnicode_InternFromString("f_locals")) == NULL
        || (self_name = PyUnicode_InternFromString("self")) == NULL
        || (groups_name = PyUnicode_InternFromString("param_groups")) == NULL
        || (params_name = PyUnicode_InternFromString("params")) == NULL) {
        return NULL;
    }
    Py_XSETREF(last_steps, Py_NewRef(set));
    Py_XSETREF(step_code, Py_NewRef(code));
    Py_RETURN_NONE;
}

static PyObject *weakly_held(PyObject *Py_UNUSED(module), PyObject *tensor)
{
    return PyBool_FromLong(is_weakly_held(tensor));
}

PyMethodDef step_functions[] = {
    {"keep_steps_in", keep_steps_in, METH_VARARGS, "keep_steps_in(AddressSet, the code that torch wraps round a step)"},
    {"note_step", note_step, METH_O, "Note the time of the step that is ending."},
    {"weakly_held", weakly_held, METH_O, "Whether C++ has a weak pointer to a tensor."},
    {NULL, NULL, 0, NULL},
};
