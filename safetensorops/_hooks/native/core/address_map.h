/* A hash table from addresses to pointers, and the Python type that is built on it. */
#ifndef SAFETENSOROPS_ADDRESS_MAP_H
#define SAFETENSOROPS_ADDRESS_MAP_H

#include <Python.h>

typedef struct {
    const void *key; /* NULL in an empty slot */
    void *value;
} AddressSlot;

/* Open addressing with linear probing. All zeroes is an empty map. */
typedef struct {
    AddressSlot *slots;
    size_t mask;
    size_t count;
} AddressMap;

static inline size_t address_home(const AddressMap *map, const void *key)
{
    return (size_t)(((uint64_t)(uintptr_t)key * 0x9E3779B97F4A7C15ull) >> 32) & map->mask;
}

/* The slot that holds `key`, or the empty one where it belongs. */
static inline AddressSlot *address_slot(const AddressMap *map, const void *key)
{
    size_t index = address_home(map, key);
    while (map->slots[index].key != NULL && map->slots[index].key != key) {
        index = (index + 1) & map->mask;
    }
    return &map->slots[index];
}

static inline void *address_map_get(const AddressMap *map, const void *key)
{
    return map->count == 0 ? NULL : address_slot(map, key)->value;
}

int address_map_put(AddressMap *map, const void *key, void *value);
void address_map_clear(AddressMap *map);

typedef struct {
    PyObject_HEAD
    AddressMap map;
} AddressSet;

extern PyTypeObject AddressSetType;

/* A hash of which AddressSets have members. A training step goes round the same few values. Never 0. */
extern uint64_t address_sets_state;

#endif
