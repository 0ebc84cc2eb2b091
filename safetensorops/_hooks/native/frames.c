#include "frames.h"

#include <frameobject.h>
#include <stdbool.h>

#include "address_map.h"

static bool has_code_in(PyFrameObject *frame, const AddressSet *codes)
{
    PyCodeObject *code = PyFrame_GetCode(frame);
    bool is_member = address_map_get(&codes->map, code) != NULL;
    Py_DECREF(code);
    return is_member;
}

PyObject *frames_outside(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 1 || !Py_IS_TYPE(args[0], &AddressSetType)) {
        return PyErr_Format(PyExc_TypeError, "frame_outside takes an AddressSet");
    }
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    while (frame != NULL && has_code_in(frame, (AddressSet *)args[0])) {
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    return frame != NULL || PyErr_Occurred() ? (PyObject *)frame : Py_NewRef(Py_None);
}
