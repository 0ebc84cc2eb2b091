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
        *progress = (Progress){{NULL, NULL}, thread, progress_of_all_threads};
        progress_of_all_threads = progress;
    }
    progress->current = (CallInProgress){NULL, NULL};
    return progress_here = progress;
}
