"""On a CPU, the interpreted kernels stand in for a GPU's, and a scripted clock for their times."""

import functools
import json
import os
import re
import socket
import subprocess
import sys
import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import pallas_ops as po
from pallas_ops._operators.kron import triton_forward
from pallas_ops._runtime import autotuning, cache, device, tuning
from tests.rows_support import plans
from tests.subjects import LEAKY_RNN, SCAN, SUBJECTS
from tests.support import ON_GPU, ROOT, assert_close, assert_equal, normal

A, B = normal(0, (2, 3)), normal(1, (3, 2))
TACTICS = tuning.tactics("pallas_ops._operators.kron", "triton")


@pytest.fixture
def folder(tmp_path, monkeypatch, pretend_gpu):
    if not ON_GPU:
        pretend_gpu(80)
    monkeypatch.setenv("PALLAS_OPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def timings(monkeypatch):
    """Each is less than the one before, so the last candidate wins."""
    taken = []

    def microseconds(compiled, samples):
        taken.append(compiled)
        return 0.5 ** len(taken)

    monkeypatch.setattr(autotuning, "microseconds", microseconds)
    return taken


def tuned(a=A, backend="triton"):
    with po.autotune():
        return jax.jit(functools.partial(po.kron, backend=backend))(a, B)


def as_a_new_process():
    cache._known.clear()
    jax.clear_caches()


def entry(folder):
    (path,) = folder.iterdir()
    return path, json.loads(path.read_text())


@pytest.mark.parametrize(
    "subject", [each for each in SUBJECTS if each.is_primary or ON_GPU], ids=lambda each: each.name
)
def test_every_operator_tunes_under_jit_and_grad(subject, folder, log, capsys):
    def function(backend):
        loss = lambda *args: (subject.function(*args, backend) ** 2).sum()
        return jax.jit(jax.value_and_grad(loss, (0, 1)))(*subject.arrays())

    with po.autotune():
        assert_close(function("auto"), function("reference"), subject.tolerance)
    assert f"tuning {subject.name}" in capsys.readouterr().err
    assert not [message for message in log() if "skips" in message]
    assert entry(folder)[1]["key"]["operator"] == subject.name
    as_a_new_process()
    function("auto")
    assert log()[-1].endswith("the fastest in the tuning cache")


def test_nothing_is_timed_or_written_without_autotune(folder, timings):
    po.kron(A, B)
    assert not timings
    assert not folder.exists()


def test_the_winning_tactic_reaches_the_kernel(folder, timings, monkeypatch):
    tuned()
    winner, count = entry(folder)[1]["winner"], len(timings)
    assert tuning.as_tactic(winner["tactic"]) == TACTICS[-1]
    assert winner["backward_tactic"]
    as_a_new_process()
    seen, lookup = [], tuning.lookup
    monkeypatch.setattr(tuning, "lookup", lambda *a, **k: seen.append(lookup(*a, **k)) or seen[-1])
    tuned()
    assert len(timings) == count
    assert seen[0].items() >= winner["tactic"]["forward"].items()


def test_a_scan_is_timed_with_each_strategy_and_keeps_the_winner(folder, timings):
    def function(h, xs):
        return po.scan(lambda h, x: (jnp.roll(h, 1) / 2 + x, None), h, xs, backend="triton")[0]

    args = normal(0, 70), normal(1, (2, 70))
    with po.autotune(), plans() as timed:
        jax.eval_shape(function, *args)
    assert {plan.strategy for plan in timed} == {"thread", "warp", "block"}
    as_a_new_process()
    with plans() as launched:
        function(*args)
    assert [plan.lanes for plan in launched] == [
        entry(folder)[1]["winner"]["tactic"]["wishes"]["lanes"]
    ]


def test_a_series_is_timed_in_pieces_and_in_sequence(folder, timings, monkeypatch):
    def function(xs):
        return po.scan(lambda h, x: (abs(h) / 1e9 + x, None), 0.0, xs, backend="triton")[0]

    def tactics(*args, original=tuning.tactics, **options):
        return [each for each in original(*args, **options) if "lanes" not in each][:3]

    monkeypatch.setattr(tuning, "tactics", tactics)
    small = replace(device.target(), cores=2)  # Each block is interpreted apart.
    monkeypatch.setattr(device, "target", lambda: small)
    with po.autotune(), plans() as timed:
        jax.eval_shape(function, normal(0, 256))
    assert {plan.strategy for plan in timed} == {
        "thread",
        "thread in pieces",
        "thread in affine pieces",
    }
    assert entry(folder)[1]["winner"]["tactic"] == {"wishes": {"pieces": 256}}


@pytest.mark.parametrize("fault", [lambda result: result + 1, lambda result: 1 / 0])
def test_a_faulty_candidate_is_skipped(folder, timings, monkeypatch, log, fault):
    run = triton_forward.run

    def faulty(a, b):
        (result,) = run(a, b)
        return [fault(result) if tuning._tactic.get() == TACTICS[-1] else result]

    monkeypatch.setattr(triton_forward, "run", faulty)
    jax.clear_caches()
    assert_equal(tuned(), jnp.kron(A, B))
    assert tuning.as_tactic(entry(folder)[1]["winner"]["tactic"]) == TACTICS[-2]
    assert sum("skips" in message for message in log()) == 1
    jax.clear_caches()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:50],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace("winner", "x"),
    ],
)
def test_a_damaged_file_warns_once_and_tuning_mends_it(folder, timings, damage):
    tuned()
    path, stored = entry(folder)
    path.write_text(damage(path.read_text()))
    as_a_new_process()
    with pytest.warns(UserWarning, match=f"ignores the tuning result .*{path.name}") as caught:
        for _ in range(2):
            assert_equal(po.kron(A, B, backend="triton"), jnp.kron(A, B))
    assert len(caught) == 1
    tuned()
    assert entry(folder)[1]["key"] == stored["key"]


@pytest.mark.parametrize(
    "change",
    [
        {
            "winner": {
                "backend": "triton",
                "tactic": {"forward": {"rows": 3}},
                "backward_tactic": {},
            }
        },
        {"winner": {"backend": "mosaic", "tactic": {}, "backward_tactic": {}}},
        {"winner": {"backend": "reference", "tactic": {}, "backward_tactic": {}}},
        {"libraries": {"jax": "0.1"}},
        {"format": 2},
    ],
)
def test_no_entry_is_loaded_that_does_not_fit(folder, timings, log, change):
    tuned()
    path, stored = entry(folder)
    path.write_text(json.dumps(stored | change))
    as_a_new_process()
    assert_equal(po.kron(A, B, backend="triton"), jnp.kron(A, B))
    assert log()[-1] == "kron: using triton: named by the caller"


def test_another_gpu_or_dtype_has_its_own_entry(folder, timings, monkeypatch):
    tuned()
    tuned(A.astype("float16"))
    other = device.Device(device.local_gpu().cc, kind="another")
    monkeypatch.setattr(device, "local_gpu", lambda: other)
    tuned()
    assert len(list(folder.iterdir())) == 3


def test_a_folder_that_cannot_be_written(folder, timings, log):
    folder.write_text("a file, since root may write to any folder")
    with pytest.warns(UserWarning, match="cannot write to .*PALLAS_OPS_CACHE_DIR"):
        assert_equal(tuned(), jnp.kron(A, B))
    po.kron(A, B, backend="triton")
    assert log()[-1].endswith("tuning cache")


def test_cache_then_shipped_table_then_rule(folder, timings, log, monkeypatch):
    po.kron(A, B)
    shipped = {"backend": "triton", "tactic": {}, "backward_tactic": {}}
    monkeypatch.setattr(cache, "shipped", lambda key: shipped)
    po.kron(A, B)
    tuned(backend="auto")
    po.kron(A, B)
    reasons = [message.rpartition("the fastest ")[2] for message in log() if "using" in message]
    assert [reasons[0], reasons[1], reasons[3]] == [
        "for this call",
        "in the shipped table",
        "in the tuning cache",
    ]


def test_shipped_winners_are_still_tactics():
    for text, winner in cache._shipped_table().items():
        assert json.loads(text)["operator"].endswith("mm_bf16")
        assert tuning.as_tactic(winner["tactic"]) in tuning.tactics(
            "pallas_ops._operators.gemm", winner["backend"]
        )


def stored_scans():
    x, w = jnp.ones((2, 8, 2)), jnp.ones((2, 2))
    po.leaky_rnn(x, w, w, w[0])
    po.scan(lambda h, x: (0.9 * h + jnp.tanh(x * h), h), x[0], x)
    po.scan(
        lambda h, x: (jnp.tanh(h @ jnp.eye(32) + x), h), jnp.ones((8, 32)), jnp.ones((9, 8, 32))
    )


def test_format_1_opens_in_every_release(folder, log, monkeypatch):
    stored = ROOT / "tests" / "tuning_cache_format_1"
    monkeypatch.setenv("PALLAS_OPS_CACHE_DIR", str(stored))
    monkeypatch.setattr(cache, "libraries", lambda: {"jax": "0.11.2"})
    monkeypatch.setattr(device, "local_gpu", lambda: device.Device(90, kind="stored"))
    with warnings.catch_warnings(action="error"):
        for subject in (each for each in SUBJECTS if each not in (LEAKY_RNN, SCAN)):
            jax.eval_shape(functools.partial(subject.function, backend="auto"), *subject.arrays())
        jax.eval_shape(stored_scans)
    entries = len(list(stored.iterdir()))
    assert [message.endswith("tuning cache") for message in log()] == [True] * entries


@pytest.mark.uninterpreted
def test_concurrent_writers_lose_nothing(folder):
    program = (
        "import sys; from pallas_ops._runtime import cache\n"
        "for i in range(200):\n"
        "    cache.store({'operator': 'x', 'n': [i, i % 2 * sys.argv[1]]}, {'by': 1})"
    )
    writers = [subprocess.Popen([sys.executable, "-c", program, name]) for name in "ab"]
    assert [each.wait() for each in writers] == [0, 0]
    assert [json.loads(each.read_text())["winner"] for each in folder.iterdir()] == [
        {"by": 1}
    ] * 300


@pytest.mark.uninterpreted
def test_hosts_choose_alike_whatever_their_caches_hold(tmp_path):
    """Only host 0 has tuned. It is the first to trace one call, and the second for another."""
    with socket.create_server(("localhost", 0)) as free:
        address = f"localhost:{free.getsockname()[1]}"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.two_hosts", address, rank],
            cwd=ROOT,
            env=os.environ | {"PALLAS_OPS_CACHE_DIR": str(tmp_path / rank)},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        outputs = [each.communicate(timeout=100)[0] for each in processes]
    finally:
        for each in processes:
            each.kill()
    for output in outputs:
        assert re.findall(r"mm_bf16: using (\w+)", output) == ["triton", "reference"]
