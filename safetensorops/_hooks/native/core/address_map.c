#include "address_map.h"

#include <stdbool.h>

enum { FIRST_CAPACITY = 64, SLOTS_PER_ENTRY = 4 /* sparse, because most look-ups are misses */ };

uint64_t address_sets_state = 1;

static int grow(AddressMap *map)
{
    size_t old_capacity = map->slots == NULL ? 0 : map->mask + 1;
    size_t capacity = old_capacity == 0 ? FIRST_CAPACITY : 2 * old_capacity;
    AddressMap larger = {PyMem_Calloc(capacity, sizeof(AddressSlot)), capacity - 1, map->count};
    if (larger.slots == NULL) {
        PyErr_NoMemory();
        return -1;
    }
    for (size_t i = 0; i < old_capacity; i++) {
        if (map->slots[i].key != NULL) {
            *address_slot(&larger, map->slots[i].key) = map->slots[i];
        }
    }
    PyMem_Free(map->slots);
    *map = larger;
    return 0;
}

int address_map_put(AddressMap *map, const void *key, void *value)
{
    if ((map->count + 1) * SLOTS_PER_ENTRY > map->mask + 1 && grow(map) < 0) {
        return -1;
    }
    AddressSlot *slot = address_slot(map, key);
    map->count += slot->key == NULL;
    *slot = (AddressSlot){key, value};
    return 0;
}

void address_map_clear(AddressMap *map)
{
    PyMem_Free(map->slots);
    *map = (AddressMap){NULL, 0, 0};
}

static void address_map_remove(AddressMap *map, const void *key)
{
    if (address_map_get(map, key) == NULL) {
        return;
    }
    size_t hole = (size_t)(address_slot(map, key) - map->slots);
    /* Pull back each later entry whose probe sequence crossed the hole. */
    for (size_t next = (hole + 1) & map->mask; map->slots[next].key != NULL;
         next = (next + 1) & map->mask) {
        size_t from_home = (next - address_home(map, map->slots[next].key)) & map->mask;
        if (from_home >= ((next - hole) & map->mask)) {
            map->slots[hole] = map->slots[next];
            hole = next;
        }
    }
    map->slots[hole] = (AddressSlot){NULL, NULL};
    map->count--;
}

static void *as_address(PyObject *number)
{
    void *address = PyLong_AsVoidPtr(number);
    if (address == NULL && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, "0 is not an address");
    }
    return address;
}

/* Even, so that the state is never 0, and scrambled, so that no few sets cancel each other out. */
static uint64_t fingerprint(const PyObject *set)
{
    uint64_t bits = (uint64_t)(uintptr_t)set * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9ull;
    return (bits ^ bits >> 29) << 1;
}

static int set_put(PyObject *self, PyObject *number, PyObject *note)
{
    AddressMap *map = &((AddressSet *)self)->map;
    void *address = as_address(number);
    if (address == NULL) {
        return -1;
    }
    PyObject *former = address_map_get(map, address);
    bool was_empty = map->count == 0;
    if (note == NULL) {
        address_map_remove(map, address);
    } else if (address_map_put(map, address, note) < 0) {
        return -1;
    }
    if (was_empty != (map->count == 0)) {
        address_sets_state ^= fingerprint(self);
    }
    Py_XINCREF(note);
    Py_XDECREF(former); /* last, since it may run code that comes back here */
    return 0;
}

static PyObject *set_add(PyObject *self, PyObject *number)
{
    return set_put(self, number, Py_None) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *set_discard(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count == 0) {
        return PyErr_Format(PyExc_TypeError, "discard takes an address");
    }
    return set_put(self, args[0], NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *set_get(PyObject *self, PyObject *number)
{
    void *address = as_address(number);
    PyObject *note = address == NULL ? NULL : address_map_get(&((AddressSet *)self)->map, address);
    return address == NULL ? NULL : Py_NewRef(note != NULL ? note : Py_None);
}

static PyObject *set_copy(PyObject *self, PyObject *Py_UNUSED(unused))
{
    PyObject *dict = PyDict_New(); /* the one allocation that can start the collector, which may change the map */
    const AddressMap *map = &((AddressSet *)self)->map;
    for (size_t i = 0; dict != NULL && map->slots != NULL && i <= map->mask; i++) {
        if (map->slots[i].key != NULL) {
            PyObject *number = PyLong_FromVoidPtr((void *)map->slots[i].key);
            if (number == NULL || PyDict_SetItem(dict, number, map->slots[i].value) < 0) {
                Py_CLEAR(dict);
            }
            Py_XDECREF(number);
        }
    }
    return dict;
}

static int set_contains(PyObject *self, PyObject *number)
{
    void *address = as_address(number);
    return address == NULL ? -1 : address_map_get(&((AddressSet *)self)->map, address) != NULL;
}

static Py_ssize_t set_length(PyObject *self)
{
    return (Py_ssize_t)((AddressSet *)self)->map.count;
}

static void set_dealloc(PyObject *self)
{
    AddressMap *map = &((AddressSet *)self)->map;
    for (size_t i = 0; map->slots != NULL && i <= map->mask; i++) {
        Py_XDECREF((PyObject *)map->slots[i].value);
    }
    address_map_clear(map);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef set_methods[] = {
    {"add", set_add, METH_O, NULL},
    {"discard", (PyCFunction)(void (*)(void))set_discard, METH_FASTCALL,
     "Further arguments are ignored, so that it can be the callback of a weak reference."},
    {"get", set_get, METH_O, "The note on an address, or None."},
    {"copy", set_copy, METH_NOARGS, "A dict of the addresses and their notes."},
    {NULL, NULL, 0, NULL},
};

static PySequenceMethods set_as_sequence = {.sq_length = set_length, .sq_contains = set_contains};
static PyMappingMethods set_as_mapping = {.mp_ass_subscript = set_put};

PyTypeObject AddressSetType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "safetensorops._hooks._core.AddressSet",
    .tp_doc = "A set of addresses that triggers can consult. `addresses[address] = note` adds one with a note.",
    .tp_basicsize = sizeof(AddressSet),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = set_dealloc,
    .tp_methods = set_methods,
    .tp_as_sequence = &set_as_sequence,
    .tp_as_mapping = &set_as_mapping,
};
