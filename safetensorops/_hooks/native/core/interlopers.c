/* Signal handlers and the collector's finalizers run between any two bytecodes, and so inside checks.
 * They are the program's code, and must find torch's switches as the program has them. */
#include "interlopers.h"

#include "progress.h"
#include "switches.h"

static vectorcallfunc plain_call; /* how the interpreter calls any Python function */

static PyObject *call_with_switches_lifted(PyObject *function, PyObject *const *args, size_t nargsf, PyObject *kwnames)
{
    Switches *thrown = switches_lift();
    PyObject *result = plain_call(function, args, nargsf, kwnames);
    switches_throw_again(thrown);
    return result;
}

/* The interpreter reaches a handler through its vectorcall field, so the handler itself stays the same object. */
static PyObject *shield(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyFunctionObject *function, *ordinary;
    int is_on;
    if (!PyArg_ParseTuple(args, "O!O!p", &PyFunction_Type, &function, &PyFunction_Type, &ordinary, &is_on)) {
        return NULL;
    }
    if (plain_call == NULL) {
        plain_call = ordinary->vectorcall;
    }
    if (function->vectorcall == (is_on ? plain_call : call_with_switches_lifted)) {
        function->vectorcall = is_on ? call_with_switches_lifted : plain_call;
    }
    Py_RETURN_NONE;
}

static PyObject *around_collection(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    static THREAD_LOCAL Switches *lifted; /* collections do not nest */
    if (count > 0 && PyUnicode_Check(args[0]) && PyUnicode_CompareWithASCIIString(args[0], "start") == 0) {
        lifted = switches_lift();
    } else {
        switches_throw_again(lifted);
        lifted = NULL;
    }
    Py_RETURN_NONE;
}

PyMethodDef interloper_functions[] = {
    {"shield", shield, METH_VARARGS,
     "shield(function, any ordinary function, is_on): have a signal handler run with the checks' switches lifted."},
    {"around_collection", (PyCFunction)(AnyFunction)around_collection, METH_FASTCALL,
     "For gc.callbacks: lifts the checks' switches for the length of a collection."},
    {NULL, NULL, 0, NULL},
};
