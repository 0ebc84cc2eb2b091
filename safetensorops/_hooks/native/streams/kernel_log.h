/* A ring of the latest reads and writes of kernels. The functions are described in _hooks/kernel_log.py. */
#ifndef SAFETENSOROPS_KERNEL_LOG_H
#define SAFETENSOROPS_KERNEL_LOG_H

#include "../triggers/views.h"
#include "timeline.h"

enum { ACCESS_READS = 1, ACCESS_WRITES = 2, ACCESS_IN_PART = 4, ACCESS_ALLOCATES = 8 };

/* What the accesses of one call have in common. */
typedef struct {
    Timeline *timeline;
    long long tick;
    PyObject *code; /* with `instruction`, the user's line; or NULL */
    int instruction;
} Launch;

void log_access(const Launch *launch, const StorageImpl *storage, View view, unsigned flags);

/* NULL unless `object` is a tensor with elements in a device's memory. */
static inline const TensorImpl *device_tensor(PyObject *object)
{
    const TensorImpl *tensor = strided_tensor(object);
    const StorageImpl *storage = tensor == NULL ? NULL : tensor_storage(tensor);
    bool has_memory = storage != NULL && !storage_is_on_host(storage) && storage_data(storage) != NULL;
    return has_memory && tensor_itemsize(tensor) > 0 && element_count(tensor_shape(tensor)) > 0 ? tensor : NULL;
}

extern PyMethodDef kernel_log_functions[], kernel_note_functions[];

#endif
