"""The report, as Chromium shows it."""

import json

import pytest
import tflite_models
import torch
from browser import chromium, next_frame, opened, point_at
from command_line import command
from onnx import parser
from torch import nn
from training import mean_square, mlp

import lowwater

HOSTILE = [
    "</script><img src=x onerror=alert(1)>",
    "<!--<script>",
    "line\u2028break & \"quotes\" 'too' {data} $& \\u003c",
]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(tmp_path):
    """Runs `plan` on files, given by name and contents. Returns its answer and its page."""

    def report(files, *options, status=0):
        for name, contents in files.items():
            (tmp_path / name).write_bytes(contents)
        models, page = (tmp_path / name for name in files), tmp_path / "page.html"
        return command("plan", *models, "--report", page, *options, status=status), page

    return report


def graph(sizes, ops, **fields):
    tensors = [{"name": name, "bytes": size} for name, size in sizes.items()]
    head = {"format": "lowwater-graph", "version": 1, "tensors": tensors, "ops": ops}
    return json.dumps(head | fields).encode()


def op(name, reads, writes, **fields):
    return {"name": name, "reads": reads, "writes": writes, **fields}


def sections(page):
    return page.locator("section").evaluate_all("(all) => all.map((section) => section.id)")


def assert_figures(page, **expected):
    for name, count in expected.items():
        assert page.locator(f"#{name.replace('_', '-')} small").inner_text() == f"{count:,} bytes"


def assert_shows_rank(page, rank):
    assert_figures(
        page,
        before=rank["plain_peak_bytes"],
        peak=rank["peak_bytes"],
        floor=rank["floor_bytes"],
        arena_size=rank["arena_bytes"],
    )
    assert_data_agrees(page, rank["peak_bytes"], rank["plain_peak_bytes"])


def assert_data_agrees(page, peak, plain_peak):
    """At every step the tensors that are listed add up to what the checker counted."""
    view = json.loads(page.locator("#data").text_content())["views"][0]
    listed = [0] * len(view["held"])
    for _, size, shared, first, last, *_ in view["copies"]:
        for step in range(max(first, 0), min(last + 1, len(listed))):
            listed[step] += int(size) - int(shared) * (step == first)
    assert listed == [int(held) for held in view["held"]]
    assert (max(listed), max(map(int, view["heldBefore"]))) == (peak, plain_peak)


def assert_shows_plan(page, plan):
    assert_figures(
        page,
        before=plan.plain_peak_bytes,
        peak=plan.peak_bytes,
        budget=plan.budget_bytes,
        floor=plan.floor_bytes,
    )
    shown = page.locator("#cost dd").inner_text().partition("%")[0]
    assert float(shown) == pytest.approx(100 * plan.extra_cost, abs=0.051)


def plan_after(steps, loss, model, *inputs, **options):
    step = lowwater.fit(loss, **options)
    for _ in range(steps):
        step(model, *inputs).backward()
    return lowwater.plan_of(step)


@pytest.fixture(scope="module")
def plan():
    model = nn.ModuleDict({"body": nn.Sequential(mlp(3), mlp(3))})
    return plan_after(2, lambda m, x: m.body(x).sum(), model, torch.ones(256, 64), budget="60%")


def test_a_plan_that_offloads(browser, tmp_path):
    model, x = nn.ModuleDict({"body": mlp(12, 512)}), torch.ones(512, 512)
    options = {"budget": "30%", "exact": True, "offload": tmp_path}
    plan = plan_after(2, lambda m, x: m.body(x).sum(), model, x, **options)
    plan.report(path := tmp_path / "page.html")
    with opened(browser, path) as page:
        assert "offloaded" in sections(page)
        assert_shows_plan(page, plan)
        assert_data_agrees(page, plan.peak_bytes, plan.plain_peak_bytes)
        assert "compute sets the time" in page.locator("#offloaded p").inner_text()
        assert page.locator("#offloaded .name").first.inner_text().startswith("body")


def test_a_training_plan(browser, plan, tmp_path):
    plan.report(path := tmp_path / "page.html", sweep=True)
    assert path.read_text() == plan.report(sweep=True).html
    with opened(browser, path) as page:
        assert sections(page) == ["timeline", "live", "recomputed", "curve"]
        assert_shows_plan(page, plan)
        assert_data_agrees(page, plan.peak_bytes, plan.plain_peak_bytes)
        assert page.locator("#live .name").first.inner_text().startswith("body")
        assert point_at(page, "curve", 0, 1)[1] == f"{plan.sweep()[0].budget_bytes:,} bytes"

        title, operator, *_ = point_at(page, "timeline", 0.01, 0.1)
        assert (title, operator.rpartition(" in ")[2]) == ("Step 0", "body.0.0")
        page.mouse.down()
        page.mouse.up()
        assert page.locator("#live h2").inner_text() == "Live at step 0"
        page.get_by_text("Back to the peak").click()
        assert f"({plan.peak_bytes:,} bytes)" in page.locator("#live p").inner_text()


def test_a_notebook_shows_a_plan_that_cannot_reach_it(browser, plan, tmp_path):
    notebook = tmp_path / "notebook.html"
    notebook.write_text(f'<meta charset="utf-8"><h1>Notebook</h1>{plan._repr_html_()}')
    with opened(browser, notebook) as page:
        inner = page.frames[1]
        assert_shows_plan(inner, plan)
        assert inner.evaluate("origin") == "null"
        assert page.locator("h1").all_inner_texts() == ["Notebook"]


def with_a_break(model, x):
    hidden = model[:6](x)
    torch._dynamo.graph_break()
    return model[6:](hidden).square().mean()


def with_wide_logits(model, x):
    return nn.functional.cross_entropy(model(x) @ x.new_ones(64, 2048), x[:, 0].long())


@pytest.mark.parametrize(("loss", "budget"), [(with_a_break, "70%"), (with_wide_logits, "30%")])
def test_steps_that_are_not_one_plain_graph(browser, loss, budget, tmp_path):
    plan = plan_after(2, loss, mlp(4), torch.ones(512, 64), budget=budget)
    plan.report(path := tmp_path / "page.html")
    with opened(browser, path) as page:
        assert_shows_plan(page, plan)
        assert page.locator(".note").count() == plan.split == (loss is with_wide_logits)
        if plan.split:
            assert "curve shows the step in slices" in page.inner_text(".note")
        else:
            assert_data_agrees(page, plan.peak_bytes, plan.plain_peak_bytes)


@pytest.mark.parametrize("loss", [mean_square, with_a_break])
def test_fit_meets_the_budgets_of_a_sweep(loss):
    model, x = mlp(4), torch.ones(512, 64)
    plan = plan_after(2, loss, model, x, budget="90%")
    points = plan.sweep()
    assert (points[-1].budget_bytes, points[-1].extra_cost) == (plan.plain_peak_bytes, 0)
    for point in points[0], points[len(points) // 2]:
        chosen = plan_after(2, loss, model, x, budget=point.budget_bytes, exact=True)
        assert chosen.extra_cost == pytest.approx(point.extra_cost, rel=0.1)


def test_an_onnx_plan_with_segments(browser, report, tmp_path):
    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 18]>
        g (float[64, 64] x) => (float[128, 64] y) {
            a = Relu(x)  b = Softmax(a)  c = Exp(b)  y = Concat<axis = 0>(c, a)
        }""")
    for node in model.graph.node:
        node.name = f"/net/block/{node.op_type.lower()}/{node.op_type}"
    backends = tmp_path / "backends.toml"
    backends.write_text("[[backend]]\nname = 'npu'\nunsupported = ['Softmax']")
    answer, path = report({"model.onnx": model.SerializeToString()}, "--backends", backends)
    with opened(browser, path, color_scheme="dark") as page:
        assert sections(page) == ["timeline", "live", "arena", "segments"]
        assert_shows_rank(page, answer["ranks"][0])
        assert page.locator("#arena canvas").count() == len(answer["ranks"][0]["pool_bytes"]) == 2
        assert page.locator("#segments tbody tr").count() == 2
        assert "net/block" in page.locator("#live").inner_text()
        assert point_at(page, "segments", 0.2, 0.75)[0] == "Segment 1, on npu"


def test_a_tflite_plan_on_a_phone(browser, report):
    model = tflite_models.Model()
    net = model.main
    net.output(net.dense(net.unary("TANH", net.dense(net.input([1, 512]), 1024)), 16))
    for index, tensor in enumerate(net.table.tensors):
        tensor.name = f"model/dense_{index}/{'long' * 20};model/dense_{index}/BiasAdd"
    answer, path = report({"model.tflite": model.bytes()}, "--kernels", "reference")
    with opened(browser, path, viewport={"width": 360, "height": 700}) as page:
        assert sections(page) == ["timeline", "live", "arena"]
        assert_shows_rank(page, answer["ranks"][0])
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.locator("#live .name").first.inner_text().startswith("model/dense_")


def test_a_plan_of_two_ranks(browser, report):
    big_key = 2**53 + 1

    def rank(size):
        ops = [
            op("make", [], ["a", "b"]),
            op("sum_a", ["a"], [], collective={"key": 1}),
            op("sum_b", ["b"], [], collective={"key": big_key}),
        ]
        return graph({"a": size, "b": size}, ops)

    answer, path = report({"0.json": rank(1000), "1.json": rank(10)})
    with opened(browser, path) as page:
        assert_shows_rank(page, answer["ranks"][0])
        keys = page.locator("#collectives td:first-child").all_inner_texts()
        assert list(map(int, keys)) == answer["order"] == [big_key, 1]
        assert point_at(page, "collectives", 0.75, 0.25)[:2] == ["Key 1: sum_a", "Step 2 of rank 1"]
        page.locator("select").select_option(index=1)
        assert_figures(page, peak=20)


def test_names_stay_text_and_sizes_exact(browser, report):
    size = 2**57 + 1
    ops = [op(name, HOSTILE[:i], [name], kind=name, module=name) for i, name in enumerate(HOSTILE)]
    answer, path = report({"<b>.json": graph(dict.fromkeys(HOSTILE, size), ops, outputs=HOSTILE)})
    with opened(browser, path) as page:
        assert_shows_rank(page, answer["ranks"][0])
        assert_figures(page, peak=3 * size)
        tips = [point_at(page, "arena", 0.9, up) for up in (0.15, 0.5, 0.85)]
        assert {tip[0] for tip in tips} == set(HOSTILE)
        assert {tip[1].rpartition(" ")[2] for tip in tips} == {f"{n * size:,}" for n in range(3)}
        assert page.locator("img, b").count() == 0
        assert "<b>.json" in page.title()


def blocks(count):
    """A chain whose tensors all end in /Relu, as an exporter names them, and are all kept."""
    names = [f"/net/block{i // 4}/{'unit' * 12}{i % 4}/Relu" for i in range(count)]
    ops = [op(name, names[:i][-1:], [name]) for i, name in enumerate(names)]
    return graph({name: 4096 + 64 * i for i, name in enumerate(names)}, ops, outputs=names)


def test_the_arenas_tensors_can_be_searched_and_told_apart(browser, report):
    _, path = report({"model.json": blocks(8)})
    record = """window.drawn = new Set();
        const { fillText } = CanvasRenderingContext2D.prototype;
        CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
            drawn.add(text);
            fillText.call(this, text, ...rest);
        };"""
    with opened(browser, path) as page:
        page.evaluate(record + "0")
        page.get_by_label("Find a tensor").fill("BLOCK0 unit2")
        name = f"block0/{'unit' * 12}2/Relu"
        assert page.locator("#arena td:first-child").all_inner_texts() == [f"/net/{name}"]
        assert name in page.evaluate("[...drawn]")
        page.locator("#arena td button").click()
        assert point_at(page, "arena", 0.9, 0.5)[0] == f"/net/{name}"


def test_arrow_keys_keep_the_focus_the_groups_and_the_step_in_view(browser, report):
    _, path = report({"model.json": blocks(40)})
    with opened(browser, path) as page:
        group = page.locator("#live summary", has_text="block8")
        group.click()
        page.keyboard.press("ArrowLeft")
        assert page.inner_text("#live h2") == "Live at step 38"
        assert group.evaluate("(it) => it.parentNode.open && it === document.activeElement")

        point_at(page, "timeline", 0.26, 0.5)
        page.mouse.down()
        point_at(page, "timeline", 0.5, 0.5)
        page.mouse.up()
        assert page.inner_text("#live h2") in ("Live at step 18", "Live at step 19")
        for _ in range(8):
            page.keyboard.press("ArrowRight")
        last_in_view = point_at(page, "timeline", 0.98, 0.1)[0]
        assert page.inner_text("#live h2") == f"Live at {last_in_view.lower()}"


def test_a_phone_shows_whole_names_and_tables(browser, report):
    _, path = report({"model.json": blocks(3)}, "--sweep")
    phone = {"viewport": {"width": 320, "height": 640}, "has_touch": True, "is_mobile": True}
    with opened(browser, path, **phone) as page:
        is_cut = "(all) => all.some((it) => it.scrollWidth > it.clientWidth)"
        assert not page.locator("html, .table, .name").evaluate_all(is_cut)
        row = page.locator("#live div.row").first
        row.scroll_into_view_if_needed()
        next_frame(page)
        row.tap()
        assert page.locator("#tip:visible div").first.inner_text().endswith("unit2/Relu")


@pytest.mark.parametrize("size", [1023, 2304, 2816, 2**20 - 1, 2**30 - 50_000])
def test_sizes_round_as_the_commands_do(browser, report, capfd, size):
    _, path = report({"model.json": graph({"a": size}, [op("make", [], ["a"])])})
    lowwater._core.main(["lowwater", "plan", str(path.with_name("model.json"))])
    with opened(browser, path) as page:
        shown = page.inner_text("#floor dd").splitlines()[0]
    assert f"floor       {shown}\n" in capfd.readouterr().out


def test_a_missed_budget_says_why(browser, report):
    model = graph({"a": 2000, "b": 1000}, [op("make", [], ["a"]), op("use", ["a"], ["b"])])
    _, path = report({"model.json": model}, "--budget", "2KiB", "--sweep", status=1)
    with opened(browser, path) as page:
        assert "within 2.0 KiB. The least budget that works is 2.93 KiB" in page.inner_text("h1")
        assert "below the floor" in page.inner_text(".note")
        assert page.locator("#live .amount").all_inner_texts() == ["2.0 KiB", "1000 B"]


def test_an_empty_graph(browser, report):
    _, path = report({"model.json": graph({}, [])}, "--sweep")
    with opened(browser, path) as page:
        assert_figures(page, peak=0)


def test_zoom_finds_one_tensor_among_50_000(browser, report):
    count = 50_000
    ops = [op(f"op{i}", [f"t{i - 1}"] * (i > 0), [f"t{i}"]) for i in range(count)]
    _, path = report({"model.json": graph({f"t{i}": 64 for i in range(count)}, ops)})
    with opened(browser, path) as page:
        assert page.locator("*").count() < 500
        for _ in range(3):
            point_at(page, "arena", 0.49, 0.25)
            page.mouse.down()
            point_at(page, "arena", 0.51, 0.25)
            page.mouse.up()
            next_frame(page)
        names = {point_at(page, "arena", across, 0.25)[0] for across in (0.3, 0.4, 0.6, 0.7)}
        steps = [int(name[1:]) for name in names]
        assert abs(steps[0] - count / 2) < 500 and max(steps) - min(steps) <= 4
        page.locator("#arena").get_by_text("Zoom out").click()
        assert int(point_at(page, "arena", 0.99, 0.25)[0][1:]) > 0.98 * count
