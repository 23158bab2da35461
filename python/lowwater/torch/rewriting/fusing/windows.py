"""Moves a window from an elementwise result to an operand, so that no kernel holds a view."""

from dataclasses import replace

from lowwater.torch.trace import Ref


def broadcast(operand: Ref, like: Ref) -> Ref:
    """`operand` with the shape of `like`. A scalar stays one, since it promotes differently."""
    if not operand.shape:
        return operand
    missing = len(like.shape) - len(operand.shape)
    own = [0] * missing + [s * (n > 1) for n, s in zip(operand.shape, operand.stride, strict=True)]
    dims = zip(like.shape, like.stride, own, strict=True)
    stride = tuple(theirs if size == 1 else ours for size, theirs, ours in dims)
    return replace(operand, shape=like.shape, stride=stride)


def through(window: Ref, layout: Ref, operand: Ref) -> Ref | None:
    """The elements of `operand` behind `window`, if strides can describe them.

    `window` is on a result with the dense `layout`, and `operand` is broadcast to that.
    """
    if window == layout or not operand.shape:
        return operand
    offset, stride = operand.offset, list(window.stride)
    unplaced = {d for d, size in enumerate(window.shape) if size > 1 and window.stride[d]}
    for step, size, operand_step in _joint_dims(layout, operand):
        last = first = window.offset // step % size
        offset += first * operand_step
        for dim in [d for d in unplaced if step <= window.stride[d] < step * size]:
            hop, remainder = divmod(window.stride[dim], step)
            last += hop * (window.shape[dim] - 1)
            if remainder or last >= size:
                return None
            stride[dim] = hop * operand_step
            unplaced.remove(dim)
    if unplaced:
        return None
    return Ref(operand.value, operand.dtype, window.shape, tuple(stride), offset)


def _joint_dims(layout: Ref, operand: Ref) -> list[tuple[int, int, int]]:
    """(step, size, the operand's step) from the innermost, merged wherever both run on."""
    dims: list[tuple[int, int, int]] = []
    for step, size, theirs in sorted(zip(layout.stride, layout.shape, operand.stride, strict=True)):
        if size == 1:
            continue
        if dims and theirs == dims[-1][1] * dims[-1][2]:
            dims[-1] = (dims[-1][0], dims[-1][1] * size, dims[-1][2])
        else:
            dims.append((step, size, theirs))
    return dims
