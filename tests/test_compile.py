"""`compile=True` fuses kernels, and still keeps the budget and eager's results."""

import copy
import random

import pytest
import torch
import torch._inductor.config
import torch.nn.functional as F
from needs import cpp_compiler
from torch import nn
from training import (
    assert_keeps_budget,
    assert_same,
    assert_trains_as_eager,
    gradients,
    measured_peak,
)

import lowwater
from lowwater.torch.compat import inductor
from lowwater.torch.planning import search as searching
from lowwater.torch.rewriting.fusing import compiling, windows
from lowwater.torch.trace import Ref

pytestmark = pytest.mark.filterwarnings("error:Inductor cannot compile")


@pytest.fixture(autouse=True)
def seeded():
    cpp_compiler()
    torch.manual_seed(0)


def is_fused(step, name=""):
    kinds = (kind.split('"')[0] for kind in lowwater.plan_of(step).graph_json.split('"fused.')[1:])
    return any(name in kind for kind in kinds)


def assert_close_to_eager(loss, model, *inputs, budget="min", tolerance=1e-4):
    return assert_trains_as_eager(loss, model, [inputs] * 2, budget, tolerance, compile=True)


def classify(model, x, y):
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def batch_norm(channels):
    norm = nn.BatchNorm2d(channels)
    norm.num_batches_tracked = None  # The comparison takes only floats.
    return norm


def gated_layers(depth=3):
    return nn.ModuleList(nn.Linear(64, 64) for _ in range(depth))


def gated(layers, x):
    for layer in layers:
        hidden = layer(x)
        x = hidden * torch.sigmoid(hidden * x.shape[0] ** -0.1)
    return x.sum()


def test_a_convolutional_network_keeps_its_budget_and_its_running_statistics():
    blocks = (
        (nn.Conv2d(8, 8, 3, padding=1, bias=False), batch_norm(8), nn.ReLU(inplace=True))
        for _ in range(6)
    )
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    x = torch.randn(4, 8, 32, 32)

    def loss(model, x):
        return model(x)[0, 0].square().sum()

    step = assert_close_to_eager(loss, model, x, budget="70%", tolerance=1e-3)
    assert is_fused(step, "normalize+relu")
    assert lowwater.plan_of(step).extra_cost > 0
    assert_keeps_budget(step, model, x)


def test_a_fused_loss_goes_below_the_unfused_floor_with_eagers_dropout_masks():
    model = nn.Sequential(nn.Linear(16, 64), nn.Dropout(0.2), nn.Linear(64, 1000))
    batch = torch.randn(2, 256, 16), torch.randint(1000, (2, 256))
    batch[1][:, :9] = -100
    step = assert_close_to_eager(classify, model, *batch)
    plain = lowwater.fit(classify, "min")
    plain(model, *batch).backward()
    assert assert_keeps_budget(step, model, *batch) < lowwater.plan_of(plain).floor_bytes / 2

    for wrong in (1000, -1):
        batch[1][0, 20] = wrong
        with pytest.raises((IndexError, RuntimeError), match="out of"):
            step(model, *batch)


def test_new_lengths_keep_the_budget_and_compile_nothing_after_the_second(no_kernels):
    model = gated_layers()
    reference = copy.deepcopy(model)
    step = lowwater.fit(gated, "1MiB", compile=True, exact=True)
    counts = []
    for length in (700, 640, 333, 801, 512):
        x = torch.randn(length, 64)
        model.zero_grad(set_to_none=False)
        reference.zero_grad()
        assert_keeps_budget(step, model, x)
        gated(reference, x).backward()
        assert_same(gradients(model), gradients(reference), 1e-4)
        counts.append(sum(len(family.kernels) for family in compiling._families.values()))
    assert 0 < counts[0] <= 4  # The layers share their kernels.
    assert set(counts[1:]) == {2 * counts[0]}


def test_a_graph_break_under_autocast():
    def loss(layers, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = F.silu(layers[0](x) * 2)
        torch._dynamo.graph_break()
        with torch.autocast("cpu", torch.bfloat16):
            return layers[2](F.silu(layers[1](x) * 2))[:8].float().square().mean()

    model, x = gated_layers(), torch.randn(1024, 64)
    step = assert_close_to_eager(loss, model, x, tolerance=2e-2)
    assert lowwater.plan_of(step).graphs == 2
    assert is_fused(step, "silu")
    assert_keeps_budget(step, model, x)


def test_what_inductor_cannot_compile_stays_eagers(monkeypatch, no_kernels):
    def refuse(*_):
        raise NotImplementedError("no lowering")

    monkeypatch.setattr(inductor, "compile_function", refuse)
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh(), nn.Linear(64, 64))
    batch = torch.randn(512, 64), torch.randint(64, (512,))
    with pytest.warns(UserWarning, match="stays unfused: no lowering"):
        step = assert_close_to_eager(classify, model, *batch, tolerance=0)
    assert not is_fused(step)
    assert_keeps_budget(step, model, *batch)


def test_a_missing_compiler_is_an_error(no_kernels, tmp_path):
    absent = torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "absent++"),)})
    with absent, pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        lowwater.fit(gated, compile=True)(gated_layers(), torch.randn(512, 64))


class Around(nn.Module):
    """Gives `function` an activation of shape (8, 12, 16, 16), and weighs what it returns."""

    def __init__(self, function):
        super().__init__()
        self.first, self.function = nn.Conv2d(3, 12, 1, bias=False), function

    def forward(self, x):
        result = self.function(self.first(x))
        return (result.flatten() * torch.randn(result.numel())).sum()


def changed_in_part(x):
    doubled = x * 2
    earlier = doubled + 1
    doubled[:, :3] = 0
    return (earlier.tanh() * doubled).mul_(3)


def masked_softmax(x):
    # A whole row is masked, and with dropout attention takes its unfused form.
    return F.scaled_dot_product_attention(x, x, x, torch.ones(16, 16).tril(-1).bool(), 0.1)


CLASSES = torch.randint(12, (8, 16, 16), generator=torch.Generator().manual_seed(0))
WEIGHTS = torch.linspace(0.5, 2, 12)
REWRITTEN = {
    "batch norm, bare": lambda: nn.BatchNorm2d(12, affine=False, track_running_stats=False),
    "batch norm, frozen": lambda: nn.Sequential(batch_norm(12).eval(), nn.Tanh()),
    "layer norm": lambda: nn.Sequential(nn.LayerNorm((16, 16)), nn.GELU()),
    "layer norm, no bias": lambda: nn.LayerNorm(16, bias=False),
    "rms norm": lambda: lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(),
    "softmax": lambda: nn.Softmax(1),
    "masked softmax": lambda: masked_softmax,
    "weighted loss": lambda: lambda x: F.cross_entropy(x, CLASSES, WEIGHTS, ignore_index=3),
    "smoothed loss": lambda: lambda x: F.cross_entropy(x, CLASSES, label_smoothing=0.1),
    "loss by pixel": lambda: lambda x: F.cross_entropy(x, CLASSES, WEIGHTS, reduction="none"),
    "summed loss": lambda: lambda x: F.cross_entropy(x, CLASSES, reduction="sum"),
    "views": lambda: lambda x: (x.tanh() * 2).transpose(2, 3)[:, 1:].exp() * x[:, :-1],
    "a change to a slice": lambda: changed_in_part,
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_the_rewrite_keeps_eagers_results(name, uncompiled):
    model = Around(REWRITTEN[name]())
    x = torch.randn(8, 3, 16, 16)
    assert is_fused(assert_close_to_eager(lambda model, x: model(x), model, x, tolerance=2e-3))


def test_slices_are_fused_and_share_their_kernels(uncompiled):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 1000))
    batch = torch.randn(1024, 16), torch.randint(1000, (1024,))
    step = assert_close_to_eager(classify, model, *batch, budget="2MiB")
    assert lowwater.plan_of(step).split
    assert is_fused(step, "log_softmax")
    assert all(len(family.kernels) <= 2 for family in compiling._families.values())


def test_the_caller_may_change_logits_that_only_the_fused_backward_reads(uncompiled):
    def loss_and_logits(layer, x, y):
        logits = layer(x)
        return F.cross_entropy(logits, y), logits

    model, batch = nn.Linear(64, 64), (torch.randn(512, 64), torch.randint(64, (512,)))
    expected = torch.autograd.grad(loss_and_logits(model, *batch)[0], model.weight)
    loss, logits = lowwater.fit(loss_and_logits, "100%", compile=True)(model, *batch)
    logits.detach().zero_()
    assert_same(torch.autograd.grad(loss, model.weight), expected, 1e-5)


def test_a_maximum_is_found_again_in_the_backward():
    def loss(layer, x):
        hidden = F.gelu(layer(x))
        return hidden.masked_fill(hidden == hidden.detach().amax(1, keepdim=True), 0).sum()

    assert is_fused(assert_close_to_eager(loss, nn.Linear(64, 64), torch.randn(1024, 64)))


def test_an_input_that_eager_does_not_save_may_change_before_the_backward(uncompiled):
    def loss(layer, x, gate):
        return (layer(x) * gate.exp()).tanh().sum()

    model, x, gate = nn.Linear(64, 64), torch.randn(256, 64), torch.randn(256, 64)
    expected = torch.autograd.grad(loss(model, x, gate), model.weight)
    value = lowwater.fit(loss, "100%", compile=True)(model, x, gate)
    gate.zero_()
    assert_same(torch.autograd.grad(value, model.weight), expected, 1e-5)


def test_a_window_moved_to_an_operand_sees_the_same_elements():
    def ref(tensor):
        return Ref(0, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def shuffled(tensor):
        return tensor.permute(draw.sample(range(tensor.dim()), tensor.dim()))

    draw, storage, moved = random.Random(0), torch.arange(4096), 0
    for _ in range(500):
        result = shuffled(torch.empty([draw.choice([1, 2, 4, 6]) for _ in range(3)]).long())
        shape = [draw.choice([1, size, size]) for size in result.shape]
        stride = draw.choice([result.stride(), [draw.randrange(40) for _ in shape]])
        operand = storage.as_strided(shape, stride, draw.randrange(9))
        result.copy_(operand)
        flat = result.as_strided([result.numel()], [1])
        rows = draw.choice([n for n in range(1, 13) if flat.numel() % n == 0])
        window = shuffled(draw.choice([result, flat.view(rows, -1)]))
        window = window[draw.randrange(len(window)) :: draw.choice([1, 2])]

        spread = windows.broadcast(ref(operand), ref(result))
        if seen := windows.through(ref(window), ref(result), spread):
            assert torch.equal(storage.as_strided(seen.shape, seen.stride, seen.offset), window)
            moved += 1
    assert moved > 300


class Observe(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, largest):
        ctx.largest = largest
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.largest.copy_(gradient.abs().max())
        return gradient, None


def averaged(model, x):
    model.seen.data = 0.9 * model.seen.data + model.bias.data[0]
    return (model(x) * model.seen).sum()


UNTRACEABLE = {
    "a backward that writes": lambda model, x: Observe.apply(model(x), model.seen).sum(),
    "an assignment to data": averaged,
    "an offset in the storage": lambda model, x: model(x.as_strided((4, 8), (8, 1), 40)).sum(),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_a_trace_cannot_hold_is_recorded(name):
    model = nn.Linear(8, 8)
    model.register_buffer("seen", torch.ones(()))
    assert_close_to_eager(UNTRACEABLE[name], model, torch.randn(16, 8)[4:], tolerance=0)


def test_what_dynamo_does_not_guard_is_recorded():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    step = lowwater.fit(lambda x: model(x).sum(), compile=True)
    plain = step(x)
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: output * 2):
        assert step(x) == 2 * plain
    with torch.autograd.forward_ad.dual_level():
        dual = step(torch.autograd.forward_ad.make_dual(x, x))
        assert torch.autograd.forward_ad.unpack_dual(dual).tangent is not None


def test_a_draw_may_name_its_device():
    def loss(layer, x):
        return (layer(x) * torch.rand(4, 1, device=x.device)).sum()

    assert_close_to_eager(loss, nn.Linear(8, 8), torch.randn(4, 8), tolerance=0)


def test_one_hot_still_checks_its_classes():
    step = lowwater.fit(lambda w, y: (w * F.one_hot(y, 4)).sum(), compile=True)
    with pytest.raises(RuntimeError, match="out of range"):
        step(torch.ones(4, requires_grad=True), torch.tensor([4]))


def test_a_budget_that_only_the_recorder_meets_is_met(uncompiled):
    def loss_and_logits(layer, x, y):
        logits = layer(x)
        return F.cross_entropy(logits, y), logits

    model, batch = nn.Linear(8, 1000), (torch.randn(512, 8), torch.randint(1000, (512,)))
    step = lowwater.fit(loss_and_logits, "1MiB", compile=True)
    for _ in range(2):
        assert measured_peak(lambda *args: step(*args)[0], model, *batch) <= 2**20
    assert lowwater.plan_of(step).graphs == 0


def test_a_later_process_takes_its_plan_from_disk(monkeypatch, tmp_path):
    def plan():
        step = lowwater.fit(gated, "min", compile=True)
        step(model, x).backward()
        return lowwater.plan_of(step).source()

    def search(*args, **options):
        searches.append(options)
        return real_search(*args, **options)

    model, x, searches, real_search = gated_layers(), torch.randn(16, 64), [], searching.search
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(searching, "search", search)
    first = plan()
    assert (plan(), len(searches)) == (first, 1)
    [stored] = (tmp_path / "lowwater").iterdir()
    for damage in ("", "[[1, 0], true]", "[[-1], true]", "7"):
        stored.write_text(damage)
        assert plan() == first
    assert len(searches) == 5


def test_dynamo_is_patched_only_while_it_compiles():
    seen, before = [], (torch._dynamo.trace_rules.check, torch._dynamo.config.recompile_limit)

    @torch.compiler.disable
    def look():
        seen.append((torch._dynamo.trace_rules.check, torch._dynamo.config.recompile_limit))

    def loss(layer, x):
        x = layer(x)
        look()
        return layer(x).sum()

    lowwater.fit(loss, compile=True)(nn.Linear(4, 4), torch.randn(2, 4)).backward()
    assert seen == [before]


def test_a_step_that_is_traced_anew_at_every_call_ends_up_recorded():
    def loss(layer, x):
        seen.append(x)
        return layer(x).sum() * len(seen)

    seen, model, graphs = [], nn.Linear(2, 2), []
    step = lowwater.fit(loss, compile=True)
    for _ in range(10):
        step(model, torch.ones(2, 2)).backward()
        graphs.append(lowwater.plan_of(step).graphs)
    assert graphs == [1] * 8 + [0] * 2


def test_a_view_that_crosses_a_break_may_be_changed_in_place():
    def loss(layer, x):
        out, chosen = layer(x).clone(), x.view(-1, 8)[:, 0] > 0
        out.view(-1, 8)[chosen] += layer(x.view(-1, 8)[chosen])
        return out.square().mean()

    assert_close_to_eager(loss, nn.Linear(8, 8), torch.randn(2, 6, 8))
