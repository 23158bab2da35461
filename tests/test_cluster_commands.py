"""`lowwater mst` and `lowwater cluster`, on files as people save them."""

import csv
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from command_line import corruptions, in_process
from needs import shared
from numpy.testing import assert_array_equal

from lowwater.cluster import HDBSCAN, mst

CENTRES = np.repeat([[0, 0], [9, 1200], [-2000, 5]], 10, axis=0)
POINTS = np.round(CENTRES + np.random.default_rng(0).normal(size=(30, 2)), 4)
GRID = list(np.ndindex(3, 4, 2))


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Runs a command line on a file with the given contents. The answer also has the `table`."""
    monkeypatch.chdir(tmp_path)

    def run(contents, line="mst"):
        (tmp_path / "in").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        (tmp_path / "out.csv").unlink(missing_ok=True)
        answer = in_process(capfd, *line.split(), "in", "-o", "out.csv")
        assert (tmp_path / "out.csv").exists() == answer["ok"]
        if answer["ok"]:
            answer["table"] = pd.read_csv("out.csv")
        return answer

    return run


def rows(pattern, end="\n", points=POINTS):
    shuffled = np.random.default_rng(1).permutation(len(points)) * 7
    lines = (pattern.format(x=x, y=y, i=i, key=shuffled[i]) for i, (x, y) in enumerate(points))
    return end.join(lines) + end


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def assert_tree(answer, points, k=1):
    assert answer["ok"], answer["error"]
    edges, weights = mst(points, k)
    assert_array_equal(answer["table"][["from", "to"]], edges)
    assert_array_equal(answer["table"]["weight"], weights)


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
def test_a_metric_is_pythons(run, metric):
    answer = run(npy(POINTS), f"mst -k 3 --metric {metric}")
    assert answer["weight"] == pytest.approx(mst(POINTS, 3, metric=metric)[1].sum(), rel=1e-12)
    labels = run(npy(POINTS), f"cluster --metric {metric}")["table"]["label"]
    assert_array_equal(labels, HDBSCAN(metric=metric).fit_predict(POINTS))
    assert "row 0, counting from 0, is all zeros" in run(npy(GRID), "mst --metric cosine")["error"]


SAVED = {
    "bare": rows("{x},{y}"),
    "header": "x,y\n" + rows("{x},{y}"),
    "spaces after commas": "x, y\n" + rows("{x}, {y}"),
    "markdown": "```csv\nx,y\n" + rows("{x},{y}") + "```\n",
    "dates and seats": "day,x,y,seat\n" + rows("02.01.2024,{x},{y},{i}A"),
    "windows": "\ufeffX,Y\r\n" + rows("{x},{y}", "\r\n"),
    "bare with a mark": "\ufeff" + rows("{x},{y}", "\r"),
    "utf-16": ("x\ty\r\n" + rows("{x}\t{y}", "\r\n")).encode("utf-16"),
    "titles": "Survey of 2024\nExported,2025\n\n,\nx,y\n" + rows("{x},{y}", "\n\n \n") + ",\n",
    "title and no header": "Survey of 2024\n" + rows("{x},{y}"),
    "units": "id,x,y\n,m,m\n" + rows("{key},{x},{y}"),
    "decimal commas": rows("{x};{y}").replace(".", ","),
    "quoted decimal commas": rows('"{x}","{y}"').replace(".", ","),
    "thousands": rows('"{x:,}","{y:,}"'),
    "german thousands": "sep=;\nx;y\n" + rows("{x:,};{y:,}").translate({44: 46, 46: 44}),
    "typeset minus": rows("{x}|{y}").replace("-", "\u2212"),
    "savetxt": "# x y\n" + rows("{x:.18e} {y:.18e}"),
    "comment": "# made in the survey\n" + rows("{x} {y}"),
    "dashes as units": "id,x,y\n-,-,-\n" + rows("{key},{x},{y}"),
    "ids as text": rows("id_{i},{x},{y}"),
    "aligned": rows("{x:12} {y:12}  "),
    "trailing commas": "x,y,,\n" + rows("{x},{y},,"),
    "id": "ID,x,y\n" + rows("{key},{x},{y}"),
    "other ids": "x,userId,y,Row,point_id,class\n" + rows("{x},{i},{y},{i},{key},1"),
    "text": rows('"Route {i}, mile 5 6",{x},2024-01-02,{y}'),
    "text with semicolons": "tags,x,y\n" + rows("a;{i};b,{x},{y}"),
    "years as names": "name,2023,2024\n" + rows("p{i},{x},{y}"),
    "pandas": pd.DataFrame(POINTS).to_csv(),
    "pandas, no index": pd.DataFrame(POINTS).to_csv(index=False),
    "pandas, a text label": "0,1,kind\n" + rows("{x},{y},cat"),
    "pandas, a target": "0,1,target\n" + rows("{x},{y},{i}"),
    "pandas, an index and a label": ",0,1,label\n" + rows("{i},{x},{y},cat"),
    "nitric oxide": "NO,acid\n" + rows("{x},{y}"),
    "windows-1252": ("Länge (µm);Höhe\n" + rows("{x};{y}").replace(".", ",")).encode("cp1252"),
    "pandas, twice": ",Unnamed: 0,x,y\n" + rows("{i},{key},{x},{y}"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(run, name):
    assert_tree(run(SAVED[name]), POINTS)


@pytest.mark.parametrize(
    ("contents", "options", "points"),
    [
        ("5\n", "", [5]),
        ("0\n1\n3\n7\n", "", [0, 1, 3, 7]),
        ("0,1\n1,0\n1,1\n", "", [[0, 1], [1, 0], [1, 1]]),
        ("x,y\n0,5\n1,9\n2,4\n", "", [[0, 5], [1, 9], [2, 4]]),
        ("0,0\n1,0\n2,0\n", "", [[0, 0], [1, 0], [2, 0]]),
        ("1,2\n2,3\n3,9\n4,4\n", "", [[1, 2], [2, 3], [3, 9], [4, 4]]),
        ("".join(f"{i},{2 * i},7\n" for i in range(20)), "", [[i, 2 * i, 7] for i in range(20)]),
        ("".join(f"{i * i},0.5\n" for i in range(20)), "", [[i * i, 0.5] for i in range(20)]),
        ("".join(f"{a},{b},{c}\n" for a, b, c in GRID), "", GRID),
        ("".join(f"{a},{b}\n" for a, b in np.ndindex(40, 3)), "", list(np.ndindex(40, 3))),
        ("O3,NO\n1.5,7\n2.5,4\n", "", [[1.5, 7], [2.5, 4]]),
        ("0\n1152921504606846976\n", "", [0, 2.0**60]),
        (npy(np.array([[2**60 + 1, 0], [2**60 + 3, 5]])), "--columns 2", [0, 5]),
        ("row,col\n1,5\n2,9\n3,5\n", "", [[1, 5], [2, 9], [3, 5]]),
        ("t\n1,5\n2,25\n", "--decimal comma", [1.5, 2.25]),
        ("1,500;2\n2,250;3\n", "--decimal comma", [[1.5, 2], [2.25, 3]]),
        ("1,500;2\n2,250;3\n", "--decimal point", [[1500, 2], [2250, 3]]),
        ("0,1,2\n5,5,5\n1,1,3\n", "--header yes", [[5, 5, 5], [1, 1, 3]]),
        ("0,1,2\n5,5,5\n1,1,3\n", "--header no", [[0, 1, 2], [5, 5, 5], [1, 1, 3]]),
        ("id,Lat,Länge,z\n1,2,3,4\n5,7,9,0\n", "--columns LÄNGE,lat", [[3, 2], [9, 7]]),
        ("id,a,b,c\n1,2,3,4\n5,7,9,0\n", "--columns 1,3-4", [[1, 3, 4], [5, 9, 0]]),
        (npy(np.array([[1, 2, 3], [5, 9, 0]])), "--columns 3,1", [[3, 1], [0, 5]]),
    ],
)
def test_small_files_and_options(run, contents, options, points):
    assert_tree(run(contents, f"mst {options}"), points)


@pytest.mark.parametrize(
    ("contents", "line", "message"),
    [
        ("", "mst", "it is empty"),
        ("x,y\n", "cluster", "no column of numbers"),
        ("1,2\n\n3,4\n5\n", "mst", "line 4: it has 1 cell, but the table has 2"),
        ("x,y\r1,2\r3,4,5\r6,7", "cluster", "line 3: it has 3 cells, but the table has 2"),
        ("x,y\n1,2,3\n3,4,5\n", "mst", "line 2: it has 3 cells, but the table has 2"),
        ("x,y\n1,2\n3,\n", "mst", "line 3: column y has no value"),
        ("1,2\n3,inf\n", "mst", 'line 2: column 2 has "inf"'),
        ("NA,NA\n1,2\n3,5\n", "mst", 'line 1: column 1 has "NA"'),
        ("1,2O\n3,4\n5,7\n", "cluster", 'line 1: column 2 has "2O", which is not a number'),
        ("2O\n3\n5\n", "mst", 'line 1: column 1 has "2O"'),
        ("a,b\n#DIV/0!,#DIV/0!\n1,2\n", "cluster", 'line 2: column a has "#DIV/0!"'),
        ("name,size\na,big\nb,2\nc,4\n", "cluster", 'line 2: column size has "big"'),
        ("x,y,label\n1,2,0\n3,0\n4,4,1\n", "mst", "line 3: it has 2 cells"),
        ("1,2\n3,4\nx,y\n5,7\n", "mst", 'line 3: column 1 has "x"'),
        ("x,price\n1,$2\n3,$4\n", "mst", 'line 2: column price has "$2"'),
        ("1,5;2,5\n3,5;4.5\n", "mst", "not a number with a decimal comma"),
        ("1,500;2\n2,250;3\n", "mst", "--decimal"),
        ("t\n1,5\n2,25\n", "mst", "--decimal comma or --columns 1,2"),
        ("0,1,2\n5,5,5\n1,1,3\n", "mst", "--header"),
        (rows("{i},{x},{y}"), "mst", "column 1 has a different whole number in each row"),
        ("serial,x,y\n" + rows("{key},{x},{y}"), "cluster", "column serial has a different"),
        (rows("{i:.18e} {x} {y}"), "mst", "column 1 has a different"),
        (rows("{i},{x:.0f}"), "mst", "column 1 has a different"),
        (rows("{i}5,{x:.0f},{y:.0f}"), "mst", "column 1 has a different"),
        ("x,y,serial\n" + rows("{x:.0f},{y:.0f},{key}"), "mst", "column serial has a different"),
        ("1,3.25\n2,4.5\n3,9.75\n", "mst", "column 1 has a different"),
        ("1,10,20\n2,15,25\n3,40,7\n", "mst", "column 1 has a different"),
        ("n,x,y\n1,0,0\n2,1,0\n", "mst", "column n has a different"),
        ("id,O3\n1.5,3.1\n2.2,4\n", "mst", "column id has fractions, but is named like an id"),
        ("a,b,customerid\n" + rows("{x},{y},{key}"), "mst", "customerid has whole numbers, and is"),
        ("GEOID,a\n" + rows("36061,{x}"), "mst", "GEOID has whole numbers, and is named like"),
        ("x,y,true_label\n" + rows("{x},{y},1"), "mst", "choose the coordinates with --columns"),
        ("a,b,species\n" + rows("{x},{y},0") + rows("{y},{x},1"), "mst", "may be a class"),
        ("country,2020,2025\n" + rows("c{i},{x},{y}"), "mst", "--header"),
        ("400,410,420\n" + rows("{x},{y},{x}"), "mst", "line 1: this could be a point or a header"),
        (rows("{i}5,{x:.0f}"), "mst", "column 1 has a different"),
        ('a,x\r\n\r\n"b\r\nc",1\r\r\n\n"d\re",2O', "mst", 'line 7: column x has "2O"'),
        ("51,06\n47,5\n3,25\n", "mst", "--decimal comma"),
        ("t\n9007199254740992\n9007199254740993\n", "mst", "line 3: column t has"),
        (npy(np.array([2**53, 2**53 + 1])), "mst", "row 1, counting from 0, has a whole number"),
        (npy(POINTS).replace(b"NUMPY\x01", b"NUMPY\x03"), "mst", "header is too long"),
        (
            rows("p,{x},{y}") + rows("Summe,{x:.2f},{y:.2f}", points=[POINTS.sum(0)]),
            "mst",
            "sums up",
        ),
        ("x,y\n1,2\n".encode("utf-16-le"), "mst", "it is not text"),
        ("x,y,z\n1,2,3 m\n2,3,4 m\n", "mst", 'line 2: column z has "3 m"'),
        ("a,depth\n1.5,3 km/h\n2.5,4.5 km/h\n", "mst", 'line 2: column depth has "3 km/h"'),
        ("89.25-,31.5\n95.5-,30.25\n", "mst", 'line 1: column 1 has "89.25-"'),
        ("[1,2,3]\n[4,5,6]\n", "mst", 'line 1: column 1 has "[1"'),
        ("1\t2\n3 4\n5 7\n", "mst", "line 1: this row of numbers"),
        ("0\n1\n-1.7976931348623157e308\n", "mst", "row 2 has -1.7976931348623157e308"),
        ("id,label\n1,2\n2,3\n", "mst", "only numbers are ids or labels"),
        ("name,x\na,1\nb,2\nTotal,3\n", "mst", "line 4: this row sums up"),
        ('name,x,y\na,1,2\n"b,3,4\nc,5,6\nd",7,8\n', "mst", "line 3: a quote"),
        ("x,y\n" + "1,\n" * 2000 + "1,2\n", "cluster", "line 2002: column y"),
        (b"PK\x03\x04....", "mst", "workbook"),
        ("x,y\n1,2\n", "mst --columns x,z", 'no column "z": it has x, y'),
        ("1,2\n", "mst --columns 0", "positions 1 to 2"),
        ("x,y\n1,2\n", "mst --columns x,1", "column x twice"),
        ("1\n2\n", "mst -k 3", "k is 3, above the number of points, 2"),
        ("1\n2\n", "cluster", "--min-cluster-size is 5, above"),
        ("nan\ninf\n", "cluster", "every row has a missing or infinite"),
        (npy(np.array([[1, 2], [3, np.nan]])), "mst", "row 1, counting from 0, has NaN"),
        (npy(np.zeros((0, 2))), "mst", "no points"),
        (npy(np.zeros((2, 2, 2))), "mst", "shape"),
        (npy(np.zeros(2, complex)), "mst", "not a type of real numbers"),
        (npy(POINTS)[:-3], "mst", "do not make 30 rows of 2"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_or_doubtful_input_is_named(run, contents, line, message):
    answer = run(contents, line)
    assert answer["status"] == 2 and answer["error"].startswith("in: ")
    assert message in answer["error"]


@pytest.mark.parametrize("kind", ["<f8", ">f8", "f4", ">f4", "f2", "i1", ">i2", "i4", "i8", ">u8"])
def test_arrays_of_any_type_and_order(run, kind):
    points = np.abs(POINTS) if "u" in kind else POINTS
    points = (points / (20 if kind == "i1" else 1)).astype(kind)
    for array in (points, np.asfortranarray(points), points[:, 0]):
        assert_tree(run(npy(array), "mst -k 3"), array, k=3)


def test_empty_rows_keep_their_numbers(run):
    contents = "x,y\n,\n1,2\n,\n\n3,4\n3,5\n,\n"
    answer = run(contents)
    assert (answer["points"], answer["empty_rows"]) == (3, 2)
    assert answer["table"][["from", "to"]].values.tolist() == [[3, 4], [1, 3]]
    labels = run(contents, "cluster --min-cluster-size 2")["table"]["label"]
    assert list(labels == -3) == list(pd.read_csv(io.StringIO(contents))["x"].isna())[:-1]


def test_an_accent_far_down_a_windows_file_is_read(run):
    contents = "name,x\n" + "".join(f"{'a' * 99},{i}\n" for i in range(4000)) + "é,4000\n"
    assert "é" in set(run(contents.encode("cp1252"))["table"]["to_id"])


def test_a_long_file_is_read_whole_from_a_pipe():
    points = np.random.default_rng(0).random((40_000, 2))
    line = [sys.executable, "-m", "lowwater", "mst", "/dev/stdin", "--json"]
    text = rows("{x},{y}", "\r\n", points).encode()
    answer = json.loads(subprocess.run(line, input=text, capture_output=True, check=True).stdout)
    assert answer["points"] == len(points)
    assert answer["weight"] == pytest.approx(mst(points)[1].sum(), rel=1e-12)


def test_damaged_files_never_crash(run):
    for data in (npy(POINTS[:6]), SAVED["titles"].encode(), SAVED["text"].encode()):
        lines = ("mst --plot p.svg", "cluster --min-cluster-size 2 --plot p.svg")
        damaged = enumerate(corruptions(data, 150, seed=0))
        assert {run(each, lines[index % 2])["status"] for index, each in damaged} == {0, 2}


def test_the_shared_sets_have_their_known_weights(run):
    expected = json.loads(shared("points/expected.json").read_text())
    for name in expected.keys() - {"about"}:
        for k, weight in expected[name].items():
            answer = run(shared(f"points/{name}").read_bytes(), f"mst -k {k}")
            assert answer["weight"] == pytest.approx(weight, rel=1e-12)


def test_the_edges_are_those_of_arborx(run):
    golden = np.loadtxt(shared("points/arborx_golden_edges.csv"), delimiter=",")
    table = run(shared("points/arborx_golden.csv").read_bytes())["table"]
    expected = {(min(a, b), max(a, b)): weight for a, b, weight in golden}
    assert {(a, b): weight for a, b, weight in table.to_numpy()} == pytest.approx(
        expected, abs=1e-8
    )


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("--min-cluster-size 9 -k 2 --threads 1", {"min_cluster_size": 9, "min_samples": 2}),
        ("--selection LEAF", {"cluster_selection_method": "leaf"}),
        ("--epsilon 3", {"cluster_selection_epsilon": 3}),
        ("--max-cluster-size 40", {"max_cluster_size": 40}),
        ("--epsilon 99 --allow-single-cluster", {"cluster_selection_epsilon": 99}),
    ],
)
def test_the_command_equals_the_estimator(run, options, settings):
    centres = np.repeat([[0, 0], [7, 0], [30, 0]], 100, axis=0)
    points = centres + np.random.default_rng(2).normal(size=(300, 2))
    points[[3, 8], 1] = np.nan, np.inf
    answer = run(rows("{x},{y}", points=points).replace("nan", ""), f"cluster {options}")
    fitted = HDBSCAN(**settings, allow_single_cluster="single" in options).fit(points)
    columns = [np.arange(300), fitted.labels_, fitted.probabilities_, fitted.outlier_scores_]
    assert_array_equal(answer["table"], np.stack(columns, axis=1))
    assert answer["sizes"] == np.bincount(fitted.labels_[fitted.labels_ >= 0]).tolist()
    assert (answer["missing"], answer["infinite"]) == (1, 1)
    is_default = np.array_equal(columns[2], HDBSCAN().fit(points).probabilities_, equal_nan=True)
    assert is_default == (not options)


def test_text_stays_text(run, tmp_path):
    contents = 'name,<script>&\n=1+1,0\n@SUM(A1),1\n"-a,b",3\n-7,7\n'
    ids = ["'=1+1", "'@SUM(A1)", "'-a,b", "-7"]
    for line, expected in [("mst", ids[1:]), ("cluster --min-cluster-size 2", ids)]:
        assert run(contents, f"{line} --plot p.svg")["left_out_columns"] == ["name"]
        with open("out.csv", newline="") as file:
            assert [row[-1] for row in csv.reader(file)][1:] == expected
        assert "<script>&" in ElementTree.parse("p.svg").getroot().itertext()


def test_no_output_replaces_the_input_or_the_other(capfd, tmp_path):
    source, link, plot = (tmp_path / name for name in ("in.csv", "link.svg", "p.svg"))
    source.write_text(SAVED["bare"])
    link.symlink_to(source)
    for name in ("mst", "cluster"):
        for options in (["-o", source], ["--plot", link], ["-o", plot, "--plot", plot]):
            assert "is also" in in_process(capfd, name, source, *options)["error"]
    assert source.read_text() == SAVED["bare"] and not plot.exists()


@pytest.mark.parametrize("shape", [(1, 3), (300, 1), (100_000, 2), (30_000, 5), (200, 300)])
def test_plots_are_small_and_finite(run, tmp_path, shape):
    points = np.random.default_rng(0).random(shape)
    for line in ("mst", "cluster -k 1"):
        assert run(npy(points), f"{line} --plot p.svg")["ok"]
        text = (tmp_path / "p.svg").read_text()
        assert len(text) < 1_000_000 and "NaN" not in text and "inf" not in text
        assert ElementTree.fromstring(text).find(".//{*}svg/{*}path") is not None


def test_a_plot_of_many_dimensions_keeps_clusters_apart(run):
    points = np.random.default_rng(0).normal(size=(200, 20))
    points[100:, 13] += 50
    assert run(npy(points), "cluster --min-cluster-size 50 --plot p.svg")["sizes"] == [100, 100]
    paths = ElementTree.parse("p.svg").find(".//{*}svg").findall("{*}path")
    across = [[int(dot.split()[0]) for dot in path.get("d").split("M")[1:]] for path in paths]
    left, right = sorted(across, key=min)
    assert min(right) - max(left) > 300
