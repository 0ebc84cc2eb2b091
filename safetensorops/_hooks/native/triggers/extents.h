/* The stretches of memory between the first and the last byte of each operand, and which of them meet. */
#ifndef SAFETENSOROPS_EXTENTS_H
#define SAFETENSOROPS_EXTENTS_H

#include "../core/call.h"
#include "../core/layout.h"

enum { INLINE_EXTENTS = 16 };

typedef struct {
    uint64_t start, stop;
    uint32_t number; /* in the order of gathering */
    uint16_t device, group;
    const TensorImpl *tensor;
} Extent;

typedef struct {
    size_t count, capacity;
    uint16_t group; /* of those that are added next */
    bool is_incomplete; /* for want of memory */
    Extent *items;
    Extent inline_items[INLINE_EXTENTS];
} Extents;

static inline void extents_init(Extents *extents)
{
    extents->count = extents->group = 0;
    extents->is_incomplete = false;
    extents->capacity = INLINE_EXTENTS;
    extents->items = extents->inline_items;
}

static inline void extents_release(Extents *extents)
{
    if (extents->items != extents->inline_items) {
        PyMem_Free(extents->items);
    }
}

/* A tensor without a storage or memory adds nothing. One without elements meets only itself, as it may grow. */
void extents_add(Extents *extents, const TensorImpl *tensor);

/* Whether a tensor of group 0 may share bytes with one of group 1, or with another of group 0.
 * `unless_same` excuses one of group 1 that is the very same view. */
bool extents_may_share(Extents *extents, bool unless_same);

/* A hash of which extents meet, and at what distance. 0 if none do. */
uint64_t extents_hash(Extents *extents);

static inline uint64_t mix(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9E3779B97F4A7C15ull;
    return hash ^ hash >> 29;
}

#endif
