"""Parts a convolution's backward in two, so that a plan can make its weight's gradient first."""

from dataclasses import replace

from lowwater.torch.compat import aten
from lowwater.torch.kernels import operators
from lowwater.torch.trace import Call, Trace


def parted(trace: Trace) -> Trace:
    return replace(trace, backward=tuple(part for call in trace.backward for part in _parts(call)))


def _parts(call: Call) -> list[Call]:
    if call.target is not aten.convolution_backward.default:
        return [call]
    *shared, (wants_input, wants_weight, wants_bias) = call.args
    _, images, filters, _, stride = shared[:5]
    # With strides it is the input's gradient that has the larger workspace.
    gains = max(stride) == 1 and operators.is_weight_small(images.numel, filters.numel)
    if not (wants_input and wants_weight and gains):
        return [call]
    of_input, *of_weights = call.results
    return [
        replace(call, args=(*shared, [False, True, wants_bias]), results=(None, *of_weights)),
        replace(call, args=(*shared, [True, False, False]), results=(of_input, None, None)),
    ]
