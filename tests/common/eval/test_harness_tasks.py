"""`eval=harness` gives the values that lm_eval gives by itself."""

import json
import shutil
from importlib import resources

import pytest
import yaml
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex

import proteus
from common.eval import harness_tasks
from common.runs.results import Results

ROWS = [{"q": f"Is {n} a block?", "a": "the", "label": n % 3 % 2} for n in range(7)]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": ["no", "e "], "doc_to_target": "label"}
KINDS = {
    "choice": CHOICE | {"num_fewshot": 2, "metrics": {"acc": "mean", "f1": "f1"}},
    "short": CHOICE | {"test_split": "few", "metrics": {"acc": "mean"}},
    "last": {"output_type": "loglikelihood", "metrics": {"perplexity": "perplexity"}},
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "q",
        "metrics": {"word_perplexity": "weighted_perplexity", "bits_per_byte": "bits_per_byte"},
    },
    "free": {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 4},
        "filter_list": [{"name": "first", "filter": [{"function": "take_first"}]}],
        "metrics": {"exact_match": "mean", "chrf": "chrf"},
    },
}


@pytest.fixture(autouse=True)
def _small_and_local(monkeypatch, tmp_path_factory):
    """Of the harness's own tasks only SciQ is indexed, as all would take many seconds."""
    files, builtin = TaskIndex._iter_yaml_files, resources.files("lm_eval") / "tasks"
    only_sciq = staticmethod(lambda root: files(root / "sciq" if root == builtin else root))
    monkeypatch.setattr(TaskIndex, "_iter_yaml_files", only_sciq)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "hf")


def save_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    splits = {"test": ROWS, "few": ROWS[:2], "train": ROWS[::-1]}
    files = {split: save_rows(folder / f"{split}.jsonl", rows) for split, rows in splits.items()}
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": files}, "doc_to_text": "q"}
    shared |= {"test_split": "test", "training_split": "train", "doc_to_target": "a"}
    for name, keys in KINDS.items():
        task = shared | keys | {"task": name}
        task["metric_list"] = [
            {"metric": m, "aggregation": a} for m, a in task.pop("metrics").items()
        ]
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    group = {"group": "all", "task": list(KINDS), "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / "all.yaml").write_text(yaml.safe_dump(group))
    return folder


def test_every_kind_of_task_scores_as_upstream_and_is_reported(
    tasks, finished_run, tmp_path, proteus_command, monkeypatch
):
    monkeypatch.setattr(harness_tasks, "ROWS_AT_ONCE", 3)
    asked = ("eval=harness", f"eval.tasks={tasks / 'all.yaml'}", "eval.lengths=999")
    proteus_command("eval", f"run={finished_run}", *asked, f"out={tmp_path}")
    results = Results(tmp_path)
    rows = {(row["task"], row["metric"]): row for row in results.rows()}

    model, tokenizer = proteus.load(finished_run)
    wrapped = HFLM(model, backend="causal", tokenizer=tokenizer, max_length=999)
    manager = TaskManager(include_path=tasks)
    theirs = simple_evaluate(wrapped, tasks=["all"], task_manager=manager, bootstrap_iters=0)
    expected = {
        (task, metric.removesuffix(",none")): value
        for task, metrics in theirs["results"].items()
        for metric, value in metrics.items()
        if "," in metric and "_stderr" not in metric
    }
    assert {key: row["value"] for key, row in rows.items()} == pytest.approx(expected, rel=1e-4)
    assert len(rows) == 9 and rows["all", "acc"]["n"] == 9
    assert rows["choice", "f1"]["low"] is None and rows["choice", "acc"]["low"] is not None
    prompts = [sample["question"] for sample in results.samples(rows["choice", "acc"])]
    assert prompts == [sample["arguments"][0][0] for sample in theirs["samples"]["choice"]]
    answers = [sample["prediction"] for sample in results.samples(rows["free", "chrf,first"])]
    assert answers == [sample["resps"][0][0] for sample in theirs["samples"]["free"]]

    proteus_command("report", tmp_path)
    assert "exact_match,first" in (tmp_path / "report/scores.csv").read_text()


def test_more_samples_reuse_the_first_and_a_changed_file_does_not(
    tasks, finished_run, tmp_path, proteus_command, monkeypatch
):
    scored, score = [], harness_tasks._Scorer.score
    counted = lambda self, window, rows: scored.extend(rows) or score(self, window, rows)  # noqa: E731
    monkeypatch.setattr(harness_tasks._Scorer, "score", counted)
    file = tmp_path / "mine.yaml"
    shutil.copy(tasks / "choice.yaml", file)
    asked = ("eval", f"run={finished_run}", "eval=harness", f"eval.tasks={file}")
    for count in (3, 5):
        proteus_command(*asked, f"eval.samples={count}", f"out={tmp_path / 'twice'}")
    assert scored == [0, 1, 2, 3, 4]
    proteus_command(*asked, "eval.samples=5", f"out={tmp_path / 'once'}")
    assert Results(tmp_path / "twice").rows() == Results(tmp_path / "once").rows()
    file.write_text(file.read_text() + "description: Answer.\n")
    proteus_command(*asked, "eval.samples=1", f"out={tmp_path / 'once'}")
    assert scored[10:] == [0]


def test_a_task_of_the_hub_reads_local_rows(finished_run, tmp_path, proteus_command):
    row = {f"distractor{n}": f"no {n}" for n in (1, 2, 3)} | {"correct_answer": "yes"}
    save_rows(tmp_path / "sciq/test.jsonl", [row | {"question": "Asked?", "support": ""}])
    asked = ("eval", f"run={finished_run}", "eval=harness", "eval.tasks=[sciq]")
    asked += (f"eval.data_dir={tmp_path}", f"out={tmp_path}")
    assert "acc_norm" in proteus_command(*asked).out
    assert (
        "sciq/train.jsonl does not exist" in proteus_command(*asked, "eval.shots=1", status=2).err
    )
    save_rows(tmp_path / "sciq/train.jsonl", [row | {"question": "Shown?", "support": ""}])
    proteus_command(*asked, "eval.shots=1")
    results = Results(tmp_path)
    assert [row["settings"]["shots"] for row in results.rows()] == [0, 0, 1, 1]
    assert "Shown?" in results.samples(results.rows()[-1])[0]["question"]


@pytest.mark.parametrize(
    ("named", "added", "message"),
    [
        ("null", "", "needs tasks"),
        ("scik", "", "Did you mean sciq"),
        ("none.yaml", "", "none.yaml does not exist"),
        ("mine.yaml", "[", "cannot load mine.yaml"),
        ("mine.yaml", "doc_to_text: '{{absent}}'", "absent"),
        ("mine.yaml", "unsafe_code: true", "executes generated code"),
        ("mine.yaml", "task: ../up", "Rename it"),
        ("mine.yaml", "num_fewshot: 99", "cannot make prompts"),
    ],
)
def test_bad_input_exits_2(
    named, added, message, tasks, finished_run, tmp_path, monkeypatch, proteus_command
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text((tasks / "last.yaml").read_text() + added)
    asked = (f"run={finished_run}", "eval=harness", f"eval.tasks={named}", "out=new")
    assert message in proteus_command("eval", *asked, status=2).err
    assert not (tmp_path / "new").exists()


def test_sampled_answers_do_not_depend_on_the_batching(
    tasks, finished_run, tmp_path, proteus_command, monkeypatch
):
    task = yaml.safe_load((tasks / "free.yaml").read_text())
    task["generation_kwargs"] |= {"do_sample": True, "temperature": 1.0}
    (tmp_path / "sampled.yaml").write_text(yaml.safe_dump(task))
    asked = ("eval", f"run={finished_run}", "eval=harness", f"eval.tasks={tmp_path}/sampled.yaml")
    answers = []
    for at_once in (1, 3):
        monkeypatch.setattr(harness_tasks, "ROWS_AT_ONCE", at_once)
        results = Results(tmp_path / str(at_once))
        proteus_command(*asked, "eval.samples=3", f"out={results.folder}")
        answers.append([sample["prediction"] for sample in results.samples(results.rows()[0])])
    assert answers[0] == answers[1] and len(set(answers[0])) > 1


def test_a_long_row_makes_the_batches_smaller(
    tasks, finished_run, tmp_path, proteus_command, monkeypatch
):
    sizes, wrap = [], harness_tasks.as_harness_model
    monkeypatch.setattr(
        harness_tasks, "as_harness_model", lambda *a: sizes.append(a[2]) or wrap(*a)
    )
    monkeypatch.setattr(harness_tasks, "USUAL_TOKENS", 1)
    monkeypatch.setattr("common.tasks.task.Request.batch", lambda _, tokens: 200 // tokens)
    asked = ("eval=harness", f"eval.tasks={tasks}/last.yaml", "eval.samples=1", f"out={tmp_path}")
    proteus_command("eval", f"run={finished_run}", *asked)
    assert sizes == [200 // len("Is 0 a block?the")]
