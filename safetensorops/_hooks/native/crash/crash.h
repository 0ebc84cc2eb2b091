/* Crash records: what a process was doing when a signal came. docs/report-format.md has the fields.
 *
 * All but the functions for Python run in a signal handler, perhaps over a damaged heap. So they allocate nothing,
 * take no lock, keep their buffers off the (small) signal stack, and read memory only inside `crash_attempt`. */
#ifndef SAFETENSOROPS_CRASH_H
#define SAFETENSOROPS_CRASH_H

#include <Python.h>
#include <stdbool.h>

PyObject *crash_record_to(PyObject *module, PyObject *args);
PyObject *crash_stay_first(PyObject *module, PyObject *callable);
PyObject *crash_name_dtypes(PyObject *module, PyObject *names);

#ifndef _WIN32
#include <signal.h>

typedef struct {
    int number;
    const char *name;
    siginfo_t *info;
    void *context;
} Fault;

/* crash_record.c: the records, each of which is written whole before another thread begins one. */
bool record_to(const char *path, const char *origin, long long rank);
void record_crash(const Fault *fault);
void record_survival(void);
void record_termination(const Fault *fault);
void record_exit(int status, void *unused);
void record_wait(void);
void record_send_again(int number, siginfo_t *info);
void record_on_trouble(int number, siginfo_t *info, void *context); /* the handler of faults while one is written */

/* Run a step of a record. If it faults or hangs, take back what it has written and return false. */
bool crash_attempt(void (*step)(const void *), const void *argument);

/* crash_text.c: the one line of JSON that is being written. */
size_t text_length(void);
void text_cut(size_t length);
bool text_is_full(void);
void text_add(const char *json);
void text_add_item(const char *json); /* after a comma, unless it comes first */
void text_add_integer(int64_t number, int least_digits);
void text_add_bytes(const char *utf8); /* these two escape, and leave the quotes to the caller */
void text_add_str(PyObject *text);
void text_add_field(const char *name, const char *utf8);
void text_add_times(void);
void text_append_to(const char *path, int flags);

/* crash_python.c, crash_call.c and crash_native.c each add their fields. */
void crash_add_python(const void *unused);
void crash_add_threads(const void *unused);
void crash_add_call(const void *progress);
void crash_add_library(const void *fault);
void crash_add_hint(const void *fault);
void crash_load_unwinder(void);
#endif

#endif
