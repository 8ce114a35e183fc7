"""Every scan that a named backend accepted in release 0.1.0, it still accepts.

A named backend never falls back, so a refusal of one of these would break a user's program.
"""

import functools

import numpy as np
import pytest

import pallas_ops as po
from perf import corpus
from perf.corpus.support import Draw
from tests.scan_cells import CELLS, T
from tests.support import MOSAIC, with_gradients

from .test_scan_steps import FUSING

BOTH, TRITON = ("mosaic", "triton"), ("triton",)

# Each backend accepted a call forward exactly when it accepted it with gradients.
ACCEPTED = {
    "small corpus": {
        "cartpole_policy": TRITON,
        "cfc": BOTH,
        "echo_state": BOTH,
        "eqx_gru_classifier": BOTH,
        "gae": BOTH,
        "garch": BOTH,
        "heston_paths": BOTH,
        "hodgkin_huxley": BOTH,
        "lfilter": BOTH,
        "linear_attention": BOTH,
        "lorenz63_rk4": BOTH,
        "lorenz96_stencil": BOTH,
        "low_rank_rnn": TRITON,
        "lstm_projection": BOTH,
        "mamba_selective": BOTH,
        "neural_ode_rk4": TRITON,
        "rl_gru_resets": BOTH,
        "snn_recurrent_alif": TRITON,
        "stacked_lstm": TRITON,
    },
    "full corpus": {
        "cfc": BOTH,
        "echo_state": TRITON,
        "eqx_gru_classifier": BOTH,
        "gae": BOTH,
        "garch": BOTH,
        "heston_paths": BOTH,
        "hodgkin_huxley": BOTH,
        "lfilter": BOTH,
        "linear_attention": BOTH,
        "lorenz63_rk4": BOTH,
        "lstm_projection": TRITON,
        "mamba_selective": BOTH,
        "neural_ode_rk4": TRITON,
        "rl_gru_resets": BOTH,
        "stacked_lstm": TRITON,
    },
    "cells": {
        "custom_vjp_that_is_not_linear": BOTH,
        "features_first": BOTH,
        "float32_state_with_bfloat16_weights": BOTH,
        "lstm_on_a_concatenation": BOTH,
        "no_inputs_and_a_clock": BOTH,
        "original_gru_with_masks": BOTH,
        "readout_and_loss_after_the_loop": BOTH,
        "scalar_average": BOTH,
        "second_order_filter": BOTH,
        "spiking_with_a_refractory_counter": BOTH,
        "two_layers_of_different_widths_in_one_carry": BOTH,
        "vmap_inside_the_step": BOTH,
        "weights_in_the_carry": BOTH,
    },
    "edges": {
        "boolean carry": BOTH,
        "carries that never meet": BOTH,
        "carry for each feature": BOTH,
        "carry for each row": BOTH,
        "checkpoint and glu": BOTH,
        "constant carry": BOTH,
        "embedding and argmax": BOTH,
        "empty input": BOTH,
        "empty output": BOTH,
        "integer carry": BOTH,
        "loop over an input": BOTH,
        "noise from keys": BOTH,
        "one feature": BOTH,
        "stacked layers": BOTH,
        "swapped carries": BOTH,
        "the same weights twice": BOTH,
    },
}


def call(source, name):
    """(function(scan, *args), args)."""
    if source == "cells":
        step, *args = CELLS[name]()
        return lambda scan, p, init, xs: scan(functools.partial(step, p), init, xs, T), args
    if source == "edges":
        step, *args = FUSING[name]
        return lambda scan, init, xs: scan(step, init, xs), args
    return corpus.CASES[name](source == "small corpus")


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("source", "name", "backend"),
    [
        pytest.param(source, name, backend, marks=MOSAIC.marks if backend == "mosaic" else ())
        for source, names in ACCEPTED.items()
        for name, backends in names.items()
        for backend in backends
    ],
)
def test_is_still_accepted(source, name, backend, monkeypatch):
    # Only shapes matter here, and the largest case would draw 800 MB.
    monkeypatch.setattr(Draw, "normal", lambda _, *shape, scale=1: np.zeros(shape, np.float32))
    function, args = call(source, name)
    forward = functools.partial(function, functools.partial(po.scan, backend=backend))
    # A derivative is compiled only when it is lowered, and `explain` goes as far.
    report = po.explain(with_gradients(forward), cc=90)(*args)
    assert not any(record.reasons for record in report), report
