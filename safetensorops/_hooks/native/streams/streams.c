#include "streams.h"

#include "../core/address_map.h"
#include "kernel_log.h"

static bool is_from_another_allocator(const Trigger *trigger, PyObject *item)
{
    const StorageImpl *storage = storage_behind(item);
    return storage != NULL && storage_is_on_host(storage) && storage_has_allocator(storage)
           && address_map_get(&((AddressSet *)trigger->subject)->map, FIELD(void *, storage, layout.allocator)) == NULL;
}
FOR_ANY_OPERAND(other_allocator, is_from_another_allocator)

const TriggerKind streams_triggers[] = {
    {"other_allocator", other_allocator, SUBJECT_ADDRESSES, IS_OBJECT},
    {NULL, NULL, NO_SUBJECT},
};

int streams_add_to(PyObject *module)
{
    bool has_failed = PyModule_AddType(module, &TimelineType) < 0 || PyModule_AddFunctions(module, timeline_functions) < 0
                      || PyModule_AddFunctions(module, kernel_log_functions) < 0
                      || PyModule_AddFunctions(module, kernel_note_functions) < 0;
    return has_failed ? -1 : 0;
}
