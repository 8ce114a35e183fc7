"""Hand-written kernels for the same jobs as some of the corpus's loops, all through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

type Tensor = Any  # PyTorch is optional
type Forward = tuple[Callable[[], Any], Sequence[Tensor]]  # the call, and what it has gradients for


class Specialist(NamedTuple):
    label: str
    build: Callable[..., Forward]  # takes the case's arguments, in NumPy

    def prepare(self, grad: bool, *args: Any) -> Callable[[], Any]:
        """The call to time."""
        import torch

        forward, leaves = self.build(*args)
        if not grad:
            return torch.inference_mode()(forward)

        def backward() -> Any:
            first, *rest = (each.float().square().mean() for each in jax.tree.leaves(forward()))
            return torch.autograd.grad(sum(rest, first), leaves)

        for leaf in leaves:
            leaf.requires_grad_()
        return backward


def _tensor(array: np.ndarray) -> Tensor:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.from_numpy(np.array(array, order="C")).to(device)


def _lfilter(*args: np.ndarray) -> Forward:
    from torchaudio.functional import lfilter

    b, a, signals = leaves = [_tensor(each) for each in args]
    return lambda: lfilter(signals, a, b, clamp=False), leaves


def _lstm(xs: Tensor, hidden: int, **options: int) -> Forward:
    """With PyTorch's own initial weights, since their values do not change the time."""
    import torch

    layer = torch.nn.LSTM(xs.shape[-1], hidden, device=xs.device, dtype=xs.dtype, **options)
    return lambda: layer(xs), [xs, *layer.parameters()]


def _stacked_lstm(params: list[dict], xs: np.ndarray) -> Forward:
    return _lstm(_tensor(xs), len(params[0]["params"]["hi"]["bias"]), num_layers=len(params))


def _lstm_projection(w: np.ndarray, b: np.ndarray, proj: np.ndarray, xs: np.ndarray) -> Forward:
    # Float16 against our bfloat16, since that is cuDNN's fast path.
    return _lstm(_tensor(xs).half(), proj.shape[0], proj_size=proj.shape[1])


def _ctc(scores: np.ndarray) -> Forward:
    from torch.nn.functional import ctc_loss

    frames, batch, symbols = scores.shape
    length = frames // 5  # as the case has at full size
    labels = _tensor(np.random.default_rng(0).integers(1, symbols, (batch, length)))
    logits, lengths = _tensor(scores), ((frames,) * batch, (length,) * batch)
    return lambda: ctc_loss(logits.log_softmax(-1), labels, *lengths, reduction="none"), [logits]


def _delta_rule(*args: np.ndarray) -> Forward:
    """FLA's chunked kernel refuses float32."""
    from fla.ops.delta_rule import fused_recurrent_delta_rule
    from torch.nn.functional import normalize

    q, k, v, beta = leaves = [_tensor(each.swapaxes(0, 1)) for each in args]

    def forward() -> Tensor:
        return fused_recurrent_delta_rule(q, normalize(k, dim=-1), v, beta, scale=1.0)[0]

    return forward, leaves


SPECIALISTS = {
    "lfilter": Specialist("torchaudio", _lfilter),
    "stacked_lstm": Specialist("cuDNN", _stacked_lstm),
    "lstm_projection": Specialist("cuDNN", _lstm_projection),
    "ctc_forward": Specialist("PyTorch", _ctc),
    "optax_ctc": Specialist("PyTorch, unpadded,", lambda it: _ctc(it.swapaxes(0, 1).copy())),
    "deltanet": Specialist("FLA, with no decay,", _delta_rule),
}
