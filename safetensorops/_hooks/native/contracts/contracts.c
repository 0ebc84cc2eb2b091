/* What the preconditions and the guards of compiled graphs need in C. _hooks/contracts.py describes each. */
#include "contracts.h"

#include "../core/hook.h"
#include "../core/signature.h"
#include "../triggers/extents.h"

static bool selects_nothing(const Selector *selector)
{
    return selector->positions == 0 && selector->keywords != Py_None && PyTuple_GET_SIZE(selector->keywords) == 0;
}

/* Several checks of one call mostly ask for the same key. */
static const void *relations_for(const Trigger *trigger, const Call *call)
{
    static struct { uint64_t call_number; long long with_floats, is_coarse; const void *key; } last;
    if (!selects_nothing(&trigger->second)) {
        return relations_of(call, &trigger->second, trigger->low, trigger->high);
    }
    if (last.call_number != calls_tested || last.with_floats != trigger->low || last.is_coarse != trigger->high) {
        last.key = relations_of(call, &trigger->second, trigger->low, trigger->high);
        last.call_number = calls_tested;
        last.with_floats = trigger->low;
        last.is_coarse = trigger->high;
    }
    return last.key;
}

static bool unseen(const Trigger *trigger, const Call *call)
{
    const AddressMap *passed = &((AddressSet *)trigger->subject)->map;
    const void *key = passed->count == 0 ? NULL : relations_for(trigger, call);
    return key == NULL || address_map_get(passed, key) == NULL;
}

static bool ends_before(const Trigger *trigger, const Call *call)
{
    PyObject *first = call_first(call, &trigger->first), *second = call_first(call, &trigger->second);
    const TensorImpl *offsets = first == NULL ? NULL : strided_tensor(first);
    const TensorImpl *items = second == NULL ? NULL : tensor_impl(second);
    if (offsets == NULL || items == NULL || !tensor_has_signed_integers(offsets)) {
        return false;
    }
    const StorageImpl *storage = tensor_storage(offsets);
    double reached = elements_reached(tensor_shape(offsets));
    if (!storage_is_on_host(storage) || reached <= 0) {
        return false;
    }
    /* Memory without an allocator may have been unmapped, which only Python can find out. */
    int64_t itemsize = tensor_itemsize(offsets);
    if (!storage_has_allocator(storage) || storage_data(storage) == NULL || tensor_offset(offsets) < 0
        || bytes_to_spare(offsets) < 0 || itemsize < 4) {
        return true;
    }
    const char *last = storage_data(storage) + (tensor_offset(offsets) + (int64_t)reached - 1) * itemsize;
    union { int32_t narrow; int64_t wide; } end;
    memcpy(&end, last, (size_t)itemsize);
    return (double)(itemsize == 4 ? end.narrow : end.wide) < element_count(tensor_shape(items));
}

const TriggerKind contracts_triggers[] = {
    {"unseen", unseen, SUBJECT_ANY},
    {"ends_before", ends_before, NO_SUBJECT},
    {NULL, NULL, NO_SUBJECT},
};

static PyObject *relations(PyObject *Py_UNUSED(module), PyObject *arguments)
{
    PyObject *args, *kwargs;
    Selector exact;
    int with_floats, is_coarse;
    if (!PyArg_ParseTuple(arguments, "O!O!O&pp", &PyTuple_Type, &args, &PyDict_Type, &kwargs, selector_from_python,
                          &exact, &with_floats, &is_coarse)) {
        return NULL;
    }
    Call call = call_from_tuple(NULL, args, kwargs);
    void *key = relations_of(&call, &exact, with_floats, is_coarse);
    return key == NULL ? Py_NewRef(Py_None) : PyLong_FromVoidPtr(key);
}

static PyObject *written_may_overlap(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 2 || !PyTuple_Check(args[0]) || !PyBytes_Check(args[1])) {
        return PyErr_Format(PyExc_TypeError, "written_may_overlap takes a tuple, and a byte for each of its items");
    }
    Py_ssize_t length = Py_MIN(PyTuple_GET_SIZE(args[0]), PyBytes_GET_SIZE(args[1]));
    const char *is_written = PyBytes_AS_STRING(args[1]);
    Extents extents;
    extents_init(&extents);
    for (; extents.group < 2; extents.group++) {
        for (Py_ssize_t i = 0; i < length; i++) {
            bool is_in_group = (is_written[i] == 0) == extents.group;
            const TensorImpl *tensor = is_in_group ? tensor_impl(PyTuple_GET_ITEM(args[0], i)) : NULL;
            if (tensor != NULL) {
                extents_add(&extents, tensor);
            }
        }
    }
    bool meet = extents.count > 1 && extents_may_share(&extents, false);
    extents_release(&extents);
    return PyBool_FromLong(meet);
}

static PyMethodDef functions[] = {
    {"relations", relations, METH_VARARGS, NULL},
    {"written_may_overlap", (PyCFunction)(void (*)(void))written_may_overlap, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

int contracts_add_to(PyObject *module)
{
    return PyModule_AddFunctions(module, functions);
}
