/* A call's signature: a hash of all that a check of its metadata can see. */
#ifndef SAFETENSOROPS_SIGNATURE_H
#define SAFETENSOROPS_SIGNATURE_H

#include "call.h"

/* NULL if some argument is of a kind that cannot be hashed. Never raises. */
void *signature_of(const Call *call, bool with_floats);

/* The same for the relations among its sizes, as `Passes` in _hooks/contracts.py describes them. */
void *relations_of(const Call *call, const Selector *exact, bool with_floats, bool is_coarse);

#endif
