#include "extents.h"

#include "views.h"

enum { NO_DEVICE = UINT16_MAX };

static bool make_room(Extents *extents)
{
    Extent *larger = PyMem_New(Extent, 4 * extents->capacity);
    if (larger == NULL) {
        extents->is_incomplete = true;
        return false;
    }
    memcpy(larger, extents->items, extents->count * sizeof(Extent));
    extents_release(extents);
    extents->items = larger;
    extents->capacity *= 4;
    return true;
}

void extents_add(Extents *extents, const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL || (extents->count == extents->capacity && !make_room(extents))) {
        return;
    }
    View view = view_of(tensor);
    uint64_t last = 0;
    bool is_empty = false;
    for (int64_t dim = 0; dim < view.shape.ndim; dim++) {
        is_empty |= view.shape.sizes[dim] == 0;
        last += (uint64_t)(view.shape.sizes[dim] - 1) * (uint64_t)view.shape.strides[dim];
    }
    if (is_empty || storage_data(storage) != NULL) {
        uint64_t start = is_empty ? (uintptr_t)tensor : view.start, bytes = is_empty ? 1 : (last + 1) * view.itemsize;
        uint16_t device = is_empty ? NO_DEVICE : FIELD(uint16_t, storage, layout.device_type);
        extents->items[extents->count] =
            (Extent){start, start + bytes, (uint32_t)extents->count, device, extents->group, tensor};
        extents->count++;
    }
}

static inline bool precedes(const Extent *a, const Extent *b)
{
    return a->device != b->device ? a->device < b->device : a->start < b->start;
}

/* Shell's sort, which beats qsort's calls of a comparison on lists of parameters and needs no memory. */
static void sort(Extents *extents)
{
    size_t gap = 1;
    while (gap < extents->count / 4) {
        gap = gap * 9 / 4 + 2;
    }
    for (; gap > 0; gap = gap == 1 ? 0 : Py_MAX(gap * 4 / 9, 1)) {
        for (size_t i = gap; i < extents->count; i++) {
            Extent moving = extents->items[i];
            size_t place = i;
            for (; place >= gap && precedes(&moving, &extents->items[place - gap]); place -= gap) {
                extents->items[place] = extents->items[place - gap];
            }
            extents->items[place] = moving;
        }
    }
}

static bool any_meet(Extents *extents)
{
    sort(extents);
    uint64_t reached[2] = {0, 0}; /* by each group so far */
    for (size_t i = 0; i < extents->count; i++) {
        const Extent *extent = &extents->items[i];
        if (i > 0 && extent->device != extent[-1].device) {
            reached[0] = reached[1] = 0;
        }
        if (extent->start < reached[0] || (extent->group == 0 && extent->start < reached[1])) {
            return true;
        }
        reached[extent->group] = Py_MAX(reached[extent->group], extent->stop);
    }
    return false;
}

static bool may_share(const Extent *a, const Extent *b, bool unless_same)
{
    if (a->start >= b->stop || b->start >= a->stop || a->device != b->device) {
        return false;
    }
    if (a->device == NO_DEVICE) {
        return b->group == 0;
    }
    View first = view_of(a->tensor), second = view_of(b->tensor);
    return views_may_share(&first, &second, unless_same && b->group == 1);
}

bool extents_may_share(Extents *extents, bool unless_same)
{
    if (extents->count > INLINE_EXTENTS) { /* too many to take in pairs */
        return extents->is_incomplete || any_meet(extents);
    }
    const Extent *end = extents->items + extents->count;
    for (const Extent *a = extents->items; a < end && a->group == 0; a++) {
        for (const Extent *b = a + 1; b < end; b++) {
            if (may_share(a, b, unless_same)) {
                return true;
            }
        }
    }
    return extents->is_incomplete;
}

uint64_t extents_hash(Extents *extents)
{
    sort(extents);
    uint64_t hash = 0, reached = 0;
    const Extent *first = NULL; /* of a run of extents that meet */
    for (const Extent *extent = extents->items; extent < extents->items + extents->count; extent++) {
        if (first == NULL || extent->device != first->device || extent->start >= reached) {
            first = extent;
            reached = 0;
        } else { /* a sum, since the order of the runs depends on addresses */
            hash += mix(mix(first->number + 1, (uint64_t)extent->number << 32), extent->start - first->start);
        }
        reached = Py_MAX(reached, extent->stop);
    }
    return hash;
}
