"""The package as it is built, installed and run."""

import importlib.util
import re
import shutil
import sys
import zipfile

import pytest

import pallas_ops as po
from perf.workloads import WORKLOADS

from .support import ON_GPU, ROOT, output_of

pytestmark = pytest.mark.uninterpreted


def test_public_names():
    operators = "kron kron_matmul feature_dropout feature_dropout_ mm_bf16 bmm_bf16"
    operators = {*operators.split(), "rnn_relu", "rnn_tanh", "gru", "lstm", "scan", "leaky_rnn"}
    assert {name for name in dir(po.reference) if name[0] != "_"} == operators
    assert {name for name in dir(po) if name[0] != "_"} - {"layers"} == set(po.__all__)
    assert set(po.__all__) == operators | {
        "UnsupportedError",
        "autotune",
        "compare",
        "explain",
        "fuse",
        "reference",
        "rnn_params",
    }


@pytest.mark.quick
def test_import_loads_no_optional_library():
    loaded = output_of(sys.executable, "-c", "import sys, pallas_ops; print(*sys.modules)").split()
    assert not {"triton", "jax_triton", "cudnn", "flax", "equinox", "torch"}.intersection(loaded)


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_runs_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        output_of("uv", "build", "--out-dir", tmp_path)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(requirement).namelist()
        assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"pallas_ops"}
        data = [
            it for kind in ("toml", "json", "ll") for it in ROOT.glob(f"pallas_ops/**/*.{kind}")
        ]
        assert {"pallas_ops/py.typed", *(str(each.relative_to(ROOT)) for each in data)} <= set(
            names
        )
    elif (ROOT / ".git").exists():
        requirement = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    site = tmp_path / "site"
    options = "--no-config", "--no-deps", "--python", sys.executable, "--target", site
    output_of("uv", "pip", "install", *options, requirement)
    program = "import pallas_ops as po; print(po.reference.__file__, po.kron([1, 2], [1, 10]))"
    printed = output_of(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(site))
    assert printed == f"{site}/pallas_ops/reference/__init__.py [ 1 10  2 20]\n"


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_a_checkout_without_symlinks_builds_and_imports(tmp_path):
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    for folder in "pallas_ops", "reference":
        ignored = shutil.ignore_patterns("reference", "__pycache__")
        shutil.copytree(ROOT / folder, checkout / folder, ignore=ignored)
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, checkout)
    (checkout / "pallas_ops/reference").write_text("../reference")  # as git and unzip leave a link
    options = "--no-config", "--no-deps", "--python", sys.executable, "--target", site
    output_of("uv", "pip", "install", *options, checkout)
    program = (
        "import pallas_ops as po; from pallas_ops.reference import kron; "
        "print(po.reference.__file__, kron.__module__, po.kron([1, 2], [1, 10]))"
    )
    for path, folder in (checkout, checkout), (site, site / "pallas_ops"):
        printed = output_of(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=str(path))
        expected = f"{folder}/reference/__init__.py pallas_ops.reference._kron [ 1 10  2 20]\n"
        assert printed == expected


def test_self_check_covers_every_operator():
    printed = output_of(sys.executable, "-m", "pallas_ops")
    print(printed)
    backends = dict(re.findall(r"^(\w+) +\d\S+ +(\w+)", printed, re.MULTILINE))
    assert set(backends) == set(po.reference.__all__)
    assert (backends["lstm"] != "reference") == ON_GPU


def assert_fused_or_says_why_not(printed):
    """Only a GPU may show a speed-up."""
    assert bool(re.search(r"times as fast|\dx\)", printed)) == ("no GPU" not in printed) == ON_GPU
    assert re.search(r"forward +(triton|mosaic) ", printed)


@pytest.mark.parametrize("name", ["digits", "spiking"])
def test_example_learns(name):
    printed = output_of(sys.executable, f"examples/{name}.py")
    print(printed)
    assert float(re.search(r"test accuracy: (\S+)%", printed)[1]) > 90
    assert_fused_or_says_why_not(printed)


def test_linen_learns_to_read_digits():
    printed = output_of(sys.executable, "examples/read_digits.py")
    print(printed)
    assert float(re.search(r"(\S+)% of digits", printed)[1]) > 85
    assert " reference " not in printed
    assert_fused_or_says_why_not(printed)


def test_kalman_filter_forecasts_better_than_yesterday():
    printed = output_of(sys.executable, "examples/kalman.py")
    print(printed)
    ours, naive = re.search(r"ahead: (\S+) C, repeating yesterday (\S+) C", printed).groups()
    assert float(ours) < float(naive)
    ours, naive = re.search(
        r"next hour: (\S+) C, repeating the last hour (\S+) C", printed
    ).groups()
    assert float(ours) < float(naive)
    assert "in pieces" in printed
    assert_fused_or_says_why_not(printed)


@pytest.mark.skipif(not importlib.util.find_spec("numpyro"), reason="needs NumPyro")
def test_nuts_converges_and_classifies_tumours():
    printed = output_of(sys.executable, "examples/nuts.py")
    print(printed)
    assert float(re.search(r"R-hat (\S+)", printed)[1]) < 1.1
    assert float(re.search(r"test accuracy: (\S+)%", printed)[1]) > 93
    assert_fused_or_says_why_not(printed)


@pytest.mark.skipif(not importlib.util.find_spec("diffrax"), reason="needs diffrax")
def test_descent_through_diffrax_finds_the_true_rates():
    printed = output_of(sys.executable, "examples/predator_prey.py")
    print(printed)
    rates = re.findall(r"fitted (\S+), true (\S+)", printed)
    assert [abs(float(fitted) / float(true) - 1) < 0.05 for fitted, true in rates] == [True] * 4
    assert_fused_or_says_why_not(printed)


def test_recorded_waves_reveal_the_speeds(tmp_path):
    printed = output_of(sys.executable, "examples/waveform_inversion.py", tmp_path / "speeds.png")
    print(printed)
    assert int(re.search(r"error left in the speeds: (\d+)%", printed)[1]) < 50
    assert (tmp_path / "speeds.png").read_bytes().startswith(b"\x89PNG")
    assert printed.count("ghost zones") == 2
    assert_fused_or_says_why_not(printed)


@pytest.mark.skipif(not importlib.util.find_spec("gymnax"), reason="needs gymnax")
def test_ppo_balances_the_pole():
    printed = output_of(sys.executable, "examples/ppo.py")
    print(printed)
    assert int(re.search(r"mean return: (\d+)", printed)[1]) >= 475
    assert " block " in printed
    assert_fused_or_says_why_not(printed)


def test_pretrained_model_pronounces_as_numpy_does():
    printed = output_of(sys.executable, "examples/pronounce.py")
    print(printed)
    agreed, words = map(int, re.search(r"on (\d+) of (\d+) words", printed).groups())
    assert agreed >= 0.99 * words > 300
    assert ("by lax.scan" in printed) == ON_GPU
    assert re.search(r"absent +A[EH]\d B S A[EH]\d N T", printed)


CACHED_PROGRAM = """
import functools, hashlib, sys, jax, jax.numpy as jnp, pallas_ops as po

def loss(x, w):
    y = sum(po.rnn_tanh(x, None, [w, w], False, backend=each)[0] for each in sys.argv[1:])
    return po.kron(y[0], w, backend="triton").sum()

hits, args = [], (jnp.ones((9, 8, 16)), jnp.eye(16) / 2)
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
lowered = jax.jit(jax.grad(loss, 1)).trace(*args).lower(lowering_platforms=("cuda",))
if jax.default_backend() == "gpu":
    gradient = lowered.compile()(*args)
    print(sum(hits), gradient.tolist())
else:
    print(None, hashlib.sha256(lowered.as_text().encode()).hexdigest())
"""


def test_persistent_compilation_cache_holds_kernels(tmp_path):
    """With no GPU: two processes lower the same program, which is what the cache is keyed on."""
    backends = ["triton", *["mosaic"] * (not ON_GPU or po.rnn_tanh.is_backend_supported("mosaic"))]
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    first, second = (
        output_of(sys.executable, "-c", CACHED_PROGRAM, *backends, **settings).split(" ", 1)
        for _ in range(2)
    )
    assert first[1] == second[1]
    assert [first[0], second[0]] == (["0", "1"] if ON_GPU else ["None"] * 2)


SPLIT_PROGRAM = """
import contextlib, hashlib, jax, jax.numpy as jnp, pallas_ops as po
from jax._src import cache_key

mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
x = jax.ShapeDtypeStruct((8, 8, 16), "float32", sharding=jax.NamedSharding(mesh, jax.P(None, "d")))
functions = [
    lambda x: po.scan(lambda h, x: (jnp.sin(h) + x, h), x[0], x, backend="triton"),
    lambda x: po.scan(lambda h, x: (jnp.cos(h) + x, h), x[0], x, backend="triton"),
    lambda x: po.scan(lambda h, x: (jnp.sin(h) + x, h), x[0], x, backend="mosaic"),
    lambda x: po.feature_dropout(x, 0.25, True, key=jax.random.key(0), backend="triton"),
    lambda x: po.feature_dropout(x, 0.75, True, key=jax.random.key(0), backend="triton"),
]
for context in contextlib.nullcontext, jax.set_mesh:
    for function in functions:
        with context(mesh):
            lowered = jax.jit(function).trace(x).lower(lowering_platforms=("cuda",))
        assert "CustomSPMDPartitioning" in lowered.as_text()
        print(hashlib.sha256(cache_key._canonicalize_ir(lowered.compiler_ir(), True)).hexdigest())
"""


@pytest.mark.quick
def test_the_cache_key_tells_kernels_apart_on_auto_axes():
    settings = {
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "4",
    }
    first, second = (
        output_of(sys.executable, "-c", SPLIT_PROGRAM, **settings).split() for _ in range(2)
    )
    assert first == second
    assert len(set(first[:5])) == len(set(first[5:])) == 5


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize("extra", [None, "cuda"])
def test_the_plugins_runtime_comes_with_the_cuda_extra_alone(extra):
    listed = output_of("uv", "export", "--frozen", *["--extra", extra] * bool(extra))
    names = set(re.findall(r"^([\w-]+)==", listed, re.MULTILINE))
    assert "jax-cuda13-plugin" in names
    assert ("jax-cuda13-pjrt" in names) == ("nvidia-cublas" in names) == bool(extra)
    assert not names & {"distance", "inflect", "nltk", "pandas"}


@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
def test_the_workloads_libraries_are_installed_only_on_request():
    usual, asked_for = (
        set(re.findall(r"^([\w-]+)==", output_of("uv", "export", "--frozen", *more), re.MULTILINE))
        for more in ([], ["--group", "workloads"])
    )
    needed = {name for each in WORKLOADS.values() for name in each.needs}
    assert needed <= asked_for
    assert needed & usual == {"optax"}
