/* The native core: hooks and their triggers. It links against CPython alone. All state is protected
 * by the GIL, which a free-threaded interpreter turns on when it imports this module. */
#include "core/address_map.h"
#include "core/audit.h"
#include "indices/bounds.h"
#include "copies/copies.h"
#include "crash/crash.h"
#include "core/interlopers.h"
#include "core/layout.h"
#include "core/progress.h"
#include "core/notes.h"
#include "core/site.h"
#include "core/switches.h"
#include "contracts/contracts.h"
#include "streams/streams.h"
#include "training/training.h"

static PyMethodDef functions[] = {
    {"activate", plan_activate, METH_O, "Make exactly this plan active, or none."},
    {"relay", thunks_relay, METH_O, "A builtin that calls this callable, and so can be hooked."},
    {"operation_checked", dispatch_operation_checked, METH_NOARGS,
     "The operation whose handler this thread is running, or None."},
    {"call_as", (PyCFunction)(AnyFunction)dispatch_call_as, METH_FASTCALL,
     "call_as(operation, function, *args): run function as a handler, unseen by the hooks."},
    {"after_check", dispatch_after_check, METH_O, "Call this as soon as the thread runs no handler."},
    {"on_call_exit", dispatch_on_call_exit, METH_O,
     "Call this when the handler's call has ended, however it ends. False if the handler has no call."},
    {"calls_in_progress", progress_describe, METH_NOARGS,
     "For each other thread inside a hooked call: its operation, and how many calls it has ended before."},
    {"judge_frames_by", places_judge_by, METH_O, "Name the function that tells whether a frame is the user's."},
    {"now", places_now, METH_NOARGS, "The code and instruction of the user's innermost frame."},
    {"note_origin", places_note_origin, METH_O, "Note that this tensor's storage is made now."},
    {"origin", places_origin, METH_O, "The code and instruction that made a storage, while the note lasts."},
    {"log_base", (PyCFunction)(AnyFunction)weak_log_append, METH_FASTCALL,
     "log_base(list, array): append a weak reference to the tensor beneath an array."},
    {"set_layout", layout_set, METH_VARARGS,
     "Tell the triggers where tensors keep their geometry. Without arguments, forget it."},
    {"describe", layout_describe, METH_O,
     "What the triggers read from a tensor: (snapshot, itemsize, use count, is resizable, requires grad, lender)."},
    {"listen", audit_listen, METH_O, "Make exactly this tuple of listeners hear audit events."},
    {"record_crashes_to", crash_record_to, METH_VARARGS,
     "record_crashes_to(path, JSON of the fixed fields, rank or -1). Without arguments, record none."},
    {"stay_first_handler", crash_stay_first, METH_O,
     "Call this, and then put our handler of fatal signals in front of any that it has installed."},
    {"name_dtypes", crash_name_dtypes, METH_O, "Give crash records a dict of the dtypes' names, by their numbers."},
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
        && (PyModule_AddType(module, &AddressSetType) < 0 || PyModule_AddType(module, &PlanType) < 0
            || PyModule_AddType(module, &QueueType) < 0 || PyModule_AddType(module, &CopyMemoType) < 0
            || PyModule_AddType(module, &SwitchesType) < 0
            || PyModule_AddFunctions(module, bounds_functions) < 0
            || PyModule_AddFunctions(module, interloper_functions) < 0
            || contracts_add_to(module) < 0 || streams_add_to(module) < 0 || training_add_to(module) < 0
            || PyModule_AddType(module, &TriggerType) < 0 || PyModule_AddType(module, &HookType) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
