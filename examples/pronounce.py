"""Pronounces English words with the pretrained GRU encoder and decoder of the g2p-en package.

The weights and the word list are that package's (Apache-2.0, github.com/Kyubyong/g2p).
"""

import functools
import statistics
import string
import sys
import time
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops as po

# The model numbers letters and ARPAbet phonemes in alphabetical order, after its special symbols.
END_OF_WORD, FIRST_LETTER, START, END, LONGEST = 2, 3, 2, 3, 20
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
PHONEMES = ["?"] * 4 + sorted(
    [*UNSTRESSED.split(), *(v + s for v in VOWELS.split() for s in "012")]
)
PYTORCH_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}


def load():
    """Importing the package would download corpora, so this only finds its files."""
    folder = metadata.distribution("g2p-en").locate_file("g2p_en")
    weights = dict(np.load(folder / "checkpoint20.npz"))
    lines = (folder / "homographs.en").read_text("utf-8").lower().splitlines()
    words = [line.split("|")[0] for line in lines]
    return weights, [word for word in words if word and set(word) <= set(string.ascii_lowercase)]


def spell(word):
    return [FIRST_LETTER + string.ascii_lowercase.index(each) for each in word] + [END_OF_WORD]


def fused_gru(x, h, params, lengths):
    return po.gru(x, h[None], params, lengths=lengths)[1][0]


def gru_cell(xp, projected, h, params):
    """In NumPy or in JAX."""
    x, z = xp.split(projected, 3, -1), xp.split(h @ params[1].T + params[3], 3, -1)
    reset, update = (1 / (1 + xp.exp(-x[i] - z[i])) for i in range(2))
    return (1 - update) * xp.tanh(x[2] + reset * z[2]) + update * h


def plain_gru(x, h, params, lengths):
    def step(h, now):
        new = gru_cell(jnp, now[1], h, params)
        return jnp.where(now[0] < lengths[:, None], new, h), None

    return jax.lax.scan(step, h, (jnp.arange(len(x)), x @ params[0].T + params[2]), unroll=8)[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def pronounce(gru, scan, model, letters, lengths):
    """(words, LONGEST) phonemes, decoded greedily."""
    zeros = jnp.zeros((len(lengths), model["fc_w"].shape[1]))
    h = gru(model["enc_emb"][letters], zeros, model["enc"], lengths)

    def decode(carry, _):
        (h, last), decoder = carry, model["dec"]
        h = gru_cell(jnp, model["dec_emb"][last] @ decoder[0].T + decoder[2], h, decoder)
        best = (h @ model["fc_w"].T + model["fc_b"]).argmax(-1)
        return (h, best), best

    return scan(decode, (h, jnp.full(len(lengths), START)), length=LONGEST, unroll=4)[1].T


def pronounce_in_numpy(weights, word):
    """Its phonemes, and by how much the closest of those choices won."""
    encoder, decoder = (
        [weights[f"{side}_{name}"] for name in PYTORCH_NAMES] for side in ("enc", "dec")
    )
    h, chosen, margin = np.zeros(weights["fc_w"].shape[1], np.float32), [START], np.inf
    for letter in spell(word):
        h = gru_cell(np, encoder[0] @ weights["enc_emb"][letter] + encoder[2], h, encoder)
    while chosen[-1] != END and len(chosen) <= LONGEST:
        h = gru_cell(np, decoder[0] @ weights["dec_emb"][chosen[-1]] + decoder[2], h, decoder)
        scores = weights["fc_w"] @ h + weights["fc_b"]
        chosen.append(scores.argmax())
        margin = min(margin, np.diff(np.sort(scores))[-1])
    return until_end(chosen[1:]), margin


def until_end(numbers):
    numbers = [*numbers, END]
    return " ".join(PHONEMES[each] for each in numbers[: numbers.index(END)])


def words_per_second(gru, scan, model, letters, lengths):
    """With batches sent back to back, as a server would."""
    times, batches = [], 20
    for _ in range(5):
        start = time.perf_counter()
        jax.block_until_ready(
            [pronounce(gru, scan, model, letters, lengths) for _ in range(batches)]
        )
        times.append((time.perf_counter() - start) / batches)
    return len(lengths) / statistics.median(times)


def main():
    weights, words = load()
    model = {name: jnp.asarray(weights[name]) for name in ("enc_emb", "dec_emb", "fc_w", "fc_b")}
    for side in "enc", "dec":
        model[side] = po.rnn_params(
            {new: weights[f"{side}_{old}"] for old, new in PYTORCH_NAMES.items()}
        )
    lengths = jnp.array([len(word) + 1 for word in words])
    longest = max(map(len, words))
    letters = jnp.array([spell(word) + [0] * (longest - len(word)) for word in words]).T

    print(f"device: {jax.devices()[0].device_kind}")
    ours = list(map(until_end, pronounce(fused_gru, po.scan, model, letters, lengths).tolist()))
    for word, phonemes in list(zip(words, ours, strict=True))[::80]:
        print(f"{word:14}{phonemes}")
    expected = [pronounce_in_numpy(weights, word) for word in words]
    misses = [margin for got, (want, margin) in zip(ours, expected, strict=True) if got != want]
    print(f"agrees with NumPy on {len(words) - len(misses)} of {len(words)} words")
    if jax.default_backend() == "gpu":  # Elsewhere both are JAX's own loops.
        fused = words_per_second(fused_gru, po.scan, model, letters, lengths)
        plain = words_per_second(plain_gru, jax.lax.scan, model, letters, lengths)
        print(f"words a second: {fused:,.0f}, and {plain:,.0f} by lax.scan ({fused / plain:.2f}x)")
    # TF32 may tip a near tie, and nothing else.
    return 1 if max(misses, default=0) > 0.02 else 0


if __name__ == "__main__":
    sys.exit(main())
