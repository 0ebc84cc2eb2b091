/* Runs Python before and after the original, never around it: a frame in between would move
 * torch's warnings and tracebacks. The protocol is described in _hooks/handlers.py. */
#include "layout.h"
#include "progress.h"
#include "site.h"
#include "snapshot.h"

#if PY_VERSION_HEX < 0x030D0000
#define Py_IsFinalizing _Py_IsFinalizing
#endif

/* Identifies a handled call whose original is running. Compared, never dereferenced. */
typedef struct {
    const PyObject *operation; /* interned: an overload may have two sites, of which one calls the other */
    uintptr_t fingerprint;
} Running;

/* A check that is running. Nobody else's code runs inside it, so checks end in the order of the C stack. */
typedef struct {
    PyObject *operation;
    PyObject *after_check; /* a list of what to call once it has ended, or NULL */
    PyObject **undo;      /* where its call keeps such a list, or NULL if it has no call */
} Check;

typedef struct {
    Check *check; /* while it is set, hooks let every call through */
    Running running;
} ThreadState;

static THREAD_LOCAL ThreadState thread;

typedef struct {
    const Site *site;
    Hook *hook;
    uint64_t pending;          /* handlers still to run once the original has ended */
    Call call;
    PyObject *args, *kwargs;   /* the call as Python sees it, packed when first needed */
    PyObject *replaced;        /* owns `call.tuple` after a handler has replaced the arguments */
    PyObject *result, *error;  /* at most one is set */
    PyObject *undo;            /* a list of what to call at the very end, or NULL */
    bool has_snapshot;
    Snapshot snapshot;
    PyObject *finish[MAX_HANDLERS]; /* valid for pending handlers of STAGE_BEFORE */
} Dispatch;

static int append_to(PyObject **list, PyObject *item)
{
    if (*list == NULL && (*list = PyList_New(0)) == NULL) {
        return -1;
    }
    return PyList_Append(*list, item);
}

static PyObject *run_check(Check check, PyObject *callable, PyObject *const *args, Py_ssize_t count)
{
    ThreadState *state = &thread;
    Check *outer = state->check;
    state->check = &check;
    PyObject *result = PyObject_Vectorcall(callable, args, (size_t)count, NULL);
    state->check = outer;
    for (Py_ssize_t i = 0; result != NULL && check.after_check != NULL && i < PyList_GET_SIZE(check.after_check); i++) {
        PyObject *action = PyList_GET_ITEM(check.after_check, i);
        PyObject *outcome = outer == NULL ? PyObject_CallNoArgs(action) : NULL;
        if (outer == NULL ? outcome == NULL : append_to(&outer->after_check, action) < 0) {
            Py_CLEAR(result);
        }
        Py_XDECREF(outcome);
    }
    Py_XDECREF(check.after_check);
    return result;
}

PyObject *dispatch_unseen(PyObject *operation, PyObject *callable, PyObject *const *args, Py_ssize_t count)
{
    return run_check((Check){operation, NULL, NULL}, callable, args, count);
}

bool dispatch_is_paused(void)
{
    /* While the interpreter is torn down, the handlers' own modules may be gone. */
    return thread.check != NULL || Py_IsFinalizing();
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
    PyObject *answer = run_check((Check){state->site->operation, NULL, &state->undo}, callback, args, count);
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
    if (!site_accepts(state->site, &state->call, args)) {
        PyErr_Format(PyExc_TypeError, "a handler of %U returned unfit arguments", state->site->operation);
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
    if (answer == Py_True) {
        if (handler_remember(&state->hook->handlers[index], &state->call) < 0) {
            fail_with_raised(state);
        }
    } else if (answer != NULL && answer != Py_None) {
        if (!PyArg_ParseTuple(answer, "O!O!O", &PyTuple_Type, &args, &PyDict_Type, &kwargs, &finish)
            || ((args != state->args || kwargs != state->kwargs) && replace_arguments(state, args, kwargs) < 0)) {
            fail_with_raised(state);
        } else if (finish != Py_None) {
            state->finish[index] = Py_NewRef(finish);
            state->pending |= 1ull << index;
        }
    }
    Py_XDECREF(answer);
}

static bool outcome_matches(const Dispatch *state, Outcome outcome)
{
    switch (outcome) {
    case OUTCOME_NOT_SELF:
        return call_positional_count(&state->call) == 0 || state->result != call_positional(&state->call, 0);
    case OUTCOME_ON_DEVICE: {
        const StorageImpl *storage = state->result == NULL ? NULL : storage_behind(state->result);
        return storage != NULL && !storage_is_on_host(storage);
    }
    case OUTCOME_RESHAPED:
        return state->has_snapshot && snapshot_differs(&state->snapshot);
    case OUTCOME_OVERRUNS:
        return state->has_snapshot && snapshot_overruns(&state->snapshot);
    default:
        return true;
    }
}

static void run_finish(Dispatch *state, PyObject *finish)
{
    PyObject *ending[] = {state->result ? state->result : Py_None, state->error ? state->error : Py_None};
    PyObject *answer = ask(state, finish, ending, 2);
    if (answer != NULL && state->result != NULL && PyTuple_Check(answer) && PyTuple_GET_SIZE(answer) == 1) {
        Py_SETREF(state->result, Py_NewRef(PyTuple_GET_ITEM(answer, 0)));
    }
    Py_XDECREF(answer);
    Py_DECREF(finish);
}

static void run_after(Dispatch *state, const Handler *handler)
{
    PyObject *ending = handler->stage == STAGE_FAILED ? state->error : state->result, *geometry = NULL;
    if (ending == NULL || !outcome_matches(state, handler->outcome)) {
        return;
    }
    if (handler->stage == STAGE_RESULT) {
        Py_XDECREF(ask(state, handler->callback, &ending, 1));
        return;
    }
    if (!pack_arguments(state)) {
        return;
    }
    if (needs_snapshot(handler->outcome) && (geometry = snapshot_to_python(&state->snapshot)) == NULL) {
        fail_with_raised(state);
        return;
    }
    Py_XDECREF(ask(state, handler->callback, (PyObject *[]){state->args, state->kwargs, ending, geometry},
                   geometry == NULL ? 3 : 4));
    Py_XDECREF(geometry);
}

/* An action in Python can be cut short by a signal handler, and then gets a second try. */
static void run_undo(Dispatch *state)
{
    for (Py_ssize_t i = PyList_GET_SIZE(state->undo) - 1; i >= 0; i--) {
        PyObject *outcome = NULL;
        for (int tries = 0; outcome == NULL && tries < 2; tries++) {
            outcome = dispatch_unseen(state->site->operation, PyList_GET_ITEM(state->undo, i), NULL, 0);
            if (outcome == NULL) {
                fail_with_raised(state);
            }
        }
        Py_XDECREF(outcome);
    }
    Py_DECREF(state->undo);
}

static Running identify(const Site *site, const Call *call)
{
    uintptr_t fingerprint = (uintptr_t)call->self;
    for (Py_ssize_t i = 0; i < call->count; i++) {
        fingerprint = fingerprint * 1000003 + (uintptr_t)call->items[i];
    }
    return (Running){site->operation, fingerprint};
}

static void run_original(Dispatch *state, ThreadState *ours)
{
    Running outer = ours->running;
    ours->running = identify(state->site, &state->call);
    state->result = site_call_original(state->site, &state->call);
    ours->running = outer;
    if (state->result == NULL) {
        fail_with_raised(state);
    }
}

static PyObject *conclude(Dispatch *state)
{
    if (state->undo != NULL) {
        run_undo(state);
    }
    if (state->has_snapshot) {
        snapshot_release(&state->snapshot);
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

PyObject *dispatch(const Site *site, uint64_t fired, const Call *call)
{
    ThreadState *ours = &thread;
    /* A torch function mode or a subclass repeats the user's call from inside the original. */
    bool is_repeat = ours->running.operation == site->operation
                     && ours->running.fingerprint == identify(site, call).fingerprint;
    if (is_repeat || (ours->check != NULL && !site->hook->sees_checks) || Py_IsFinalizing()) {
        return site_call_original(site, call);
    }
    Dispatch state; /* its arrays are left uninitialised: zeroing them would cost more than the rest */
    Hook *hook = state.hook = (Hook *)Py_NewRef(site->hook); /* another thread may switch the guards off meanwhile */
    state.site = site;
    state.pending = 0;
    state.call = *call;
    state.args = state.kwargs = state.replaced = state.result = state.error = state.undo = NULL;
    state.has_snapshot = false;

    bool wants_snapshot = false;
    for (; fired != 0 && state.error == NULL; fired &= fired - 1) {
        int index = lowest_bit(fired);
        if (hook->handlers[index].stage == STAGE_BEFORE) {
            run_before(&state, index);
        } else {
            state.pending |= 1ull << index;
            wants_snapshot |= needs_snapshot(hook->handlers[index].outcome);
        }
    }
    if (wants_snapshot && state.error == NULL) {
        state.has_snapshot = true;
        if (snapshot_take(&state.snapshot, &state.call, &hook->mutated) < 0) {
            fail_with_raised(&state);
        }
    }
    if (state.error == NULL) {
        run_original(&state, ours);
    }
    while (state.pending != 0) {
        int index = highest_bit(state.pending);
        state.pending ^= 1ull << index;
        if (hook->handlers[index].stage == STAGE_BEFORE) {
            run_finish(&state, state.finish[index]);
        } else {
            run_after(&state, &hook->handlers[index]);
        }
    }
    return conclude(&state);
}

PyObject *dispatch_operation_checked(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return Py_NewRef(thread.check != NULL ? thread.check->operation : Py_None);
}

PyObject *dispatch_call_as(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count < 2) {
        return PyErr_Format(PyExc_TypeError, "call_as takes an operation and a callable");
    }
    return dispatch_unseen(args[0], args[1], args + 2, count - 2);
}

PyObject *dispatch_after_check(PyObject *Py_UNUSED(module), PyObject *action)
{
    if (thread.check == NULL) {
        return PyObject_CallNoArgs(action);
    }
    return append_to(&thread.check->after_check, action) < 0 ? NULL : Py_NewRef(Py_None);
}

PyObject *dispatch_on_call_exit(PyObject *Py_UNUSED(module), PyObject *action)
{
    if (thread.check == NULL || thread.check->undo == NULL) {
        Py_RETURN_FALSE;
    }
    return append_to(thread.check->undo, action) < 0 ? NULL : Py_NewRef(Py_True);
}
