"""A saving is a promise. These tests apply each one's words to the source, and run the result."""

import contextlib
import importlib.util
import io
import json
import os
import re
import sys
import textwrap

import pytest
from guests import build_guests
from random_functions import program, with_del
from support import ROOT, checked, run

PROGRAMS = ROOT / "tests/fixtures/programs"
MIB = 2**20


@pytest.fixture(scope="module")
def guests(tmp_path_factory):
    return build_guests(tmp_path_factory.mktemp("guests"), [])


def applied(source, saving):
    message, lines = saving["message"], source.splitlines()
    numbers = [int(number) for number in re.findall(r"(?:\.py:|line )(\d+)", message)]
    if saving["kind"] == "idle":
        return with_del(source, message.split()[0], numbers[0], "before that line" in message, "None" in message)
    if saving["kind"] == "cycle":
        return source.replace("ring.append(ring)", "ring.append(None)")
    first, last = numbers[0] - 1, numbers[-1]
    if saving["kind"] == "view":
        lines[first] = re.sub(r"(\[[^\[]*:[^\[]*\])", r"\1.clone()", lines[first])
    else:
        wrapper = re.match(" *", lines[first])[0] + "with torch.no_grad():"
        lines[first:last] = [wrapper, *(f"    {line}" for line in lines[first:last])]
    return "\n".join(lines) + "\n"


@pytest.fixture
def kept_promises(tmp_path):
    """The kinds of a program's savings, once each has been shown to hold."""

    def measure(python, source, *arguments):
        (tmp_path / "job.py").write_text(source)
        command = python, "job.py", *arguments
        finished = run(
            "run --peak --json --output peak.json --", *command, cwd=tmp_path, env={"PYTHONPATH": str(PROGRAMS)}
        )
        assert finished.returncode == 0, source + finished.stderr
        return finished.stdout, checked((tmp_path / "peak.json").read_text(), 0)["results"][0]["peak"]

    def check(python, source, *arguments):
        printed, before = measure(python, source, *arguments)
        for saving in before["savings"]:
            printed_after, after = measure(python, applied(source, saving), *arguments)
            assert printed_after == printed, source
            assert before["live_bytes"] - after["live_bytes"] == pytest.approx(saving["bytes"], rel=0.1), source
        return [saving["kind"] for saving in before["savings"]]

    return check


@pytest.mark.quick
@pytest.mark.parametrize("interpreter", os.environ.get("MEMPROBE_TEST_PYTHONS", sys.executable).split(":"))
def test_advice_on_random_functions_holds(kept_promises, guests, interpreter):
    seeds = range(int(os.environ.get("MEMPROBE_TEST_SEEDS", "16")))
    assert [kept_promises(interpreter, program(seed), guests) for seed in seeds].count(["idle"]) >= 2


@pytest.mark.quick
def test_no_deletion_in_many_more_functions_changes_what_they_print(tmp_path, monkeypatch):
    """It asks at each line, and needs no run of memprobe. Finalizers are the reader's business."""
    spec = importlib.util.spec_from_file_location("liveness", ROOT / "src/in_process/python/liveness.py")
    spec.loader.exec_module(liveness := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, "held_objects", type("Small", (), {"block": bytes, "spike": int}))

    def printed(source):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(source, {})
        return [line for line in output.getvalue().split() if line not in ("freed", "finalized")]

    deletions = 0
    for source in map(program, range(100, 220)):
        (path := tmp_path / "job.py").write_text(source)
        (code,) = (one for one in liveness.codes_in(compile(source, "", "exec")) if one.co_name == "main")
        question = {"name": "data", "path": path, "function": "main", "first_line": code.co_firstlineno}
        question["line_table"] = code.co_linetable
        spikes = {line: at for at, line in liveness.lines_of(code).items() if "spike(" in source.splitlines()[line - 1]}
        for answer in (liveness.answer({**question, "offset": offset}) for offset in list(spikes.values())[-2:]):
            if "line" in answer:
                assert printed(
                    with_del(source, "data", *map(answer.get, ("line", "is_before", "needs_none")))
                ) == printed(source), source
                deletions += 1
    assert deletions > 20


@pytest.mark.quick
@pytest.mark.parametrize(
    "body, kinds",
    [
        ("for i in range(3):\n    print(data[i])\nspike(40)", ["idle"]),
        ("if len(sys.argv) > 9:\n    print(data[0])\nspike(40)", ["idle"]),
        ("if len(sys.argv) > 9:\n    del data\nspike(40)", ["idle"]),
        ("model.eval()\nspike(40)", ["idle"]),
        ("for i in range(3):\n    spike(40)\n    print(data[i])", []),
        ("spike(40)\nmodel.query('size < @data')", []),
        ("data = [data, open(os.devnull)]\nspike(40)", []),
        ("address = model.data_ptr(data)\nspike(40)", []),
        ("data = [data]\ndata.append(data)\nspike(40)", []),
    ],
)
def test_a_variable_is_idle_only_where_deleting_it_is_safe_and_frees_it(kept_promises, guests, body, kinds):
    start = "import os, sys\nfrom held_objects import block, spike\n"
    start += "class Model:\n    eval = query = data_ptr = lambda *_: 0\ndef main(model):\n    data = block(24)\n"
    assert kept_promises(sys.executable, f"{start}{textwrap.indent(body, '    ')}\nmain(Model())\n", guests) == kinds


@pytest.mark.quick
@pytest.mark.parametrize("mebibytes, pieces", [(70, 1), (1, 70)])
@pytest.mark.parametrize("flags", ["mmap.MAP_PRIVATE", "mmap.MAP_SHARED"])
def test_an_earlier_high_from_touching_mappings_limits_a_saving(kept_promises, guests, mebibytes, pieces, flags):
    source = f"""import mmap
from held_objects import block, spike
def main():
    tables = [mmap.mmap(-1, {mebibytes} << 20, {flags}) for _ in range({pieces})]
    for table in tables:
        for at in range(0, len(table), mmap.PAGESIZE):
            table[at] = 1
    for table in tables:
        table.close()
    data = block(24)
    spike(56)
main()
"""
    assert kept_promises(sys.executable, source, guests) == ["idle"]


@pytest.mark.quick
def test_the_first_argument_is_read_by_super(kept_promises, guests):
    source = """from held_objects import block, spike
class Rows(list):
    def count(self):
        spike(40)
        return super().__len__()
print(Rows([block(24)]).count())
"""
    assert kept_promises(sys.executable, source, guests) == []


@pytest.mark.quick
def test_a_file_that_was_edited_meanwhile_gets_no_advice(guests, tmp_path):
    source = "from held_objects import block, spike\ndata = block(24)\nspike(40)\n"
    (tmp_path / "job.py").write_text(source + "open(__file__, 'a').write('print(data)')\n")
    command = sys.executable, tmp_path / "job.py", guests
    finished = run("run --peak --json --", *command, env={"PYTHONPATH": str(PROGRAMS)})
    assert json.loads(finished.stdout)["results"][0]["peak"]["savings"] == []


TORCH_PROGRAMS = {
    "evaluation": (
        """layers = [torch.nn.Linear(64, 64) for _ in range(40)]
def score(x):
    for layer in layers:
        x = layer(x).tanh()
    return x.sum().item()
print(score(torch.ones(8192, 64)))""",
        ["no-grad"],
    ),
    "logged_beside_what_is_trained": (
        """class Probe(torch.nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        shares = logits.softmax(-1)
        return logits.sum(), (shares * shares.log()).sum()
model, batch = Probe(4, 20000), torch.ones(512, 4)
for _ in range(2):
    loss, entropy = model(batch)
    torch.ones(2**25)
    loss.backward()
    print(entropy.item())""",
        [],
    ),
    "teacher_on_the_students_line": (
        """def run(net, x):
    return net(x)
student, teacher = torch.nn.Linear(64, 64), torch.nn.Sequential(*[torch.nn.Linear(64, 64), torch.nn.Tanh()] * 40)
x = torch.ones(8192, 64)
(run(student, x) - run(teacher, x).detach()).square().mean().backward()""",
        [],
    ),
    "written_after_the_view": (
        """kept = []
for _ in range(12):
    kept.append((h := torch.ones(2**22))[:9])
    h.add_(1)
print(sum(kept))""",
        [],
    ),
    "kept_on_ctx": (
        """class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mask = torch.ones(2**22)
        return x + 1
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.mask[0]
x = torch.ones(1, requires_grad=True)
for _ in range(6):
    x = Gate.apply(x)
x.backward()""",
        [],
    ),
    "many_views": (
        "kept = []\nfor _ in range(12):\n    kept.append(torch.ones(2**22)[:100])\nprint(len(kept))",
        ["view"],
    ),
    "one_large_view": ("part = torch.ones(50_000_000)[:22_000_000]\nprint(torch.ones(10_000_000)[0], part[0])", []),
}


@pytest.mark.parametrize("name", TORCH_PROGRAMS)
def test_advice_on_tensors_holds(kept_promises, old_torch, name):
    body, kinds = TORCH_PROGRAMS[name]
    source = f"import torch\ntorch.manual_seed(0)\n{body}\n"
    assert kept_promises(f"{old_torch}/bin/python3", source) == kinds
