/* Triggers that look at tensors and their storages. */
#include "../core/address_map.h"
#include "../core/layout.h"
#include "trigger.h"

#define FOR_ANY_STORAGE(name, condition) \
    static inline bool name##_test(const Trigger *trigger, PyObject *item) \
    { \
        const StorageImpl *storage = storage_behind(item); \
        return (void)trigger, storage != NULL && (condition); \
    } \
    FOR_ANY_OPERAND(name, name##_test)

#define FOR_ANY_TENSOR(name, find, condition) \
    static inline bool name##_test(const Trigger *trigger, PyObject *item) \
    { \
        const TensorImpl *tensor = find(item); \
        return (void)trigger, tensor != NULL && (condition); \
    } \
    FOR_ANY_OPERAND(name, name##_test)

FOR_ANY_STORAGE(watched, address_map_get(&((AddressSet *)trigger->subject)->map, storage) != NULL)
FOR_ANY_STORAGE(watched_on_device, !storage_is_on_host(storage) && watched_test(trigger, item))
FOR_ANY_STORAGE(has_no_allocator, !storage_has_allocator(storage))
FOR_ANY_STORAGE(has_no_memory, storage_data(storage) == NULL)
FOR_ANY_STORAGE(not_resizable, !storage_is_resizable(storage))
FOR_ANY_STORAGE(on_device, !storage_is_on_host(storage))

FOR_ANY_TENSOR(unstrided, tensor_impl, tensor_storage(tensor) == NULL)
FOR_ANY_TENSOR(held, tensor_impl, tensor_use_count(tensor) > trigger->low)
FOR_ANY_TENSOR(has_elements, strided_tensor, elements_reached(tensor_shape(tensor)) > 0)
FOR_ANY_TENSOR(not_contiguous, strided_tensor, contiguous_elements(tensor_shape(tensor)) < 0)
FOR_ANY_TENSOR(overruns, strided_tensor, bytes_to_spare(tensor) < 0)
FOR_ANY_TENSOR(leaves_room, strided_tensor, bytes_to_spare(tensor) > 0)
FOR_ANY_TENSOR(misaligned, tensor_impl,
               tensor_itemsize(tensor) == trigger->low && tensor_storage(tensor) != NULL
                   && (uintptr_t)storage_data(tensor_storage(tensor)) % (uintptr_t)trigger->low != 0)

static bool find_pair(const Trigger *trigger, const Call *call, const TensorImpl **left, const TensorImpl **right)
{
    PyObject *first = call_first(call, &trigger->first), *second = call_first(call, &trigger->second);
    return first != NULL && second != NULL && (*left = tensor_impl(first)) != NULL
           && (*right = tensor_impl(second)) != NULL;
}

static bool other_shape(const Trigger *trigger, const Call *call)
{
    const TensorImpl *left, *right;
    if (!find_pair(trigger, call, &left, &right)) {
        return false;
    }
    Shape a = tensor_shape(left), b = tensor_shape(right);
    return a.ndim != b.ndim || memcmp(a.sizes, b.sizes, (size_t)a.ndim * sizeof *a.sizes) != 0;
}

static bool other_kind(const Trigger *trigger, const Call *call)
{
    const TensorImpl *left, *right;
    return find_pair(trigger, call, &left, &right) && tensor_kind(left) != tensor_kind(right);
}

static bool shrinks(const Trigger *trigger, const Call *call)
{
    PyObject *owner = call_first(call, &trigger->first), *size = call_first(call, &trigger->second);
    const StorageImpl *storage = owner == NULL ? NULL : storage_behind(owner);
    int overflow;
    return storage == NULL || size == NULL || !PyLong_CheckExact(size)
           || PyLong_AsLongLongAndOverflow(size, &overflow) < storage_nbytes(storage);
}

const TriggerKind tensor_triggers[] = {
    {"watched", watched, SUBJECT_ADDRESSES, IS_OBJECT},
    {"watched_on_device", watched_on_device, SUBJECT_ADDRESSES, HAS_DEVICE_MEMORY},
    {"has_no_allocator", has_no_allocator, NO_SUBJECT, HAS_ODD_MEMORY},
    {"has_no_memory", has_no_memory, NO_SUBJECT, HAS_ODD_MEMORY},
    {"not_resizable", not_resizable, NO_SUBJECT, HAS_ODD_MEMORY},
    {"on_device", on_device, NO_SUBJECT, HAS_DEVICE_MEMORY, true},
    {"unstrided", unstrided, NO_SUBJECT, HAS_ODD_MEMORY},
    {"held", held, NO_SUBJECT, IS_OBJECT},
    {"has_elements", has_elements, NO_SUBJECT, IS_OBJECT},
    {"not_contiguous", not_contiguous, NO_SUBJECT, IS_OBJECT},
    {"overruns", overruns, NO_SUBJECT, IS_OBJECT},
    {"leaves_room", leaves_room, NO_SUBJECT, IS_OBJECT},
    {"misaligned", misaligned, NO_SUBJECT, HAS_RARE_MEMORY},
    {"other_shape", other_shape, NO_SUBJECT, IS_OBJECT},
    {"other_kind", other_kind, NO_SUBJECT, IS_OBJECT},
    {"shrinks", shrinks, NO_SUBJECT},
    {NULL, NULL, NO_SUBJECT},
};
