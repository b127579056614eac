"""Kernels for serving, each with one fault, and what their failures show."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import opsem
from opsem import ops

E4M3 = ml_dtypes.float8_e4m3fn


def attend(q, keys, values, hidden, scale, softcap, fault):
    heads = np.arange(q.shape[1])
    heads = heads % keys.shape[1] if fault == "heads interleaved" else heads * keys.shape[1] // max(len(heads), 1)
    scores = np.einsum("qhd,khd->hqk", q, keys[:, heads])
    scale = max(q.shape[2], 1) ** -0.5 if scale is None else scale
    if softcap and fault == "cap before scale":
        scores = softcap * np.tanh(scores / softcap) * scale
    else:
        scores = softcap * np.tanh(scores * scale / softcap) if softcap else scores * scale
    scores = np.where(hidden, -np.inf, scores)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(-1, keepdims=True)
    weights = weights if fault == "no key gives NaN" else np.where(hidden, 0, weights)
    return np.einsum("hqk,khd->qhd", weights, values[:, heads])


def varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal, scale=None, window=0, softcap=0.0, fault=None):
    out = np.zeros((*q.shape[:2], v.shape[2]), q.dtype)
    for s in np.flatnonzero(np.diff(cu_seqlens_q)):
        (a, b), (c, d) = cu_seqlens_q[s : s + 2], cu_seqlens_k[s : s + 2]
        own = np.arange(b - a) + (c if fault == "aligned to the start" else d - (b - a))
        if fault == "keys from the queries' offset":
            own, c, d = own - c + min(a, c), min(a, c), d - c + min(a, c)
        if fault == "at most 64 keys":
            d = min(d, c + 64)
        back = own[:, None] - np.arange(c, d)
        hidden = ((back < 0) & causal) | ((abs(back) >= window + (fault == "window too wide")) & (window > 0))
        out[a:b] = attend(q[a:b], k[c:d], v[c:d], hidden, scale, softcap, fault)
    return out


def paged_attention(q, k_cache, v_cache, block_table, seq_lens, scale=None, window=0, softcap=0.0, fault=None):
    out, size = np.zeros((*q.shape[:2], v_cache.shape[3]), q.dtype), k_cache.shape[1]
    for b, length in enumerate(seq_lens):
        if fault == "full last page lost" and size > 1 and length % size == 0:
            length = max(0, length - size)
        if fault == "empty reads a token":
            length = max(length, min(1, block_table.shape[1]))
        if fault == "padding is used" and block_table[b].min(initial=0) < 0:
            raise IndexError("page -1")
        stop = -(-length // size) * size if fault == "masks by a factor of 0" else length
        seen = np.arange(max(0, length - window) if window else 0, stop)
        slots = block_table[b, seen // size], seen % size
        out[b] = attend(q[b : b + 1], k_cache[slots], v_cache[slots], seen >= length, scale, softcap, fault)[0]
    return out


def write_paged_cache(cache, x, slots, fault=None):
    out, size = cache.copy(), max(cache.shape[1], 1)
    kept = slots >= {"-1 is the last slot": -(cache.size > 0), "slot 0 is skipped": 1}.get(fault, 0)
    out[slots[kept] // size, slots[kept] % size] = x[kept]
    return out


def topk_routing(logits, k, renormalize, fault=None):
    p = np.exp(logits - logits.max(1, keepdims=True))
    p /= p.sum(1, keepdims=True)
    ids = np.argsort(p, stable=True)[:, ::-1][:, :k]  # of experts that tie it takes the last, which is no fault
    ids = np.sort(ids) if fault == "in the experts' order" else ids
    weights = np.take_along_axis(p, ids, 1)
    return weights / weights.sum(1, keepdims=True) if renormalize or fault == "always renormalizes" else weights, ids


def grouped_matmul(x, w, group_sizes, fault=None):
    used = group_sizes[group_sizes > 0] if fault == "empty groups dropped" else group_sizes
    return np.einsum("ri,rio->ro", x, np.repeat(w[: len(used)], used, 0))


def gated_recurrence(gates, x, axis, initial=None, fault=None):
    out, h = np.empty_like(x), 0 if initial is None else initial
    for t, (gate, entry) in enumerate(zip(np.moveaxis(gates, axis, 0), np.moveaxis(x, axis, 0), strict=True)):
        if fault == "chunks start from 0" and t and t % 32 == 0:
            h = 0
        h = (1 if fault == "first gate ignored" and t == 0 else gate) * h + entry
        np.moveaxis(out, axis, 0)[t] = h
    return out


def scaled(x, block, eps, greatest, fault):
    padding = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % block)]
    padded = np.pad(abs(x), padding, constant_values=fault == "tail padded with 1")
    peaks = padded.reshape(*x.shape[:-1], padded.shape[-1] // block, block)
    peaks = peaks[..., : 8 if fault == "peak of 8 elements" else None].max(-1)
    scales = np.maximum(peaks, 0 if fault == "no eps" else eps) / np.float32(greatest)
    return x / np.repeat(scales, block, -1)[..., : x.shape[-1]], scales


def quantize_int8(x, block, eps=1e-10, fault=None):
    y, scales = scaled(x, block, eps, 127, fault)
    return (y if fault == "truncates" else np.rint(y)).astype(np.int8), scales


def quantize_float8(x, block, eps=1e-10, fault=None):
    y, scales = scaled(x, block, eps, 240 if fault == "greatest of fnuz" else 448, fault)
    y = (y.view(np.uint32) & np.uint32(0xFFF00000)).view(np.float32) if fault == "truncates" else y
    return y.astype(E4M3), scales


def dequantize(q, scales, block, fault=None):
    q = q.view({"unsigned": np.uint8, "read as e5m2": ml_dtypes.float8_e5m2}.get(fault, q.dtype))
    blocks = np.arange(q.shape[-1]) // block
    if fault == "tail takes the scale before":
        blocks = np.minimum(blocks, max(q.shape[-1] // block - 1, 0))
    return q.astype(scales.dtype) * scales[..., blocks]


def pack_int4(x, fault=None):
    low, high = x[..., ::2], x[..., 1::2]
    low, high = (high, low) if fault == "high bits first" else (low, high)
    return ((low if fault == "sign not masked" else low & 15) | high << 4).astype(np.uint8)


def unpack_int4(packed, fault=None):
    bits = np.stack([packed & 15, packed >> 4], -1).reshape(*packed.shape[:-1], 2 * packed.shape[-1]).astype(np.int8)
    return bits if fault == "sign not extended" else (bits ^ 8) - 8


dequantize_int8 = dequantize_float8 = dequantize
VARIED = {"varlen_attention": ["window", "softcap"], "paged_attention": ["window"], "gated_recurrence": ["initial"]}

# For each fault, what holds of the smallest input that shows it.
FAULTS = {
    "varlen_attention": {
        "aligned to the start": lambda q, k, causal, window, **_: len(q) != len(k) and (causal or window),
        "keys from the queries' offset": lambda cu_seqlens_q, cu_seqlens_k, **_: (cu_seqlens_q < cu_seqlens_k).any(),
        "window too wide": lambda q, k, window, **_: max(len(q), len(k)) > window >= 1,
        "cap before scale": lambda q, softcap, **_: softcap > 0 and q.shape[2] > 1,
        "no key gives NaN": lambda q, k, **_: len(q) > len(k) >= 1,
        "at most 64 keys": lambda cu_seqlens_k, **_: np.diff(cu_seqlens_k).max() > 64,
    },
    "paged_attention": {
        "full last page lost": lambda k_cache, seq_lens, **_: k_cache.shape[1] in seq_lens,
        "empty reads a token": lambda seq_lens, **_: 0 in seq_lens,
        "padding is used": lambda block_table, **_: -1 in block_table,
        "masks by a factor of 0": lambda v_cache, **_: not np.isfinite(v_cache).all(),
        "heads interleaved": lambda q, k_cache, **_: q.shape[1] > k_cache.shape[2] > 1,
    },
    "write_paged_cache": {
        "-1 is the last slot": lambda slots, **_: -1 in slots,
        "slot 0 is skipped": lambda slots, **_: 0 in slots,
    },
    "topk_routing": {
        "in the experts' order": lambda logits, k, **_: k == 2 and (np.diff(logits) > 0).any(),
        "always renormalizes": lambda logits, k, renormalize: not renormalize and k < logits.shape[1],
    },
    "grouped_matmul": {"empty groups dropped": lambda group_sizes, **_: group_sizes.tolist() == [0, 1]},
    "gated_recurrence": {
        "chunks start from 0": lambda x, **_: x.size == 33,
        "first gate ignored": lambda gates, initial, **_: initial.any() and (gates != 1).any(),
    },
    "quantize_int8": {
        "truncates": lambda x, block: (abs(scaled(x, block, 1e-10, 127, None)[0]) % 1 > 0.5).any(),
        "tail padded with 1": lambda x, block: x.shape[-1] % block and abs(x).min() < 1,
        "peak of 8 elements": lambda x, block: min(x.shape[-1], block) > 8,
        "no eps": lambda x, block: abs(x).min() < 1e-10,
    },
    "quantize_float8": {
        "truncates": lambda x, block: (abs(y := scaled(x, block, 1e-10, 448, None)[0]) < abs(y.astype(E4M3))).any(),
        "greatest of fnuz": lambda x, block: x.size == 1,
    },
    "dequantize_int8": {
        "unsigned": lambda q, **_: q.dtype == np.int8 and q.min() < 0,
        "tail takes the scale before": lambda q, block, **_: q.shape[-1] % block and q.shape[-1] > block,
    },
    "dequantize_float8": {"read as e5m2": lambda q, **_: q.dtype == E4M3 and q.size == 1},
    "pack_int4": {
        "high bits first": lambda x: x.size == 2 and x.min() < x.max(),
        "sign not masked": lambda x: x.flat[0] < 0,
    },
    "unpack_int4": {"sign not extended": lambda packed: packed.dtype == np.uint8 and (packed & 0x88).any()},
}


def report_of(name, fault=None, **options):
    kernel = partial(globals()[name], fault=fault)
    options = {"effort": "quick", "layouts": "contiguous", "vary": VARIED.get(name, ()), **options}
    return opsem.check(getattr(ops, name), kernel, save=None, raise_exception=False, **options)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "fault"), [(name, fault) for name in FAULTS for fault in FAULTS[name]])
def test_a_fault_is_shown_on_an_input_that_has_its_cause(name, fault):
    (failure,) = report_of(name, fault).failures
    assert failure.kind == ("exception" if fault == "padding is used" else "wrong value")
    assert FAULTS[name][fault](**failure.case.arguments), failure.case.arguments


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAULTS)
def test_without_its_fault_the_kernel_passes(name):
    assert report_of(name, max_size=12).status == "passed"
