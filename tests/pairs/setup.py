"""Some features, as the settings and the calls that a user would give."""

import functools
from dataclasses import replace

from shoal.api.frontend import Frontend
from shoal.cluster.preflight import check_models
from shoal.configs.engine import StartupError
from shoal.configs.settings import build_settings, model_settings
from shoal.models.card import read_card
from tests.pairs.features import ADAPTER, BLEND
from tests.support import heads
from tests.support.adapters import adapted, store
from tests.support.checkpoints import EOS, PROSE, tiny_checkpoint
from tests.support.pictures import IMAGE_TOKEN, SEEING, message, noise, seeing_checkpoint

TOKENS = 300

_SMALL = {"kv_cache_memory_bytes": 24 << 20, "max_model_len": 768, "max_num_seqs": 16, "max_num_batched_tokens": 128}
_DULL = {"97": 7, "99": 7, str(EOS): -100}  # so that even a seeded drafter is often right


class Stock:
    """Seeded checkpoints, each made when it is first wanted."""

    def __init__(self, folder):
        self.folder = folder
        self.model, self.adapter = functools.cache(self._model), functools.cache(self._adapter)
        heads.eagle3(tiny_checkpoint(folder / "draft", seed=2), folder / "head")

    def _model(self, family, seed):
        folder = self.folder / f"{family}-{seed}"
        return folder, (seeing_checkpoint if family in SEEING else tiny_checkpoint)(folder, family, seed=seed)

    def _adapter(self, family):
        folder, model = self.model(family, 0)
        adapted(model, own := self.folder / f"{family}-adapter", target_modules=["o_proj"])
        return store(own, folder)


class Setup:
    def __init__(self, features, stock, scratch, family=None):
        self.features, self.stock, self.scratch = features, stock, scratch
        given = {key: value for feature in features for key, value in feature.settings.items()}
        usual = "qwen3_moe" if "enable_expert_parallel" in given else "llama"
        self.family = family or next((feature.family for feature in features if feature.family), usual)
        self.values = _SMALL | {
            key: value.format(stock=stock.folder, scratch=scratch) if isinstance(value, str) else value
            for key, value in given.items()
        }

    def only(self, features):
        """For comparing with. Offload is left out, since it is to change no bit."""
        fewer = Setup(features, self.stock, self.scratch, self.family)
        fewer.values.pop("sparse_offload_bytes", None)
        return fewer

    def folder(self, seed=0):
        return self.stock.model(self.family, seed)[0]

    def settings(self):
        return model_settings(self.values | {"model": str(self.folder()), "cpu_threads": 1, "rank_timeout": 60})

    def adapters(self):
        """The id and the file of each."""
        return [self.stock.adapter(self.family)] if ADAPTER in self.features else []

    def refusal(self):
        """Why `shoal serve` would not start, if it would not."""
        try:
            check_models(build_settings({}, self.values | {"model": str(self.folder())}), lambda _: None)
            self.adapters()
        except StartupError as error:
            return str(error).replace(f"{self.stock.folder}/", "")
        return None

    def requests(self, tokens=TOKENS, pictures=0):
        frontend, requests = Frontend(settings := self.settings(), read_card(settings)), []
        for number in range(3):
            text = PROSE[1000 * number :][:280]
            body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens, "seed": number}
            body |= {"logprobs": True, "top_logprobs": 20, "logit_bias": _DULL}
            if self.family in SEEING:
                body["logit_bias"] = _DULL | {str(IMAGE_TOKEN): -100}
            if self.family in SEEING and number:  # one call cannot have both images and documents
                body["messages"] = message(text, noise(60, 40, number + pictures))
            elif BLEND in self.features:
                body["blend_documents"] = [text[10:130], text[150:270]]
            for feature in self.features:
                body |= feature.body
            (request,) = frontend.chat(body).requests()
            adapter = "".join(adapter for adapter, _ in self.adapters())
            requests.append(replace(request, id=f"call-{number}", adapter=adapter))
        return requests
