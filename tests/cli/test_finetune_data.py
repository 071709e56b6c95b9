"""`meshwright finetune --data`: reading rows, labelling tokens, and training with TRL."""

import csv
import json
import os
from unittest import mock

import peft
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import meshwright as mw
from meshwright.cli.finetuning import examples
from meshwright.cli.finetuning.rows import Row, read_rows
from tests.cli.test_finetune import finetune, offline  # noqa: F401
from tests.integrations.scripts import TEMPLATE, sentences, tokenizer
from tests.models import CASES

# ruff: noqa: F811  (the fixture's name is an argument's too)
LAUNCH = mw.launch
PAIRS = [
    {"prompt": 'Café, "s\'il"\nvous; plaît', "completion": " 007"},
    {"prompt": "b", "completion": "c"},
]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def contents(path):
    return [{"prompt": row.prompt, "completion": row.completion} for row in read_rows(path, None)]


def test_every_format_gives_the_same_rows(tmp_path):
    write_lines(tmp_path / "a.jsonl", PAIRS)
    (tmp_path / "b.json").write_text(json.dumps(PAIRS, indent=2), encoding="utf-16")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "c.parquet")
    for name, delimiter in [("d.csv", ","), ("e.CSV", ";"), ("f.tsv", "\t")]:
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            rows = [
                ["My data"],
                [],
                ["Prompt", "Completion "],
                *(p.values() for p in PAIRS),
                ["", ""],
            ]
            csv.writer(file, delimiter=delimiter).writerows(rows)
    assert [contents(path) for path in tmp_path.iterdir()] == [PAIRS] * 6


def test_spaces_after_commas_are_no_text_where_the_header_has_them(tmp_path):
    (tmp_path / "a.csv").write_text('prompt, completion\na, "b, c"')
    assert contents(tmp_path / "a.csv") == [{"prompt": "a", "completion": "b, c"}]


def test_sharegpt_is_a_chat_too(tmp_path):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    path = write_lines(tmp_path / "a.jsonl", [{"conversations": turns}])
    assert read_rows(path, None)[0].completion == chat("a", "b")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b"\n{"text": "c"}', "line 3: this is not JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}', "line 2: `text` is missing"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}', "line 2: `text` must be text"),
        ("a.jsonl", '{"question": "a"}', "line 1: a row needs .* has question"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": ""}]}', "line 1: the role .*'bot'"),
        ("a.json", '[\n{"text": "a"},\n{"text": " "}\n]', "line 3: `text` is empty"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: this is not JSON"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", 'text\n"a\nb"\nc, d', "line 4: .* more cells"),
        ("a.csv", 'text\na\n"b\nc', "line 3: this is not a row"),
        ("a.csv", "prompt,completion\na", "line 2: a row needs"),
        ("a.csv", "q,a\n1,2", "line 1: the header must name"),
        ("a.parquet", "text", "not a sound Parquet"),
        ("a.txt", "words", "use --text"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read_rows(tmp_path / name, None)


MARKED = TEMPLATE.replace(
    "{{ m.content }} </s> ",
    "{% if m.role == 'user' %}{{ m.content }} </s> {% else %}"
    "{% generation %}{{ m.content }} </s>{% endgeneration %} {% endif %}",
)


@pytest.mark.parametrize("template", [TEMPLATE, MARKED])
@pytest.mark.parametrize(
    ("prompt", "completion", "learnt"),
    [
        ([], chat("w1", "w2 w3", "w4", "w5"), "w2 w3 </s> w5 </s>"),
        (chat("w1", "w2", "w3"), chat("", "w4")[1:], "w4 </s>"),
        ("w1 w2 ", "w3 ", "w3 </s>"),
        ("", "w1 w2 ", "w1 w2 </s>"),
    ],
)
def test_only_the_answers_are_learnt(template, prompt, completion, learnt):
    words, rows = tokenizer(), [Row("here", prompt, completion)]
    words.chat_template = template
    (row,) = examples.of_rows(rows, words, 99, all_tokens=False).rows
    assert words.decode([label for label in row["labels"] if label >= 0]) == learnt
    (row,) = examples.of_rows(rows, words, 99, all_tokens=True).rows
    assert row["labels"] == row["input_ids"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A model, and chats of which the last batch is not full, in the current folder."""
    monkeypatch.chdir(tmp_path)
    CASES["llama"].build().save_pretrained("model")
    tokenizer().save_pretrained("model")
    chats = [{"messages": chat(*pair)} for pair in zip(sentences(16), sentences(16, 1))]
    write_lines(tmp_path / "train.jsonl", chats[:11])
    write_lines(tmp_path / "eval.jsonl", chats[11:])
    verbosity = hf.logging.get_verbosity()
    with mock.patch.dict(os.environ):
        yield (
            "model",
            "--data",
            "train.jsonl",
            "--eval-data",
            "eval.jsonl",
            "--batch-size",
            4,
            "--json",
        )
    AcceleratorState._reset_state(reset_partial_state=True)
    hf.logging.set_verbosity(verbosity)


def eval_loss(model, folder):
    rows = examples.of_rows(read_rows(folder / "eval.jsonl", None), tokenizer(), 99, False).rows
    with torch.no_grad():
        return model(**hf.DataCollatorForSeq2Seq(tokenizer())(rows)).loss.item()


@pytest.mark.slow
def test_two_ranks_train_an_adapter_as_one_device_does(finetune, files, tmp_path, monkeypatch):
    monkeypatch.setattr(mw, "launch", LAUNCH)
    training = ("--lora-rank", 4, "--epochs", 2, "--learning-rate", 0.01, "--accumulate", 2)
    status, out, _ = finetune(*files, *training, "--output", "out", "--nproc", 2, "--check")
    result, base = json.loads(out), CASES["llama"].build()
    assert (status, result["matches"], len(result["losses"])) == (0, True, 6)
    before = eval_loss(base, tmp_path)
    after = eval_loss(peft.PeftModel.from_pretrained(base, "out"), tmp_path)
    assert result["eval_losses"][::2] == pytest.approx([before, after], rel=1e-5)
    assert before != pytest.approx(after, rel=1e-3)


def test_a_run_resumes_with_the_same_losses(finetune, files, tmp_path):
    def run(*arguments):
        status, out, _ = finetune(*files, "--nproc", 1, "--schedule", "constant", *arguments)
        return status or [json.loads(out)[key] for key in ("losses", "eval_losses")]

    saving = ("--output", "out", "--save-every", 3, "--packing")
    expected = run("--epochs", 2, "--packing", "--seq-len", 32)
    run("--steps", 1, "--seq-len", 32, *saving)
    assert "pass --resume" in run(*saving)
    assert "--seq-len is 30" in run(*saving, "--resume", "--seq-len", 30)
    for name, value in (("--schedule", "linear"), ("--warmup", 2), ("--max-grad-norm", 0.5)):
        assert f"{name} is {value}" in run(*saving, "--resume", "--seq-len", 32, name, value)
    for _ in range(2):  # The second finds nothing left to do.
        found = run("--epochs", 2, "--seq-len", 32, *saving, "--resume")
        assert found == [pytest.approx(each, rel=1e-5) for each in expected]
    saved = hf.AutoModelForCausalLM.from_pretrained("out")
    assert eval_loss(saved, tmp_path) == pytest.approx(expected[1][-1], rel=1e-5)


def test_the_built_in_model_takes_an_adapter_on_text(finetune, files):
    (status, out, _) = finetune("--text", __file__, "--lora-rank", 2, "--steps", 2, "--nproc", 1)
    assert status == 0 and "an adapter of" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--text train.jsonl", "use --data train.jsonl"),
        ("--text a --data train.jsonl", "keep one"),
        ("--data train.jsonl --steps 1 --epochs 1", "keep one"),
        ("--data train.jsonl --batch-size 3", "multiple of 2"),
        ("--data train.jsonl --seq-len 2", "raise --seq-len"),
        ("--data train.jsonl --eval-data lonely.jsonl", "lonely.jsonl, line 1: the row has no"),
        ("--data missing.jsonl", "missing.jsonl: No such file"),
    ],
)
def test_a_mistake_gets_one_line(finetune, files, tmp_path, arguments, message):
    write_lines(tmp_path / "lonely.jsonl", [{"messages": chat("w1")}])
    assert message in finetune("model", *arguments.split())[0]


def test_the_config_may_name_the_default_mode(finetune, files, tmp_path, monkeypatch):
    def refuse(kind, context, **arguments):
        raise ValueError(f"given {context.parallel_mode if context._names_mode else None}")

    monkeypatch.setattr(mw, "parallelize_trainer", refuse)
    for text, mode in (("Parallel-Mode: auto_parallel", "auto_parallel"), ("compile: false", None)):
        (tmp_path / "context.yaml").write_text(text)
        assert f"given {mode}" in finetune(*files, "--nproc", 1, "--config", "context.yaml")[0]
