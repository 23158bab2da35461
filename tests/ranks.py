"""Run by `torchrun`: trains a small transformer under each wrapper, fitted and not."""

import contextlib
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from meter import peak_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from training import assert_same

import lowwater

WIDTH, HEAD, TOKENS, WORDS = 32, 8, 64, 48


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), norm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        h = self.first(x)
        parts = (layer(h) for layer in (self.query, self.key, self.value))
        q, k, v = (part.unflatten(2, (-1, HEAD)).transpose(1, 2) for part in parts)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.dropout(F.gelu(self.up(self.second(x))), 0.1))


class Transformer(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(4))

    def forward(self, ids):
        x = self.words(ids)
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.flatten())


def traced_sum(tensor):
    return functional.wait_tensor(functional.all_reduce(tensor, "sum", dist.group.WORLD))


def in_place_sum(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def sync_batch_norm(all_reduce):
    """torch's SyncBatchNorm has no CPU kernels. This one communicates as it does, both ways."""

    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return all_reduce(tensor)

        @staticmethod
        def backward(ctx, gradient):
            return all_reduce(gradient)

    class SyncBatchNorm(nn.BatchNorm1d):
        def forward(self, x):
            sums = [t.sum((0, 1)) for t in (x, x.square(), torch.ones_like(x))]
            total, squares, count = Sum.apply(torch.stack(sums))
            mean = total / count
            self.running_mean.lerp_(mean.detach(), self.momentum)
            scale = (squares / count - mean.square() + self.eps).rsqrt()
            return (x - mean) * (scale * self.weight) + self.bias

    return SyncBatchNorm


def call(model, ids):
    return model(ids)


def data_parallel(model):
    return DistributedDataParallel(model, bucket_cap_mb=0.02)


def ddp_around_fit(fit, norm=nn.LayerNorm):
    model = data_parallel(fit(Transformer(norm)))
    return model, call, model.module


def ddp_inside_fit(fit):
    step = fit(call)
    return data_parallel(Transformer()), step, step


def ddp_with_traced_sync_batch_norm(fit):
    return ddp_around_fit(fit, sync_batch_norm(traced_sum))


def ddp_with_eager_sync_batch_norm(fit):
    return ddp_around_fit(fit, sync_batch_norm(in_place_sum))


def fsdp(fit, mesh=None, **options):
    model, mesh = Transformer(), mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=mesh, **options)
    step = fit(call)
    return model, step, step


def fsdp_left_gathered(fit):
    return fsdp(fit, reshard_after_forward=False)


def fsdp_resharded_to_two_ranks(fit):
    return fsdp(fit, reshard_after_forward=2)


def hsdp_with_accumulation(fit):
    return fsdp(fit, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def tensor_parallel(fit):
    model, mesh = Transformer(), init_device_mesh("cpu", (dist.get_world_size(),))
    styles = dict.fromkeys(("query", "key", "value", "up"), ColwiseParallel())
    for block in model.blocks:
        parallelize_module(block, mesh, styles | dict.fromkeys(("out", "down"), RowwiseParallel()))
    return fit(model), call, model


def undifferentiated_all_reduce(fit):
    def loss(model, ids):
        value = model(ids)
        dist.all_reduce(value)
        return value * 1

    step = fit(loss)
    return Transformer(), step, step


def train(model, step, rows):
    """The highest peak after the first step, which makes each `.grad`, and all that is left."""
    torch.manual_seed(rows)
    peaks = []
    for number in range(4):
        ids = torch.randint(WORDS, (rows, TOKENS))
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(number != 1)
        skips_sync = number == 1 and hasattr(model, "no_sync")
        with model.no_sync() if skips_sync else contextlib.nullcontext():
            peaks.append(peak_bytes(lambda ids=ids: step(model, ids).backward()))
    state = (*(p.grad for p in model.parameters()), *model.buffers())
    # DDP makes its buckets again in the second.
    return max(peaks[1 + hasattr(model, "no_sync") :]), [
        getattr(tensor, "_local_tensor", tensor) for tensor in state
    ]


def compare(scenario):
    rank = dist.get_rank()
    rows = 16 if scenario is tensor_parallel else 16 + 4 * rank
    eager_peak, expected = train(*scenario(lambda step: step)[:2], rows)
    budget = int(eager_peak * (0.9, 0.5, 0.7, 0.6)[rank])
    model, step, fitted = scenario(lambda step: lowwater.fit(step, budget, exact=True))
    peak, found = train(model, step, rows)
    plan = lowwater.plan_of(fitted)
    assert_same(found, expected)
    assert plan.measured_bytes <= budget
    # The meter misses a free on gloo's thread, so each collective may leave it a little high.
    assert peak <= 1.02 * budget, (peak, budget)
    figures = f"eager {eager_peak}, budget {budget}, measured {peak}"
    print(f"{scenario.__name__} on rank {rank}: {figures}\n", end="", flush=True)


def one_rank_cannot_fit():
    budget = "1KiB" if dist.get_rank() == 1 else "1GiB"
    train(*ddp_around_fit(lambda step: lowwater.fit(step, budget, exact=True))[:2], 16)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[1:]:
        if name == "one_rank_cannot_fit":
            one_rank_cannot_fit()
        else:
            compare(globals()[name])
    dist.destroy_process_group()
