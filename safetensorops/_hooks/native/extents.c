#include "extents.h"

void extents_add(Extents *extents, const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL || storage_data(storage) == NULL) {
        return;
    }
    Shape shape = tensor_shape(tensor);
    uint64_t last = 0, itemsize = (uint64_t)tensor_itemsize(tensor);
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        if (shape.sizes[dim] == 0) {
            return;
        }
        last += (uint64_t)(shape.sizes[dim] - 1) * (uint64_t)shape.strides[dim];
    }
    if (extents->count == extents->capacity) {
        Extent *larger = PyMem_New(Extent, 4 * extents->capacity);
        if (larger == NULL) {
            extents->is_incomplete = true;
            return;
        }
        memcpy(larger, extents->items, extents->count * sizeof(Extent));
        extents_release(extents);
        extents->items = larger;
        extents->capacity *= 4;
    }
    uint64_t start = (uintptr_t)storage_data(storage) + (uint64_t)tensor_offset(tensor) * itemsize;
    extents->items[extents->count] = (Extent){start, start + (last + 1) * itemsize, (uint32_t)extents->count,
                                              FIELD(uint16_t, storage, layout.device_type), extents->group};
    extents->count++;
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

bool extents_meet(Extents *extents)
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
