"""Runs that are split over processes or a Dask cluster, killed, interrupted and resumed."""

import json
import os
import pty
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

from opsem.differential import Report
from opsem.differential.checker import Checker
from opsem.differential.runs import pools, tables
from opsem.differential.runs.results import Result
from opsem.differential.runs.software import software

# NumPy sums int8 in int64, and float16 in float16, so the run has findings.
RUN = ("check", "--library", "numpy", "sum_axis", "mv", "dot", "--dtype", "float16,int8", "--effort", "quick")
RUN += ("--max-failures", "1")
OPSEM = (sys.executable, "-m", "opsem.cli")
KILLER = """
import os, signal
import numpy as np

def killing(pid):
    def kernel(x, y):
        if not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(pid(), signal.SIGKILL)
        return np.dot(x, y)
    return kernel

def dask_worker():
    import psutil
    return psutil.Process().parent().ppid()

kills_itself, kills_the_check, kills_the_worker = map(killing, (os.getpid, os.getppid, dask_worker))

def always(x, y):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def findings(text):
    return [check | {"seconds": None} for check in json.loads(text)["checks"]]


@pytest.fixture(scope="module")
def in_one_process(tmp_path_factory):
    done = subprocess.run([*OPSEM, *RUN, "--json"], cwd=tmp_path_factory.mktemp("one"), capture_output=True, text=True)
    assert {check["status"] for check in findings(done.stdout)} == {"passed", "failed"}
    return findings(done.stdout)


def started(*more):
    """Once the first result is stored."""
    process = subprocess.Popen(
        [*OPSEM, *RUN, *more],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a shell ignores it in background jobs
    )
    while not any(file.stat().st_size for file in Path().glob(".opsem-runs/*")):
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.02)
    return process


def test_jobs_find_the_same_even_if_their_processes_are_killed(cli, in_one_process):
    psutil = pytest.importorskip("psutil")
    process = started("--jobs", "2", "--json")
    for child in psutil.Process(process.pid).children():
        if "popen_loky" in " ".join(child.cmdline()):
            child.kill()
    output, notes = process.communicate(timeout=300)
    assert findings(output) == in_one_process and "lost its worker" in notes and "Warning" not in notes
    assert [path.name for path in Path().iterdir()] == ["opsem-failures"]


def test_ctrl_c_ends_every_job_and_the_run_resumes(cli, in_one_process):
    process = started("--jobs", "2", "--html", "table.html")
    os.killpg(process.pid, signal.SIGINT)
    output, notes = process.communicate(timeout=60)  # the pipes close only when every process has gone
    assert process.returncode == 130 and "interrupted" in output and "Traceback" not in notes
    assert 'class="interrupted"' in Path("table.html").read_text("utf-8")
    result = cli(*RUN, "--json")
    assert "resuming" in result.stderr and findings(result.stdout) == in_one_process


@pytest.fixture
def checks_run(cli, monkeypatch):
    """Runs a command on stand-ins for its checks, interrupts the fourth, and tells which were started."""

    def started_by(*words):
        names = []

        def run(checker):
            names.append(checker.op.name)
            if len(names) == 4:
                raise KeyboardInterrupt
            checker.report.dtypes["any"] = 1
            return checker.report

        monkeypatch.setattr(Checker, "run", run)
        cli(*words)
        return names

    return started_by


FROM_THE_START, THE_REST = ["sum_axis", "sum_axis", "mv", "mv"], ["mv", "dot", "dot"]


def test_a_run_resumes_once_and_a_complete_one_leaves_nothing(checks_run):
    assert [checks_run(*RUN) for _ in range(3)] == [FROM_THE_START, THE_REST, FROM_THE_START]
    assert checks_run(*RUN, "--fresh") == FROM_THE_START
    (journal,) = Path(".opsem-runs").iterdir()
    journal.write_bytes(journal.read_bytes()[:-9])
    assert checks_run(*RUN) == ["mv", *THE_REST]
    assert checks_run(*RUN) == ["dot"] and not Path(".opsem-runs").exists()


@pytest.mark.parametrize("change", ["a setting", "a switch", "a library's file", "opsem's source", "the format"])
def test_nothing_is_reused_after_a_change(checks_run, monkeypatch, change):
    Path("operator.txt.py").write_text("before")
    Path("kernels.so").write_text("before")
    stand_ins = {"opsem.spec": ["operator.txt.py"], "numpy": ["kernels.so"]}
    monkeypatch.setattr("opsem.differential.runs.software._files", lambda package: stand_ins.get(package, []))
    checks_run(*RUN)
    (journal,) = Path(".opsem-runs").iterdir()
    {
        "a setting": lambda: None,
        "a switch": lambda: monkeypatch.setenv("NPY_ANY_SWITCH", "1"),
        "a library's file": lambda: Path("kernels.so").write_text("rebuilt"),
        "opsem's source": lambda: Path("operator.txt.py").write_text("behind"),
        "the format": lambda: journal.write_text(journal.read_text().replace('"version": 1', '"version": 2')),
    }[change]()
    assert checks_run(*RUN, *["--seed", "1"] * (change == "a setting")) == FROM_THE_START


def test_a_run_with_a_function_of_the_users_resumes_only_on_request(checks_run, write):
    write("narrow.py", "def anything():\n    return None")
    words = (*RUN, "--requires", "narrow.py:anything")
    assert [checks_run(*words), checks_run(*words), checks_run(*words, "--resume")] == [*[FROM_THE_START] * 2, THE_REST]


@pytest.mark.parametrize("targets", [("mine.py:twice", "mine.py:kernel"), ("--library", "opsem", "mine.py:twice")])
def test_nothing_is_reused_after_a_change_to_the_users_file(checks_run, write, targets):
    pytest.importorskip("numba")

    def started_after(factor, *more):
        source = "@operator\ndef twice(x: Tensor) -> Tensor:\n    return tensor(x.shape, lambda i: x[i] * {})\n"
        write("mine.py", source.format(factor) + "kernel = lambda x: 2 * x")
        sys.modules.pop("mine", None)
        return len(checks_run("check", *targets, "--dtype", "int8,int16,int32,int64,float32", *more))

    assert [started_after(2), started_after(3), started_after(2, "--resume"), started_after(2, "--resume")] == [
        4,
        4,
        4,
        2,
    ]


def test_jobs_split_a_kernel_by_its_dtypes_and_find_the_same(cli):
    words = ("check", "sum_axis", "numpy:sum", "--dtype", "int8,int64,float32", "--effort", "quick", "--json")
    alone, split = findings(cli(*words).stdout), findings(cli(*words, "--jobs", "2").stdout)
    assert alone == split and [check["status"] for check in split] == ["failed", "passed", "passed"]


@pytest.mark.parametrize(("kernel", "status"), [("kills_itself", "passed"), ("always", "failed")])
def test_a_kill_is_a_finding_only_if_it_comes_again(cli, kernel, status):
    Path("killer.py").write_text(KILLER)
    result = cli("replay", str(Path(__file__).parent / "version_1/mv"), f"killer.py:{kernel}", "--json")
    assert findings(result.stdout)[0]["status"] == status and "SIGKILL" in result.stderr


@pytest.fixture(scope="module")
def scheduler():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0"}) as cluster:
        yield cluster.scheduler_address


def test_a_cluster_finds_the_same_and_sends_the_failing_cases_home(cli, scheduler, in_one_process, monkeypatch):
    monkeypatch.setattr(
        "opsem.differential.runs.running.os",
        SimpleNamespace(**vars(os) | {"getcwd": lambda: "/a folder that workers lack"}),
    )
    result = cli(*RUN, "--json", "--scheduler", scheduler)
    assert result.exit_code == 1, result.stderr
    assert findings(result.stdout) == in_one_process
    assert cli("replay", str(next(Path("opsem-failures").iterdir()))).exit_code == 1


@pytest.mark.parametrize("kernel", ["kills_the_check", "kills_the_worker"])
def test_a_cluster_loses_no_result_with_a_worker(cli, scheduler, kernel):
    Path("killer.py").write_text(KILLER)
    result = cli("check", "dot", f"killer.py:{kernel}", "--effort", "quick", "--scheduler", scheduler)
    assert result.exit_code == 0 and Path("killed").exists(), result.output


def test_a_kernel_has_the_commands_threads_on_a_cluster(cli, scheduler, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    Path("tells.py").write_text(
        "import os\ndef kernel(x, y):\n    raise ValueError([*map(os.getenv, ['OMP_NUM_THREADS', 'MKL_NUM_THREADS'])])"
    )
    assert (
        "['3', None]" in cli("check", "dot", "tells.py:kernel", "--max-failures", "1", "--scheduler", scheduler).stdout
    )


def test_a_worker_with_other_code_is_refused(cli, scheduler, monkeypatch):
    Path("changes.py").write_text("from numpy import dot\nopen(__file__, 'a').write('#')\n")
    Path("kernels.py").write_text("from changes import dot\n")
    assert "is not the same file on" in cli("check", "dot", "kernels.py:dot", "--scheduler", scheduler).stderr
    monkeypatch.setattr(pools, "software", lambda _: software(())._replace(versions={"opsem": "other"}))
    assert "but other for this command" in cli(*RUN, "--scheduler", scheduler).stderr


def test_an_address_that_is_none_is_named(cli):
    pytest.importorskip("distributed")
    assert "there is none at 127.0.0.1:port" in cli(*RUN, "--scheduler", "127.0.0.1:port").stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--library numpy --jobs 0", "--jobs"),
        ("--library numpy dot --jobs 2 --scheduler tcp://127.0.0.1:1", "does not go with"),
        ("--library numpy dot --fresh --resume", "does not go with"),
        ("--library numpy,troch", "'troch' is not one of"),
        ("dot numpy:dot --library numpy,torch", "the arrays of one library"),
        ("--library numpy dot --html taken/table.html", "--html"),
    ],
)
def test_a_wrong_call_exits_with_2(cli, words, message):
    Path("taken").touch()
    result = cli("check", *words.split())
    assert result.exit_code == 2 and message in result.stderr


def test_the_table_has_a_cell_for_each_check_and_users_text_stays_text():
    def result(operator, kernel, **dtypes):
        return Result.of(Report(operator, kernel, 0, "standard", dtypes=dtypes, gaps=["</pre>&\0"]))

    script = '"><script>alert(1)</script>'
    page = tables.html([result("tile", "numpy", int8=1, float32=0), result(script, script, int8=1)]).decode()
    assert "<script" not in page and page.count("</pre>") == 2
    table = ElementTree.fromstring(page[page.index("<table") : page.index("<h2")])
    assert [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")] == [
        ["operator", "numpy", script],
        ["int8", "float32", "int8"],
        [script, "", "", "passed"],
        ["tile", "passed", "undecided", ""],
    ]


def test_a_terminal_gets_a_progress_bar(cli):
    ours, theirs = pty.openpty()
    words = ["check", "--library", "numpy", "dot", "--dtype", "float32,float64", "--effort", "quick", "--max-size", "2"]
    subprocess.run([*OPSEM, *words], stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"})
    shown = os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)
    assert b"1/2" in shown and b"dot float32" in shown
