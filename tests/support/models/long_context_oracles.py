"""The long-context methods, written plainly as attention functions for transformers' Llama."""

import copy
import math

import numpy as np
import torch
import transformers

from shoal.models.long_context.sparse import _planes
from tests.support.models.checkpoints import BOS, TINY_VOCAB, oracle_logprobs

PAGE = 16
FIRST = 1
LATEST = 4


def logprobs_with_attention(model, tokens, attend):
    """`attend` takes a layer's number and its q, k and v after RoPE, each [heads, tokens, size], and gives scores and
    values."""

    def attention(module, q, k, v, mask, scaling, **_):
        scores, v = attend(module.layer_idx, q[0], k[0], v[0])
        future = torch.ones(scores.shape[1:], dtype=torch.bool).triu(1)
        weights = (scores * scaling).masked_fill(future, -torch.inf).softmax(-1)
        return (weights @ v.repeat_interleave(len(scores) // len(v), 0)).transpose(0, 1)[None], None

    transformers.AttentionInterface.register("plain", attention)
    model = copy.deepcopy(model)
    model.config._attn_implementation = "plain"
    return oracle_logprobs(model, tokens, TINY_VOCAB)


def attention_scores(q, k):
    return q @ k.repeat_interleave(len(q) // len(k), 0).mT


def rotate_by_positions(model, x, positions):
    cos, sin = model.model.rotary_emb(x, torch.as_tensor(positions)[None])
    return x * cos + torch.cat([-x.chunk(2, -1)[1], x.chunk(2, -1)[0]], -1) * sin


def _in_8_bits(x):
    step = np.abs(x).max() / 127
    return np.round(x / step) * step


def _means(page, run):
    return page.reshape(-1, run, page.shape[1]).mean(1)


def page_scores(policy, pages, queries, channels):
    """Of [pages, 16, size], from one KV head's `queries` [rows of this page so far, group, size]."""
    query = queries[-1].mean(0)
    size = pages.shape[2]
    if policy == "esa":
        return [(_in_8_bits(_means(page, 4)) @ query).max() for page in pages]
    if policy == "gsa":
        each = np.array([_in_8_bits(_means(page, 4)) @ queries[-2:][0].T for page in pages])
        return ((each - each.mean((0, 1))) / each.std((0, 1))).max((1, 2))
    if policy == "hash":
        planes = _planes(size)
        return [-((page @ planes.T > 0) != (planes @ query > 0)).sum(1).min() for page in pages]
    if policy == "double":
        return [(_in_8_bits(page[:, channels]) @ query[channels]).max() for page in pages]
    loudest = [np.argsort(-np.abs(page).mean(0))[: size // 4] for page in pages]
    each = [
        _in_8_bits(_means(page, 2)[:, c]) @ queries[-8:].mean(1)[:, c].T for page, c in zip(pages, loudest, strict=True)
    ]
    weights = np.exp(np.array(each) / math.sqrt(size))
    return (weights / weights.sum((0, 1))).sum((1, 2))


def sparse_oracle(policy, start, share, channels, refresh=1):
    def attend(layer, q, k, v):
        scores = attention_scores(q, k)
        group = len(q) // len(k)
        for position, head in np.ndindex(q.shape[1], len(k)):
            count = position // PAGE + 1
            heads = slice(head * group, (head + 1) * group)
            if position >= start:
                first = max(start, position - position % PAGE)
                queries = q[heads, first : position - (position - first) % refresh + 1].transpose(0, 1).double().numpy()
                pages = k[head, FIRST * PAGE : (count - LATEST) * PAGE].view(-1, PAGE, k.shape[2]).double().numpy()
                order = np.argsort(-np.array(page_scores(policy, pages, queries, channels[layer, head])), kind="stable")
                for page in FIRST + order[int(share * count) - FIRST - LATEST :]:
                    scores[heads, position, page * PAGE : (page + 1) * PAGE] = -torch.inf
        return scores, v

    return attend


def rerope_oracle(model, window):
    def attend(layer, q, k, v):
        at = torch.arange(q.shape[1])
        far = attention_scores(rotate_by_positions(model, q, window - at), rotate_by_positions(model, k, -at))
        gains = (at + 1).log().div(math.log(model.config.max_position_embeddings)).clamp(min=1)
        return torch.where(at[:, None] - at < window, attention_scores(q, k), far) * gains[:, None], v

    return attend


def blend_oracle(model, prompt, documents, share):
    """Every row runs here, but what the others see of one that is not chosen is its document's."""
    rows = []
    cached = {}

    def keeping(start, count):
        def attend(layer, q, k, v):
            cached.setdefault(layer, []).append((rotate_by_positions(model, k[:, 1:], [start - 1] * count), v[:, 1:]))
            return attention_scores(q, k), v

        return attend

    for start, stop in documents:
        count = (stop - start + 1) // PAGE * PAGE - 1
        if count > 0:
            logprobs_with_attention(model, [BOS, *prompt[start : start + count]], keeping(start, count))
            rows += range(start, start + count)
    rows = torch.tensor([row for row in rows if row < documents[-1][1] // PAGE * PAGE])
    reused = []

    def attend(layer, q, k, v):
        keys, values = (torch.cat(pieces, 1)[:, : len(rows)] for pieces in zip(*cached[layer], strict=True))
        if layer == 1:
            order = (k[:, rows] - keys).square().sum((0, 2)).argsort(descending=True)
            reused.extend(order[round(share * len(rows)) :].tolist())
        elif layer > 1:
            k = k.clone()
            v = v.clone()
            k[:, rows[reused]] = keys[:, reused]
            v[:, rows[reused]] = values[:, reused]
        return attention_scores(q, k), v

    return attend
