#include "constructors.h"

#include "../core/hook.h"
#include "callers.h"

static PyObject *listener; /* (callback, cleared places, the type of a size, the typed constructors), or NULL */
static newfunc typed_new;  /* which all of the typed ones share */

static bool are_sizes(PyObject *args)
{
    PyTypeObject *size_type = (PyTypeObject *)PyTuple_GET_ITEM(listener, 2);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++) {
        if (!PyLong_CheckExact(PyTuple_GET_ITEM(args, i)) && !Py_IS_TYPE(PyTuple_GET_ITEM(args, i), size_type)) {
            return false;
        }
    }
    return PyTuple_GET_SIZE(args) > 0;
}

static int tell_listener(PyObject *tensor, PyObject *args)
{
    if (listener == NULL || !are_sizes(args) || dispatch_is_paused()) {
        return 0;
    }
    PyObject *held = Py_NewRef(listener);
    PyObject *answer = is_place_cleared(PyTuple_GET_ITEM(held, 1))
                           ? Py_NewRef(Py_None)
                           : PyObject_CallOneArg(PyTuple_GET_ITEM(held, 0), tensor);
    Py_DECREF(held);
    Py_XDECREF(answer);
    return answer == NULL ? -1 : 0;
}

/* torch.Tensor is seen in its initialiser, which does nothing. Python would take another tp_new for an unsafe one. */
static int init_tensor(PyObject *tensor, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    return tell_listener(tensor, args);
}

/* The typed ones return no instance of their own, so their initialiser is never called. */
static PyObject *new_typed_tensor(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    PyObject *tensor = typed_new(type, args, kwargs);
    if (tensor != NULL && tell_listener(tensor, args) < 0) {
        Py_CLEAR(tensor);
    }
    return tensor;
}

static void set_patched(bool patched)
{
    initproc idle = PyBaseObject_Type.tp_init;
    if (layout.plain_type != NULL && layout.plain_type->tp_init == (patched ? idle : init_tensor)) {
        layout.plain_type->tp_init = patched ? init_tensor : idle;
    }
    PyObject *types = PyTuple_GET_ITEM(listener, 3);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(types); i++) {
        PyTypeObject *type = (PyTypeObject *)PyTuple_GET_ITEM(types, i);
        if (!PyType_Check(type) || PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE) || type->tp_new == NULL) {
            continue;
        }
        typed_new = typed_new == NULL ? type->tp_new : typed_new;
        if (type->tp_new == (patched ? typed_new : new_typed_tensor)) {
            type->tp_new = patched ? new_typed_tensor : typed_new;
        }
    }
}

static PyObject *listen_to_constructors(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *callback, *cleared, *size_type, *types;
    bool listens = PyTuple_GET_SIZE(args) > 0;
    if (listens && !PyArg_ParseTuple(args, "OOO!O!", &callback, &cleared, &PyType_Type, &size_type, &PyTuple_Type, &types)) {
        return NULL;
    }
    if (listener != NULL) {
        set_patched(false);
    }
    Py_XSETREF(listener, listens ? Py_NewRef(args) : NULL);
    if (listener != NULL) {
        set_patched(true);
    }
    Py_RETURN_NONE;
}

PyMethodDef constructor_functions[] = {
    {"listen_to_constructors", listen_to_constructors, METH_VARARGS,
     "listen_to_constructors(callback, cleared places, torch.Size, typed constructors). Without arguments, stop."},
    {NULL, NULL, 0, NULL},
};
