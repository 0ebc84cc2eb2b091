/* The handler of fatal signals and of SIGTERM. It writes a record, and lets the signal do what it would have done. */
#include "crash.h"

#ifdef _WIN32

PyObject *crash_record_to(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Py_RETURN_NONE;
}

PyObject *crash_stay_first(PyObject *Py_UNUSED(module), PyObject *callable)
{
    return PyObject_CallNoArgs(callable);
}

#else

#include <pthread.h>
#include <stdatomic.h>

typedef struct {
    const int number;
    const char *const name;
    struct sigaction earlier;
    atomic_bool has_come;
} Signal;

enum { SIGNAL_COUNT = 6 };

static Signal signals[SIGNAL_COUNT] = {
    {.number = SIGSEGV, .name = "SIGSEGV"}, {.number = SIGBUS, .name = "SIGBUS"},
    {.number = SIGFPE, .name = "SIGFPE"},   {.number = SIGILL, .name = "SIGILL"},
    {.number = SIGABRT, .name = "SIGABRT"}, {.number = SIGTERM, .name = "SIGTERM"},
};

/* A recorded signal whose earlier handler has not returned. It may have left by siglongjmp. */
static struct {
    _Atomic int number;
    pthread_t thread;
} unanswered;

static void on_signal(int number, siginfo_t *info, void *context);

static Signal *signal_numbered(int number)
{
    Signal *found = signals;
    while (found < signals + SIGNAL_COUNT - 1 && found->number != number) {
        found++;
    }
    return found;
}

static bool is_function(const struct sigaction *action)
{
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static bool has_been_replaced(int number, const struct sigaction *before)
{
    struct sigaction now;
    sigaction(number, NULL, &now);
    return now.sa_sigaction != before->sa_sigaction && now.sa_sigaction != on_signal
           && now.sa_sigaction != record_on_trouble;
}

/* A library that shuts down gracefully may call the handler that it has found. It would not have called SIG_DFL. */
static bool is_called_by_later_handler(int number)
{
    struct sigaction now;
    sigaction(number, NULL, &now);
    return now.sa_sigaction != on_signal;
}

static void call_handler(const struct sigaction *action, const Fault *fault)
{
    if (action->sa_flags & SA_SIGINFO) {
        action->sa_sigaction(fault->number, fault->info, fault->context);
    } else {
        action->sa_handler(fault->number);
    }
}

/* The kernel blocks a signal while its handler runs, so a thread in which it is not blocked has left the handler. */
static void notice_jump_out_of_handler(const ucontext_t *context)
{
    const int number = unanswered.number;
    if (number != 0 && context != NULL && pthread_equal(pthread_self(), unanswered.thread)
        && !sigismember(&context->uc_sigmask, number)) {
        unanswered.number = 0;
        record_survival();
    }
}

/* A JVM faults on purpose, thousands of times. So after the first, a fault is recorded only if the handler gives up. */
static void pass_fault_to_handler(Signal *caught, const struct sigaction *handler, const Fault *fault)
{
    struct sigaction before;
    const bool is_first = !atomic_exchange(&caught->has_come, true);
    if (is_first) {
        record_crash(fault);
        unanswered.thread = pthread_self();
        unanswered.number = handler->sa_flags & SA_NODEFER ? 0 : fault->number;
    }
    record_wait();
    sigaction(fault->number, NULL, &before);
    call_handler(handler, fault);
    if (has_been_replaced(fault->number, &before)) {
        record_crash(fault);
    } else if (is_first) {
        unanswered.number = 0;
        record_survival();
    }
}

static void on_signal(int number, siginfo_t *info, void *context)
{
    const int saved_errno = errno;
    Signal *caught = signal_numbered(number);
    const struct sigaction earlier = caught->earlier;
    const Fault fault = {number, caught->name, info, context};
    notice_jump_out_of_handler(context);
    /* abort() ends the process when its handler returns, and so does a fault whose handler is good for one signal. */
    if (is_function(&earlier) && number != SIGTERM && number != SIGABRT && !(earlier.sa_flags & SA_RESETHAND)) {
        pass_fault_to_handler(caught, &earlier, &fault);
    } else {
        number == SIGTERM ? record_termination(&fault) : record_crash(&fault);
        if (is_function(&earlier)) {
            call_handler(&earlier, &fault);
        } else if (number != SIGTERM || !is_called_by_later_handler(number)) {
            sigaction(number, &earlier, NULL);
            record_send_again(number, info);
        }
    }
    errno = saved_errno;
}

/* Ours takes the mask and flags of the handler that it stands in for, which then runs as the kernel would have run it. */
static void stand_in_front(Signal *each)
{
    struct sigaction action;
    sigaction(each->number, NULL, &action);
    if (action.sa_handler == SIG_IGN) { /* unlike a handler, that interrupts no system call and outlasts an exec */
        return;
    }
    each->earlier = action;
    each->has_come = false;
    if (!is_function(&action)) {
        action.sa_flags = SA_ONSTACK | SA_RESTART;
        sigemptyset(&action.sa_mask);
    }
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = on_signal;
    sigaction(each->number, &action, NULL);
}

/* A handler for the overflow of a stack needs another. Only this thread gets one, as with faulthandler. */
static void lend_stack(void)
{
    static char spare[256 * 1024];
    stack_t present;
    if (sigaltstack(NULL, &present) == 0 && (present.ss_flags & SS_DISABLE)) {
        sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
    }
}

/* Only once: a handler that has come since may pass signals on to ours, which must not pass them back. */
static void install(void)
{
    static bool is_installed;
    if (is_installed) {
        return;
    }
    is_installed = true;
    crash_load_unwinder();
    lend_stack();
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        stand_in_front(&signals[i]);
    }
#ifdef __GLIBC__
    on_exit(record_exit, NULL);
#endif
}

PyObject *crash_record_to(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL, *origin = "";
    long long rank = -1;
    if (!PyArg_ParseTuple(args, "|ysL", &path, &origin, &rank)) {
        return NULL;
    }
    if (record_to(path, origin, rank)) {
        install();
    }
    Py_RETURN_NONE;
}

PyObject *crash_stay_first(PyObject *Py_UNUSED(module), PyObject *callable)
{
    struct sigaction before[SIGNAL_COUNT];
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        sigaction(signals[i].number, NULL, &before[i]);
    }
    PyObject *result = PyObject_CallNoArgs(callable);
    for (int i = 0; i < SIGNAL_COUNT; i++) {
        if (has_been_replaced(signals[i].number, &before[i])) {
            stand_in_front(&signals[i]);
        }
    }
    return result;
}

#endif
