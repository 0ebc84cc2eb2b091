#include "callers.h"

#include <frameobject.h>

#include "../core/address_map.h"

#if PY_VERSION_HEX < 0x030B0000
#define PyFrame_GetLasti(frame) ((frame)->f_lasti * 2)
#endif

PyFrameObject *frame_above(PyFrameObject *frame)
{
    PyFrameObject *above = PyFrame_GetBack(frame);
    if (above == NULL) {
        PyErr_Clear();
    }
    Py_XDECREF(above);
    return above;
}

PyCodeObject *code_run_by(PyFrameObject *frame)
{
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code);
    return code;
}

/* The instruction goes in the bits that no address uses. */
static uintptr_t place_of(PyFrameObject *frame)
{
    uint64_t instruction = (uint64_t)PyFrame_GetLasti(frame) / 2;
    return (uintptr_t)((uintptr_t)code_run_by(frame) ^ instruction << 48);
}

bool is_place_cleared(PyObject *cleared)
{
    PyFrameObject *frame = Py_IS_TYPE(cleared, &AddressSetType) ? PyEval_GetFrame() : NULL;
    return frame == NULL || address_map_get(&((AddressSet *)cleared)->map, (void *)place_of(frame)) != NULL;
}

bool at_uncleared_place(const Trigger *trigger, const Call *Py_UNUSED(call))
{
    return !is_place_cleared(trigger->subject);
}

bool called_from(const Trigger *trigger, const Call *Py_UNUSED(call))
{
    PyFrameObject *frame = PyEval_GetFrame();
    for (long long depth = 0; frame != NULL && depth < trigger->low; depth++) {
        frame = frame_above(frame);
    }
    return frame != NULL && (PyObject *)code_run_by(frame) == trigger->subject;
}

static PyObject *place_key(PyObject *Py_UNUSED(module), PyObject *frame)
{
    if (!PyFrame_Check(frame)) {
        return PyErr_Format(PyExc_TypeError, "place_key takes a frame");
    }
    return PyLong_FromVoidPtr((void *)place_of((PyFrameObject *)frame));
}

PyMethodDef caller_functions[] = {
    {"place_key", place_key, METH_O, "The number by which triggers know the instruction that a frame is running."},
    {NULL, NULL, 0, NULL},
};
