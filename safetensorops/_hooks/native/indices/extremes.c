#include "extremes.h"

#include "../core/call.h"
#include "../triggers/loans.h"

#ifndef _WIN32
#include <sys/mman.h>
#include <unistd.h>
#endif

/* The loops over a block are written for the vectoriser, and AVX2 has the minimum and maximum that they need. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O3")
#endif
#if defined(__GNUC__) && !defined(__clang__) && defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

enum { MOST_WIDE = 1 << 20, MOST_NARROW = 1 << 16, MOST_NARROW_DIMS = 3, MOST_DIMS = 8, BLOCK = 1024 };

static int32_t saturated(int64_t value)
{
    return (int32_t)Py_MAX(INT32_MIN, Py_MIN(INT32_MAX, value));
}

void extremes_include(Extremes *extremes, int64_t wide)
{
    int32_t value = saturated(wide);
    Extremes was = extremes_are_known(*extremes) ? *extremes : (Extremes){value, value, value, value};
    bool is_single = was.least == was.greatest;
    *extremes = was;
    if (value < was.least) {
        extremes->least = value;
        extremes->next_least = was.least;
    } else if (value > was.least && (is_single || value < was.next_least)) {
        extremes->next_least = value;
    }
    if (value > was.greatest) {
        extremes->greatest = value;
        extremes->next_greatest = was.greatest;
    } else if (value < was.greatest && (is_single || value > was.next_greatest)) {
        extremes->next_greatest = value;
    }
}

void extremes_merge(Extremes *extremes, Extremes other)
{
    const int32_t values[] = {other.least, other.next_least, other.next_greatest, other.greatest};
    for (size_t i = 0; extremes_are_known(other) && i < Py_ARRAY_LENGTH(values); i++) {
        extremes_include(extremes, values[i]);
    }
}

/* Blocks */

VECTORISED static void include_block(Extremes *extremes, const int32_t *block, int count)
{
    int32_t least = INT32_MAX, greatest = INT32_MIN;
    for (int i = 0; i < count; i++) {
        least = block[i] < least ? block[i] : least;
        greatest = block[i] > greatest ? block[i] : greatest;
    }
    if (least >= extremes->next_least && greatest <= extremes->next_greatest) {
        return;
    }
    /* The gap to an extreme, less one. That of the extreme itself wraps round, and so is never the smallest. */
    uint32_t above = UINT32_MAX, below = UINT32_MAX;
    for (int i = 0; i < count; i++) {
        uint32_t up = (uint32_t)block[i] - ((uint32_t)least + 1), down = ((uint32_t)greatest - 1) - (uint32_t)block[i];
        above = up < above ? up : above;
        below = down < below ? down : below;
    }
    int32_t next_least = (int32_t)((uint32_t)least + 1 + above), next_greatest = (int32_t)((uint32_t)greatest - 1 - below);
    extremes_merge(extremes, (Extremes){least, next_least, next_greatest, greatest});
}

/* The usual case. False if some value does not fit. */
VECTORISED static bool narrow_longs(int32_t *block, const int64_t *values, int count)
{
    uint64_t excess = 0;
    for (int i = 0; i < count; i++) {
        block[i] = (int32_t)values[i];
        excess |= (uint64_t)values[i] + 0x80000000u;
    }
    return excess >> 32 == 0;
}

typedef struct {
    const char *data;
    int64_t itemsize, ndim;
    bool is_signed;
    int64_t sizes[MOST_DIMS], strides[MOST_DIMS]; /* the latter in elements */
} Integers;

#define LOAD(type) \
    for (int i = 0; i < count; i++) { \
        block[i] = saturated((int64_t)((const type *)data)[i * stride]); \
    } \
    return

VECTORISED static void load_block(int32_t *block, const Integers *integers, const char *data, int64_t stride, int count)
{
    switch (integers->is_signed ? -integers->itemsize : integers->itemsize) {
    case -1: LOAD(int8_t);
    case 1: LOAD(uint8_t);
    case -2: LOAD(int16_t);
    case 2: LOAD(uint16_t);
    case -4: LOAD(int32_t);
    case 4: LOAD(uint32_t);
    default: LOAD(int64_t);
    }
}

typedef struct {
    _Alignas(64) int32_t block[BLOCK]; /* short rows share one */
    int filled;
    Extremes extremes;
} Scan;

static void flush(Scan *scan)
{
    if (scan->filled > 0) {
        include_block(&scan->extremes, scan->block, scan->filled);
    }
    scan->filled = 0;
}

static void scan_dim(Scan *scan, const Integers *integers, const char *data, int64_t dim)
{
    int64_t size = integers->sizes[dim], stride = integers->strides[dim], step = stride * integers->itemsize;
    if (dim < integers->ndim - 1) {
        for (int64_t i = 0; i < size; i++) {
            scan_dim(scan, integers, data + i * step, dim + 1);
        }
        return;
    }
    for (int64_t done = 0; done < size;) {
        int count = (int)Py_MIN(size - done, BLOCK - scan->filled);
        int32_t *block = scan->block + scan->filled;
        const char *start = data + done * step;
        if (stride != 1 || integers->itemsize != 8 || !narrow_longs(block, (const int64_t *)start, count)) {
            load_block(block, integers, start, stride, count);
        }
        done += count;
        if ((scan->filled += count) == BLOCK) {
            flush(scan);
        }
    }
}

/* Strided memory */

/* Order does not matter, so dimensions are sorted by stride, and merged where one continues the next. */
static void add_dim(Integers *integers, int64_t size, int64_t stride)
{
    if (size == 1 || stride == 0) {
        return;
    }
    if (stride < 0) {
        integers->data += (size - 1) * stride * integers->itemsize;
        stride = -stride;
    }
    int64_t at = integers->ndim++;
    for (; at > 0 && integers->strides[at - 1] < stride; at--) {
        integers->sizes[at] = integers->sizes[at - 1];
        integers->strides[at] = integers->strides[at - 1];
    }
    integers->sizes[at] = size;
    integers->strides[at] = stride;
}

static void merge_dims(Integers *integers)
{
    if (integers->ndim == 0) {
        integers->ndim = integers->sizes[0] = integers->strides[0] = 1;
    }
    for (int64_t last = integers->ndim - 1;
         last > 0 && integers->strides[last - 1] == integers->sizes[last] * integers->strides[last]; last--) {
        integers->sizes[last - 1] *= integers->sizes[last];
        integers->strides[last - 1] = integers->strides[last];
        integers->ndim--;
    }
}

/* The owner of borrowed memory may have unmapped it, or cut its file short. */
static bool is_mapped(const Integers *integers)
{
#ifdef _WIN32
    (void)integers;
    return true; /* a copy there has read any pageable memory before it returns */
#else
    double reached = elements_reached((Shape){integers->ndim, integers->sizes, integers->strides});
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), start = (uintptr_t)integers->data & -page;
    uintptr_t last = (uintptr_t)integers->data + (uintptr_t)reached * (uintptr_t)integers->itemsize - 1;
#ifdef MADV_POPULATE_READ
    if (madvise((void *)(last & -page), page, MADV_POPULATE_READ) != 0 && errno == EFAULT) {
        return false;
    }
#endif
    return msync((void *)start, last + 1 - start, MS_ASYNC) == 0;
#endif
}

static Extremes scan_integers(Integers *integers, bool is_borrowed)
{
    merge_dims(integers);
    if ((uintptr_t)integers->data % (uintptr_t)integers->itemsize != 0 || (is_borrowed && !is_mapped(integers))) {
        return NO_EXTREMES;
    }
    Scan scan;
    scan.extremes = NO_EXTREMES;
    scan.filled = 0;
    scan_dim(&scan, integers, integers->data, 0);
    flush(&scan);
    return scan.extremes;
}

/* Images and sound come as narrow integers. */
static bool is_short(double count, int64_t ndim, int64_t itemsize)
{
    bool is_wide = itemsize >= 4;
    return count > 0 && count <= (is_wide ? MOST_WIDE : MOST_NARROW) && ndim <= (is_wide ? MOST_DIMS : MOST_NARROW_DIMS);
}

bool is_worth_scanning(const TensorImpl *tensor)
{
    if (!tensor_has_integers(tensor)) {
        return false;
    }
    Shape shape = tensor_shape(tensor);
    return is_short(element_count(shape), shape.ndim, tensor_itemsize(tensor));
}

static Extremes extremes_of_tensor(const TensorImpl *tensor)
{
    const StorageImpl *storage = tensor_storage(tensor);
    if (storage == NULL || !storage_is_on_host(storage) || storage_data(storage) == NULL || !is_worth_scanning(tensor)
        || tensor_offset(tensor) < 0 || bytes_to_spare(tensor) < 0) {
        return NO_EXTREMES;
    }
    Shape shape = tensor_shape(tensor);
    int64_t itemsize = tensor_itemsize(tensor);
    Integers integers = {storage_data(storage) + tensor_offset(tensor) * itemsize, itemsize, 0,
                         tensor_has_signed_integers(tensor)};
    for (int64_t dim = 0; dim < shape.ndim; dim++) {
        if (shape.strides[dim] < 0) {
            return NO_EXTREMES;
        }
        add_dim(&integers, shape.sizes[dim], shape.strides[dim]);
    }
    return scan_integers(&integers, !storage_has_allocator(storage));
}

static Extremes extremes_of_buffer(const Py_buffer *view)
{
    bool has_integers = strlen(view->format) == 1 && strchr("bBhHiIlLqQ", *view->format) != NULL;
    if (!has_integers || !is_short((double)(view->len / view->itemsize), view->ndim, view->itemsize)) {
        return NO_EXTREMES;
    }
    Integers integers = {view->buf, view->itemsize, 0, Py_ISLOWER(*view->format)};
    for (int dim = 0; dim < view->ndim; dim++) {
        if (view->strides[dim] % view->itemsize != 0) {
            return NO_EXTREMES;
        }
        add_dim(&integers, view->shape[dim], view->strides[dim] / view->itemsize);
    }
    return scan_integers(&integers, true);
}

static Extremes extremes_of_array(PyObject *array)
{
    Py_buffer view;
    if (!get_buffer(array, &view, PyBUF_RECORDS_RO)) {
        return NO_EXTREMES;
    }
    Extremes extremes = extremes_of_buffer(&view);
    PyBuffer_Release(&view);
    return extremes;
}

/* Python's objects */

static bool include_number(Extremes *extremes, PyObject *number)
{
    if (!is_plain_integer(number)) {
        return false;
    }
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    if (value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return false;
    }
    extremes_include(extremes, overflow != 0 ? overflow * INT64_MAX : value);
    return true;
}

static bool include_range(Extremes *extremes, PyObject *range)
{
    const Py_ssize_t ends[] = {0, -1, 1, -2};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(ends); i++) {
        PyObject *number = PySequence_GetItem(range, ends[i]);
        if (number == NULL) {
            PyErr_Clear();
            break;
        }
        include_number(extremes, number);
        Py_DECREF(number);
    }
    return true;
}

/* False at the first item that is no integer. `budget` counts items down. */
static bool include_items(Extremes *extremes, PyObject *values, int depth, Py_ssize_t *budget)
{
    if (is_sequence(values)) {
        bool is_whole = depth < MOST_DIMS && (*budget -= PySequence_Fast_GET_SIZE(values)) >= 0;
        for (Py_ssize_t i = 0; is_whole && i < PySequence_Fast_GET_SIZE(values); i++) {
            is_whole = include_items(extremes, PySequence_Fast_GET_ITEM(values, i), depth + 1, budget);
        }
        return is_whole;
    }
    if (PyRange_Check(values)) {
        return include_range(extremes, values);
    }
    if (PyLong_Check(values) || as_array(values) == NULL) {
        return include_number(extremes, values);
    }
    Extremes row = extremes_of_array(values);
    extremes_merge(extremes, row);
    return extremes_are_known(row);
}

Extremes extremes_on_host(PyObject *values)
{
    const TensorImpl *tensor = tensor_impl(values);
    if (tensor != NULL) {
        return extremes_of_tensor(tensor);
    }
    Extremes extremes = NO_EXTREMES;
    return include_items(&extremes, values, 0, &(Py_ssize_t){MOST_WIDE}) ? extremes : NO_EXTREMES;
}
