/* Signal handlers and the collector's finalizers run between any two bytecodes, and so inside checks.
 * They are the program's code, and must find torch's switches as the program has them. */
#include "interlopers.h"

#include "progress.h"
#include "switches.h"

static vectorcallfunc plain_call; /* how the interpreter calls any Python function */

/* Inside a kernel of ours, the dispatcher itself has turned autograd off. */
static THREAD_LOCAL PyObject *kernel_exit; /* there, what makes a guard that turns it on again */

typedef struct {
    Switches *switches;
    PyObject *kernel_exit, *guard;
} Lifted;

static Lifted lift(void)
{
    Lifted lifted = {switches_lift(), kernel_exit, NULL};
    kernel_exit = NULL;
    if (lifted.kernel_exit != NULL && (lifted.guard = PyObject_CallNoArgs(lifted.kernel_exit)) != NULL) {
        Py_XDECREF(PyObject_CallMethod(lifted.guard, "__enter__", NULL));
    }
    return lifted;
}

static void put_back(Lifted lifted)
{
    if (lifted.guard != NULL) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        Py_XDECREF(PyObject_CallMethod(lifted.guard, "__exit__", "OOO", Py_None, Py_None, Py_None));
        Py_DECREF(lifted.guard);
        PyErr_Restore(type, error, traceback);
    }
    kernel_exit = lifted.kernel_exit;
    switches_throw_again(lifted.switches);
}

static PyObject *call_with_switches_lifted(PyObject *function, PyObject *const *args, size_t nargsf, PyObject *kwnames)
{
    Lifted lifted = lift();
    PyObject *result = PyErr_Occurred() ? NULL : plain_call(function, args, nargsf, kwnames);
    put_back(lifted);
    return result;
}

static PyObject *call_as_kernel(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count, PyObject *kwnames)
{
    if (count < 2) {
        return PyErr_Format(PyExc_TypeError, "call_as_kernel takes a maker of guards and a callable");
    }
    PyObject *outer = kernel_exit;
    kernel_exit = args[0];
    PyObject *result = PyObject_Vectorcall(args[1], args + 2, (size_t)count - 2, kwnames);
    kernel_exit = outer;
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
    static THREAD_LOCAL Lifted lifted; /* collections do not nest */
    static THREAD_LOCAL bool is_lifted;
    if (count > 0 && PyUnicode_Check(args[0]) && PyUnicode_CompareWithASCIIString(args[0], "start") == 0) {
        lifted = lift();
        is_lifted = true;
    } else if (is_lifted) {
        is_lifted = false;
        put_back(lifted);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef interloper_functions[] = {
    {"shield", shield, METH_VARARGS,
     "shield(function, any ordinary function, is_on): have a signal handler run with the checks' switches lifted."},
    {"call_as_kernel", (PyCFunction)(AnyFunction)call_as_kernel, METH_FASTCALL | METH_KEYWORDS,
     "call_as_kernel(make_guard, function, *args, **kwargs): whatever cuts into the call runs inside such a guard."},
    {"around_collection", (PyCFunction)(AnyFunction)around_collection, METH_FASTCALL,
     "For gc.callbacks: lifts the checks' switches for the length of a collection."},
    {NULL, NULL, 0, NULL},
};
