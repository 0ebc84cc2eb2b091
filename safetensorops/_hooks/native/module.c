/* The native core: hooks and their triggers, against the CPython API alone. All state is protected
 * by the GIL, which a free-threaded interpreter turns on when it imports this module. */
#include "address_map.h"
#include "audit.h"
#include "frames.h"
#include "layout.h"
#include "site.h"

static PyMethodDef functions[] = {
    {"activate", sites_activate, METH_O, "Make exactly this tuple of hooks active."},
    {"current_operation", dispatch_current_operation, METH_NOARGS,
     "The operation whose handler this thread is running, or None."},
    {"call_as", (PyCFunction)(AnyFunction)dispatch_call_as, METH_FASTCALL,
     "call_as(operation, function, *args): run function as a handler, unseen by the hooks."},
    {"frame_outside", (PyCFunction)(AnyFunction)frames_outside, METH_FASTCALL,
     "The innermost frame whose code's address is not in an AddressSet, or None."},
    {"set_layout", (PyCFunction)(AnyFunction)layout_set, METH_VARARGS | METH_KEYWORDS,
     "Tell the triggers where tensors keep their geometry. Without arguments, forget it."},
    {"describe", layout_describe, METH_O,
     "What the triggers read from a tensor: ([geometry], itemsize, use count, has allocator)."},
    {"describe_copy", (PyCFunction)(AnyFunction)layout_describe_copy, METH_FASTCALL,
     "For a copy with a contiguous host end: (whether that is the destination, a code for the other end's device, "
     "the host storage's address and size, the tensor's offset and length in bytes). None for any other copy."},
    {"listen", audit_listen, METH_O, "Make exactly this tuple of listeners hear audit events."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "safetensorops._hooks._core",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module != NULL
        && (dispatch_init() < 0 || PyModule_AddType(module, &AddressSetType) < 0
            || PyModule_AddType(module, &TriggerType) < 0 || PyModule_AddType(module, &HookType) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
