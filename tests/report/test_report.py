import csv
import json
import re
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.neighbors import NearestNeighbors

import divide_fast.data.dataset
from divide_fast.data import MultiViewData
from divide_fast.metrics import clustering_scores
from divide_fast.report import write_results
from divide_fast.report.embedding_2d import MAX_POINTS, compute_layout, sample_map_rows
from divide_fast.report.markers import find_markers
from divide_fast.report.tables import escape_formula
from divide_fast.report.view_patterns import find_view_patterns


def make_blobs(n, k, feature_count=12, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % k
    return 6 * rng.normal(size=(k, feature_count))[labels] + rng.normal(size=(n, feature_count)), labels


def make_single_view_data(view, mask=None, **fields):
    mask = np.ones(view.shape[0], bool) if mask is None else mask
    return MultiViewData(**{"view_names": ["v"], "feature_names": [None], **fields}, views=[view], mask=mask[:, None])


def make_fitted_stub(embedding, labels, **attributes):
    """Return a stub with the attributes of a fitted single-view estimator."""
    defaults = {
        "labels_": labels,
        "embedding_": embedding,
        "confidence_": np.linspace(0.5, 1, len(labels), dtype=np.float32),
        "n_clusters_": labels.max() + 1,
        "ids_": None,
        "batch_": None,
        "view_names_": ["v"],
        "view_sizes_": [embedding.shape[1]],
        "has_clusters_": True,
        "cluster_p_value_": 0.002,
        "stability_": np.ones(labels.max() + 1),
        "warnings_": [],
        "transform": lambda data: embedding,
        "k_scores_": {},
        "loss_curve_": np.empty((0, 2)),
        "view_weights_": [1.0],
        "view_agreement_": [1.0],
        "n_filled_": [0],
        "preparation_": ["standardized"],
        "backend_": "cpu",
        "device_": "cpu",
        "get_params": lambda: {"n_clusters": np.int64(3)},
        "save": lambda path, include_samples: path.write_bytes(b"model"),
    }
    encoder = SimpleNamespace(preprocessor=SimpleNamespace(sentinels=[]))
    return SimpleNamespace(_encoder=encoder, **(defaults | attributes))


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class ReportParser(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], ""
        self.feed((directory / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += f"{data} "


def test_scores_match_clusters_to_classes_one_to_one():
    assert clustering_scores(list("aabb"), [7, 7, 3, 3]) == {"acc": 1, "nmi": 1, "ari": 1}
    assert clustering_scores(list("aabb"), [0, 1, 0, 1]) == pytest.approx({"acc": 0.5, "nmi": 0, "ari": -0.5})
    assert clustering_scores(list("aaaabb"), [0, 0, 1, 1, 2, 2])["acc"] == pytest.approx(4 / 6)


def test_scores_skip_unlabeled_samples():
    assert clustering_scores(["a", None, "b", float("nan"), "b"], [0, 0, 1, 0, 1])["ari"] == 1


@pytest.mark.parametrize(("truth", "message"), [([None, None], "labeled"), ([1], "match"), ([[1], [2]], "shape")])
def test_scores_reject_invalid_input(truth, message):
    with pytest.raises(ValueError, match=message):
        clustering_scores(truth, [0, 1])


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_markers_match_the_reference_formula(container, monkeypatch):
    monkeypatch.setattr(divide_fast.data.dataset, "ROWS_PER_CHUNK", 17)
    monkeypatch.setattr("divide_fast.report.markers.VALUES_PER_CHUNK", 50)
    rng = np.random.default_rng(0)
    labels, observed_mask = rng.integers(3, size=200), rng.random(200) > 0.2
    view = rng.poisson(0.7, size=(200, 6)).astype(np.float32)
    view[np.arange(200), labels] += 4
    view[rng.random(view.shape) < 0.05] = np.nan
    view[~observed_mask] = 99

    markers = find_markers(make_single_view_data(container(view), observed_mask), labels, 3)

    assert [m.feature for m in markers if m.rank == 1] == ["column 0", "column 1", "column 2"]
    assert len(markers) == 18
    for marker in markers:
        values = view[observed_mask, int(marker.feature[-1])].astype(float)
        members = labels[observed_mask] == marker.cluster
        inside, outside = np.nanmean(values[members]), np.nanmean(values[~members])
        assert marker[4:7] == pytest.approx(((inside - outside) / np.nanstd(values), inside, outside))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_constant_and_empty_features_are_not_markers(container):
    labels = np.arange(90) % 3
    view = np.column_stack([np.full(90, 0.1), np.full(90, np.nan), np.zeros(90), labels == 1])
    assert {m.feature for m in find_markers(make_single_view_data(container(view)), labels, 4)} == {"column 3"}


def test_markers_include_negative_effects_and_features_with_a_large_mean():
    labels = np.arange(90) % 3
    view = np.random.default_rng(0).normal(size=(90, 20))
    view[:, 4] += 1e12 - 9 * (labels == 2)
    top_marker = next(m for m in find_markers(make_single_view_data(view), labels, 3) if m.cluster == 2)
    assert top_marker.feature == "column 4"
    assert top_marker.effect < -2


def test_markers_of_a_sparse_view_too_large_to_densify():
    n = 200_000
    labels = np.arange(n) % 2
    view = sparse.csr_array((np.ones(n, np.float32), labels * 7, np.arange(n + 1)), shape=(n, 500_000))
    assert [m.feature for m in find_markers(make_single_view_data(view), labels, 2) if m.rank == 1] == [
        "column 0",
        "column 7",
    ]


@pytest.mark.parametrize(("n", "k"), [(40, 5), (600, 3), (1500, 100)])
def test_layout_preserves_neighbors(n, k):
    embedding, labels = make_blobs(n, k)
    nearest = NearestNeighbors(n_neighbors=3).fit(compute_layout(embedding)).kneighbors(return_distance=False)
    assert (labels[nearest] == labels[:, None]).mean() > 0.97


def test_map_sample_is_bounded_and_shows_a_rare_cluster():
    labels = np.zeros(300_000, int)
    labels[5:12] = 2
    rows = sample_map_rows(labels)
    assert set(range(5, 12)) <= set(rows)
    assert len(set(rows)) == len(rows) < 1.01 * MAX_POINTS


def test_patterns_of_many_views():
    mask = np.random.default_rng(0).random((500, 70)) > 0.01
    patterns, index = find_view_patterns(mask)
    np.testing.assert_array_equal(patterns[index], mask)
    assert len(patterns) == len(np.unique(mask, axis=0))
    assert (np.diff(np.bincount(index)) <= 0).all()


@pytest.mark.parametrize(
    ("has_clusters", "p_value", "expected_text"),
    [
        (True, 1e-9, "The data contain clusters Test against a single group: p < 0.001"),
        (False, 0.4, "No evidence of clusters Test against a single group: p = 0.4"),
        (None, None, "Not tested for clusters"),
    ],
)
def test_report_opens_with_the_test_stability_and_warnings(tmp_path, has_clusters, p_value, expected_text):
    embedding, labels = make_blobs(60, 3)
    evidence = {"has_clusters_": has_clusters, "cluster_p_value_": p_value, "stability_": [0.97, 0.61, 0.32]}
    model = make_fitted_stub(embedding, labels, warnings_=["From the estimator."], **evidence)
    summary = write_results(model, make_single_view_data(embedding), tmp_path)
    assert (summary["has_clusters"], summary["warnings"]) == (has_clusters, ["From the estimator."])
    opening = " ".join(ReportParser(tmp_path).text.partition("Map of the samples")[0].split())
    for text in (expected_text, "1 of 3 clusters are stable", "0.97", "0.61", "0.32", "Warning: From the estimator."):
        assert text in opening


def read_heatmap(directory, section_id):
    """Return the cells of a heatmap in report.html, by row name."""
    section = re.search(f'id="{section_id}".*?</section>', (directory / "report.html").read_text("utf-8"), re.S)[0]
    rows = [re.findall(r"<t[hd][^>]*>([^<]*)</t[hd]>", row) for row in section.split("<tr>")[2:]]
    return {name: cells for name, *cells in rows}


def test_report_tabulates_markers_classes_and_batches(tmp_path):
    labels = np.arange(60) // 20
    view = np.column_stack([labels == 2, labels == 0, np.ones(60)]).astype(float)
    classes, batch = np.array(["b"] * 15 + [None] * 5 + ["a"] * 40, object), np.array(["x"] * 25 + ["y"] * 35)
    data = make_single_view_data(view, labels=classes, feature_names=[["CD3", "CD19", "constant"]])
    summary = write_results(make_fitted_stub(view, labels, batch_=batch), data, tmp_path)
    assert summary["batches"] == {"x": [20, 5, 0], "y": [0, 15, 20]}
    assert read_heatmap(tmp_path, "batch-table") == {"x": ["20", "5", ""], "y": ["", "15", "20"]}
    assert read_heatmap(tmp_path, "class-table") == {"b": ["15", "", ""], "a": ["", "20", "20"]}
    expected_effects = {"CD19": ["+2.1", "-1.1", "-1.1"], "CD3": ["-1.1", "-1.1", "+2.1"]}
    assert read_heatmap(tmp_path, "marker-heatmap") == expected_effects
    attributes = ReportParser(tmp_path).attributes
    assert ("id", "by-batch") in attributes
    assert sum(key == "class" and " batch-0 " in value for key, value in attributes) == 25


def test_heatmaps_are_bounded(tmp_path):
    embedding, labels = make_blobs(900, 300)
    write_results(
        make_fitted_stub(embedding, labels), make_single_view_data(embedding, labels=np.arange(900)), tmp_path
    )
    assert np.shape(list(read_heatmap(tmp_path, "class-table").values())) == (100, 100)
    assert "the 100 largest of 300 clusters" in ReportParser(tmp_path).text


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t=1", "-1+1", "\uff1d1"])
def test_formulas_are_escaped(text):
    assert escape_formula(text).startswith("'")


def test_a_cell_cannot_start_a_formula_after_a_semicolon():
    assert escape_formula("a;=1+1") == "a;'=1+1"


@pytest.mark.parametrize("text", ["0007", "-12", "+3.5", "a-b", "diet=fish", "CD4+", "x@y", "é, 漢"])
def test_names_without_formulas_are_unchanged(text):
    assert escape_formula(text) == text


def test_names_are_escaped_in_every_output(tmp_path):
    name = '=x"><script>alert(1)</script></style>{{ 1 }}'
    embedding, labels = make_blobs(30, 3, feature_count=1)
    ids = np.array([name, "0007", 'a,"b"\r\nc', *map(str, range(27))], object)
    classes = np.array([name, "b", None], object)[labels]
    data = make_single_view_data(
        embedding,
        np.arange(30) != 4,
        ids=ids,
        labels=classes,
        view_names=[name],
        feature_names=[[name]],
        notes=[name],
    )
    write_results(
        make_fitted_stub(embedding, labels, preparation_=[name], warnings_=[name], batch_=np.full(30, name)),
        data,
        tmp_path,
    )

    assert [row["id"] for row in read_csv(tmp_path / "labels.csv")] == [f"'{name}", *ids[1:]]
    assert {(row["view"], row["feature"]) for row in read_csv(tmp_path / "markers.csv")} == {(f"'{name}",) * 2}
    page = ReportParser(tmp_path)
    assert name in page.text
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for key, value in page.attributes if key in ("href", "src"))


def test_report_shows_every_cluster_and_chart(tmp_path):
    embedding, labels = make_blobs(500, 100)
    curve = np.column_stack([np.arange(1000), np.linspace(5, 1, 1000)])
    model = make_fitted_stub(embedding, labels, k_scores_={101: 0.4, 100: 0.9, 99: 0.5, 2: -np.inf}, loss_curve_=curve)
    write_results(model, make_single_view_data(embedding, labels=labels.astype(object)), tmp_path)
    page = ReportParser(tmp_path)
    assert all(("id", f"cluster-{cluster}") in page.attributes for cluster in range(100))
    assert page.tags.count("polyline") == 2
    assert "100 was chosen" in page.text
    assert "ACC" in page.text
    assert "Warning" not in page.text


@pytest.mark.parametrize(("n", "k", "scale"), [(1, 1, 1), (2, 2, 1), (3, 1, 1), (50, 2, 0)])
@pytest.mark.filterwarnings("error")
def test_degenerate_results_contain_no_nan(tmp_path, n, k, scale):
    embedding, labels = make_blobs(n, k)
    embedding *= scale
    undefined = {"view_agreement_": [np.nan], "stability_": np.full(k + 1, np.nan)}
    model = make_fitted_stub(embedding, labels, n_clusters_=k + 1, k_scores_={k + 1: 0.0}, **undefined)
    write_results(model, make_single_view_data(embedding, labels=np.full(n, None)), tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    assert "acc" not in summary
    assert summary["cluster_sizes"][-1] == 0
    assert not re.search(r"\bnan\b", (tmp_path / "report.html").read_text("utf-8"))
