/* The Python side of a record: the threads' stacks, and which thread answers for a crash.
 * The public ways to walk a stack allocate, so this file, alone of all, reads the interpreter's own frames. */
#include <patchlevel.h>
#define READS_INTERNAL_FRAMES (PY_VERSION_HEX >= 0x030B0000 && PY_VERSION_HEX < 0x030F0000)
#if READS_INTERNAL_FRAMES && !defined(_WIN32)
#define Py_BUILD_CORE_MODULE
#endif

#include "crash.h"

#ifndef _WIN32

#include "../core/progress.h"

enum { MOST_FRAMES = 64, MOST_THREADS = 256, MOST_STEPS = 100000 }; /* a damaged list may be a loop */

static struct {
    PyCodeObject *code;
    int line;
} frames[MOST_FRAMES]; /* the innermost first */
static int frame_count;

static void note_frame(PyCodeObject *code, int instruction)
{
    frames[frame_count].code = code;
    frames[frame_count].line = PyCode_Addr2Line(code, instruction * 2);
    frame_count++;
}

#if READS_INTERNAL_FRAMES

#if PY_VERSION_HEX >= 0x030E0000
#pragma GCC diagnostic ignored "-Wunused-parameter"
#include <internal/pycore_interpframe.h>
#else
#include <internal/pycore_frame.h>
#endif

static void note_frames(const void *state)
{
#if PY_VERSION_HEX >= 0x030D0000
    _PyInterpreterFrame *frame = ((const PyThreadState *)state)->current_frame;
#else
    _PyInterpreterFrame *frame = ((const PyThreadState *)state)->cframe->current_frame;
#endif
    for (int steps = 0; frame != NULL && frame_count < MOST_FRAMES && steps < MOST_STEPS; steps++) {
        if (frame->owner <= FRAME_OWNED_BY_FRAME_OBJECT) { /* the others only mark a call from C */
#if PY_VERSION_HEX >= 0x030D0000
            note_frame(_PyFrame_GetCode(frame), _PyInterpreterFrame_LASTI(frame));
#else
            note_frame(frame->f_code, _PyInterpreterFrame_LASTI(frame));
#endif
        }
        frame = frame->previous;
    }
}

#elif PY_VERSION_HEX < 0x030B0000

#include <frameobject.h>

static void note_frames(const void *state)
{
    PyFrameObject *frame = ((const PyThreadState *)state)->frame;
    for (; frame != NULL && frame_count < MOST_FRAMES; frame = frame->f_back) {
        note_frame(frame->f_code, frame->f_lasti);
    }
}

#else /* a later Python gets no stack, rather than no core */

static void note_frames(const void *Py_UNUSED(state))
{
    (void)note_frame;
}

#endif

static void add_frame(const void *index)
{
    const PyCodeObject *code = frames[*(const int *)index].code;
    text_add_item("{\"file\": \"");
    text_add_str(code->co_filename);
    text_add("\", \"line\": ");
    text_add_integer(frames[*(const int *)index].line, 1);
    text_add(", \"function\": \"");
    text_add_str(code->co_name);
    text_add("\"}");
}

static const Progress *call_in_thread(unsigned long thread)
{
    const Progress *progress = progress_of_all_threads;
    for (int steps = 0; progress != NULL && steps < MOST_STEPS; steps++, progress = progress->next) {
        if (progress->thread == thread && progress->current.site != NULL) {
            return progress;
        }
    }
    return NULL;
}

static const PyThreadState *culprit;

/* The oldest thread that is inside torch, or else the main one, which is last in the list. */
static void choose_culprit(const void *Py_UNUSED(unused))
{
    PyInterpreterState *interpreter = PyInterpreterState_Main();
    PyThreadState *state = interpreter == NULL ? NULL : PyInterpreterState_ThreadHead(interpreter);
    bool is_inside_torch = false;
    for (int steps = 0; state != NULL && steps < MOST_STEPS; steps++, state = state->next) {
        bool has_call = call_in_thread(state->thread_id) != NULL;
        if (has_call || !is_inside_torch) {
            culprit = state;
            is_inside_torch = has_call;
        }
    }
}

static void add_call_of(const void *state)
{
    const Progress *progress = call_in_thread(((const PyThreadState *)state)->thread_id);
    if (progress != NULL) {
        crash_add_call(progress);
    }
}

static void add_call_and_noted_frames(const PyThreadState *state)
{
    crash_attempt(add_call_of, state);
    text_add_item("\"stack\": [");
    for (int index = frame_count - 1; index >= 0; index--) {
        crash_attempt(add_frame, &index);
    }
    text_add("]");
}

void crash_add_python(const void *Py_UNUSED(unused))
{
    frame_count = 0;
    if ((culprit = PyGILState_GetThisThreadState()) != NULL) {
        crash_attempt(note_frames, culprit);
    }
    if (frame_count == 0) {
        const PyThreadState *own = culprit;
        crash_attempt(choose_culprit, NULL);
        if (culprit == NULL) {
            return;
        }
        text_add(culprit == own ? "" : ", \"native_thread\": true");
        crash_attempt(note_frames, culprit);
    }
    add_call_and_noted_frames(culprit);
}

static void add_thread(const void *state)
{
    frame_count = 0;
    crash_attempt(note_frames, state);
    text_add_item("{");
    add_call_and_noted_frames(state);
    text_add("}");
}

static const PyThreadState *threads[MOST_THREADS]; /* a ring, which ends up with the oldest */
static int thread_count;

/* The other threads go on running, so the list can change under us. */
static void note_threads(const void *Py_UNUSED(unused))
{
    PyInterpreterState *interpreter = PyInterpreterState_Main();
    const PyThreadState *state = interpreter == NULL ? NULL : PyInterpreterState_ThreadHead(interpreter);
    for (; state != NULL && thread_count < MOST_STEPS; state = state->next) {
        threads[thread_count++ % MOST_THREADS] = state;
    }
}

void crash_add_threads(const void *Py_UNUSED(unused))
{
    thread_count = 0;
    crash_attempt(note_threads, NULL);
    text_add_item("\"threads\": [");
    for (int index = thread_count - 1; index >= Py_MAX(0, thread_count - MOST_THREADS); index--) {
        crash_attempt(add_thread, threads[index % MOST_THREADS]);
    }
    text_add("]");
}

#endif
