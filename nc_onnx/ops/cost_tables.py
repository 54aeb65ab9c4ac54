"""What each kind of work costs on a target, where one multiply-add of a float Conv costs 1.

`benchmarks/costs.py` fits the first table, and checks how well it predicts.
`benchmarks/cost_products.py` fits `row_pass`, and checks the choices that depend on it.
"""

from __future__ import annotations

import numbers

from nc_onnx.errors import check_choice, check_positive
from nc_onnx.ops.targets import Target

# fmt: off
#: onnxruntime on one thread of a processor with AVX-512 and VNNI. The blockwise kernel is half
#: again as fast on AMD's Zen 5 as on an Intel Xeon, so its costs lie midway between the two fits.
_VNNI: dict[str, float] = {
    # For each multiply-add. An unpacked Conv computes in float, on a weight that is not constant.
    "float_conv": 1, "static_conv": 0.24, "dynamic_conv": 6, "unpacked_conv": 1.2,
    "float_depthwise": 1.7, "static_depthwise": 0.86, "dynamic_depthwise": 120,
    "unpacked_depthwise": 27,
    "static_depthwise_odd": 7.9,  # its channels are no multiple of 16
    "float_product": 1.1, "static_product": 0.33, "blockwise_product": 1.1,
    # For each value of a layer's result.
    "float_conv_result": 20, "static_conv_result": 21, "dynamic_conv_result": 220,
    "unpacked_conv_result": 28,
    "float_product_result": 34, "static_product_result": 26, "blockwise_product_result": 135,
    # For each float weight, and for each byte of integer ones.
    "float_weight": 17, "dequantized_weight": 51, "static_weight": 5, "blockwise_weight": 3.9,
    # For each value that an operator without weights writes or, in a pool, reads.
    "float_elementwise": 20, "float_fused_gate": 18, "static_add": 9.4, "static_mul": 23,
    "float_curve": 32, "static_curve": 38, "float_copy": 40, "static_copy": 29,
    "float_pool": 2.4, "static_pool": 3, "static_average": 69,
    "float_reduce": 12, "static_reduce": 31,
    "cubic_resize": 8000,  # measured alone, on 384 planes of 37 x 37 that become 16 x 16
    # For each value converted. Patches are copied out for a Conv with few input channels.
    "quantize": 20, "dequantize": 8.1, "layout": 6.7, "dynamic_input": 25, "static_patches": 62,
    # For each value of a patch, once the Conv reads blocks of pixels. The x86 kernel copies none.
    "block_patches": 0,
    # For each row, in each pass that finds or applies the rows' scales.
    "row_pass": 740,
    # Timed alone with AVX2, at 130 to a nanosecond, for the rewrites of a detector's operators.
    # For each value: a Transpose that swaps two distant axes, a Softmax that is spelled out, and a
    # nearest Resize of integers. For each row of a Softmax, and each pixel that a Gather copies.
    "strided_copy": 520, "softmax_in_parts": 270, "static_resize": 160,
    "softmax_row": 2450, "gathered_pixel": 1400,
    # For each value of a float SiLU, with the conversions from and to integers. It is derived from
    # the 8% that YOLOv8n gained by it over the two integer kernels, with AVX-512.
    "converted_silu": 44,
    # For each kernel that runs.
    "float_call": 35000, "static_call": 62000, "dynamic_call": 940, "blockwise_call": 0,
}
# fmt: on
#: AVX2 alone takes three instructions for what VNNI does in one, and gains at most twice.
_AVX2 = _VNNI | {"static_conv": 0.5, "static_product": 0.55, "blockwise_product": 1.7}
#: There a float SiLU, with its conversions, takes 1.6 times as long as the integer kernels.
_AVX2 |= {"converted_silu": 98}
#: Not measured. A compiler fuses everything else into the layers, so only those count.
_ACCELERATOR = (
    dict.fromkeys(_VNNI, 0.0)
    | {kind: 1.0 for kind in _VNNI if kind.endswith(("_conv", "_depthwise", "_product"))}
    | {f"static_{kind}": 0.25 for kind in ("conv", "depthwise", "depthwise_odd", "product")}
)


def check_costs(target: Target) -> None:
    for kind, cost in target.costs.items():
        check_choice("kind of work in the target's costs", kind, tuple(_VNNI))
        check_positive(f"The target's cost of {kind}", cost, numbers.Real, or_zero=True)


def costs_of(target: Target, *, fastest_integers: bool = False) -> dict[str, float]:
    """The table for the target's sort of hardware, with the target's own entries over it.

    Args:
        target: The target.
        fastest_integers: If its processors differ, take those with VNNI, and not those without.
    """
    if not target.onnxruntime_cpu:
        return _ACCELERATOR | target.costs
    may_lack_vnni = target.setting(None, "reduce_range")
    return (_AVX2 if may_lack_vnni and not fastest_integers else _VNNI) | target.costs
