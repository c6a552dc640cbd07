"""What an operator costs for each float32 element, in inductor's code on one CPU core.

The figures are rounded from `python -m bench.operator_costs`, less the cost of reading and writing.
An operator that is not here is taken to be slow, so that it is padded only when it is small.
"""

FUSED = 0.03
UNKNOWN = 50.0
STORED_BOOL = 8.0  # inductor stores and loads each with a branch
FOR_EACH_PRODUCT = 0.05

_BY_PRICE = {
    0.15: "div sqrt rsqrt reciprocal sum mean amax amin prod any",
    0.5: "exp exp2 log log2 log10 sigmoid sin cos erf nextafter var var_mean max min argmax argmin",
    1.0: "log1p expm1 acos asin atan atanh fmod hypot",
    1.2: "index gather embedding cat cumsum cumprod cummax cummin",
    2.0: "atan2 tan tanh remainder floor_divide",
    3.0: "pow asinh erfc frexp ldexp index_put scatter scatter_add topk",
    5.0: "acosh",
    10.0: "lgamma cosh scatter_reduce",
    15.0: "sinh rand median kthvalue",
    25.0: "digamma polygamma",
    50.0: "bucketize searchsorted erfinv logcumsumexp randn",
    100.0: "sort igamma igammac",
}
NANOSECONDS = {name: price for price, names in _BY_PRICE.items() for name in names.split()}

# A few instructions each, or none, once they are fused.
_FUSED = """
    add sub rsub mul neg abs sign signbit copysign relu addcmul fma maximum minimum clamp clamp_min
    clamp_max ceil floor round trunc eq ne lt le gt ge isinf isnan where masked_fill logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    bitwise_left_shift bitwise_right_shift __lshift__ __rshift__ convert_element_type _to_copy clone
    copy fill full full_like empty empty_like empty_strided empty_permuted zeros zeros_like ones
    ones_like new_zeros new_ones new_full new_empty_strided scalar_tensor lift_fresh_copy arange
    iota rev flip repeat constant_pad_nd slice_scatter select_scatter _unsafe_view bool_add bool_mul
    bool_not _assert_async _assert_scalar _assert_tensor_metadata sym_size sym_numel sym_stride
"""
_ALIKE = {
    "_unsafe_index": "index",
    "_unsafe_masked_index": "index",
    "index_select": "index",
    "_unsafe_index_put": "index_put",
    "_unsafe_masked_index_put_accumulate": "index_put",
    "_mask_indices": "cumsum",
    "addcdiv": "div",
    "rand_like": "rand",
    "inductor_random": "rand",
}
_ALL = {
    **dict.fromkeys(_FUSED.split(), FUSED),
    **{name: NANOSECONDS[like] for name, like in _ALIKE.items()},
    **NANOSECONDS,
}


def price_of(name: str) -> float:
    return _ALL.get(name, UNKNOWN)
