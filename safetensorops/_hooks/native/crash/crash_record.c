/* Writing a record from a signal handler: one thread at a time, and safe from faults and hangs of its own. */
#include "crash.h"

#ifndef _WIN32

#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdatomic.h>
#include <sys/resource.h>
#ifdef __linux__
#include <sys/syscall.h>
#endif

enum { TROUBLE_COUNT = 2, MOST_TERMINATIONS = 8, PATIENCE_SECONDS = 5 };
enum { MOST_WAITS = 3000, WAIT_NANOSECONDS = 10 * 1000 * 1000 };

/* The handler opens the file by its name, since a descriptor may have been closed and its number reused. */
static struct {
    _Atomic pid_t pid; /* 0 while there is none. A fork that Python did not see must not write as its parent. */
    char path[4096];
    char origin[1024]; /* fields of every record */
    long long rank;
} report;

static atomic_bool is_writing;
static atomic_bool has_crashed; /* a signal that follows a crash is only its consequence */
static atomic_int terminations;
static pthread_t writer;
static sigjmp_buf *volatile escape;

bool record_to(const char *path, const char *origin, long long rank)
{
    if (atomic_exchange(&report.pid, 0) != getpid()) {
        is_writing = has_crashed = false;
        terminations = 0;
    }
    if (path == NULL || strlen(path) >= sizeof report.path || strlen(origin) >= sizeof report.origin) {
        return false;
    }
    strcpy(report.path, path);
    strcpy(report.origin, origin);
    report.rank = rank;
    report.pid = getpid();
    return true;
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

/* The signal is blocked, so it arrives when the handler has returned: at the faulting instruction, as it first did. */
void record_send_again(int number, siginfo_t *info)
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
void record_wait(void)
{
    for (int waits = 0; is_writing && report.pid == getpid() && waits < MOST_WAITS; waits++) {
        nanosleep(&(struct timespec){.tv_nsec = WAIT_NANOSECONDS}, NULL);
    }
}

void record_on_trouble(int number, siginfo_t *info, void *Py_UNUSED(context))
{
    if (!pthread_equal(pthread_self(), writer)) {
        record_wait();
        record_send_again(number, info);
    } else if (escape != NULL) {
        siglongjmp(*escape, true);
    }
}

/* A step may wait for a lock that this very thread holds, or follow a list that has become a loop. The watchdog makes
 * that look like a fault. It has a timer of its own, since the program may go on, and alarm() would take the program's. */
static int start_watchdog(void)
{
    int timer = -1;
#if defined(__linux__) && defined(__GLIBC__)
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SIGSEGV};
    event._sigev_un._tid = (pid_t)syscall(SYS_gettid);
    if (syscall(SYS_timer_create, CLOCK_MONOTONIC, &event, &timer) != 0) {
        return -1;
    }
    const struct timespec patience = {.tv_sec = PATIENCE_SECONDS};
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){patience, patience}, NULL);
#endif
    return timer;
}

static void stop_watchdog(int timer)
{
#ifdef SYS_timer_delete
    if (timer >= 0) {
        syscall(SYS_timer_delete, timer);
    }
#endif
    (void)timer;
}

static void run_protected(void (*write)(const void *), const void *argument)
{
    static const int troubles[TROUBLE_COUNT] = {SIGSEGV, SIGBUS};
    static struct sigaction earlier[TROUBLE_COUNT];
    struct sigaction action = {.sa_sigaction = record_on_trouble, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigset_t allowed;
    sigemptyset(&action.sa_mask);
    sigemptyset(&allowed);
    writer = pthread_self();
    for (int i = 0; i < TROUBLE_COUNT; i++) {
        sigaction(troubles[i], &action, &earlier[i]);
        sigaddset(&allowed, troubles[i]);
    }
    struct rlimit files; /* running out of descriptors is one way to come to grief */
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    pthread_sigmask(SIG_UNBLOCK, &allowed, NULL);
    const int watchdog = start_watchdog();
    crash_attempt(write, argument);
    stop_watchdog(watchdog);
    setrlimit(RLIMIT_NOFILE, &files);
    for (int i = 0; i < TROUBLE_COUNT; i++) {
        sigaction(troubles[i], &earlier[i], NULL);
    }
}

static bool take_turn(void)
{
    for (int waits = 0; waits < MOST_WAITS; waits++) {
        if (!atomic_exchange(&is_writing, true)) {
            return true;
        }
        nanosleep(&(struct timespec){.tv_nsec = WAIT_NANOSECONDS}, NULL);
    }
    return false;
}

/* With `once`, nothing is written if that flag was already set when this thread's turn came. */
static void record(void (*write)(const void *), const void *argument, atomic_bool *once)
{
    if (report.pid != getpid()) {
        return;
    }
    sigset_t all, blocked;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &blocked);
    if (take_turn()) {
        if (once == NULL || !atomic_exchange(once, true)) {
            run_protected(write, argument);
        }
        is_writing = false;
    }
    pthread_sigmask(SIG_SETMASK, &blocked, NULL);
}

/* The records */

/* A worker may have been given its rank since it told us of it. */
static long long present_rank(void)
{
    const char *digits = getenv("RANK");
    size_t count = digits == NULL ? 0 : strspn(digits, "0123456789");
    long long rank = report.rank;
    if (count > 0 && count < 10 && digits[count] == '\0') {
        for (rank = 0; *digits != '\0'; digits++) {
            rank = rank * 10 + (*digits - '0');
        }
    }
    return rank;
}

static void add_rank(const void *Py_UNUSED(unused))
{
    const long long rank = present_rank();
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
    begin_record("crash");
    text_add_field("signal", ((const Fault *)fault)->name);
    crash_attempt(crash_add_python, NULL);
    crash_attempt(crash_add_hint, fault);
    crash_attempt(crash_add_library, fault);
    text_append_to(report.path, O_CREAT);
}

void record_crash(const Fault *fault)
{
    record(write_crash, fault, &has_crashed);
}

static void write_survival(const void *Py_UNUSED(unused))
{
    if (atomic_exchange(&has_crashed, false)) {
        begin_record("survival");
        text_append_to(report.path, 0);
    }
}

void record_survival(void)
{
    record(write_survival, NULL, NULL);
}

static void write_termination(const void *fault)
{
    /* Pools end their workers by this signal, and workers come by the thousand. Those without a file get none. */
    if ((access(report.path, F_OK) == 0 || present_rank() != report.rank) && terminations < MOST_TERMINATIONS) {
        terminations++;
        begin_record("termination");
        text_add_field("signal", ((const Fault *)fault)->name);
        crash_attempt(crash_add_threads, NULL);
        text_append_to(report.path, O_CREAT);
    }
}

void record_termination(const Fault *fault)
{
    record(write_termination, fault, NULL);
}

static void write_end(const void *status)
{
    begin_record("end");
    text_add_item("\"status\": ");
    text_add_integer(*(const int *)status, 1);
    text_append_to(report.path, 0);
}

/* Python has written an end record by now, but cannot know the status. */
void record_exit(int status, void *Py_UNUSED(argument))
{
    if ((status &= 0xFF) != 0) {
        record(write_end, &status, NULL);
    }
}

#endif
