#include "progress.h"

Progress *volatile progress_of_all_threads;
THREAD_LOCAL Progress *progress_here;

Progress *progress_enrol(void)
{
    static Progress unlisted; /* for want of memory */
    unsigned long thread = PyThread_get_thread_ident();
    Progress *progress = progress_of_all_threads;
    while (progress != NULL && progress->thread != thread) { /* a new thread often has the id of one that has ended */
        progress = progress->next;
    }
    if (progress == NULL) {
        if ((progress = PyMem_RawMalloc(sizeof *progress)) == NULL) {
            return &unlisted;
        }
        *progress = (Progress){{NULL, NULL}, thread, progress_of_all_threads, NULL, 0};
        progress_of_all_threads = progress;
    }
    progress->current = (CallInProgress){NULL, NULL};
    progress->handled = NULL;
    return progress_here = progress;
}

PyObject *progress_describe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *found = PyList_New(0);
    for (const Progress *each = progress_of_all_threads; found != NULL && each != NULL; each = each->next) {
        const Site *site = each->handled != NULL ? each->handled : each->current.site;
        if (site != NULL && each->thread != PyThread_get_thread_ident()) {
            PyObject *entry = Py_BuildValue("kOn", each->thread, site->operation, (Py_ssize_t)each->ended);
            if (entry == NULL || PyList_Append(found, entry) < 0) {
                Py_CLEAR(found);
            }
            Py_XDECREF(entry);
        }
    }
    return found;
}
