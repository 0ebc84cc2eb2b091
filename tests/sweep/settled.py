"""The kinds of call that the guards refuse although plain torch may return from them.

Whether a call of such a kind dies depends on its sizes, and on what lies beside its tensors. Each kind names a case
in tests/cases that shows the harm. A refusal of any other kind, or of a recorded call that is not
listed at the end, is a complaint.
"""

from typing import NamedTuple


class Kind(NamedTuple):
    harm: str
    witness: str


SETTLED = {
    # Shapes that do not fit
    "attention-shapes": Kind("ignore keys, or read beyond them", "value_cache_one_step_behind"),
    "batch-norm-shapes": Kind("read and write statistics beyond their end", "running_statistics_too_short"),
    "fake-quant-shapes": Kind("write statistics beyond their end", "quantizer_reused_for_a_wider_layer"),
    "fused-layout": Kind("pair each weight with the state of another", "parameter_outgrows_its_moments"),
    "operand-shapes": Kind("walk one tensor by the sizes of another", "flash_attention_with_a_smaller_batch_of_keys"),
    "operand-strides": Kind("write past a tensor that is not contiguous", "noise_written_to_an_expanded_tensor"),
    "rnn-shapes": Kind("walk weights and states by the sizes of others", "lstm_weight_replaced_by_a_narrower_one"),
    "weight-norm-shapes": Kind(
        "read magnitudes beyond their end, or leave gradients unwritten", "weight_grown_under_weight_norm"
    ),
    "view-bounds": Kind("make a view of memory beyond the storage", "alias_longer_than_its_storage"),
    # Values that are used as addresses
    "argument-range": Kind("index sizes or memory with a number out of range", "transform_along_a_wild_dimension"),
    "bag-offsets": Kind("put rows into the wrong bags, or read beyond the indices", "offset_before_the_indices"),
    "ctc-labels": Kind("read the probability of a class that does not exist", "label_one_too_large"),
    "index-range": Kind("read or write outside what they index", "maxima_that_no_forward_found"),
    "linalg-pivots": Kind(
        "use pivots from beyond their end, or rows outside the matrix", "pivots_of_one_matrix_for_a_batch"
    ),
    "packed-sequence": Kind("promise more data than there is", "length_beyond_the_padded_input"),
    "segment-bounds": Kind("reduce memory outside the data", "offset_before_the_data"),
    "sparse-indices": Kind("point outside the tensor", "coordinate_that_spills_into_the_next_row"),
    # Extents that overflow, and windows that are none
    "conv-window": Kind("give a result of a size that has wrapped round", "dilation_that_wraps_round"),
    "fold-overflow": Kind("return unwritten memory, or read past the input", "unfold_padding_wraps"),
    "pad-sizes": Kind("leave elements unwritten, or copy outside the tensors", "circle_of_cropped_elements"),
    "pool-empty-window": Kind("write a gradient outside its plane", "gradient_lands_in_the_next_channel"),
    "pool-window": Kind("pool over a window that does not fit the input", "extent_wraps_in_32_bits"),
    "quantized-conv": Kind("pack a window that the kernel cannot slide", "functional_convolution_without_a_stride"),
    # Wrong values
    "partial-assignment": Kind("read the bytes of one dtype as another", "set_from_another_dtype"),
    # What crashes with other values or instructions
    "misaligned-memory": Kind("store with instructions that may trap", "misaligned_complex_numbers_written"),
    "nonfinite-grid": Kind("use NaN as an address in backward", "diverged_affine_transform"),
    "nonfinite-matrix": Kind("let LAPACK write out of bounds", "matrix_of_nan"),
    # Their witnesses are hazards in tests/test_torchvision.py
    "torchvision/boxes": Kind("sample outside the features", "image id"),
    "torchvision/offsets": Kind("use NaN as an address", "diverged offset"),
    "torchvision/shapes": Kind("walk one tensor by the sizes of another", "gradient of other boxes"),
}

FAULTS_OF_TORCH = {
    "aten::sparse_compressed_tensor.comp_plain_value_size": "masked_minimum_of_a_matrix_with_an_empty_row",
}
"""The operators of which torch itself makes a harmful call in some samples, each with its witness."""
