/* Quick tests of whether strided views share bytes. Each errs only towards saying that they may. */
#ifndef SAFETENSOROPS_VIEWS_H
#define SAFETENSOROPS_VIEWS_H

#include "../core/layout.h"

enum { MOST_INDEXED_DIMS = 16 };

typedef struct {
    uint64_t start, itemsize; /* the address of the first element, and its size in bytes */
    Shape shape;
} View;

typedef struct {
    int64_t sizes[MOST_INDEXED_DIMS], strides[MOST_INDEXED_DIMS];
} ShapeBuffer;

/* For a tensor that has a storage. */
static inline View view_of(const TensorImpl *tensor)
{
    uint64_t itemsize = (uint64_t)tensor_itemsize(tensor), data = (uintptr_t)storage_data(tensor_storage(tensor));
    return (View){data + (uint64_t)tensor_offset(tensor) * itemsize, itemsize, tensor_shape(tensor)};
}

/* With `unless_same`, views that hold the same elements at the same indices do not count. */
bool views_may_share(const View *a, const View *b, bool unless_same);

bool view_may_overlap_itself(Shape shape);

/* Narrow a view to what a basic index selects. False, with the view unchanged, for any other index. */
bool view_select(View *view, PyObject *index, ShapeBuffer *buffer);

#endif
