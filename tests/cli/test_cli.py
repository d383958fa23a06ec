import io
import json
import os
import re
import resource
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch

from divide_fast import DIVIDE
from divide_fast.cli import main
from divide_fast.metrics import clustering_scores
from divide_fast.native import extension

RESULT_FILES = {"labels.csv", "summary.json", "embedding.npy", "markers.csv", "model.safetensors", "report.html"}
FEW_STEPS = ["--max-steps", "20"]
IDS = [f"{i:04}" for i in range(90)]
LABELS_TRUE = np.arange(90) % 3


def run_cli(*args):
    return main([str(arg) for arg in args])


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def read_labels(directory):
    return pd.read_csv(directory / "labels.csv", dtype={"id": str})


def read_error_line(capsys):
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("divide-fast: error: ")
    return line


@pytest.fixture(scope="module")
def table_paths(tmp_path_factory):
    """Two tables with three classes. The second is shuffled, and lacks some samples."""
    directory, rng = tmp_path_factory.mktemp("tables"), np.random.default_rng(0)
    index = pd.Index(IDS, name="id")
    rna, protein = (
        pd.DataFrame(rng.normal(size=(90, 6)) + 8 * np.eye(3).repeat(2, axis=1)[LABELS_TRUE], index).add_prefix(prefix)
        for prefix in ("gene", "protein")
    )
    rna.to_csv(directory / "rna.csv")
    protein.sample(70, random_state=0).to_csv(directory / "protein.tsv", sep="\t")
    pd.DataFrame({"kind": np.array(list("abc"))[LABELS_TRUE]}, index).to_csv(directory / "labels.csv")
    return [directory / "rna.csv", directory / "protein.tsv"]


@pytest.fixture(scope="module")
def results_directory(table_paths, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run") / "results"
    assert (
        run_cli(
            "cluster", *table_paths, "--labels", table_paths[0].with_name("labels.csv"), "-o", directory, *FEW_STEPS
        )
        == 0
    )
    return directory


@pytest.fixture
def forbid_training(monkeypatch):
    monkeypatch.setattr(DIVIDE, "fit", lambda *_: pytest.fail("fit was called"))


def test_cluster_writes_every_result(results_directory):
    assert set(read_directory(results_directory)) == RESULT_FILES
    labels = read_labels(results_directory)
    assert list(labels) == ["id", "cluster", "confidence"]
    assert labels["id"].tolist() == IDS
    assert clustering_scores(LABELS_TRUE, labels["cluster"])["acc"] == 1
    assert labels["confidence"].between(1 / 3, 1).all()
    assert np.load(results_directory / "embedding.npy").shape[0] == 90

    summary = json.loads((results_directory / "summary.json").read_text())
    assert (summary["n_clusters"], summary["acc"], summary["settings"]["random_state"]) == (3, 1, 0)
    assert [(view["name"], view["n_present"]) for view in summary["views"]] == [("rna", 90), ("protein", 70)]

    markers = pd.read_csv(results_directory / "markers.csv")
    top_markers = markers[(markers["cluster"] == labels["cluster"][0]) & (markers["rank"] <= 2)]
    assert set(top_markers["feature"]) == {"gene0", "gene1", "protein0", "protein1"}


def test_results_are_replaced_only_with_force(table_paths, results_directory, tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("earlier")
    (tmp_path / "notes.txt").write_text("mine")
    before = read_directory(tmp_path)
    assert run_cli("cluster", *table_paths, "-o", tmp_path, *FEW_STEPS) == 1
    assert "--force" in read_error_line(capsys)
    assert read_directory(tmp_path) == before

    assert run_cli("cluster", *table_paths, "-o", tmp_path, "--force", *FEW_STEPS) == 0
    assert set(read_directory(tmp_path)) == RESULT_FILES | {"notes.txt"}
    # The same seed gives the same result, and the known classes do not affect it.
    assert (tmp_path / "labels.csv").read_bytes() == (results_directory / "labels.csv").read_bytes()


@pytest.mark.parametrize("column", ["", ":kind"])
def test_force_never_replaces_an_input(table_paths, capsys, forbid_training, column):
    directory = table_paths[0].parent
    assert (
        run_cli("cluster", *table_paths, "--labels", f"{directory / 'labels.csv'}{column}", "-o", directory, "--force")
        == 1
    )
    assert "is an input" in read_error_line(capsys)


def test_cimic_gan_on_arrays_without_ids(tmp_path):
    rng = np.random.default_rng(0)
    views = [rng.normal(size=(90, 3)) + 9 * np.eye(3)[LABELS_TRUE] for _ in range(2)]
    views[1][::5] = np.nan
    np.savez(tmp_path / "data.npz", view0=views[0], view1=views[1], y=LABELS_TRUE)
    output_directory = tmp_path / "out"
    assert (
        run_cli("cluster", tmp_path / "data.npz", "-k", 3, "--method", "cimic-gan", "-o", output_directory, *FEW_STEPS)
        == 0
    )
    assert read_labels(output_directory)["id"].tolist() == [str(row) for row in range(90)]
    assert json.loads((output_directory / "summary.json").read_text())["method"] == "CIMICGAN"
    assert run_cli("predict", output_directory, tmp_path / "data.npz", "-o", tmp_path / "new") == 0
    assert read_labels(tmp_path / "new")["cluster"].equals(read_labels(output_directory)["cluster"])


def test_predict_repeats_the_fit(table_paths, results_directory, tmp_path):
    assert run_cli("predict", results_directory / "model.safetensors", *reversed(table_paths), "-o", tmp_path) == 0
    assert set(read_directory(tmp_path)) == {"labels.csv", "embedding.npy"}
    predicted = read_labels(tmp_path).sort_values("id", ignore_index=True)
    assert 0.3 < predicted.pop("p_value").mean() < 0.7
    pd.testing.assert_frame_equal(predicted, read_labels(results_directory), atol=0.01)


def test_predict_gives_an_outlier_a_low_p_value(table_paths, results_directory, tmp_path, capsys):
    table = pd.read_csv(table_paths[0], dtype={"id": str}, index_col="id").iloc[:2]
    table.iloc[1] = [-30, 30, -30, 30, -30, 30]
    table.to_csv(tmp_path / "rna.csv")
    assert run_cli("predict", results_directory, tmp_path / "rna.csv", "-o", tmp_path / "out") == 0
    expected = DIVIDE.load(results_directory / "model.safetensors").score_samples({"rna": table})
    np.testing.assert_allclose(read_labels(tmp_path / "out")["p_value"], expected, atol=1e-6)
    assert expected[1] < 0.05 < expected[0]
    assert "1 of 2 samples are unlike" in capsys.readouterr().out


@pytest.mark.parametrize("options", [[], ["--force"]])
def test_predict_rejects_the_directory_of_a_fit(table_paths, results_directory, capsys, options):
    before = read_directory(results_directory)
    assert run_cli("predict", results_directory, table_paths[0], "-o", results_directory, *options) == 1
    assert "holds the results of a fit" in read_error_line(capsys)
    assert read_directory(results_directory) == before


def test_the_model_holds_the_samples_only_on_request(table_paths, results_directory, tmp_path):
    assert not hasattr(DIVIDE.load(results_directory / "model.safetensors"), "ids_")
    assert run_cli("cluster", *table_paths, "--include-samples", "-k", 3, "-o", tmp_path, *FEW_STEPS) == 0
    assert DIVIDE.load(tmp_path / "model.safetensors").ids_.tolist() == IDS


@pytest.mark.parametrize("weights", ["3,1", "protein=1, rna=3"])
def test_view_weights(table_paths, tmp_path, weights):
    assert run_cli("cluster", *table_paths, "--view-weights", weights, "-k", 3, "-o", tmp_path, "--max-steps", 0) == 0
    views = json.loads((tmp_path / "summary.json").read_text())["views"]
    assert [view["weight"] for view in views] == pytest.approx([0.75, 0.25])


def test_noise_gives_one_cluster_and_prints_the_warning_once(tmp_path, capsys):
    np.save(tmp_path / "noise.npy", np.random.default_rng(0).normal(size=(200, 8)))
    assert run_cli("cluster", tmp_path / "noise.npy", "-o", tmp_path / "out", *FEW_STEPS) == 0
    [warning] = json.loads((tmp_path / "out" / "summary.json").read_text())["warnings"]
    out, err = capsys.readouterr()
    assert "Found 1 cluster in" in out
    assert err == f"divide-fast: warning: {warning}\n"


def test_batch_column_in_cluster_and_predict(tmp_path, capsys):
    rng = np.random.default_rng(0)
    labels_true, batch = np.arange(180) % 3, np.arange(180) // 60
    values = (
        2 * rng.normal(size=(3, 12))[labels_true] + 4 * rng.normal(size=(3, 12))[batch] + rng.normal(size=(180, 12))
    )
    table = pd.DataFrame(values).add_prefix("gene").assign(site=np.array(["A", "B", "C"])[batch])
    table[:120].to_csv(tmp_path / "old.csv", index=False)
    table[120:].to_csv(tmp_path / "new.csv", index=False)
    fit, new = tmp_path / "fit", tmp_path / "new"
    assert run_cli("cluster", tmp_path / "old.csv", "--batch", "site", "-k", 3, "-o", fit, *FEW_STEPS) == 0
    assert run_cli("predict", fit, tmp_path / "new.csv", "--batch", "site", "-o", new) == 0
    labels = pd.concat([read_labels(fit), read_labels(new)])["cluster"]
    assert clustering_scores(labels_true, labels)["acc"] > 0.97
    assert json.loads((fit / "summary.json").read_text())["batches"] == {"A": [20] * 3, "B": [20] * 3}
    assert run_cli("predict", fit, tmp_path / "new.csv", "-o", tmp_path / "other") == 1
    assert "--batch" in read_error_line(capsys)


def test_reading_options_reach_the_reader(tmp_path, monkeypatch, capsys):
    table = pd.DataFrame({"x": np.r_[-999, np.arange(29) / 3], "y": np.arange(30) / 7, "stage": np.arange(30) % 3})
    table.to_csv(tmp_path / "wide.csv", index=False)
    table.rename(index="s{}".format).reset_index(names="who").melt("who").to_csv(tmp_path / "long.csv", index=False)
    fitted = []

    def record_and_interrupt(_, data):
        fitted.append(data)
        raise KeyboardInterrupt

    monkeypatch.setattr(DIVIDE, "fit", record_and_interrupt)
    for arguments in (
        ["wide.csv", "--na-values=-999", "--categorical", "stage"],
        ["long.csv", "--pivot", "who,variable,value"],
    ):
        assert run_cli("cluster", tmp_path / arguments[0], *arguments[1:], "-o", tmp_path / "out") == 130
    assert np.isnan(fitted[0].views[0][0, 0])
    assert [data.views[0].shape for data in fitted] == [(30, 5), (30, 3)]


@pytest.mark.parametrize("seed", range(3))
def test_permuted_files_rows_and_columns_give_the_same_clusters(table_paths, results_directory, tmp_path, seed):
    rng, paths = np.random.default_rng(seed), []
    for path in table_paths[:: (-1) ** seed]:
        table = pd.read_csv(path, sep=None, engine="python", dtype={"id": str}, index_col="id")
        paths.append(tmp_path / f"{path.stem}.csv")
        table.sample(frac=1, random_state=rng).sample(frac=1, axis=1, random_state=rng).to_csv(paths[-1])
    labels_path, fit = table_paths[0].with_name("labels.csv"), tmp_path / "fit"
    assert run_cli("cluster", *paths, "--labels", labels_path, "-k", 3, "-o", fit, *FEW_STEPS) == 0
    assert run_cli("predict", results_directory, *paths, "-o", tmp_path / "predicted") == 0
    expected = read_labels(results_directory)
    fitted, predicted = (
        read_labels(path).sort_values("id", ignore_index=True) for path in (fit, tmp_path / "predicted")
    )
    pd.testing.assert_frame_equal(predicted.drop(columns="p_value"), expected, atol=1e-3)
    assert clustering_scores(expected["cluster"], fitted["cluster"])["acc"] == 1
    assert json.loads((fit / "summary.json").read_text())["acc"] == 1


def test_predict_one_sample_from_one_view_with_its_columns_reordered(table_paths, results_directory, tmp_path):
    pd.read_csv(table_paths[0], dtype={"id": str}, index_col="id").iloc[[7], ::-1].to_csv(tmp_path / "rna.csv")
    assert run_cli("predict", results_directory, tmp_path / "rna.csv", "-o", tmp_path / "out") == 0
    expected = [["0007", read_labels(results_directory)["cluster"][7]]]
    assert read_labels(tmp_path / "out")[["id", "cluster"]].to_numpy().tolist() == expected


def test_predict_refuses_a_truncated_model(table_paths, results_directory, tmp_path, capsys):
    (tmp_path / "cut.safetensors").write_bytes((results_directory / "model.safetensors").read_bytes()[:-100])
    assert run_cli("predict", tmp_path / "cut.safetensors", *table_paths, "-o", tmp_path / "out") == 1
    assert "cut.safetensors" in read_error_line(capsys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("extra", "expected_text"),
    [
        (["absent.csv"], "absent.csv"),
        (["-k", 500], "500"),
        (["--views", "0,9"], "9"),
        (["--device", "tpu"], "tpu"),
    ],
)
def test_bad_input_gives_one_line_and_no_directory(table_paths, tmp_path, capsys, extra, expected_text):
    assert run_cli("cluster", *table_paths, *extra, "-o", tmp_path / "out") == 1
    assert expected_text in read_error_line(capsys)
    assert read_directory(tmp_path) == {}


@pytest.mark.parametrize(
    "option",
    [["-k", "0"], ["-k", "many"], ["--seed", 2**32], ["--method", "x"], ["--view-weights", "a=1,2"], ["--color"]],
)
def test_bad_options_give_one_line(capsys, option):
    with pytest.raises(SystemExit, match="2"):
        run_cli("cluster", "a.csv", *option)
    assert option[0] in read_error_line(capsys)


def test_traceback_on_request(tmp_path):
    with pytest.raises(FileNotFoundError):
        run_cli("cluster", tmp_path / "absent.csv", "-o", tmp_path, "--traceback")


def test_ctrl_c_comes_after_the_description_and_leaves_existing_results(
    table_paths, results_directory, monkeypatch, capsys
):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(DIVIDE, "fit", raise_interrupt)
    before = read_directory(results_directory)
    assert run_cli("cluster", *table_paths, "-o", results_directory, "--force") == 130
    out, err = capsys.readouterr()
    assert "protein" in out
    assert err == "divide-fast: interrupted\n"
    assert read_directory(results_directory) == before


@pytest.mark.parametrize("size_limit", [100, 3000, 150_000])
def test_a_write_that_fails_leaves_existing_results(table_paths, results_directory, capsys, size_limit):
    before, limits = read_directory(results_directory), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
    try:
        status = run_cli("cluster", *table_paths, "-k", 2, "-o", results_directory, "--force", *FEW_STEPS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1
    assert read_error_line(capsys).endswith(f"cannot write to {results_directory}: File too large")
    assert read_directory(results_directory) == before


def test_a_checkpoint_of_other_settings_is_refused(table_paths, tmp_path, capsys):
    command = ["cluster", *table_paths, "--checkpoint", tmp_path / "state", *FEW_STEPS]
    assert run_cli(*command, "-o", tmp_path / "first") == 0
    assert run_cli(*command, "-o", tmp_path / "second", "--seed", 1) == 1
    assert "random_state" in read_error_line(capsys)


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(table_paths, tmp_path, monkeypatch, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    assert run_cli("cluster", *table_paths, "-o", tmp_path, *FEW_STEPS) == 0
    assert ("%" in stream.getvalue()) == terminal


def test_a_closed_ascii_stdout_does_not_abort_the_run(table_paths, tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", encoding="ascii") as closed_pipe:
        monkeypatch.setattr(sys, "stdout", closed_pipe)
        assert run_cli("cluster", *table_paths, "-o", tmp_path / "résultats", *FEW_STEPS) == 0
    assert set(read_directory(tmp_path / "résultats")) == RESULT_FILES


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert run_cli("demo", "--max-steps", 100) == 0
    [directory] = tmp_path.glob("divide-fast-demo-*")
    assert str(directory / "report.html") in capsys.readouterr().out
    assert json.loads((directory / "summary.json").read_text())["acc"] > 0.5


def test_the_walkthrough_finds_each_pair_of_diet_and_genotype(shared_data, tmp_path):
    directory = shared_data / "raw" / "nutrimouse"
    assert run_cli("cluster", directory / "gene.csv", directory / "lipid.csv", "-k", 10, "-o", tmp_path) == 0
    diet, genotype = (pd.read_csv(directory / f"{name}.csv")[name] for name in ("diet", "genotype"))
    assert clustering_scores(diet + genotype, read_labels(tmp_path)["cluster"])["acc"] >= 39 / 40


def test_info_prints_the_selected_instruction_set(isa, capsys):
    assert run_cli("info") == 0
    fields = dict(re.split(r"  +", line, maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert fields["PyTorch"] == torch.__version__
    assert fields["devices"].startswith("cpu")
    assert fields["instruction set"] == extension.current_isa()


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "divide_fast", "cluster", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--checkpoint" in process.stdout
    assert not [name for name in ("numpy", "torch", "pandas", "sklearn") if name in process.stderr]
