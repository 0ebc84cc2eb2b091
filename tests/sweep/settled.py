"""The kinds of call that the guards refuse although plain torch may return from them.

Whether a call of such a kind dies depends on its sizes, and on what lies beside its tensors. Each kind names a case
in tests/cases that shows the harm. A refusal of any other kind, or of a recorded call, is a complaint.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    harm: str
    witness: str


SETTLED = {
    "attention-shapes": Kind("ignore keys, or read beyond them", "companions.value_cache_one_step_behind"),
    "operand-shapes": Kind(
        "read or write one tensor by the sizes of another", "contracts.flash_attention_with_a_smaller_batch_of_keys"
    ),
}
