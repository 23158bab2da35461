"""Every variant of a trace against eager, and then splitting as a user of `fit` meets it."""

import copy
import random
from dataclasses import replace
from itertools import product, takewhile

import pytest
import torch
import torch.nn.functional as F
from meter import peak_bytes
from torch import fx, nn

import lowwater
from lowwater.torch.kernels import execution
from lowwater.torch.rewriting import splitting
from lowwater.torch.rewriting.splitting import windows
from lowwater.torch.running import source
from lowwater.torch.trace import Call, Ref
from lowwater.torch.tracing.capture.template import Template


def trace_of(step, tensors):
    """`step` returns a tuple that starts with its loss. Skipping Dynamo keeps the tests quick."""
    graph = fx.Graph()
    inputs = tuple(graph.placeholder(f"t{i}") for i in range(len(tensors)))
    graph.output(graph.call_function(step, inputs))
    template = Template(fx.GraphModule(nn.Module(), graph), tensors, None)
    return template.trace(frozenset([0]), ())


def run_in_order(trace, tensors):
    live = {i: tensor.detach() for i, tensor in enumerate(tensors)} | trace.constants
    live |= {v: torch.ones((), dtype=trace.values[v].layout.dtype) for v in trace.tangents}
    for call in trace.forward + trace.backward:
        assert live.keys().isdisjoint(call.writes)
        copies = {old: execution.copy_storage(live[old]) for old, _ in call.updates}
        live |= source.for_one_call(call, trace.values)(live | copies)

    def read(ref):
        return execution.window(live[ref.value], ref, trace.values[ref.value].layout)

    return [*map(read, trace.outputs)], {g.input: read(g.refs[0]) for g in trace.gradients}


def assert_near(ours, theirs, tolerance, scale=0.0):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    ours, theirs = ours.double(), theirs.double()
    assert torch.equal(ours.isnan(), theirs.isnan())
    error, size = (ours - theirs).nan_to_num().norm(), theirs.nan_to_num().norm()
    assert error <= tolerance * max(size, scale)


def checked_variants(step, tensors, tolerance=1e-5):
    torch.manual_seed(1)
    outputs = step(*tensors)
    state = torch.get_rng_state()
    trained = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    found = torch.autograd.grad(outputs[0], [tensors[i] for i in trained], allow_unused=True)
    gradients = {i: g for i, g in zip(trained, found, strict=True) if g is not None}
    # A gradient that is zero in exact arithmetic has no relative error to speak of.
    scale = max(gradient.nan_to_num().norm() for gradient in gradients.values()) / 10

    trace = trace_of(step, tensors)
    variants = list(splitting.variants(trace))
    for variant in variants:
        assert variant.is_split
        assert variant.saved_outputs == trace.saved_outputs
        torch.manual_seed(1)
        our_outputs, our_gradients = run_in_order(variant, tensors)
        assert torch.equal(torch.get_rng_state(), state)
        for ours, theirs in zip(our_outputs, outputs, strict=True):
            assert_near(ours, theirs, tolerance)
        assert our_gradients.keys() == gradients.keys()
        for position, theirs in gradients.items():
            assert_near(our_gradients[position], theirs, tolerance, scale)
    return variants


def largest_made(trace):
    """In elements, leaving out dropout's masks, which are always whole."""
    calls = (call for call in trace.forward + trace.backward if call.draw is None)
    return max(trace.values[value].layout.numel for call in calls for value in call.writes)


def weights(*shapes, dtype=torch.float32):
    return [(torch.randn(s, dtype=dtype) / s[-1] ** 0.5).requires_grad_() for s in shapes]


WORDS, WIDTH = 67, 3
ARRANGEMENTS = {
    "flat": lambda z, y: (z.flatten(0, 1), y.flatten()),
    "shifted": lambda z, y: (z[:, :-1].contiguous().view(-1, WORDS), y[:, 1:].reshape(-1)),
    "prompt dropped": lambda z, y: (z[:, 5:].reshape(-1, WORDS), y[:, 5:].reshape(-1)),
    "transposed": lambda z, y: (z.transpose(1, 2), y),
    "shifted and transposed": lambda z, y: (z[:, :-1].transpose(1, 2), y[:, 1:]),
}
SCALINGS = [
    lambda z: z,
    lambda z: z * 0.5,
    lambda z: z.div_(2.0),
    lambda z: 3 * torch.tanh(z / 3),
    lambda z: z - z.amax(-1, keepdim=True).detach(),
]


@pytest.mark.parametrize(("arrangement", "seed"), list(product(ARRANGEMENTS, range(6))))
def test_a_head_and_its_loss_never_make_whole_logits(arrangement, seed):
    choose = random.Random(f"{arrangement} {seed}").choice
    torch.manual_seed(seed)
    batch, tokens = choose([(1, 37), (2, 19), (3, 16), (5, 11)])
    scaling, smoothing = choose(SCALINGS), choose([0.0, 0.1])
    reduction, ignored = ["mean", "sum", "none"][seed % 3], choose([-100, 0])
    has_bias, is_tied, is_weighted = (choose([False, True]) for _ in range(3))
    is_mixed = seed % 4 == 3
    targets = torch.randint(WORDS, (batch, tokens))
    targets.view(-1)[: batch * tokens // 2] = ignored  # Some slices have nothing else.

    def step(table, head, bias, ids, targets, class_weights):
        with torch.autocast("cpu", enabled=is_mixed):
            hidden = F.embedding(ids, table).tanh()
            logits = F.linear(hidden, table if is_tied else head, bias if has_bias else None)
        loss = F.cross_entropy(
            *ARRANGEMENTS[arrangement](scaling(logits.float()), targets),
            weight=class_weights if is_weighted else None,
            ignore_index=ignored,
            reduction=reduction,
            label_smoothing=smoothing,
        )
        return (loss.square().mean(),)

    data = [torch.randint(WORDS, (batch, tokens)), targets, torch.rand(WORDS)]
    tensors = weights((WORDS, WIDTH), (WORDS, WIDTH), (WORDS,)) + data
    variants = checked_variants(step, tensors, 2e-2 if is_mixed else 1e-5)
    assert variants
    assert all(largest_made(variant) <= batch * tokens * WORDS / 3 for variant in variants)


LOSSES = {
    "gathered": lambda z, y: -z.log_softmax(-1).gather(-1, y[..., None]).mean(),
    "log sum": lambda z, y: (z.logsumexp(-1) - z.gather(-1, y[..., None])[..., 0]).sum(),
    "by hand": lambda z, y: (z.exp() / z.exp().sum(-1, keepdim=True)).square().mean(),
    "z loss": lambda z, y: (
        F.cross_entropy(z.flatten(0, 1), y.flatten()) + z.logsumexp(-1).square().mean()
    ),
    "padded words": lambda z, y: F.cross_entropy(z[..., :60].flatten(0, 1), y.flatten() % 60),
    "all ignored": lambda z, y: F.cross_entropy(z.flatten(0, 1), y.flatten() * 0 - 100),
}


@pytest.mark.parametrize("name", LOSSES)
def test_other_losses_are_cut_too(name):
    torch.manual_seed(0)
    tensors = [*weights((2, 17, WIDTH), (WORDS, WIDTH)), torch.randint(WORDS, (2, 17))]
    variants = checked_variants(lambda x, w, y: (LOSSES[name](F.linear(x, w), y),), tensors)
    assert largest_made(variants[0]) <= 2 * 17 * WORDS / 3


@pytest.mark.parametrize("is_saved", [False, True])
def test_returned_logits_are_the_only_whole_ones(is_saved):
    def step(x, w, y):
        logits = F.linear(x, w).tanh() if is_saved else F.linear(x, w)
        return F.cross_entropy(logits, y), logits

    torch.manual_seed(0)
    tensors = [*weights((41, WIDTH), (WORDS, WIDTH)), torch.randint(WORDS, (41,))]
    variant = checked_variants(step, tensors)[0]
    made = [v for call in variant.forward + variant.backward for v in call.results if v is not None]
    assert [variant.values[v].layout.numel for v in made].count(41 * WORDS) == 1


def test_low_precision_sums_do_not_lose_their_small_terms():
    # In bfloat16, 256 + 1 is 256: a running sum would drop every row after the first.
    x = torch.ones(64, 2, dtype=torch.bfloat16)
    x[0] = 256
    tensors = [x, *weights((WORDS, 2), dtype=torch.bfloat16)]
    variants = checked_variants(lambda x, w: (F.linear(x, w).float().sum(),), tensors, 1e-2)
    assert len(variants) > 1


def gated(x, up, gate, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def gated_at_once(x, up, gate, down):
    first, second = F.linear(x, torch.cat([up, gate])).chunk(2, -1)
    return F.linear(F.silu(first) * second, down)


def gelu_with_dropout(x, up, _gate, down):
    return F.linear(F.dropout(F.gelu(F.linear(x, up)), 0.3), down)


def normalised_inside(x, up, gate, down):
    return F.linear(F.layer_norm(F.linear(x, up).relu_(), up.shape[:1], gate[:, 0] * 1), down)


@pytest.mark.parametrize("block", [gated, gated_at_once, gelu_with_dropout, normalised_inside])
@pytest.mark.parametrize("rows", [(1, 53), (3, 18)])
def test_mlp_blocks(block, rows):
    def step(x, *matrices):
        for _ in range(2):
            x = x + block(F.layer_norm(x, (4,)), *matrices)
        return (x.square().mean(),)

    torch.manual_seed(0)
    variants = checked_variants(step, weights((*rows, 4), (24, 4), (24, 4), (4, 24)))
    assert largest_made(variants[0]) <= rows[0] * rows[1] * 24 * 0.6


@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (1, 4), (2, 3), (5, 2)])
@pytest.mark.parametrize("mask", ["causal", "padding", "learned"])
def test_attention_with_dropout(batch, heads, mask):
    def step(q, k, v, bias, padding):
        masks = {"causal": None, "padding": padding, "learned": bias}
        mixed = F.scaled_dot_product_attention(q, k, v, masks[mask], 0.2, mask == "causal")
        return (mixed.square().sum(),)

    torch.manual_seed(0)
    tensors = weights(*[(batch, heads, 24, 2)] * 3, (heads, 24, 24))
    variants = checked_variants(step, [*tensors, torch.rand(batch, 1, 1, 24) > 0.2])
    assert variants
    if batch > 1:
        assert largest_made(variants[0]) <= batch * heads * 24 * 24 / 2


@pytest.mark.parametrize("shared_heads", [1, 2, 4])
def test_fused_attention(shared_heads):
    def step(x, wq, wk, wv, mask):
        q, k, v = (F.linear(x, w).unflatten(-1, (-1, 8)).transpose(1, 2) for w in (wq, wk, wv))
        mixed = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return (mixed.square().sum(),)

    torch.manual_seed(0)
    tensors = weights((4, 6, 3), (32, 3), *[(8 * shared_heads, 3)] * 2)
    variant = checked_variants(step, [*tensors, torch.randn(4, 1, 6, 6)])[0]
    assert sum("attention" in call.kind for call in variant.backward) == 4


@pytest.mark.parametrize("has_batch_norm", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_are_cut_by_batch_but_batch_norm_is_not(has_batch_norm, layout):
    def step(x, first, bias, second):
        wide = F.conv2d(x, first, bias, padding=1)
        if has_batch_norm:
            wide = F.batch_norm(wide, None, None, training=True)
        return (F.conv2d(F.max_pool2d(wide.relu(), 2), second).square().mean(),)

    torch.manual_seed(0)
    images = torch.randn(5, 2, 8, 8).contiguous(memory_format=layout)
    variant = checked_variants(step, [images, *weights((12, 2, 3, 3), (12,), (2, 12, 1, 1))])[0]
    assert (largest_made(variant) == 5 * 12 * 64) == has_batch_norm


# Each keeps its input's shape. Many mix rows, or view them in a way that no cut survives.
LAYERS = [
    lambda x, w: F.linear(x, w),
    lambda x, w: F.linear(x, w, w[0]).tanh(),
    lambda x, w: (w @ x.transpose(1, 2)).transpose(1, 2),
    lambda x, w: x @ x.transpose(1, 2) @ x / 50,
    lambda x, w: x.softmax(0) + x.log_softmax(1) * x.softmax(2),
    lambda x, w: x - x.mean(),
    lambda x, w: x - x.mean(1, keepdim=True),
    lambda x, w: x * x.sum(0).sigmoid(),
    lambda x, w: x * x.square().mean(-1, keepdim=True).add(1).rsqrt(),
    lambda x, w: x / (x.var(-1, keepdim=True) + x.norm(dim=1, keepdim=True) + 1),
    lambda x, w: x + x.max(1, keepdim=True).values,
    lambda x, w: x.cumsum(1) / 4,
    lambda x, w: x + x[:1] * x[:, -1:],
    lambda x, w: x * x.flip(1),
    lambda x, w: torch.cat([x[:, 1:], x[:, :1]], 1),
    lambda x, w: torch.cat([-x[..., 3:], x[..., :3]], -1),
    lambda x, w: F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0)),
    lambda x, w: x + x[:, ::2].sum(1, keepdim=True),
    lambda x, w: x.transpose(0, 1).contiguous().sin().transpose(0, 1),
    lambda x, w: x.transpose(1, 2).reshape(x.shape),
    lambda x, w: F.layer_norm(x, x.shape[-1:], w[0], w[1]),
    lambda x, w: F.layer_norm(x, x.shape[1:]),
    lambda x, w: F.dropout(x, 0.25),
    lambda x, w: x + torch.rand_like(x),
    lambda x, w: (x * 2).add_(x).masked_fill_(x > 1, 0.5),
    lambda x, w: (x * 2).transpose(0, 2).mul_(3).transpose(0, 2),
    lambda x, w: torch.where(x > 0, x, w[0]),
    lambda x, w: F.elu(x) + F.leaky_relu(x) + F.softplus(x) + F.hardswish(x) + F.mish(x),
    lambda x, w: (y := x.clone(), y[:, 0].mul_(2))[0],
]


@pytest.mark.parametrize("seed", range(5))
def test_random_programs(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    split = 0
    for _ in range(6):
        layers = [(rng.choice(LAYERS), rng.random() < 0.3) for _ in range(rng.randint(2, 5))]

        def step(x, up, w, down, layers=layers):
            x = F.linear(x, up)
            for layer, is_residual in layers:
                x = layer(x, w) + x if is_residual else layer(x, w)
            return (F.linear(x, down).square().mean(),)

        rows = rng.choice([1, 2, 3, 4]), rng.choice([2, 5, 8])
        tensors = weights((*rows, 2), (8, 2), (8, 8), (2, 8), dtype=torch.float64)
        split += bool(checked_variants(step, tensors, 1e-10))
    assert split


def test_a_relocated_window_has_the_same_elements():
    rng = random.Random(0)
    storage, found = torch.arange(120), 0

    def random_box():
        shape = rng.choice([(120,), (4, 30), (12, 10), (4, 3, 10), (2, 2, 3, 5, 2)])
        view = storage.view(shape).permute(rng.sample(range(len(shape)), len(shape)))
        spans = [rng.choice([(0, n), sorted(rng.sample(range(n + 1), 2))]) for n in view.shape]
        return windows.narrowed(Ref(0, storage.dtype, tuple(view.shape), view.stride()), spans)

    def read(tensor, ref):
        return tensor.as_strided(ref.shape, ref.stride, ref.offset)

    for _ in range(5000):
        region, ref = random_box(), random_box()
        if moved := windows.relocated(ref, region, 1):
            piece = read(storage, region).flatten().sort().values
            assert torch.equal(read(piece, moved), read(storage, ref))
            found += 1
    assert found > 500


def test_nothing_is_offered_if_every_wide_tensor_must_be_whole():
    def step(x, w):
        return (F.linear(x, w).sort(0).values[0, 0],)

    assert not list(splitting.variants(trace_of(step, weights((32, 4), (64, 4)))))


def test_a_deep_model_gets_fewer_slices_of_each_layer():
    def step(x, *matrices):
        for _ in range(40):
            x = x + gated(x, *matrices)
        return (x.sum(),)

    trace = trace_of(step, weights((256, 4), (512, 4), (512, 4), (4, 512)))
    sizes = [len(variant.forward + variant.backward) for variant in splitting.variants(trace)]
    assert 1 < max(sizes) / len(trace.forward + trace.backward) < 5


def test_no_gradient_crosses_an_effect_in_the_backward():
    def ready_before_the_effect(trace):
        calls = takewhile(lambda call: not call.is_effect, trace.backward)
        written = {value for call in calls for value in call.writes}
        return [gradient.refs[0].value in written for gradient in trace.gradients]

    tensors = weights((32, 4), (24, 4), (24, 4), (4, 24))
    trace = trace_of(lambda *tensors: (gated(*tensors).square().sum(),), tensors)
    effect = Call(print, (), {}, (), is_effect=True)
    for cut in range(len(trace.backward)):
        marked = replace(trace, backward=(*trace.backward[:cut], effect, *trace.backward[cut:]))
        variant = next(splitting.variants(marked))
        assert ready_before_the_effect(variant) == ready_before_the_effect(marked)


def test_an_input_changed_inside_a_chain_is_written_back_whole():
    def step(x, w, seen):
        wide = F.linear(x, w).tanh()
        seen.add_(wide.detach())
        return ((wide * seen).sum(),)

    x, w = weights((20, 2), (16, 2))
    tensors, expected = [x, w, torch.ones(20, 16)], torch.ones(20, 16)
    step(x, w, expected)
    variant = next(splitting.variants(trace_of(step, tensors)))
    ((_, last),) = variant.write_backs
    written, _ = run_in_order(replace(variant, outputs=(variant.values[last].layout,)), tensors)
    assert_near(written[0], expected, 1e-6)
    assert torch.equal(tensors[2], torch.ones(20, 16))


class Speller(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(1000, 8)
        self.mlp = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 8))

    def forward(self, ids):
        x = self.table(ids)
        return F.linear(x + self.mlp(x), self.table.weight)


def next_word_loss(model, ids):
    return F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def loss_after_a_break(model, ids):
    logits = model(ids)
    torch._dynamo.graph_break()
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def break_before_the_head(model, ids):
    hidden = model.mlp(model.table(ids))
    torch._dynamo.graph_break()
    return F.cross_entropy(F.linear(hidden, model.table.weight).flatten(0, 1), ids.flatten())


LOGITS_BYTES = 2 * 128 * 1000 * 4


def assert_trains(fitted, loss, budget, tokens=128):
    torch.manual_seed(0)
    model, ids = Speller(), torch.randint(1000, (2, tokens))
    twin = copy.deepcopy(model)
    for step, trained in ((loss, twin), (fitted, model)):
        torch.manual_seed(1)
        step(trained, ids).backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-5)
    measured = peak_bytes(lambda: fitted(model, ids).backward())
    assert measured <= lowwater.plan_of(fitted).peak_bytes <= budget


def refusal(loss, budget, **options):
    with pytest.raises(lowwater.BudgetError) as caught:
        lowwater.fit(loss, budget, **options)(Speller(), torch.randint(1000, (2, 128)))
    return caught.value


def test_fit_goes_below_the_floor_at_several_lengths():
    budget = LOGITS_BYTES // 2
    fitted = lowwater.fit(next_word_loss, budget)
    for tokens in (128, 101):
        assert_trains(fitted, next_word_loss, budget, tokens)
        plan = lowwater.plan_of(fitted)
        assert plan.split
        assert plan.floor_bytes > 4 * budget


@pytest.mark.parametrize("budget", ["min", 5 * LOGITS_BYTES])
def test_fit_does_not_split_unless_it_must(budget):
    fitted = lowwater.fit(next_word_loss, budget)
    assert_trains(fitted, next_word_loss, 5 * LOGITS_BYTES)
    assert not lowwater.plan_of(fitted).split


def test_exact_forbids_splitting():
    assert refusal(next_word_loss, LOGITS_BYTES, exact=True).least_bytes > 2 * LOGITS_BYTES


def test_the_least_budget_of_a_refusal_works():
    least = refusal(next_word_loss, 1000).least_bytes
    assert least < LOGITS_BYTES / 4
    assert_trains(lowwater.fit(next_word_loss, least), next_word_loss, least)


@pytest.mark.parametrize(
    ("loss", "logits"), [(break_before_the_head, 0.5), (loss_after_a_break, 2.5)]
)
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.usefixtures("uncompiled")
def test_a_broken_step_is_split(loss, logits, is_compiled):
    budget = int(logits * LOGITS_BYTES)
    fitted = lowwater.fit(loss, budget, compile=is_compiled)
    assert_trains(fitted, loss, budget)
    assert lowwater.plan_of(fitted).split
