/* Runs Python before and after the original, never around it: a frame in between would move
 * torch's warnings and tracebacks. The protocol is described in _hooks/handlers.py. */
#include "hook.h"
#include "site.h"
#include "snapshot.h"

#ifdef _MSC_VER
#define THREAD_LOCAL __declspec(thread)
#else
#define THREAD_LOCAL _Thread_local
#endif

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

/* Identifies a handled call whose original is running. Compared, never dereferenced. */
typedef struct {
    const Site *site;
    uintptr_t fingerprint;
} Running;

typedef struct {
    PyObject *operation; /* set while a handler runs, and then hooks let every call through */
    Running running;
} ThreadState;

static THREAD_LOCAL ThreadState thread;
static PyObject *out_keyword;

typedef struct {
    Hook *hook;
    uint32_t pending;          /* handlers still to run once the original has ended */
    Call call;
    PyObject *args, *kwargs;   /* the call as Python sees it, packed when first needed */
    PyObject *replaced;        /* owns `call.tuple` after a handler has replaced the arguments */
    PyObject *result, *error;  /* at most one is set */
    PyObject *subject;         /* what `snapshot` describes, or NULL */
    Snapshot snapshot;
    PyObject *finish[MAX_HANDLERS]; /* valid for pending handlers of STAGE_BEFORE */
} Dispatch;

static PyObject *call_as(PyObject *operation, PyObject *callable, PyObject *const *args, Py_ssize_t count)
{
    PyObject *outer = thread.operation;
    thread.operation = operation;
    PyObject *result = PyObject_Vectorcall(callable, args, (size_t)count, NULL);
    thread.operation = outer;
    return result;
}

/* From now on the call fails with `error`, whose reference is stolen. */
static void fail_with(Dispatch *state, PyObject *error)
{
    if (state->error != NULL && state->error != error) {
        PyException_SetContext(error, Py_NewRef(state->error));
    }
    Py_XSETREF(state->error, error);
    Py_CLEAR(state->result);
}

static void fail_with_raised(Dispatch *state)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(error, traceback);
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    fail_with(state, error);
}

/* A handler's answer, or NULL if it has failed the call by raising or returning an exception. */
static PyObject *ask(Dispatch *state, PyObject *callback, PyObject *const *args, Py_ssize_t count)
{
    PyObject *answer = call_as(state->hook->operation, callback, args, count);
    if (answer == NULL) {
        fail_with_raised(state);
    } else if (PyExceptionInstance_Check(answer)) {
        fail_with(state, answer);
        return NULL;
    }
    return answer;
}

static bool pack_arguments(Dispatch *state)
{
    if (state->args == NULL) {
        state->args = call_pack_positionals(&state->call);
    }
    if (state->args != NULL && state->kwargs == NULL) {
        state->kwargs = call_pack_keywords(&state->call);
    }
    if (state->kwargs == NULL) {
        fail_with_raised(state);
    }
    return state->kwargs != NULL;
}

static int replace_arguments(Dispatch *state, PyObject *args, PyObject *kwargs)
{
    Py_ssize_t skip = state->call.self != NULL;
    if (!site_accepts(state->hook->site, &state->call, args)) {
        PyErr_Format(PyExc_TypeError, "a handler of %U returned unfit arguments", state->hook->operation);
        return -1;
    }
    PyObject *rest = PyTuple_GetSlice(args, skip, PyTuple_GET_SIZE(args));
    if (rest == NULL) {
        return -1;
    }
    state->call = call_from_tuple(skip ? PyTuple_GET_ITEM(args, 0) : NULL, rest, kwargs);
    Py_XSETREF(state->replaced, rest);
    Py_SETREF(state->args, Py_NewRef(args));
    Py_SETREF(state->kwargs, Py_NewRef(kwargs));
    return 0;
}

static void run_before(Dispatch *state, int index)
{
    if (!pack_arguments(state)) {
        return;
    }
    PyObject *answer = ask(state, state->hook->handlers[index].callback,
                           (PyObject *[]){state->args, state->kwargs}, 2);
    PyObject *args, *kwargs, *finish;
    if (answer != NULL && answer != Py_None) {
        if (!PyArg_ParseTuple(answer, "O!O!O", &PyTuple_Type, &args, &PyDict_Type, &kwargs, &finish)
            || ((args != state->args || kwargs != state->kwargs) && replace_arguments(state, args, kwargs) < 0)) {
            fail_with_raised(state);
        } else if (finish != Py_None) {
            state->finish[index] = Py_NewRef(finish);
            state->pending |= 1u << index;
        }
    }
    Py_XDECREF(answer);
}

static void take_snapshot(Dispatch *state)
{
    PyObject *subject = call_argument(&state->call, (Argument){-1, out_keyword});
    subject = subject != NULL ? subject : state->call.self;
    if (subject == NULL) {
        return;
    }
    if (snapshot_take(&state->snapshot, subject) < 0) {
        fail_with_raised(state);
    } else {
        state->subject = Py_NewRef(subject);
    }
}

static bool outcome_matches(Dispatch *state, const Handler *handler)
{
    if (handler->outcome == OUTCOME_NOT_SELF) {
        return state->result != state->call.self;
    }
    if (handler->outcome == OUTCOME_RESHAPED) {
        int differs = state->subject == NULL ? 0 : snapshot_differs(&state->snapshot, state->subject);
        if (differs < 0) {
            fail_with_raised(state);
        }
        return differs > 0;
    }
    return true;
}

static void run_after(Dispatch *state, int index)
{
    const Handler *handler = &state->hook->handlers[index];
    if (handler->stage == STAGE_BEFORE) {
        PyObject *ending[] = {state->result ? state->result : Py_None, state->error ? state->error : Py_None};
        Py_XDECREF(ask(state, state->finish[index], ending, 2));
        Py_DECREF(state->finish[index]);
        return;
    }
    PyObject *ending = handler->stage == STAGE_AFTER ? state->result : state->error;
    if (ending == NULL || !outcome_matches(state, handler) || !pack_arguments(state)) {
        return;
    }
    PyObject *geometry = NULL;
    if (handler->outcome == OUTCOME_RESHAPED && (geometry = snapshot_to_python(&state->snapshot)) == NULL) {
        fail_with_raised(state);
        return;
    }
    Py_XDECREF(ask(state, handler->callback, (PyObject *[]){state->args, state->kwargs, ending, geometry},
                   geometry == NULL ? 3 : 4));
    Py_XDECREF(geometry);
}

static Running identify(const Site *site, const Call *call)
{
    uintptr_t fingerprint = (uintptr_t)call->self;
    for (Py_ssize_t i = 0; i < call->count; i++) {
        fingerprint = fingerprint * 1000003 + (uintptr_t)call->items[i];
    }
    return (Running){site, fingerprint};
}

/* A torch function mode or a subclass repeats the user's call from inside the original. */
static bool is_repeat(const Site *site, const Call *call)
{
    return thread.running.site == site && thread.running.fingerprint == identify(site, call).fingerprint;
}

static void run_original(Dispatch *state)
{
    Running outer = thread.running;
    thread.running = identify(state->hook->site, &state->call);
    state->result = site_call_original(state->hook->site, &state->call);
    thread.running = outer;
    if (state->result == NULL) {
        fail_with_raised(state);
    }
}

static PyObject *conclude(Dispatch *state)
{
    if (state->subject != NULL) {
        snapshot_release(&state->snapshot);
        Py_DECREF(state->subject);
    }
    Py_XDECREF(state->args);
    Py_XDECREF(state->kwargs);
    Py_XDECREF(state->replaced);
    Py_DECREF(state->hook);
    if (state->error != NULL) {
        PyErr_Restore(Py_NewRef(Py_TYPE(state->error)), state->error, PyException_GetTraceback(state->error));
    }
    return state->result;
}

PyObject *dispatch(Hook *hook, uint32_t fired, const Call *call)
{
    /* While the interpreter is torn down, the handlers' own modules may be gone. */
    if (thread.operation != NULL || is_repeat(hook->site, call) || Py_IsFinalizing()) {
        return site_call_original(hook->site, call);
    }
    Dispatch state; /* its arrays are left uninitialised: zeroing them would cost more than the rest */
    state.hook = (Hook *)Py_NewRef(hook); /* another thread may switch the guards off meanwhile */
    state.pending = 0;
    state.call = *call;
    state.args = state.kwargs = state.replaced = state.result = state.error = state.subject = NULL;

    int count = (int)Py_SIZE(hook);
    bool wants_snapshot = false;
    for (int i = 0; i < count && state.error == NULL; i++) {
        if (!(fired >> i & 1)) {
            continue;
        }
        if (hook->handlers[i].stage == STAGE_BEFORE) {
            run_before(&state, i);
        } else {
            state.pending |= 1u << i;
            wants_snapshot |= hook->handlers[i].outcome == OUTCOME_RESHAPED;
        }
    }
    if (wants_snapshot && state.error == NULL) {
        take_snapshot(&state);
    }
    if (state.error == NULL) {
        run_original(&state);
    }
    for (int i = count - 1; i >= 0; i--) {
        if (state.pending >> i & 1) {
            run_after(&state, i);
        }
    }
    return conclude(&state);
}

int dispatch_init(void)
{
    out_keyword = PyUnicode_InternFromString("out");
    return out_keyword == NULL ? -1 : 0;
}

PyObject *dispatch_current_operation(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(thread.operation != NULL ? thread.operation : Py_None);
}

PyObject *dispatch_call_as(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count < 2) {
        return PyErr_Format(PyExc_TypeError, "call_as takes an operation and a callable");
    }
    return call_as(args[0], args[1], args + 2, count - 2);
}
