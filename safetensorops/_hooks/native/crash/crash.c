/* The handler of fatal signals. It writes one record, steps aside, and lets the signal take its course. */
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

#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <sys/resource.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

enum { FATAL_COUNT = 5, TROUBLE_COUNT = 3, MOST_WAITS = 3000, WAIT_NANOSECONDS = 10 * 1000 * 1000 };

static struct {
    const int number;
    const char *const name;
    struct sigaction earlier;
} fatal[FATAL_COUNT] = {
    {SIGSEGV, "SIGSEGV"}, {SIGBUS, "SIGBUS"}, {SIGFPE, "SIGFPE"}, {SIGILL, "SIGILL"}, {SIGABRT, "SIGABRT"},
};

/* The handler opens the file by its name, since a descriptor may have been closed and its number reused. */
static struct {
    _Atomic pid_t pid; /* 0 while there is none. A fork that Python did not see must not write as its parent. */
    char path[4096];
    char origin[1024]; /* fields of every record */
    long long rank;
} report;

enum { IDLE, WRITING, WRITTEN };
static atomic_int state;
static pthread_t writer;
static sigjmp_buf *volatile escape;

/* False while another thread writes, and for good after a crash: what follows one is only its consequence. */
static bool take_turn(void)
{
    return atomic_compare_exchange_strong(&state, &(int){IDLE}, WRITING);
}

static int index_of(int number)
{
    int index = 0;
    while (index < FATAL_COUNT - 1 && fatal[index].number != number) {
        index++;
    }
    return index;
}

bool crash_attempt(void (*step)(const void *), const void *argument)
{
    sigjmp_buf here, *const outer = escape;
    const size_t length = text_length();
    volatile bool is_done = false;
    if (sigsetjmp(here, true) == 0) {
        escape = &here;
        step(argument);
        is_done = !text_is_full();
    }
    escape = outer;
    if (!is_done) {
        text_cut(length);
    }
    return is_done;
}

/* A worker may have been given its rank since it told us of it. */
static void add_rank(const void *Py_UNUSED(unused))
{
    const char *digits = getenv("RANK");
    size_t count = digits == NULL ? 0 : strspn(digits, "0123456789");
    long long rank = report.rank;
    if (count > 0 && count < 10 && digits[count] == '\0') {
        for (rank = 0; *digits != '\0'; digits++) {
            rank = rank * 10 + (*digits - '0');
        }
    }
    text_add_item("\"rank\": ");
    rank < 0 ? text_add("null") : text_add_integer(rank, 1);
}

static void begin_record(const char *kind)
{
    text_cut(0);
    text_add("{");
    text_add(report.origin);
    text_add_field("kind", kind);
    text_add_times();
    crash_attempt(add_rank, NULL);
}

static void write_crash(const void *fault)
{
    struct rlimit files; /* running out of descriptors is one way to come to grief */
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    begin_record("crash");
    text_add_field("signal", fatal[index_of(((const Fault *)fault)->number)].name);
    crash_attempt(crash_add_python, NULL);
    crash_attempt(crash_add_hint, fault);
    crash_attempt(crash_add_library, fault);
    text_append_to(report.path, O_CREAT);
    setrlimit(RLIMIT_NOFILE, &files);
}

/* The signal is blocked, so it arrives when the handler has returned: at the faulting instruction, as it first did. */
static void send_again(int number, siginfo_t *info)
{
#ifdef SYS_rt_tgsigqueueinfo
    if (info != NULL && syscall(SYS_rt_tgsigqueueinfo, getpid(), syscall(SYS_gettid), number, info) == 0) {
        return;
    }
#endif
    (void)info;
    raise(number);
}

/* The threads of a parallel loop tend to crash together, and the second must not end the process too soon. */
static void wait_for_writer(void)
{
    for (int waits = 0; state == WRITING && waits < MOST_WAITS; waits++) {
        nanosleep(&(struct timespec){.tv_nsec = WAIT_NANOSECONDS}, NULL);
    }
}

static void on_trouble(int number, siginfo_t *info, void *Py_UNUSED(context))
{
    if (pthread_equal(pthread_self(), writer)) {
        if (escape != NULL) {
            siglongjmp(*escape, true);
        }
    } else if (number == SIGALRM) {
        pthread_kill(writer, SIGALRM);
    } else {
        wait_for_writer();
        send_again(number, info);
    }
}

static void handle_with(void (*handler)(int, siginfo_t *, void *), int number, struct sigaction *earlier)
{
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigemptyset(&action.sa_mask);
    sigaction(number, &action, earlier);
}

static void record(const Fault *fault)
{
    static const int troubles[TROUBLE_COUNT] = {SIGSEGV, SIGBUS, SIGALRM};
    static struct sigaction earlier[TROUBLE_COUNT];
    sigset_t allowed, blocked;
    sigfillset(&allowed);
    writer = pthread_self();
    unsigned pending_alarm = alarm(0);
    for (int i = 0; i < TROUBLE_COUNT; i++) {
        handle_with(on_trouble, troubles[i], &earlier[i]);
        sigdelset(&allowed, troubles[i]);
    }
    pthread_sigmask(SIG_SETMASK, &allowed, &blocked);
    crash_attempt(write_crash, fault);
    alarm(pending_alarm);
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
    for (int i = 0; i < TROUBLE_COUNT; i++) {
        sigaction(troubles[i], &earlier[i], NULL);
    }
}

static void on_fatal(int number, siginfo_t *info, void *context)
{
    const int saved_errno = errno;
    if (report.pid == getpid()) {
        if (take_turn()) {
            record(&(Fault){number, info, context});
            state = WRITTEN;
        }
        wait_for_writer();
    }
    sigaction(number, &fatal[index_of(number)].earlier, NULL);
    send_again(number, info);
    errno = saved_errno;
}

#ifdef __GLIBC__
/* Python has written an end record by now, but cannot know the status. */
static void on_exit_with(int status, void *Py_UNUSED(argument))
{
    if ((status & 0xFF) != 0 && report.pid == getpid() && take_turn()) {
        begin_record("end");
        text_add_item("\"status\": ");
        text_add_integer(status & 0xFF, 1);
        text_append_to(report.path, 0);
        state = IDLE;
    }
}
#endif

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
    for (int i = 0; i < FATAL_COUNT; i++) {
        handle_with(on_fatal, fatal[i].number, &fatal[i].earlier);
    }
#ifdef __GLIBC__
    on_exit(on_exit_with, NULL);
#endif
}

PyObject *crash_record_to(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path = NULL, *origin = "";
    long long rank = -1;
    if (!PyArg_ParseTuple(args, "|ysL", &path, &origin, &rank)) {
        return NULL;
    }
    report.pid = 0;
    if (path != NULL && strlen(path) < sizeof report.path && strlen(origin) < sizeof report.origin) {
        strcpy(report.path, path);
        strcpy(report.origin, origin);
        report.rank = rank;
        state = IDLE;
        report.pid = getpid();
        install();
    }
    Py_RETURN_NONE;
}

PyObject *crash_stay_first(PyObject *Py_UNUSED(module), PyObject *callable)
{
    struct sigaction before[FATAL_COUNT], after;
    for (int i = 0; i < FATAL_COUNT; i++) {
        sigaction(fatal[i].number, NULL, &before[i]);
    }
    PyObject *result = PyObject_CallNoArgs(callable);
    for (int i = 0; i < FATAL_COUNT; i++) {
        sigaction(fatal[i].number, NULL, &after);
        if (after.sa_sigaction != before[i].sa_sigaction) {
            handle_with(on_fatal, fatal[i].number, &fatal[i].earlier);
        }
    }
    return result;
}

#endif
