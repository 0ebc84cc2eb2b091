/* The least and the greatest of some integers on the host. */
#ifndef SAFETENSOROPS_EXTREMES_H
#define SAFETENSOROPS_EXTREMES_H

#include "../core/layout.h"

/* The runners-up are what remains if one value is ignored; they are the other extreme if nothing lies between.
 * Values beyond 32 bits count as the nearest that fits. */
typedef struct {
    int32_t least, next_least, next_greatest, greatest;
} Extremes;

#define NO_EXTREMES ((Extremes){INT32_MAX, INT32_MAX, INT32_MIN, INT32_MIN})

static inline bool extremes_are_known(Extremes extremes)
{
    return extremes.least <= extremes.greatest;
}

void extremes_include(Extremes *extremes, int64_t value);
void extremes_merge(Extremes *extremes, Extremes other);

/* Whether a tensor holds integers, and so few that it may be scanned. */
bool is_worth_scanning(const TensorImpl *tensor);

/* Of a host tensor, an array, a range, an integer or nested lists of integers. Unknown for anything else, and for
 * memory that cannot be read. Never raises, and runs no Python code. */
Extremes extremes_on_host(PyObject *values);

#endif
